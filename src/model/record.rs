//! What all records have in common.

use serde::{Serialize, de::DeserializeOwned};

use crate::claims::{AccountRef, UnixTime};

/// The position of a commit in the log. It rises across all records, so a version never comes back.
pub type Version = i64;

/// The version of what a store has outside of any log.
pub const PROVISIONAL: Version = 0;

#[derive(Debug, Clone)]
pub struct Versioned<T> {
    pub version: Version,
    pub value: T,
}

/// Any record but an account, which has a table of its own.
pub trait Record: Serialize + DeserializeOwned + Clone + Send + Sync + 'static {
    const KIND: &'static str;

    /// The account whose deletion has to find this record.
    fn owner(&self) -> Option<AccountRef> {
        None
    }

    fn expires_at(&self) -> Option<UnixTime> {
        None
    }

    /// Whether it has a step left that claimward must finish by itself.
    fn is_unfinished(&self) -> bool {
        false
    }
}
