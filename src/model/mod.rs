//! The records, their edits, and the decisions on them. No I/O and no clock.
//!
//! Records are stored as their serde form, so a change to one is a change of the store's format.

mod access;
mod account;
mod audit;
mod cluster;
mod entry;
mod failure;
mod history;
mod issuer;
mod login;
mod push;
mod receipt;
mod replica;
mod served;
mod tenant;
mod time;
mod url;

#[cfg(test)]
mod tests;

use serde::{Serialize, de::DeserializeOwned};

pub use self::url::ClusterUrl;
pub use access::{Caller, Scope, TokenDigest};
pub use account::{Account, Purge, Sealed, Source, Standing, State};
pub use audit::{Action, AuditEntry};
pub use cluster::{ClusterRecord, Moved, Muster, Mustered, Phase, RosterRecord, Rotation, Routing, StoredServer};
pub use entry::{Change, Entry, RawRecord};
pub use failure::{Code, Failure};
pub use history::{Following, Header, LastEntry, Mark, Place};
pub use issuer::{Issuer, Provider, Rule, is_loopback, key_url};
pub use login::{Credential, CredentialIndex, Denial, Gate, Login, Method, Reason, Terms, check_gate_name};
pub use push::{Push, PushOptions, check_validity};
pub use receipt::{Outcome, Receipt, ServerOutcome};
pub use replica::{Answer, Ask, Hello, Question, Report};
pub use served::{Room, Signing};
pub use tenant::{Creation, ExternalId, Idempotency, IssuedUser, MasterKeyRecord, Progress};
pub use time::{parse_duration, parse_time, rfc3339};

use crate::claims::{AccountKey, UnixTime};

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
pub trait Record: Serialize + DeserializeOwned {
    const KIND: &'static str;

    /// The account whose deletion has to find this record.
    fn owner(&self) -> Option<AccountKey> {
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
