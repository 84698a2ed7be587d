//! Tells two replicas that share a name from one that has restarted.

use std::time::Duration;

use tokio::time::Instant;

/// Longer than the time between two hellos, even on a busy machine.
const REMEMBERED_FOR: Duration = Duration::from_secs(2);

/// The latest name under which two processes were heard.
#[derive(Debug, Default)]
pub(super) struct DuplicateName(Option<(String, Instant)>);

impl DuplicateName {
    /// Says whether it is news.
    pub fn note(&mut self, name: &str, now: Instant) -> bool {
        let is_news = self.name(now).is_none();
        self.0 = Some((name.to_owned(), now));
        is_news
    }

    pub fn name(&self, now: Instant) -> Option<&str> {
        self.0.as_ref().filter(|(_, heard_at)| now < *heard_at + REMEMBERED_FOR).map(|(name, _)| name.as_str())
    }
}

/// The last two instances that spoke under one name, and have not left.
#[derive(Debug, Clone, Default)]
pub(super) struct Speakers {
    latest: Option<String>,
    displaced: Option<String>,
}

impl Speakers {
    /// Notes a hello, and says whether it shows a duplicate: after a restart the earlier instance does not speak again.
    pub fn take_turns(&mut self, instance: &str, is_leaving: bool) -> bool {
        let is_speaker = |known: &Option<String>| known.as_deref() == Some(instance);
        if is_leaving {
            self.displaced.take_if(|displaced| displaced == instance);
            if is_speaker(&self.latest) {
                self.latest = self.displaced.take();
            }
            return false;
        }
        if is_speaker(&self.latest) {
            return false;
        }
        let has_returned = is_speaker(&self.displaced);
        self.displaced = self.latest.replace(instance.to_owned());
        has_returned
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn instances_that_take_turns_are_duplicates_and_a_restart_is_not() {
        // A letter is a hello of an instance, and its capital a goodbye.
        let cases = [
            ("aaa", "..."),
            ("aabb", "...."),
            ("aAbb", "...."),
            ("abAb", "...."),
            ("abcc", "...."),
            ("aba", "..!"),
            ("aabbab", "....!!"),
            ("ababBaa", "..!!..."),
        ];
        for (heard, expected) in cases {
            let mut speakers = Speakers::default();
            let hear = |letter: char| speakers.take_turns(&letter.to_lowercase().to_string(), letter.is_uppercase());
            let found: String = heard.chars().map(hear).map(|are_two| if are_two { '!' } else { '.' }).collect();
            assert_eq!(found, expected, "{heard}");
        }
    }

    #[test]
    fn a_duplicate_is_news_once_and_forgotten_when_one_falls_silent() {
        let (mut duplicate, start) = (DuplicateName::default(), Instant::now());
        assert!(duplicate.note("n1", start));
        assert!(!duplicate.note("n1", start + REMEMBERED_FOR / 2));
        assert_eq!(duplicate.name(start + REMEMBERED_FOR), Some("n1"));
        assert_eq!(duplicate.name(start + REMEMBERED_FOR * 2), None);
        assert!(duplicate.note("n1", start + REMEMBERED_FOR * 2));
    }
}
