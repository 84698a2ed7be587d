//! What is remembered of a cluster: identities, never secrets, so that a change is seen across a restart.

use data_encoding::HEXLOWER;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{ClusterUrl, Record};
use crate::claims::{AccountKey, Operator, OperatorKey};

/// Its id is the cluster's name.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ClusterRecord {
    /// Where the accounts are delivered. It follows the configuration only by a confirmed move.
    pub url: ClusterUrl,
    /// Kept so that it can be served after the cluster has left the configuration. Empty in config mode.
    pub operator_jwt: String,
    /// As a server confirmed it.
    pub system_account: Option<AccountKey>,
    pub callout_account: Option<AccountKey>,
    pub signing_key: Option<OperatorKey>,
    pub retired_keys: Vec<OperatorKey>,
    pub rotation: Option<Rotation>,
    pub moved: Option<Moved>,
    /// Every account has to be delivered again, and the store has not been told yet.
    pub redeliver: bool,
}

impl Record for ClusterRecord {
    const KIND: &str = "cluster";
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Rotation {
    pub from: OperatorKey,
    pub to: OperatorKey,
    pub phase: Phase,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// Until every server trusts the new key.
    Waiting,
    Signing,
    /// Every account that can be was signed and delivered.
    Finished {
        done: i64,
        total: i64,
    },
}

/// The latest confirmed move.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Moved {
    pub from: ClusterUrl,
    pub code: String,
    /// The accounts were left as they are on the old cluster.
    pub left_open: bool,
    /// How many servers the old cluster has, until all of them have confirmed every lock-out.
    pub locking_out: Option<usize>,
}

impl ClusterRecord {
    pub fn new(url: ClusterUrl, operator_jwt: String) -> Self {
        Self {
            url,
            operator_jwt,
            system_account: None,
            callout_account: None,
            signing_key: None,
            retired_keys: Vec::new(),
            rotation: None,
            moved: None,
            redeliver: false,
        }
    }

    /// Starts, redirects or cancels a rotation, so that it leads to the configured key.
    pub fn aim_at(&mut self, configured: OperatorKey) {
        let from = *self.signing_key.get_or_insert(configured);
        if from != configured {
            self.rotation = Some(Rotation { from, to: configured, phase: Phase::Waiting });
        } else if self.phase() == Some(Phase::Waiting) {
            // An earlier rotation may have been cut short by the one that is now cancelled.
            self.rotation =
                self.retired_keys.last().map(|&from| Rotation { from, to: configured, phase: Phase::Signing });
        }
    }

    /// Whether aiming at the key is a step forward. A replica that has not been updated yet never takes one, so one
    /// replica may take it alone.
    pub fn is_step_forward(&self, key: OperatorKey) -> bool {
        self.signing_key != Some(key) && !self.retired_keys.contains(&key) && self.phase() != Some(Phase::Waiting)
    }

    /// To be called once every server trusts the new key.
    pub fn begin_signing(&mut self) {
        if let Some(rotation) = self.rotation.as_mut().filter(|rotation| rotation.phase == Phase::Waiting) {
            rotation.phase = Phase::Signing;
            self.retired_keys.retain(|&key| key != rotation.to);
            self.retired_keys.push(rotation.from);
            self.signing_key = Some(rotation.to);
        }
    }

    pub fn set_phase(&mut self, phase: Phase) {
        self.rotation.iter_mut().for_each(|rotation| rotation.phase = phase);
    }

    /// Gives up locking the accounts out on the cluster that the latest move has left.
    pub fn call_off_lock_out(&mut self) {
        if let Some(moved) = &mut self.moved {
            moved.left_open |= moved.locking_out.take().is_some();
        }
    }

    /// The one that a server confirmed, or else the one that the operator JWT names.
    pub fn known_system_account(&self) -> Option<AccountKey> {
        self.system_account.or_else(|| Operator::read(&self.operator_jwt).ok()?.system_account)
    }

    pub fn phase(&self) -> Option<Phase> {
        self.rotation.map(|rotation| rotation.phase)
    }

    pub fn is_rotating(&self) -> bool {
        matches!(self.phase(), Some(Phase::Waiting | Phase::Signing))
    }

    /// Confirms one move only: it is bound to both URLs, and to the move before it.
    pub fn move_code(&self, name: &str, to: &ClusterUrl) -> String {
        let previous = self.moved.as_ref().map_or("", |moved| &moved.code);
        HEXLOWER.encode(&Sha256::digest(format!("{name} {} {to} {previous}", self.url))[..6])
    }
}

/// Which cluster the short resolver path serves. Servers have it in their configuration, so it does not follow
/// `default_cluster`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Routing {
    pub short_path: String,
}

impl Routing {
    pub const ID: &str = "resolver";
}

impl Record for Routing {
    const KIND: &str = "routing";
}
