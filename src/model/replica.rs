//! What replicas tell and ask each other, and what follows from it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Mark, Place, Version};
use crate::claims::{AccountKey, OperatorKey};

/// A replica's word on itself, twice a second.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Hello {
    pub name: String,
    /// New at every start.
    pub instance: String,
    pub place: Place,
    /// Why it has not caught up with the log, if it has not.
    pub problem: Option<String>,
    /// It has found that the log lacks what it holds.
    pub is_beyond_log: bool,
    pub is_leaving: bool,
    pub report: Report,
}

/// The part of a hello that is about the servers.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub reaches_servers: bool,
    /// Every server has confirmed every change up to this version.
    pub delivered_through: Version,
    pub signing_key: Option<OperatorKey>,
    /// A digest of the settings that all replicas should come to share.
    pub configuration: String,
    /// Its system and callout connections: a server's id, and the client's there.
    pub connections: Vec<(String, u64)>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Ask {
    /// Only these answer.
    pub to: Vec<String>,
    pub cluster: String,
    /// They answer once they have applied the log up to here.
    pub after: Option<Mark>,
    pub patience: Duration,
    pub question: Question,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Question {
    Applied,
    /// See to it that your pushes of earlier generations have landed on these servers.
    Landed {
        account: AccountKey,
        generation: i64,
        servers: Vec<String>,
    },
    /// See to it that no older JWT of yours can still land on these servers, by a push or by a lookup.
    Settle {
        account: AccountKey,
        servers: Vec<String>,
    },
    /// Of which of these can a lookup of yours still land?
    LookedUp {
        accounts: Vec<AccountKey>,
    },
    /// Close the connections that you have just approved on these servers.
    EndApprovals {
        accounts: Vec<AccountKey>,
        name: Option<String>,
        min_age: Duration,
        servers: Vec<String>,
    },
    /// Has your resolver listener just been asked for this key?
    Probed {
        key: AccountKey,
    },
    Reseed,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Answer {
    pub replica: String,
    /// The accounts of the question for which the answer is yes.
    pub outcome: Result<Vec<AccountKey>, String>,
}

impl Hello {
    pub fn is_current(&self) -> bool {
        self.problem.is_none()
    }

    /// Whether it may create a log that does not exist. One that has been lost comes back only by a command, and an
    /// empty replica must not get in ahead of the single node that the others are joining.
    pub fn may_create_log(&self, others: &[Self], replicas: u8) -> bool {
        let has_heard_enough = !self.place.is_empty() || others.len() + 1 >= replicas.into();
        let is_superfluous = |other: &Self| other.place.is_empty();
        (self.place.following.is_none() || self.place.is_empty())
            && has_heard_enough
            && others.iter().all(is_superfluous)
    }

    /// The replica that has all that the others have.
    pub fn furthest_ahead(all: &[Self]) -> Option<&Self> {
        all.iter().find(|one| all.iter().all(|other| one.place.includes(&other.place)))
    }
}
