//! A cluster's status, for the API, the readiness check and the metrics.

use tokio::time::Instant;

use super::{
    Reconciler,
    controller::Controller,
    report::{
        CalloutStatus, ClusterState, ClusterStatus, Evidence, MoveStatus, ReplicaStatus, ReplicationStatus,
        RotationStatus, ServerStatus,
    },
};
use crate::{
    accounts::Write,
    claims::{
        UnixTime,
        text::{quote, scrub},
    },
    clock,
    config::Mode,
    delivery::{ConfigMode, Replicas, Settings},
    metrics::{Levels, ReplicaLevels},
    model::{ClusterRecord, Code, Failure, Hello, Phase, State, rfc3339},
    store::AccountCounts,
};

/// How long before an expiry status warns of it.
const EXPIRY_NOTICE: UnixTime = 14 * 24 * 3600;

impl Reconciler {
    /// Why the cluster cannot take writes, if it cannot.
    pub fn writable(&self, name: &str) -> Result<(), Failure> {
        let controller = self.controller(name)?;
        let (cluster, replicas) = (controller.cluster(), Replicas::of(controller.cluster()));
        self.services.store.fault().map_or(Ok(()), Err)?;
        replicas.writable()?;
        cluster.link.read(|link| link.writable())?;
        replicas.has_pusher()?;
        // Servers with a directory answer nsc's pulls themselves.
        let needs_packs = cluster.has_operator() && !cluster.link.read(|link| link.has_directories());
        if needs_packs && !cluster.listening.borrow().for_packs {
            return Err(Failure::new(Code::ClusterUnavailable, "the servers do not pass on nsc's requests yet"));
        }
        Ok(())
    }

    /// Takes an absent server off the roster. One that answers again is back on it.
    pub async fn forget_server(&self, write: &Write, name: &str, server: &str) -> Result<ClusterStatus, Failure> {
        let controller = self.controller_for(write, name)?;
        write.describe(quote(server));
        controller.deliverer.forget_server(server).await?;
        // So that the answer no longer lists it.
        self.services.log.catch_up().await?;
        Replicas::of(controller.cluster()).await_roster(controller.cluster().deadline()).await?;
        self.status(name).await
    }

    pub fn cluster_names(&self) -> Vec<String> {
        self.services.clusters.names()
    }

    pub async fn status(&self, name: &str) -> Result<ClusterStatus, Failure> {
        self.services.store.flush_lazy_writes().await?;
        self.stored_status(name).await
    }

    /// For a scrape, which neither causes a commit nor waits for one. It may lack the latest confirmations.
    pub async fn levels(&self, name: &str) -> Result<Levels, Failure> {
        Ok(self.stored_status(name).await?.levels)
    }

    async fn stored_status(&self, name: &str) -> Result<ClusterStatus, Failure> {
        let (store, now) = (&self.services.store, clock::now());
        let controller = match self.controller(name) {
            Err(failure) if failure.code == Code::RemovalBlocked => None,
            controller => Some(controller?),
        };
        let (backlog, expiring) = (store.backlog(name).await?, store.expiring(name, now + EXPIRY_NOTICE).await?);
        // The record first: if it says that a rotation has finished, the counts are from after that.
        let record = store
            .record::<ClusterRecord>(name)?
            .ok_or_else(|| Failure::new(Code::StoreUnavailable, "the cluster's record is gone"))?
            .value;
        let (counts, writable) = (store.account_counts(name)?, self.writable(name));
        let mut status = ClusterStatus {
            name: name.to_owned(),
            mode: if record.operator_jwt.is_empty() { Mode::Config } else { Mode::Operator },
            default: self.services.clusters.get(None).is_ok_and(|default| default.cluster.name == name),
            url: record.url.to_string(),
            writable: writable.is_ok(),
            levels: Levels {
                accounts: State::ALL.map(|state| (state, counts.in_state(state))).into(),
                undelivered: backlog.accounts,
                oldest_undelivered_seconds: backlog.oldest.map_or(0, |since| (now - since).max(0)),
                writable: writable.is_ok(),
                expiring,
                ..Levels::default()
            },
            reason: writable.err().map(|failure| failure.detail),
            state: ClusterState::RemovalBlocked,
            signing_key: record.signing_key,
            system_account: record.known_system_account().map(Into::into),
            accounts: counts.total(),
            undelivered_accounts: backlog.accounts,
            servers: Vec::new(),
            absent: Vec::new(),
            rotation: None,
            pending_move: None,
            callout: None,
            replication: None,
            warnings: self.services.master_keys.problem().map(|problem| problem.detail).into_iter().collect(),
            reload_error: self.reload_error.lock().clone(),
        };
        if let Some(controller) = controller {
            let settings = controller.cluster().settings();
            if let Ok(signing) = controller.cluster().signing(&settings) {
                status.levels.nearly_full = store.at_least_of_size(name, signing.nearly_full_from()).await?;
            }
            status.levels.bans = self.services.logins.bans.count_in_force(now)? as i64;
            controller.describe_servers(&mut status, &settings);
            controller.describe_changes(&mut status, &settings, &record, &counts);
            controller.describe_callout(&mut status, &settings);
            controller.describe_replicas(&mut status);
            controller.describe_store(&mut status);
            controller.warn(&mut status, &settings, &counts, now);
        }
        Ok(status)
    }
}

