//! Signs every account of a cluster with a new operator key.
//!
//! Progress is the accounts themselves: whichever is not signed by the new key is still to do. So it resumes after a
//! crash, and each account is one compare-and-set that cannot lose a revocation made at the same time.

use std::{collections::HashSet, time::Duration};

use futures_util::future::try_join_all;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::debug;

use super::{
    batch_signing::{sign_batch, warn_of_old_signature},
    controller::Controller,
    unloaded::Unloaded,
};
use crate::{
    claims::{AccountKey, OperatorKey},
    clock,
    delivery::Replicas,
    model::{Action, AuditEntry, ClusterRecord, Failure, Hello, Phase, Rotation},
    protocol::Wiring,
    store::SignedAgain,
};

/// Accounts that share a commit. More would keep a revocation waiting behind them.
const BATCH: usize = 256;

/// What one step leaves to the next.
#[derive(Default)]
pub(super) struct Progress {
    /// How many accounts the last pass had to leave with a retired key.
    leftover: i64,
    unloaded: Unloaded,
    /// False while another process may have signed accounts that this one knows nothing of.
    knows_all_signed: bool,
}

impl Controller {
    /// One step.
    pub(super) async fn rotate(&self, progress: &mut Progress) -> Result<(), Failure> {
        let Progress { leftover, unloaded, knows_all_signed } = progress;
        self.end_watch(unloaded).await?;
        let (cluster, store) = (self.cluster(), &self.services.store);
        let record = cluster.settings().record.clone();
        let Some(rotation) = record.rotation else { return Ok(()) };
        let entry = |outcome| {
            let entry = AuditEntry::own(clock::now(), Action::Rotate).on(&cluster.name, None);
            Some(entry.outcome(outcome).detail(format!("from {} to {}", rotation.from, rotation.to)))
        };
        let if_unchanged = |step: fn(&mut ClusterRecord, Phase), phase| {
            move |record: &mut ClusterRecord| {
                if record.rotation == Some(rotation) {
                    step(record, phase);
                }
                Ok(())
            }
        };
        let retired = || {
            store.account_counts(&cluster.name).map(|counts| counts.signed_by(|key| record.retired_keys.contains(&key)))
        };
        match rotation.phase {
            _ if !self.may_sign(rotation) => {}
            Phase::Waiting => {
                self.update_record(entry("started"), if_unchanged(|record, _| record.begin_signing(), Phase::Signing))
                    .await?;
                *knows_all_signed = true;
            }
            Phase::Signing => {
                if !*knows_all_signed {
                    self.mark_what_was_signed(rotation.to).await?;
                    *knows_all_signed = true;
                }
                if !self.sign_all(rotation, |_| true, Some(unloaded)).await? {
                    return Ok(());
                }
                self.end_watch(unloaded).await?;
                *leftover = retired()?;
                let signed_through = store.position()?;
                while store.delivered_through(&cluster.name)? < signed_through {
                    if cluster.settings().record.rotation != Some(rotation) {
                        return Ok(());
                    }
                    sleep(Duration::from_millis(100)).await;
                }
                let counts = store.account_counts(&cluster.name)?;
                let finished =
                    Phase::Finished { done: counts.signed_by(|key| key == rotation.to), total: counts.total() };
                self.update_record(entry("delivered"), if_unchanged(ClusterRecord::set_phase, finished)).await?;
            }
            // A write that was checked before the rotation began, or made while a server still needed the old key.
            Phase::Finished { .. } if retired()? > *leftover => {
                // These are all marked, since no restart would look for them in this phase.
                let keys = record.retired_keys.clone();
                if self.sign_all(rotation, move |key| keys.contains(&key), None).await? {
                    *leftover = retired()?;
                }
            }
            Phase::Finished { .. } => *leftover = retired()?,
        }
        Ok(())
    }

    /// The servers, absent ones too, that have not been seen to trust a key.
    pub(super) fn waiting_for(&self, key: OperatorKey) -> Vec<String> {
        self.cluster().link.read(|link| link.roster.names(|member| member.trusts(key) != Some(true)))
    }

    fn may_sign(&self, rotation: Rotation) -> bool {
        let settings = self.cluster().settings();
        settings.record.rotation == Some(rotation)
            && settings.config.seed.as_ref().is_some_and(|seed| seed.public() == rotation.to)
            && self.cluster().link.read(|link| link.usable().is_ok())
            && self.waiting_for(rotation.to).is_empty()
            && self.is_signer(rotation.to)
    }

