//! What goes into the membership machine, and what comes out.

use std::{collections::VecDeque, time::Duration};

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::{member::Wiring, roster::Snapshot};
use crate::{
    model::{ClusterUrl, ConnectionId, Lease, Version},
    nats::{Announcement, Facts, PingReply},
};

#[derive(Debug, Clone)]
pub enum Event {
    /// The time has come that the machine asked for.
    Tick,
    Configured(Timeouts),
    Connected(ClusterUrl, ConnectionId),
    Disconnected,
    /// To a roll call or a ping.
    Answer(PingReply),
    Announced(Announcement),
    /// `None` if the request failed. The same goes for the next three.
    Facts(String, Option<Facts>),
    /// Whether the connection had been open.
    Closed(ConnectionId, Option<bool>),
    Probed(String, Option<Probed>),
    CaughtUp(String, Option<Version>),
    Log(LogView),
    /// A save has ended, and `Log` has said what came of it.
    Saved {
        failed: bool,
    },
    Heartbeat(Heartbeat),
    /// The connections of a replica that has gone silent.
    Fence(Vec<ConnectionId>),
    Starting {
        name: String,
        since: Instant,
    },
    /// This process is about to exit.
    Stop,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Action {
    /// Answers to earlier rounds are no longer wanted.
    BeginRound,
    CallRoll,
    /// Like a roll call, to the one server that we are connected to.
    Ping,
    /// Not even that server answers. Another one may.
    Reconnect,
    ReadFacts(String),
    Close(ConnectionId),
    Probe {
        server: String,
        was_broken: bool,
    },
    /// Mark the accounts that changed after this version as undelivered. A directory would load its old files.
    CatchUp {
        server: String,
        after: Version,
    },
    /// A compare-and-set of the lease.
    Save {
        expected: Option<Version>,
        lease: Lease,
    },
    Retry,
    /// `is_suspicious` if a server may have missed or lost a change.
    CheckDrift {
        is_suspicious: bool,
    },
    Forgot(String),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Timeouts {
    /// For a write.
    pub deadline: Duration,
    pub absent_after: Duration,
    pub forget_after: Option<Duration>,
}

#[derive(Debug, Clone)]
pub struct Probed {
    pub wiring: Wiring,
    pub asks: Option<String>,
    pub has_full_resolver: Option<bool>,
}

/// What this process's store says, and how far it can be trusted.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct LogView {
    pub stored: StoredLease,
    /// It follows the log, and lacks nothing that another replica holds.
    pub is_current: bool,
    /// False beside a replica that has to come first.
    pub is_eligible: bool,
    pub delivered_through: Version,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct StoredLease {
    /// `None` if there has been none.
    pub version: Option<Version>,
    pub lease: Lease,
}

/// The holder's word to the other replicas, twice a second.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Heartbeat {
    pub epoch: u64,
    /// The version of the lease that its roster includes.
    pub version: Option<Version>,
    /// Changes with the roster.
    pub revision: u64,
    /// Left out while the revision stays the same, unless a replica has asked.
    pub roster: Option<Snapshot>,
}

/// What one event has led to.
#[derive(Debug, Default)]
pub(super) struct Effects {
    pub actions: VecDeque<Action>,
    /// Something has changed that others wait for, or that the lease has to record.
    pub has_changed: bool,
}

impl Effects {
    pub fn push(&mut self, action: Action) {
        self.actions.push_back(action);
    }
}
