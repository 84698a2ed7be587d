//! A cluster's status, for the API, the readiness check and the metrics.

use serde::Serialize;
use tokio::time::Instant;
use utoipa::ToSchema;

use super::{Reconciler, Steward, moves::Evidence, replicas::ReplicationStatus};
use crate::{
    claims::{AccountKey, OperatorKey, UnixTime},
    clock,
    delivery::Settings,
    metrics::Levels,
    model::{ClusterRecord, Code, Failure, Phase, State, rfc3339},
    store::Census,
};

/// How long before an expiry status warns of it.
const EXPIRY_NOTICE: UnixTime = 14 * 24 * 3600;

#[derive(Serialize, ToSchema)]
#[schema(as = Cluster)]
pub struct ClusterStatus {
    pub name: String,
    /// Where accounts are delivered. During a pending move it is still the old URL.
    pub url: String,
    pub writable: bool,
    /// Why it is not writable.
    pub reason: Option<String>,
    pub state: ClusterState,
    #[schema(value_type = Option<String>)]
    pub signing_key: Option<OperatorKey>,
    #[schema(value_type = Option<String>)]
    pub system_account: Option<AccountKey>,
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
    /// It has been seen to ask this claimward for an account.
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
    #[schema(value_type = String)]
    pub account: AccountKey,
    pub connected: bool,
    /// Why the callout account cannot work or is unsafe. While there is any, every login is denied.
    pub problems: Vec<String>,
}

impl Reconciler {
    /// Why the cluster cannot take writes, if it cannot.
    pub fn writable(&self, name: &str) -> Result<(), Failure> {
        let steward = self.steward(name)?;
        steward.replicas_writable()?;
        steward.cluster().link.read(|link| link.writable().and_then(|()| link.hears_nsc()))?;
        self.parts.store.fault().map_or(Ok(()), |fault| Err(fault.into()))
    }

    pub fn cluster_names(&self) -> Vec<String> {
        self.parts.clusters.names()
    }

    pub async fn status(&self, name: &str) -> Result<ClusterStatus, Failure> {
        let (store, now) = (&self.parts.store, clock::now());
        let steward = match self.steward(name) {
            Err(failure) if failure.code == Code::RemovalBlocked => None,
            steward => Some(steward?),
        };
        store.settle().await?;
        let (backlog, expiring) = (store.backlog(name).await?, store.expiring(name, now + EXPIRY_NOTICE).await?);
        // The record first: if it says that a rotation has finished, the census is from after that.
        let record = store
            .record::<ClusterRecord>(name)?
            .ok_or_else(|| Failure::new(Code::StoreUnavailable, "the cluster's record is gone"))?
            .value;
        let (census, writable) = (store.census(name)?, self.writable(name));
        let mut status = ClusterStatus {
            name: name.to_owned(),
            url: record.url.to_string(),
            writable: writable.is_ok(),
            levels: Levels {
                accounts: State::ALL.map(|state| (state, census.in_state(state))).into(),
                undelivered: backlog.accounts,
                oldest_undelivered_seconds: backlog.oldest.map_or(0, |since| (now - since).max(0)),
                writable: writable.is_ok(),
                expiring,
                ..Levels::default()
            },
            reason: writable.err().map(|failure| failure.detail),
            state: ClusterState::RemovalBlocked,
            signing_key: record.signing_key,
            system_account: record.known_system_account(),
            accounts: census.total(),
            undelivered_accounts: backlog.accounts,
            servers: Vec::new(),
            absent: Vec::new(),
            rotation: None,
            pending_move: None,
            callout: None,
            replication: None,
            warnings: self.parts.keeper.problem().map(|problem| problem.detail).into_iter().collect(),
            reload_error: self.reload_error.lock().clone(),
        };
        if let Some(steward) = steward {
            let settings = steward.cluster().settings();
            steward.describe_servers(&mut status, &settings);
            steward.describe_changes(&mut status, &settings, &record, &census);
            steward.describe_callout(&mut status, &settings);
            steward.describe_replicas(&mut status);
            steward.warn(&mut status, &settings, &census, now);
        }
        Ok(status)
    }
}

impl Steward {
    fn describe_servers(&self, status: &mut ClusterStatus, settings: &Settings) {
        let key = settings.config.seed.as_ref().map(|seed| seed.public());
        self.cluster().link.read(|link| {
            let now = Instant::now();
            let server = |member: &crate::nats::Member| ServerStatus {
                id: member.id.clone(),
                name: member.name.clone(),
                version: member.facts.as_ref().map(|facts| facts.version.clone()),
                wired: member.inspected && member.is_wired(),
                trusts_signing_key: key.and_then(|key| member.trusts(key)) == Some(true),
            };
            (status.servers, status.absent) = (link.roster.present(now).map(server).collect(), link.roster.absent(now));
        });
        status.servers.sort_by(|a, b| a.name.cmp(&b.name));
        (status.levels.present_servers, status.levels.absent_servers) =
            (status.servers.len() as i64, status.absent.len() as i64);
    }

