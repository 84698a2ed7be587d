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
        self.lineage().first() == header.ancestors.first() && !self.follows(header)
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
