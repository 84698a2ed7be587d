//! Signs every account of a cluster with a new operator key.
//!
//! Progress is the accounts themselves: whichever is not signed by the new key is still to do. So it resumes after a
//! crash, and each account is one compare-and-set that cannot lose a revocation made at the same time.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::sleep;

use super::{
    batch_signing::{sign_batch, warn_of_old_signature},
    controller::Controller,
};
use crate::{
    claims::OperatorKey,
    clock,
    delivery::Replicas,
    model::{Account, Action, AuditEntry, ClusterRecord, Failure, Hello, Phase, Rotation, Versioned},
};

/// Accounts that share a commit. More would keep a revocation waiting behind them.
const BATCH: usize = 256;

/// A delivery asks every server for the list of what it has loaded, which is too much to do for each batch.
const BATCHES_PER_DELIVERY: u32 = 16;

impl Controller {
    /// One step. `leftover` is how many accounts the last pass had to leave with a retired key.
    pub(super) async fn rotate(&self, leftover: &mut i64) -> Result<(), Failure> {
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
                    .await?
            }
            Phase::Signing => {
                if !self.sign_all(rotation, |_| true).await? {
                    return Ok(());
                }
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
                if self.sign_all(rotation, |key| record.retired_keys.contains(&key)).await? {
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
    async fn sign_all(&self, rotation: Rotation, chosen: impl Fn(OperatorKey) -> bool) -> Result<bool, Failure> {
        let (mut after, mut batches) = (0, 0);
        while self.may_sign(rotation) {
            let _turn = self.cluster().bulk_work.lock().await;
            let mut batch = self.services.store.not_signed_by(&self.cluster().name, rotation.to, after, BATCH).await?;
            let Some(last) = batch.last() else {
                self.deliverer.retry_soon();
                return Ok(true);
            };
            (after, batches) = (last.version, batches + 1);
            batch.retain(|account| account.value.served.issuer.is_some_and(&chosen));
            let signed = sign_batch(self.deliverer.cluster.clone(), batch, rotation.to).await?;
            let stored = join_all(signed.into_iter().map(|account| self.store_signed(account))).await;
            if batches % BATCHES_PER_DELIVERY == 0 {
                self.deliverer.retry_soon();
            }
            stored.into_iter().collect::<Result<(), _>>()?;
        }
        Ok(false)
    }

    /// An account that has changed meanwhile has a later version, and so comes again in a later batch.
    async fn store_signed(&self, Versioned { version, value: account }: Versioned<Account>) -> Result<(), Failure> {
        let (cluster, key) = (self.cluster(), account.key);
        match self.services.log.compare_and_set_account(cluster.id(key), Some(version), account, Vec::new()).await {
            Ok(is_stored) => cluster.metrics.resigned.inc_by(is_stored.into()),
            Err(error) if error.code.is_temporary() => return Err(error),
            Err(error) => warn_of_old_signature(&cluster.name, key, &error),
        }
        Ok(())
    }
}
