//! A changed URL takes effect only when an administrator confirms it, since it may lead to another cluster.

use std::time::Duration;

use serde::Deserialize;
use tokio::time::{Instant, sleep, timeout};
use tracing::debug;
use utoipa::ToSchema;

use super::{
    Reconciler,
    controller::Controller,
    report::{ClusterStatus, Evidence},
};
use crate::{
    accounts::Write,
    delivery::{Replicas, Settings},
    model::{ClusterRecord, Code, Failure, Moved, Receipt, Versioned},
    nats::{NatsError, Session},
    protocol::Wiring,
};

const POLL: Duration = Duration::from_millis(100);
const COMPARE_EVERY: Duration = Duration::from_secs(2);

/// What becomes of the accounts on the cluster that is left.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum OldCluster {
    LockOut,
    Leave,
}

impl Reconciler {
    /// Succeeds when the new cluster has every account, and the old one has locked them out if it is to.
    pub async fn confirm_move(
        &self,
        write: &Write,
        name: &str,
        code: &str,
        old: OldCluster,
    ) -> Result<ClusterStatus, Failure> {
        let controller = self.controller_for(write, name)?;
        let settings = controller.cluster().settings();
        let (record, to) = (&settings.record, &settings.config.url);
        let is_repeat = *to == record.url && record.moved.as_ref().is_some_and(|moved| moved.code == code);
        if is_repeat {
            write.describe(format!("to {to}, repeated with {old:?}"));
            if old == OldCluster::Leave {
                // The way out when the old cluster has gone before it confirmed.
                let call_off = |record: &mut ClusterRecord| {
                    record.call_off_lock_out();
                    Ok(())
                };
                controller.update_record(Some(write.entry()), call_off).await?;
            } else if record.moved.as_ref().is_some_and(|moved| moved.left_open) {
                return Err(Failure::new(
                    Code::CannotLockOut,
                    "this move was confirmed with \"leave\", and the old cluster is no longer tracked",
                ));
            }
        } else {
            write.describe(format!("from {} to {to}, with {old:?}", record.url));
            let check = |record: &ClusterRecord| match *to != record.url && code == record.move_code(name, to) {
                true => Ok(()),
                false => Err(Failure::new(
                    Code::WrongCode,
                    "no pending move has this code; read the cluster's status, and check its URLs",
                )),
            };
            check(record)?;
            if record.moved.as_ref().is_some_and(|moved| moved.locking_out.is_some()) {
                let detail = "the last move is still locking accounts out; wait, or put its URL back and repeat it with \"leave\"";
                return Err(Failure::new(Code::CannotLockOut, detail));
            }
            let locking_out =
                if old == OldCluster::LockOut { Some(controller.check_lock_out(&settings).await?) } else { None };
            let switch = |record: &mut ClusterRecord| {
                check(record)?;
                let from = std::mem::replace(&mut record.url, to.clone());
                record.moved =
                    Some(Moved { from, code: code.to_owned(), left_open: locking_out.is_none(), locking_out });
                record.redeliver = true;
                Ok(())
            };
            controller.update_record(Some(write.entry()), switch).await?;
        }
        let stored = Receipt { cluster: Some(name.to_owned()), stored: true, ..Receipt::default() };
        controller.await_move().await.map_err(|failure| failure.with_receipt(stored))?;
        self.status(name).await
    }
}

impl Controller {
    pub(super) async fn keep_comparing_urls(&self) {
        let mut changes = self.cluster().settings_changes();
        loop {
            let settings = changes.borrow_and_update().clone();
            if settings.config.url == settings.record.url {
                *self.evidence.lock() = None;
                // The sender lives as long as `self`.
                changes.changed().await.ok();
                continue;
            }
            let evidence = self.compare_urls(&settings).await;
            *self.evidence.lock() = Some((settings.config.url.clone(), evidence));
            sleep(if evidence == Evidence::Unknown { COMPARE_EVERY / 4 } else { COMPARE_EVERY }).await;
        }
    }