    /// The lease holder signs. While it lacks the new key, the first replica by name that has it does.
    fn is_signer(&self, key: OperatorKey) -> bool {
        let (log, has_key) =
            (&self.services.log, |other: &Hello| other.is_current() && other.report.signing_key == Some(key));
        let comes_first = |other: &Hello| has_key(other) && Some(&other.name) < log.process().replica.as_ref();
        log.leads()
            || (log.is_current()
                && !Replicas::of(self.cluster()).holder().as_ref().is_some_and(has_key)
                && !log.peers().iter().any(comes_first))
    }

    /// Says whether it got through. It stops when a server appears that does not trust the key.
    async fn sign_all(
        &self,
        rotation: Rotation,
        chosen: impl Fn(OperatorKey) -> bool + Clone + Send + Sync + 'static,
        mut unloaded: Option<&mut Unloaded>,
    ) -> Result<bool, Failure> {
        let (cluster, mut after) = (self.cluster(), 0);
        while self.may_sign(rotation) {
            if let Some(unloaded) = unloaded.as_deref_mut().filter(|it| it.wants_list(Instant::now())) {
                self.compare_with_loaded(unloaded).await?;
            }
            let _turn = cluster.bulk_work.lock().await;
            let batch = self.services.store.not_signed_by(&cluster.name, rotation.to, after, BATCH).await?;
            let Some(last) = batch.last() else {
                self.deliverer.retry_soon();
                return Ok(true);
            };
            after = last.version;
            let coverage = unloaded.as_deref().map(Unloaded::coverage);
            let is_delivered = move |account: &_| coverage.as_ref().is_some_and(|covers| covers(account));
            let signed =
                sign_batch(self.deliverer.cluster.clone(), batch, rotation.to, chosen.clone(), is_delivered).await?;
            self.store_signed(signed, unloaded.as_deref_mut()).await?;
        }
        Ok(false)
    }

    /// An account that has changed meanwhile has a later version, and so comes again in a later batch.
    async fn store_signed(&self, signed: Vec<SignedAgain>, unloaded: Option<&mut Unloaded>) -> Result<(), Failure> {
        let cluster = self.cluster();
        let unmarked = Vec::from_iter(signed.iter().filter(|it| it.is_delivered).map(|it| it.key));
        let refused = |key, error: &_| warn_of_old_signature(&cluster.name, key, error);
        cluster.metrics.resigned.inc_by(self.services.log.store_signed_again(&cluster.name, signed, refused).await?);
        if let Some(unloaded) = unloaded {
            let settled_at = cluster.lookup.settled_at(unmarked.iter().copied());
            unloaded.watch(unmarked, settled_at.unwrap_or_else(Instant::now));
        }
        Ok(())
    }

    /// Returns when every account that was stored without a mark has one, or needs none.
    async fn end_watch(&self, unloaded: &mut Unloaded) -> Result<(), Failure> {
        while let Some(time) = unloaded.settled_at() {
            sleep_until(time).await;
            self.compare_with_loaded(unloaded).await?;
        }
        Ok(())
    }

    async fn compare_with_loaded(&self, unloaded: &mut Unloaded) -> Result<(), Failure> {
        let (asked_at, loaded) = (Instant::now(), self.loaded_accounts().await);
        let to_mark = unloaded.to_mark(loaded.as_ref());
        self.services.store.mark_each_undelivered(&self.cluster().name, to_mark, clock::now()).await?;
        unloaded.note_list(loaded, asked_at);
        self.deliverer.retry_soon();
        Ok(())
    }

    /// `None` unless that is all that the servers hold. Replicas always mark, as any of them may have to deliver.
    async fn loaded_accounts(&self) -> Option<HashSet<AccountKey>> {
        let (session, servers) = self.cluster().link.read(|link| {
            let servers = link.reachable();
            let are_all = servers.len() == link.roster.members().count() && !self.services.log.is_replicated();
            (are_all && servers.iter().all(|it| it.wiring == Wiring::Url)).then_some((link.pushing()?.0, servers))
        })?;
        let lists = try_join_all(servers.iter().map(|server| session.loaded_accounts(&server.id))).await;
        let unlisted = |error: &_| debug!(%error, "without the servers' lists, a rotation marks every account");
        Some(lists.inspect_err(unlisted).ok()?.into_iter().flatten().collect())
    }

    /// An earlier process may have ended while it watched accounts.
    async fn mark_what_was_signed(&self, key: OperatorKey) -> Result<(), Failure> {
        let cluster = self.cluster();
        let may_lack_marks = cluster.link.read(|link| link.roster.members().any(|it| it.wiring != Wiring::Directory));
        if may_lack_marks && !self.services.log.is_replicated() {
            self.services.store.mark_undelivered_signed_by(&cluster.name, key, clock::now()).await?;
        }
        Ok(())
    }
}
