//! Which changes a store holds, and so whether it may follow a log without losing any.
//!
//! A history is one line of changes: a single node's, or one stream's. Filling a new stream starts a new history, whose
//! ancestors say how much of the earlier ones went into it.

use std::{collections::BTreeSet, num::NonZeroU16, ops::Range};

use data_encoding::HEXLOWER;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::Version;
use crate::claims::UnixTime;

const MAX_ANCESTORS: usize = 32;

/// A new history starts this far above its source, and so above what another replica can have seen of the old one.
const GAP: Version = 1_000_000;

const AUDITS_PER_ENTRY: NonZeroU16 = NonZeroU16::new(64).expect("it is not zero");

/// A history up to a version.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct HistoryVersion {
    pub history: String,
    pub version: Version,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LogPosition {
    /// The store has every change up to here. The lease does not count as one.
    pub holds: HistoryVersion,
    pub ancestors: Vec<HistoryVersion>,
    /// The log that it reads. Until it has read all initial entries, `holds` is of another history.
    pub following: Option<Following>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Following {
    pub history: String,
    pub last: Option<LastEntry>,
    /// The version of the latest such entry but for the lease, which changes without any write of a user's.
    #[serde(default)]
    pub last_change: Option<Version>,
}

/// The latest lasting entry that was applied. A log that lacks it has lost writes.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LastEntry {
    pub subject: String,
    pub version: Version,
    pub id: String,
    /// Set for a user whose JWTs end.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user_expiry: Option<UnixTime>,
}

/// What a stream says of itself. An entry's version is `base` plus its sequence.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Header {
    pub format: u32,
    pub history: String,
    pub base: Version,
    /// The first is the store that it is filled from.
    pub ancestors: Vec<HistoryVersion>,
    /// How many audit entries one entry can hold. It never changes, since their numbers follow from it.
    #[serde(default = "one")]
    pub audits_per_entry: NonZeroU16,
}

fn one() -> NonZeroU16 {
    NonZeroU16::MIN
}

impl LogPosition {
    pub fn is_empty(&self) -> bool {
        self.holds.version == 0
    }

    pub fn lineage(&self) -> Vec<HistoryVersion> {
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

    pub fn is_source_of(&self, header: &Header) -> bool {
        self.lineage().first() == header.ancestors.first()
    }

    /// Whether it has changes that a log lacks, of which a replica that has just caught up holds `head`.
    pub fn is_beyond(&self, header: &Header, head: &HistoryVersion) -> bool {
        !self.may_follow(header) || (self.holds.history == head.history && self.holds.version > head.version)
    }

    /// The place once its log is known to have lost writes. That log may grow again, and must not pass for ours then.
    /// All who notice come to the same history, so that they can still be compared.
    pub fn forked(&self) -> Self {
        let holds = HistoryVersion { history: format!("{}-forked", self.holds.history), ..self.holds.clone() };
        Self { holds, ancestors: self.lineage(), following: self.following.clone() }
    }

    /// How many entries it lacks of a log that has come to `head`.
    pub fn lag(&self, head: &HistoryVersion, base: Version) -> i64 {
        let reached = if self.holds.history == head.history { self.holds.version } else { base };
        (head.version - reached).max(0)
    }

    fn is_within(&self, lineage: &[HistoryVersion]) -> bool {
        let HistoryVersion { history, version } = &self.holds;
        self.is_empty() || lineage.iter().any(|mark| mark.history == *history && mark.version >= *version)
    }
}

impl Header {
    /// Of the entries. A stream with a higher one is left alone.
    pub const FORMAT: u32 = 2;

    /// `highest` is the highest version or audit number in the store.
    pub fn filled_from(place: &LogPosition, highest: Version, history: String) -> Self {
        let base = if highest == 0 { 0 } else { (highest / GAP + 2) * GAP };
        Self { format: Self::FORMAT, history, base, ancestors: place.lineage(), audits_per_entry: AUDITS_PER_ENTRY }
    }

    /// The numbers that are set aside for the audit entries in the entry of this version.
    pub fn audit_numbers(&self, version: Version) -> Range<i64> {
        let count = i64::from(self.audits_per_entry.get());
        let first = self.base + (version - self.base) * count;
        first..first + count
    }

    /// For the first log of these processes. All who create it at once come to the same, since 2.10 can take a second
    /// creation for an update, which would replace a history that a replica already follows.
    pub fn first(place: &LogPosition, highest: Version, instances: BTreeSet<&str>) -> Self {
        let header = Self::filled_from(place, highest, String::new());
        let digest = Sha256::digest(serde_json::json!([header, instances]).to_string());
        Self { history: HEXLOWER.encode(&digest[..12]), ..header }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(history: &str, version: Version) -> LogPosition {
        LogPosition {
            holds: HistoryVersion { history: history.into(), version },
            ancestors: Vec::new(),
            following: None,
        }
    }

    fn filled_from(place: &LogPosition) -> Header {
        Header::filled_from(place, place.holds.version, "new".into())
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
        for (source, store, expected) in cases {
            assert_eq!(store.may_follow(&filled_from(&source)), expected, "{store:?} after {source:?}");
            assert_eq!(source.includes(&store), expected);
        }
    }

    #[test]
    fn versions_rise_across_a_reseed() {
        for highest in [1, GAP - 1, GAP, 7 * GAP + 3] {
            assert!(filled_from(&at("a", highest)).base > highest + GAP / 2);
        }
    }

    #[test]
    fn empty_replicas_that_see_each_other_create_the_same_log() {
        let first = |own_history: &str, highest, instances: [&str; 2]| {
            let holds = HistoryVersion { history: own_history.into(), version: 0 };
            Header::first(&LogPosition { holds, ancestors: Vec::new(), following: None }, highest, instances.into())
        };
        let header = first("one", 0, ["a", "b"]);

        assert_eq!(first("other", 0, ["b", "a"]), header);
        assert_ne!(first("one", 0, ["a", "c"]).history, header.history);
        assert_ne!(first("one", 7, ["a", "b"]).history, header.history);
    }
}
