//! How a pushed JWT is stored beside the served one, with which it mostly has all or much in common.
//!
//! It is empty if the two are equal. Otherwise the longest run that both have at the same place is replaced by
//! `~LENGTH~`. No JWT has that character.

const SHORTEST_RUN: usize = 16;

pub(super) fn shorten(source: &str, served: &str) -> String {
    if source == served {
        return String::new();
    }
    let (mut longest, mut start) = (0..0, 0);
    let mut pairs = source.bytes().zip(served.bytes());
    while pairs.len() > longest.len() {
        let rest = pairs.len();
        let run = pairs.position(|(one, other)| one != other || !one.is_ascii()).unwrap_or(rest);
        if run > longest.len() {
            longest = start..start + run;
        }
        start += run + 1;
    }
    match longest.len() {
        length @ SHORTEST_RUN.. => format!("{}~{length}~{}", &source[..longest.start], &source[longest.end..]),
        _ => source.to_owned(),
    }
}

/// `None` if it was not shortened against this JWT.
pub(super) fn restore(stored: &str, served: &str) -> Option<String> {
    match stored.split('~').collect::<Vec<_>>()[..] {
        [""] => Some(served.to_owned()),
        [whole] => Some(whole.to_owned()),
        [before, length, after] => {
            Some([before, served.get(before.len()..)?.get(..length.parse().ok()?)?, after].concat())
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_shortened_comes_back_whole() {
        let run = "r".repeat(SHORTEST_RUN);
        for (source, served, stored) in [
            ("a.b.c".to_owned(), "a.b.c".to_owned(), ""),
            ("a.b.c".into(), "a.b.d".into(), "a.b.c"),
            (format!("a.{run}.c"), format!("x-{run}-yy"), "a.~16~.c"),
            (format!("{run}a{run}r"), format!("{run}b{run}rmore"), "rrrrrrrrrrrrrrrra~17~"),
            (format!("{run}more"), run.clone(), "~16~more"),
            (format!("é{run}"), format!("è{run}"), "é~16~"),
        ] {
            assert_eq!((shorten(&source, &served).as_str(), restore(stored, &served)), (stored, Some(source)));
        }
        assert_eq!(["a~99~", "a~x~", "a~1"].map(|stored| restore(stored, "short")), [None, None, None]);
    }
}
