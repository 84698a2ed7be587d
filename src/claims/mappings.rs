//! Which subject mappings a server applies. It loads an account with any other, drops that mapping without a word,
//! and keeps the one that it had for the same subject.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use super::{
    Release,
    jwt::{integer, list, string},
    subject::{self, WHITE_SPACE},
    text::quote,
};

/// Why a server of this release or a later one would not apply the mapping.
pub fn check(source: &str, destinations: &Value, oldest: Release) -> Result<(), String> {
    if !subject::is_valid(source) {
        return Err("its subject has white space, or a > before its end".into());
    }
    let (mut seen, mut weights) = (HashSet::new(), HashMap::from([("", 0)]));
    for destination in list(destinations) {
        let to = string(&destination["subject"]);
        if !seen.insert(to) {
            return Err(format!("the destination {} is listed twice; that holds across clusters too", quote(to)));
        }
        check_destination(source, to, oldest).map_err(|problem| format!("the destination {} {problem}", quote(to)))?;
        let weight = integer(&destination["weight"]);
        *weights.entry(string(&destination["cluster"])).or_default() += if weight == 0 { 100 } else { weight };
    }
    if seen.contains(source) || weights.values().all(|&total| total == 100) {
        return Ok(());
    }
    // What the weights leave over goes to the subject itself, which the server then reads as a destination.
    let mut tokens = source.split('.').filter(|token| *token != "*");
    tokens
        .try_for_each(|token| check_token(source, token, oldest))
        .map_err(|problem| format!("its weights leave a share to the subject itself, which {problem}"))
}

fn check_destination(source: &str, destination: &str, oldest: Release) -> Result<(), String> {
    if subject::stars(destination) > 0 {
        return Err("has a *; write {{wildcard(1)}} for the subject's first".into());
    }
    if destination.split('.').rev().skip(1).any(|token| token == ">") {
        return Err("has a > before its end".into());
    }
    if subject::ends_open(source) != subject::ends_open(destination) {
        return Err("and the subject must both end in > or neither".into());
    }
    for token in destination.split('.') {
        if !is_call(token) && token.contains(WHITE_SPACE) {
            return Err("has white space".into());
        }
        let is_taken = |name: &&str| !matches!(*name, "left" | "right") && arguments(token, name).is_some();
        check_token(source, token, oldest)?;
        // Earlier servers can compute these two, and do not take them from an account.
        if is_call(token) && oldest < Release::V2_15_1 && !FUNCTIONS.iter().any(is_taken) {
            return Err("uses left or right, which need nats-server 2.15.1 or later on every server".into());
        }
    }
    Ok(())
}

fn check_token(source: &str, token: &str, oldest: Release) -> Result<(), String> {
    let Some(Call { function, wildcards, needs_2_12 }) = Call::read(token)? else { return Ok(()) };
    let (stars, is_literal) = (subject::stars(source), !subject::has_wildcards(source));
    // Without wildcards, a partition hashes the whole subject.
    let fits = match is_literal {
        true => matches!(function, "partition" | "random"),
        false => wildcards.iter().all(|&number| number <= stars as i64),
    };
    if !fits {
        return Err("refers to a * that the subject lacks".into());
    }
    if oldest < Release::V2_12 && (needs_2_12 || stars == 0) {
        return Err(format!("uses {function} in a way that needs nats-server 2.12 or later on every server"));
    }
    Ok(())
}

/// A token of a destination that is computed.
struct Call {
    function: &'static str,
    /// Which of the subject's `*` it reads, counted from 1.
    wildcards: Vec<i64>,
    needs_2_12: bool,
}

impl Call {
    /// `None` for a literal token.
    fn read(token: &str) -> Result<Option<Self>, String> {
        if let Some(number) = token.strip_prefix('$').and_then(|digits| digits.parse().ok()) {
            return Ok(Some(Self { function: "wildcard", wildcards: vec![number], needs_2_12: false }));
        }
        if !is_call(token) {
            return Ok(None);
        }
        let found = FUNCTIONS.iter().find_map(|name| Some((*name, arguments(token, name)?)));
        let (function, arguments) =
            found.ok_or_else(|| format!("has a function other than {}", FUNCTIONS.join(", ")))?;
        let arguments: Vec<&str> = arguments
            .split(',')
            .enumerate()
            .map(|(at, text)| if at > 0 { text.trim_start_matches(WHITE_SPACE) } else { text })
            .collect();
        let wrong = || format!("has wrong arguments for {function}");
        let number = |text: &&str| text.trim_matches(' ').parse::<i64>().map_err(|_| wrong());
        // Older servers cut a size to 32 bits, and later ones drop the mapping.
        let size = |text: &&str| text.trim_matches(' ').parse::<i32>().map_err(|_| wrong());
        let (wildcards, needs_2_12) = match (function, arguments.as_slice()) {
            ("wildcard", [wildcard]) => (vec![number(wildcard)?], false),
            ("random", [count]) => size(count).map(|_| (Vec::new(), true))?,
            ("partition", [count, wildcards @ ..]) => {
                // An older server takes 0 partitions, and crashes on the first message.
                let needs_2_12 = size(count)? == 0 || wildcards.is_empty();
                (wildcards.iter().map(number).collect::<Result<_, _>>()?, needs_2_12)
            }
            ("split", [wildcard, delimiter]) if !delimiter.contains(' ') => (vec![number(wildcard)?], false),
            ("wildcard" | "random" | "split", _) => return Err(wrong()),
            (_, [wildcard, length]) => (vec![size(length).and(number(wildcard))?], false),
            _ => return Err(wrong()),
        };
        Ok(Some(Self { function, wildcards, needs_2_12 }))
    }
}

/// What stands between `{{name(` and the last `)}}`. A server finds those anywhere in the token, with white space
/// around the name and before the braces, and with each word of the name starting in either case.
fn arguments<'a>(token: &'a str, name: &str) -> Option<&'a str> {
    let is_end = |&at: &usize| token[at + 1..].trim_start_matches(WHITE_SPACE).starts_with("}}");
    let is_start = |&at: &usize| {
        let head = token[..at].trim_end_matches(WHITE_SPACE);
        let Some((braces, word)) = head.split_at_checked(head.len().saturating_sub(name.len())) else { return false };
        let mut later_letters = word.bytes().zip(name.bytes()).skip(1);
        word.eq_ignore_ascii_case(name)
            && later_letters.all(|(found, wanted)| found == wanted || wanted.is_ascii_uppercase())
            && braces.trim_end_matches(WHITE_SPACE).ends_with("{{")
    };
    let end = token.rmatch_indices(')').map(|(at, _)| at).find(is_end)?;
    let start = token[..end].match_indices('(').map(|(at, _)| at).find(is_start)?;
    Some(&token[start + 1..end]).filter(|arguments| !arguments.contains('\n'))
}

fn is_call(token: &str) -> bool {
    token.len() > 4 && token.starts_with("{{") && token.ends_with("}}")
}

/// In the order in which a server tries them.
const FUNCTIONS: [&str; 10] = [
    "wildcard",
    "partition",
    "splitFromLeft",
    "splitFromRight",
    "sliceFromLeft",
    "sliceFromRight",
    "right",
    "left",
    "split",
    "random",
];
