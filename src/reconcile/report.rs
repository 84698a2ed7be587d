//! The shape of a cluster's status in the API.

use serde::Serialize;
use utoipa::ToSchema;

use crate::{
    claims::{AccountRef, OperatorKey},
    config::Mode,
    metrics::Levels,
};

#[derive(Serialize, ToSchema)]
#[schema(as = Cluster)]
pub struct ClusterStatus {
    pub name: String,
    pub mode: Mode,
    /// It gets the requests that name no cluster.
    pub default: bool,
    /// Where accounts are delivered. During a pending move it is still the old URL.
    pub url: String,
    pub writable: bool,
    /// Why it is not writable.
    pub reason: Option<String>,
    pub state: ClusterState,
    #[schema(value_type = Option<String>)]
    pub signing_key: Option<OperatorKey>,
    #[schema(value_type = Option<String>)]
    pub system_account: Option<AccountRef>,
    /// In every state, the system account included.
    pub accounts: i64,
    pub undelivered_accounts: i64,
    /// The present servers.
    pub servers: Vec<ServerStatus>,
    pub absent: Vec<String>,
    pub rotation: Option<RotationStatus>,
    #[serde(rename = "move")]
    pub pending_move: Option<MoveStatus>,
    /// Null if the cluster has no auth callout.
    pub callout: Option<CalloutStatus>,
    /// Null for a single node.
    pub replication: Option<ReplicationStatus>,
    pub warnings: Vec<String>,
    /// Why the latest reload of the configuration was rejected.
    pub reload_error: Option<String>,
    #[serde(skip)]
    pub levels: Levels,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ClusterState {
    Ready,
    Unavailable,
    RotationWaiting,
    Rotating,
    MovePending,
    RemovalBlocked,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Server)]
pub struct ServerStatus {
    pub id: String,
    pub name: String,
    pub version: Option<String>,
    /// It has been seen to ask this claimward for an account or, in config mode, about a login.
    pub wired: bool,
    /// About the configured key. False while that is not known, or without one.
    pub trusts_signing_key: bool,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Rotation)]
pub struct RotationStatus {
    #[schema(value_type = String)]
    pub from: OperatorKey,
    #[schema(value_type = String)]
    pub to: OperatorKey,
    pub done: i64,
    pub total: i64,
    /// The servers that have yet to trust the new key.
    pub waiting_for: Vec<String>,
    pub old_key_removable: bool,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Move)]
pub struct MoveStatus {
    pub from: String,
    pub to: String,
    pub evidence: Evidence,
    pub code: String,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Callout)]
pub struct CalloutStatus {
    /// In config mode it is null until the servers have told it.
    #[schema(value_type = Option<String>)]
    pub account: Option<AccountRef>,
    pub connected: bool,
    /// Why the callout account cannot work or is unsafe. While there is any, every login is denied.
    pub problems: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Evidence {
    SameCluster,
    DifferentCluster,
    Unknown,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Replication)]
pub struct ReplicationStatus {
    /// The replica that answers.
    pub replica: String,
    /// The replica that pushes. Null while none has the lease.
    pub lease_holder: Option<String>,
    /// The size of the log's stream, and its limit.
    pub bytes: u64,
    pub max_bytes: u64,
    pub replicas: Vec<ReplicaStatus>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Replica)]
pub struct ReplicaStatus {
    pub name: String,
    pub in_touch: bool,
    pub caught_up: bool,
    /// How many entries of the log it lacked at its last word. Null if it has not been heard.
    pub lag: Option<i64>,
    pub problem: Option<String>,
}
