//! Signs every account of a cluster with a new operator key.
//!
//! Progress is the accounts themselves: whichever is not signed by the new key is still to do. So it resumes after a
//! crash, and each account is one compare-and-set that cannot lose a revocation made at the same time.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::sleep;
use tracing::warn;

use super::controller::Controller;
use crate::{
    claims::{AccountKey, OperatorKey},
    clock,
    delivery::Replicas,
    model::{Action, AuditEntry, ClusterRecord, Code, Failure, Hello, Phase, Rotation},
};

/// Accounts that share a commit. Few, so that a revocation never waits long behind them.
const BATCH: u32 = 64;

/// A delivery asks every server for the list of what it has loaded, which is too much to do for each batch.
const BATCHES_PER_DELIVERY: u32 = 8;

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
    async fn sign_all(&self, rotation: Rotation, chosen: impl Fn(OperatorKey) -> bool + Copy) -> Result<bool, Failure> {
        let (mut after, mut batches) = (0, 0);
        while self.may_sign(rotation) {
            let batch =
                self.services.store.not_signed_by(&self.cluster().name, Some(rotation.to), after, BATCH).await?;
            let Some(last) = batch.last() else {
                self.deliverer.retry_soon();
                return Ok(true);
            };
            (after, batches) = (last.version, batches + 1);
            let signed = join_all(batch.iter().map(|account| self.sign(account.value, rotation.to, chosen))).await;
            if batches % BATCHES_PER_DELIVERY == 0 {
                self.deliverer.retry_soon();
            }
            signed.into_iter().collect::<Result<(), _>>()?;
        }
        Ok(false)
    }

    async fn sign(
        &self,
        key: AccountKey,
        to: OperatorKey,
        chosen: impl Fn(OperatorKey) -> bool,
    ) -> Result<(), Failure> {
        let cluster = self.cluster();
        let signed = self.services.log.update_account(cluster.id(key), None, |stored| {
            let mut account =
                stored.ok_or_else(|| Failure::new(Code::StoreUnavailable, format!("the record of {key} is gone")))?;
            let settings = cluster.settings();
            let signing = cluster.signing(&settings)?;
            if signing.seed.as_ref().is_none_or(|seed| seed.public() != to) {
                return Err(Failure::new(Code::SigningKeyUntrusted, "the signing key has changed meanwhile"));
            }
            if account.served.issuer.is_some_and(|issuer| issuer != to && chosen(issuer)) {
                account.sign_again(&signing)?;
            }
            Ok(account)
        });
        match signed.await {
            Ok(updated) => cluster.metrics.resigned.inc_by(u64::from(updated.account.generation != updated.replaced)),
            Err(error) if error.code.is_temporary() && !self.services.store.is_damaged(&cluster.name, key) => {
                return Err(error);
            }
            Err(error) => {
                warn!(cluster = cluster.name, account = %key, %error, "an account could not be signed with the new key, and keeps its old signature")
            }
        }
        Ok(())
    }
}