    fn describe_changes(
        &self,
        status: &mut ClusterStatus,
        settings: &Settings,
        record: &ClusterRecord,
        census: &Census,
    ) {
        status.rotation = record.rotation.map(|rotation| {
            let (done, total, finished) = match rotation.phase {
                Phase::Finished { done, total } => (done, total, true),
                _ => (census.signed_by(|key| key == rotation.to), census.total(), false),
            };
            let mut waiting_for = if finished { Vec::new() } else { self.waiting_for(rotation.to) };
            waiting_for.sort();
            // A replica that has not been updated still signs with it.
            let old_key_removable =
                finished && census.signed_by(|key| key == rotation.from) == 0 && self.cluster().replicas_agree();
            status.levels.rotation_remaining =
                if finished { census.signed_by(|key| key == rotation.from) } else { total - done };
            status.levels.rotation_waiting = !waiting_for.is_empty();
            RotationStatus { from: rotation.from, to: rotation.to, done, total, waiting_for, old_key_removable }
        });
        let to = &settings.config.url;
        status.pending_move = (*to != record.url).then(|| MoveStatus {
            from: record.url.to_string(),
            to: to.to_string(),
            evidence: self
                .evidence
                .lock()
                .as_ref()
                .filter(|(url, _)| url == to)
                .map_or(Evidence::Unknown, |(_, evidence)| *evidence),
            code: record.move_code(&status.name, to),
        });
        status.levels.move_pending = status.pending_move.is_some();
        status.state = match record.phase() {
            _ if status.pending_move.is_some() => ClusterState::MovePending,
            _ if !status.writable => ClusterState::Unavailable,
            _ if status.levels.rotation_waiting => ClusterState::RotationWaiting,
            Some(Phase::Waiting | Phase::Signing) => ClusterState::Rotating,
            Some(Phase::Finished { .. }) | None => ClusterState::Ready,
        };
    }

    fn describe_callout(&self, status: &mut ClusterStatus, settings: &Settings) {
        let Some(callout) = &settings.config.callout else { return };
        let (responder, problems) = (self.cluster().link.read(|link| link.responder.clone()), self.callout_problems());
        status.levels.callout_ready = Some(responder.is_ok() && problems.is_empty());
        status.warnings.extend(problems.clone());
        status
            .warnings
            .extend(responder.clone().err().map(|reason| format!("the callout is not being answered: {reason}")));
        status.callout = Some(CalloutStatus { account: callout.account(), connected: responder.is_ok(), problems });
    }

    fn warn(&self, status: &mut ClusterStatus, settings: &Settings, census: &Census, now: UnixTime) {
        let (operator, warnings, levels) = (&settings.config.operator, &mut status.warnings, &mut status.levels);
        warnings.extend(self.preload_errors.lock().clone());
        levels.operator_expires_at = operator.expires_at();
        if let Some(time) = operator.expires_at().filter(|&time| time <= now + EXPIRY_NOTICE) {
            let verb = if time <= now { "expired" } else { "expires" };
            warnings.push(format!(
                "the operator JWT {verb} at {}; no server starts with an expired one",
                rfc3339(time).unwrap_or_default()
            ));
        }
        if levels.expiring > 0 {
            warnings.push(format!("{} account JWTs have expired, or expire within 14 days", levels.expiring));
        }
        levels.untrusted = census.signed_by(|key| !operator.trusts(key));
        if levels.untrusted > 0 {
            warnings.push(format!(
                "{} accounts are signed by a key that is no longer trusted; push them again, or rotate",
                levels.untrusted
            ));
        }
        match (&status.rotation, settings.record.is_rotating()) {
            (Some(rotation), false) if levels.rotation_remaining > 0 => warnings.push(format!(
                "{} accounts are still signed by {}; the log names those that could not be signed again",
                levels.rotation_remaining, rotation.from
            )),
            (Some(rotation), false) if rotation.old_key_removable && operator.trusts(rotation.from) => warnings.push(format!(
                "{} can be taken out of the operator JWT; first replace every JWT in the servers' resolver_preload with the served one",
                rotation.from
            )),
            _ => {}
        }
        if let Some(moved) = settings.record.moved.as_ref().filter(|moved| moved.locking_out.is_some()) {
            let cause = self.lock_out_error.lock().clone().unwrap_or_else(|| "it is under way".into());
            warnings.push(format!("the accounts are not all locked out on {} yet: {cause}", moved.from));
        }
    }
}