    /// Clusters have no lasting identity, so the old one is asked whether it reaches the servers at the new URL.
    /// Those see only a login.
    async fn compare_urls(&self, settings: &Settings) -> Evidence {
        let (link, Ok(endpoint)) = (&self.cluster().link, settings.endpoint()) else { return Evidence::Unknown };
        let ask = |server: &str| {
            let (server, endpoint) = (server.to_owned(), &endpoint);
            async move {
                let id = Session::connect(&server, endpoint).await?.server().server_id;
                if link.read(|link| link.roster.knows(&id)) {
                    return Ok(true);
                }
                link.read(|link| link.usable().cloned()).map_err(|_| NatsError::Closed)?.reaches(&id).await
            }
        };
        let asked = settings.config.url.servers().map(|server| timeout(settings.config.deadline / 2, ask(server)));
        let answers = futures_util::future::join_all(asked)
            .await
            .into_iter()
            .map(|answer| answer.unwrap_or(Err(NatsError::Timeout)));
        let answers: Vec<bool> = answers
            .filter_map(|answer| answer.inspect_err(|error| debug!(%error, "no evidence on a move")).ok())
            .collect();
        match (answers.contains(&true), answers.contains(&false)) {
            (true, false) => Evidence::SameCluster,
            (false, true) => Evidence::DifferentCluster,
            _ => Evidence::Unknown,
        }
    }

    /// How many servers will have to confirm the lock-outs.
    async fn check_lock_out(&self, settings: &Settings) -> Result<usize, Failure> {
        let cluster = self.cluster();
        let cannot =
            |reason: &str| Err(Failure::new(Code::CannotLockOut, format!("{reason}; mend that, or choose \"leave\"")));
        settings.config.operator()?;
        cluster.link.wait(Instant::now() + settings.config.deadline / 2, |link| link.writable().ok()).await;
        let evidence = self.compare_urls(settings).await;
        if evidence == Evidence::SameCluster {
            return Err(Failure::new(
                Code::SameCluster,
                "both URLs lead to one cluster, so a lock-out would shut out every tenant; choose \"leave\"",
            ));
        }
        let (writable, absent, servers) =
            cluster.link.read(|link| (link.writable(), link.roster.absent(Instant::now()), link.reachable()));
        if let Err(failure) = writable {
            return cannot(&format!("the old cluster cannot confirm a lock-out: {failure}"));
        }
        if !absent.is_empty() {
            return cannot(&format!("these servers of the old cluster are absent: {}", absent.join(", ")));
        }
        if servers.iter().any(|server| server.wiring == Wiring::Url) {
            return cannot(
                "the old cluster's URL resolver points here, so it would go on loading the accounts unlocked",
            );
        }
        if evidence == Evidence::Unknown {
            return cannot("the new URL cannot be reached, so it may lead to the same cluster");
        }
        if settings.config.seed.is_none() {
            return Err(Failure::new(
                Code::NoSigningKey,
                "a lock-out has to be signed, and the cluster has no operator seed",
            ));
        }
        Ok(servers.len())
    }

    async fn await_move(&self) -> Result<(), Failure> {
        let (cluster, store) = (self.cluster(), &self.services.store);
        let deadline = cluster.deadline();
        loop {
            let stored = store.record::<ClusterRecord>(&cluster.name)?;
            let Versioned { version, value: record } =
                stored.ok_or_else(|| Failure::new(Code::StoreUnavailable, "the cluster's record is gone"))?;
            let failure = if let Err(failure) = cluster.link.read(|link| link.writable()) {
                failure
            } else if record.redeliver || Replicas::of(cluster).delivered_through()? < version {
                Failure::new(Code::Undelivered, "the new cluster has not confirmed every account yet")
            } else if record.moved.is_some_and(|moved| moved.locking_out.is_some()) {
                let cause = self.lock_out_error.lock().clone().unwrap_or_else(|| "it is under way".into());
                Failure::new(
                    Code::Undelivered,
                    format!("the old cluster has not confirmed every lock-out yet ({cause})"),
                )
            } else {
                return Ok(());
            };
            if Instant::now() + POLL >= deadline {
                return Err(failure);
            }
            sleep(POLL).await;
        }
    }
}