impl Controller {
    fn describe_servers(&self, status: &mut ClusterStatus, settings: &Settings) {
        let key = settings.config.seed.as_ref().map(|seed| seed.public());
        self.cluster().link.read(|link| {
            let now = Instant::now();
            let server = |member: &crate::protocol::Member| ServerStatus {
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
        counts: &AccountCounts,
    ) {
        status.rotation = record.rotation.map(|rotation| {
            let (done, total, finished) = match rotation.phase {
                Phase::Finished { done, total } => (done, total, true),
                _ => (counts.signed_by(|key| key == rotation.to), counts.total(), false),
            };
            let mut waiting_for = if finished { Vec::new() } else { self.waiting_for(rotation.to) };
            waiting_for.sort();
            // A replica that has not been updated still signs with it.
            let old_key_removable =
                finished && counts.signed_by(|key| key == rotation.from) == 0 && Replicas::of(self.cluster()).agree();
            status.levels.rotation_remaining =
                if finished { counts.signed_by(|key| key == rotation.from) } else { total - done };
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

    fn describe_store(&self, status: &mut ClusterStatus) {
        let (freshness, adopted) = (self.cluster().lookup.freshness.state(), self.deliverer.adopter.adopted());
        let (damaged, warnings) = (self.services.store.damaged(), &mut status.warnings);
        if freshness.is_restored {
            warnings.push(
                "the store is a restored one; servers load no tenant until any move is confirmed and they have all been compared with it".into(),
            );
        } else if !freshness.is_proven {
            warnings.push("this replica has not shown that it is current, so its server admits no user of an account that it loads".into());
        }
        if adopted.unknown_accounts + adopted.unadopted > 0 && self.services.store.was_empty() {
            warnings.push(format!(
                "claimward started with an empty data folder beside servers that hold accounts, and adopted {}; seeds, logins and \
                 whatever no server shows are missing. If the folder was lost, run `claimward restore`",
                adopted.unknown_accounts
            ));
        }
        if adopted.with_denials > 0 {
            warnings.push(format!(
                "the store was behind the servers, and took over revocations or a lock-out of {} accounts; repeat what else was \
                 denied since the backup",
                adopted.with_denials
            ));
        }
        warnings.extend(adopted.locked_out.iter().map(|key| {
            format!(
                "account {key} was found locked out, which can hide revocations and changes; repeat those before you resume it"
            )
        }));
        status.levels.damaged = damaged.len() as i64;
        warnings.extend(
            damaged.iter().map(|record| format!("{record} is damaged, and is not used; run `claimward restore`")),
        );
    }

    fn describe_callout(&self, status: &mut ClusterStatus, settings: &Settings) {
        let Some(callout) = &settings.config.callout else { return };
        let (responder, problems) = (self.cluster().responder.borrow().state.clone(), self.callout_problems());
        status.levels.callout_ready = Some(responder.is_ok() && problems.is_empty());
        status.warnings.extend(problems.clone());
        status
            .warnings
            .extend(responder.clone().err().map(|reason| format!("the callout is not being answered: {reason}")));
        let mut account = callout.account().map(Into::into);
        if let Some(servers) = ConfigMode::of(self.cluster()) {
            let own = servers.own_accounts();
            (account, status.system_account) = (own.map(|own| own.callout), own.map(|own| own.system));
        }
        status.callout = Some(CalloutStatus { account, connected: responder.is_ok(), problems });
    }

    fn describe_replicas(&self, status: &mut ClusterStatus) {
        let (cluster, Some(replica)) = (self.cluster(), self.services.log.replica()) else { return };
        let in_touch: Vec<String> = replica.peers.in_touch().into_iter().map(|peer| peer.name).collect();
        let describe = |hello: Hello| {
            let in_touch = hello.name == replica.peers.name || in_touch.contains(&hello.name);
            ReplicaStatus {
                in_touch,
                caught_up: in_touch && hello.is_current(),
                lag: Some(replica.peers.lag_of(&hello.place)),
                problem: hello.problem.as_deref().map(scrub),
                name: hello.name,
            }
        };
        let known: Vec<Hello> = replica.peers.table.borrow().all().map(|peer| peer.hello.clone()).collect();
        let mut replicas: Vec<_> = known.into_iter().chain([replica.peers.hello()]).map(describe).collect();
        let servers: Vec<_> = cluster.link.read(|link| link.roster.members().cloned().collect());
        let to_restart = cluster.server_to_restart.lock().clone();
        for server in &servers {
            if replicas.iter().all(|known| known.name != server.replica()) {
                replicas.push(ReplicaStatus {
                    name: server.replica().into(),
                    in_touch: false,
                    caught_up: false,
                    lag: None,
                    problem: None,
                });
            }
            if to_restart.as_ref() == Some(&server.id) {
                status.warnings.push(format!("{} started before its replica had every account; restart it, or its copy of their streams stays dead", server.name));
            }
            if server.facts.as_ref().is_some_and(|facts| facts.jetstream && !facts.syncs_always) {
                status.warnings.push(format!(
                    "{} lacks `sync_interval: always`, so a power failure can lose writes of the log",
                    server.name
                ));
            }
        }
        replicas.sort_by(|a, b| a.name.cmp(&b.name));
        if cluster.has_operator() && cluster.settings().config.seed.is_none() {
            status.warnings.push(
                "there is no operator seed, so after a cold start each server needs a second start for its streams"
                    .into(),
            );
        }
        let ours = cluster.settings().configuration();
        for peer in replica.peers.in_touch().iter().filter(|peer| peer.report.configuration != ours) {
            status.warnings.push(format!(
                "replica {} is configured with another operator JWT, signing key, callout account or log",
                peer.name
            ));
        }
        let (bytes, max_bytes) = replica.progress.usage();
        let lease_holder = cluster.link.read(|link| link.lease().holder.clone()?.replica);
        status.levels.replication = Some(ReplicaLevels {
            replicas: replicas.iter().map(|replica| (replica.name.clone(), replica.in_touch, replica.lag)).collect(),
            bytes: bytes as i64,
            max_bytes: max_bytes as i64,
            copies: cluster.settings().config.replication.as_ref().map_or(0, |own| own.replicas),
            restart_needed: servers.iter().any(|server| to_restart.as_ref() == Some(&server.id)),
        });
        status.replication =
            Some(ReplicationStatus { replica: replica.peers.name.clone(), lease_holder, bytes, max_bytes, replicas });
    }

    fn warn(&self, status: &mut ClusterStatus, settings: &Settings, counts: &AccountCounts, now: UnixTime) {
        let Some(operator) = &settings.config.operator else { return };
        let (warnings, levels) = (&mut status.warnings, &mut status.levels);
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
        if levels.nearly_full > 0 {
            warnings.push(format!(
                "{} account JWTs are 70% full or more; rotate their signing keys, so that revocations can be dropped",
                levels.nearly_full
            ));
        }
        levels.untrusted = counts.signed_by(|key| !operator.trusts(key));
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
