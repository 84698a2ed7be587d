//! Which changes a store holds, and so whether it may follow a log without losing any.
//!
//! A history is one line of changes: a single node's, or one stream's. Seeding a stream starts a new history, whose
//! ancestors say how much of the earlier ones went into it.

use serde::{Deserialize, Serialize};

use super::Version;

const MAX_ANCESTORS: usize = 32;

/// A new history starts this far above its seed, and so above what another replica can have seen of the old one.
const GAP: Version = 1_000_000;

/// A history up to a version.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark {
    pub history: String,
    pub version: Version,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Place {
    /// The store has every change up to here.
    pub holds: Mark,
    pub ancestors: Vec<Mark>,
    /// The log that it reads. Until it has read the whole seed, `holds` is of another history.
    pub following: Option<Following>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Following {
    pub history: String,
    pub last: Option<LastEntry>,
}

/// The latest lasting entry that was applied. A log that lacks it has lost writes.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LastEntry {
    pub subject: String,
    pub version: Version,
    pub id: String,
}

/// What a stream says of itself. An entry's version is `base` plus its sequence.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Header {
    pub format: u32,
    pub history: String,
    pub base: Version,
    /// The first is the store that it is seeded from.
    pub ancestors: Vec<Mark>,
}

impl Place {
    pub fn is_empty(&self) -> bool {
        self.holds.version == 0
    }

    pub fn lineage(&self) -> Vec<Mark> {
        let all = [&self.holds].into_iter().chain(&self.ancestors);
        all.filter(|mark| mark.version > 0).take(MAX_ANCESTORS).cloned().collect()
    }

    /// Whether this store has all that the other has.
    pub fn includes(&self, other: &Self) -> bool {
        other.is_within(&self.lineage())
    }

    pub fn may_follow(&self, header: &Header) -> bool {
        self.holds.history == header.history || self.is_within(&header.ancestors)
    }

    pub fn follows(&self, header: &Header) -> bool {
        self.following.as_ref().is_some_and(|following| following.history == header.history)
    }

    pub fn is_seed_of(&self, header: &Header) -> bool {
        self.lineage().first() == header.ancestors.first()
    }

    /// Whether it has changes that a log lacks, of which a replica that has just caught up holds `head`.
    pub fn is_beyond(&self, header: &Header, head: &Mark) -> bool {
        !self.may_follow(header) || (self.holds.history == head.history && self.holds.version > head.version)
    }

    /// The place once its log is known to have lost writes. That log may grow again, and must not pass for ours then.
    /// All who notice come to the same history, so that they can still be compared.
    pub fn forked(&self) -> Self {
        let holds = Mark { history: format!("{}-forked", self.holds.history), ..self.holds.clone() };
        Self { holds, ancestors: self.lineage(), following: self.following.clone() }
    }

    /// How many entries it lacks of a log that has come to `head`.
    pub fn lag(&self, head: &Mark, base: Version) -> i64 {
        let reached = if self.holds.history == head.history { self.holds.version } else { base };
        (head.version - reached).max(0)
    }

    fn is_within(&self, lineage: &[Mark]) -> bool {
        let Mark { history, version } = &self.holds;
        self.is_empty() || lineage.iter().any(|mark| mark.history == *history && mark.version >= *version)
    }
}

impl Header {
    /// Of the entries. A stream with a higher one is left alone.
    pub const FORMAT: u32 = 1;

    /// `highest` is the highest version or audit number in the store.
    pub fn seeded_from(place: &Place, highest: Version, history: String) -> Self {
        let base = if highest == 0 { 0 } else { (highest / GAP + 2) * GAP };
        Self { format: Self::FORMAT, history, base, ancestors: place.lineage() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(history: &str, version: Version) -> Place {
        Place { holds: Mark { history: history.into(), version }, ancestors: Vec::new(), following: None }
    }

    fn seeded_from(place: &Place) -> Header {
        Header::seeded_from(place, place.holds.version, "new".into())
    }

    #[test]
    fn a_store_follows_only_a_log_that_has_all_it_holds() {
        let forked = at("a", 10).forked();
        let cases = [
            (at("a", 10), at("a", 10), true),
            (at("a", 10), at("a", 9), true),
            (at("a", 10), at("a", 11), false),
            (at("a", 10), at("b", 1), false),
            (at("a", 10), at("b", 0), true),
            (at("a", 0), at("b", 1), false),
            (forked.clone(), at("a", 9), true),
            (forked.clone(), at("a", 9).forked(), true),
            // The log has grown again, past the version of what it lost.
            (at("a", 50), forked.clone(), false),
            (forked, at("a", 50), false),
        ];
        for (seed, store, expected) in cases {
            assert_eq!(store.may_follow(&seeded_from(&seed)), expected, "{store:?} after {seed:?}");
            assert_eq!(seed.includes(&store), expected);
        }
    }

    #[test]
    fn versions_rise_across_a_reseed() {
        for highest in [1, GAP - 1, GAP, 7 * GAP + 3] {
            assert!(seeded_from(&at("a", highest)).base > highest + GAP / 2);
        }
    }
}
