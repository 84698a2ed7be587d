//! What is known of one server.

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::{
    claims::{OperatorKey, UnixTime},
    model::{StoredServer, Version},
    nats::Facts,
};

/// A server that restarts just after answering still counts as heard in that round.
pub(super) const ROUNDS_AS_NEWCOMER: u8 = 2;

#[derive(Debug, Clone)]
pub struct Member {
    /// Empty in a placeholder.
    pub id: String,
    pub name: String,
    pub facts: Option<Facts>,
    pub wiring: Wiring,
    /// Whether `facts` and `wiring` were checked over the current connection.
    pub inspected: bool,
    /// The replica whose resolver listener it was seen to ask.
    pub asks: Option<String>,
    /// It has been away, and has not been sent what it missed.
    pub behind: bool,
    /// It has come back after changes were confirmed without it, so it may hold any earlier JWT.
    pub was_passed_over: bool,
    /// Kept across our restarts, so that an account cannot outgrow it while the server is away.
    pub max_payload: Option<usize>,
    /// Connections to it that have to be closed. A push or an approval that is stuck in one could arrive at any time.
    pub(super) abandoned: Vec<u64>,
    /// When the latest request was sent that it has answered. It takes requests in order.
    pub(super) asked_at: Option<Instant>,
    /// The lease has it, so the next holder will wait for it too.
    pub(super) is_saved: bool,
    pub(super) holds_through: Version,
    pub(super) started: Option<i64>,
    /// It holds no JWTs, so it stays among those that have left.
    pub(super) no_operator: bool,
    /// This process's system connection, if it is to this server.
    pub(super) connection: Option<u64>,
    /// From when its silence counts.
    pub(super) heard_at: Instant,
    pub(super) probed_at: Instant,
    pub(super) heard_this_round: bool,
    pub(super) lame_duck: bool,
    pub(super) left: bool,
    /// For how many more rounds it may take the place of an earlier server with its name.
    pub(super) newcomer_rounds: u8,
    /// What its clock said, and when.
    pub(super) clock: Option<(UnixTime, Instant)>,
}

/// How a server was seen to ask for accounts or, without an operator, about logins.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Wiring {
    Unknown,
    Url,
    /// A `full` or `cache` resolver, which keeps JWTs on disk.
    Directory,
    /// In config mode: it sends its clients to our callout.
    Callout {
        has_nonce: bool,
    },
    Broken(String),
}

impl Member {
    pub(super) fn new(id: String, name: String, now: Instant) -> Self {
        Self::restore(StoredServer { id, name, newcomer: true, behind: true, ..StoredServer::default() }, now)
    }

    pub(super) fn restore(stored: StoredServer, now: Instant) -> Self {
        Self {
            id: stored.id,
            name: stored.name,
            facts: None,
            wiring: Wiring::Unknown,
            inspected: false,
            asks: None,
            behind: stored.behind,
            was_passed_over: false,
            max_payload: stored.max_payload,
            abandoned: stored.connections,
            asked_at: None,
            is_saved: false,
            holds_through: stored.holds_through,
            started: stored.started,
            no_operator: stored.no_operator,
            connection: None,
            heard_at: now,
            probed_at: now,
            heard_this_round: false,
            lame_duck: false,
            left: stored.left,
            newcomer_rounds: if stored.newcomer { ROUNDS_AS_NEWCOMER } else { 0 },
            clock: None,
        }
    }

    pub(super) fn stored(&self) -> StoredServer {
        StoredServer {
            name: self.name.clone(),
            id: self.id.clone(),
            started: self.started,
            left: self.left,
            no_operator: self.no_operator,
            newcomer: self.newcomer_rounds > 0,
            behind: self.behind,
            holds_through: self.holds_through,
            max_payload: self.max_payload,
            connections: self.abandoned.iter().copied().chain(self.connection).collect(),
        }
    }

    /// `None` while that is not known.
    pub fn trusts(&self, key: OperatorKey) -> Option<bool> {
        self.facts.as_ref().map(|facts| facts.trusted.contains(&key))
    }

    /// The name of the replica that it gets accounts from.
    pub fn replica(&self) -> &str {
        self.asks.as_deref().unwrap_or(&self.name)
    }

    /// It stands for a server that only its peers or its replica have told of, until one with its name answers.
    pub fn is_placeholder(&self) -> bool {
        self.id.is_empty()
    }

    pub fn is_wired(&self) -> bool {
        matches!(self.wiring, Wiring::Url | Wiring::Directory | Wiring::Callout { .. })
    }

    /// Whether its acknowledgement of a push that is sent now can count.
    pub fn can_confirm(&self) -> bool {
        self.inspected && self.is_saved
    }
}
