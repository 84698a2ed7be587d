//! What replicas tell and ask each other, and what follows from it.

use std::{num::NonZeroU32, time::Duration};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    Account, ConnectionId, DenialFilter, Failure, HistoryVersion, LogPosition, Need, Receipt, Selector, Version,
};
use crate::claims::{AccountKey, AccountRef, OperatorKey};

/// A replica's word on itself, twice a second.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Hello {
    pub name: String,
    /// New at every start.
    pub instance: String,
    pub place: LogPosition,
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
    /// It holds the lease, and could confirm a write.
    pub reaches_servers: bool,
    /// False in a release that pushes without the lease. Nobody takes the lease beside such a replica.
    #[serde(default)]
    pub uses_lease: bool,
    /// Its store is a backup that has not been compared with the servers yet.
    #[serde(default)]
    pub is_restored: bool,
    /// A drift check has compared the servers with the log, so changes need not look at them first.
    #[serde(default)]
    pub has_compared: bool,
    /// Every server has confirmed every change up to this version.
    pub delivered_through: Version,
    pub signing_key: Option<OperatorKey>,
    /// A digest of the settings that all replicas should come to share.
    pub configuration: String,
    /// Its system and callout connections.
    pub connections: Vec<ConnectionId>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Ask {
    /// Only these answer.
    pub to: Vec<String>,
    pub cluster: String,
    /// They answer once they have applied the log up to here.
    pub after: Option<HistoryVersion>,
    #[serde(rename = "patience")]
    pub timeout: Duration,
    pub question: Question,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Question {
    Applied,
    /// Only a release without the lease asks this: answer when your pushes of the account have arrived.
    Landed {
        account: AccountKey,
    },
    /// Answer when no older JWT that you have served can still be applied by a server.
    Settle {
        account: AccountKey,
    },
    /// Of which of these can a lookup of yours still be applied?
    LookedUp {
        accounts: Vec<AccountKey>,
    },
    /// Close what you have approved on these servers, and a search by name could miss.
    CloseApproved {
        selector: Selector,
        min_age: Duration,
        servers: Vec<String>,
    },
    /// The same, from a release without the lease.
    EndApprovals {
        accounts: Vec<AccountRef>,
        name: Option<String>,
        min_age: Duration,
        servers: Vec<String>,
    },
    /// Which of these connections have you admitted on terms that the issuer still gives?
    UpToDate {
        issuer: String,
        server: String,
        clients: Vec<(AccountRef, u64)>,
    },
    /// Which of these connections have you admitted by a token, under another role or none?
    WithoutRole {
        role: String,
        server: String,
        clients: Vec<(AccountRef, u64)>,
    },
    /// For the lease holder: is there room for this connection under its `max_connections`?
    Slot(SlotRequest),
    Denials(DenialFilter),
    /// Has your resolver listener just been asked for this key?
    Probed {
        key: AccountKey,
    },
    Reseed,
    Holder(Request),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SlotRequest {
    pub account: AccountRef,
    pub identity: String,
    pub max_connections: NonZeroU32,
    pub connection: ConnectionId,
    pub is_leaf_node: bool,
    /// After this long the connection is in its account, or will never be.
    pub arrives_within: Duration,
}

/// What only the lease holder does.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Deliver(Order),
    /// Adopt what the servers hold of an account, which is about to be changed.
    Adopt(AccountKey),
    /// The server with this name began to start `age` ago.
    Starting {
        name: String,
        age: Duration,
    },
    /// Take the absent server with this name or id off the roster.
    Forget(String),
}

/// A request to deliver one generation of an account, or a later one.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Order {
    pub account: AccountKey,
    pub generation: i64,
    pub need: Need,
    /// A caller would rather wait for an absent server than be told to try again.
    pub waits_for_absent: bool,
    /// A server may have lost a JWT that it had confirmed.
    pub is_repair: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Answer {
    pub replica: String,
    /// The accounts of the question for which the answer is yes. After an error the question is put again.
    pub outcome: Result<Vec<AccountKey>, String>,
    /// What came of a request to the lease holder.
    #[serde(default)]
    pub verdict: Option<Result<Receipt, Failure>>,
    /// The answer to a question about logins, whose type depends on the question.
    #[serde(default, skip_serializing_if = "Value::is_null")]
    pub body: Value,
}

impl Order {
    pub fn of(account: &Account, need: Need) -> Self {
        Self { account: account.key, generation: account.generation, need, waits_for_absent: false, is_repair: false }
    }

    /// Stored, and not delivered.
    pub fn receipt(&self, cluster: &str) -> Receipt {
        let (account, generation) = (Some(self.account), Some(self.generation));
        Receipt {
            account: account.map(Into::into),
            cluster: Some(cluster.to_owned()),
            generation,
            stored: true,
            ..Receipt::default()
        }
    }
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
