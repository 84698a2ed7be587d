//! Brings the accounts and the servers in line with a share's record: removes every other half of its name, delivers
//! the accounts, and has each server report the import.

use std::{sync::Arc, time::Duration};

use futures_util::future::{join_all, try_join_all};
use tokio::time::{Instant, sleep, timeout_at};
use tracing::warn;

use super::{
    claiming::GRACE,
    commit::Committer,
    confirm::{Confirmer, also},
    operation::Operation,
};
use crate::{
    claims::AccountKey,
    clock,
    delivery::{Cluster, Clusters},
    log::Log,
    model::{
        Account, Action, AuditEntry, AuthPolicy, AuthRecord, Code, Failure, Outcome, Receipt, Share, SizeLimit,
        Versioned,
    },
    nats::NatsError,
    store::Store,
};

const ASK_AGAIN_AFTER: Duration = Duration::from_millis(100);
const RETRY_EVERY: Duration = Duration::from_secs(2);
const PAGE: u32 = 64;

pub(super) const CANNOT_REPORT: &str =
    "the importer has a revocation past the year 9999, so servers cannot report on its imports; lift that one";

pub(super) struct ShareSettler {
    pub store: Store,
    pub log: Log,
    pub clusters: Arc<Clusters>,
    pub committer: Arc<Committer>,
    pub confirmer: Arc<Confirmer>,
}

impl ShareSettler {
    /// The receipt is the importer's, if the share exists.
    pub async fn settle(&self, name: &str) -> Result<Receipt, Failure> {
        let mut receipt = Receipt { stored: true, delivered: true, ..Receipt::default() };
        let Some(Versioned { version, value: record }) = self.record(name)? else { return Ok(receipt) };
        let stored = |failure: Failure| match failure.receipt {
            Some(_) => failure,
            None => failure.with_receipt(Receipt { stored: true, ..Receipt::default() }),
        };
        let mut accounts = Vec::new();
        for (cluster, account) in &record.ending | &record.policy.iter().flat_map(Share::accounts).collect() {
            let key = account.key().ok_or_else(Failure::needs_operator)?;
            accounts.extend(self.drop_other_half(name, &cluster, key).await.map_err(stored)?);
        }
        // A server that has the importer first refuses its import, and has to be given it again.
        let is_importer = |account: &Account| record.policy.as_ref().is_some_and(|share| share.terms.to == account.key);
        let (last, first): (Vec<_>, Vec<_>) = accounts.into_iter().partition(is_importer);
        for step in [first, last] {
            for delivered in join_all(step.iter().map(|account| self.deliver(account))).await {
                let earlier = std::mem::replace(&mut receipt, delivered?);
                receipt.warnings.extend(earlier.warnings);
            }
        }
        if let Some(share) = &record.policy {
            let reported = self.await_import(share, &receipt, record.ending.is_empty()).await;
            receipt = also(receipt, reported)?;
        }
        if !record.ending.is_empty() {
            // On a conflict, the write that changed the record settles it.
            let settled = AuthRecord { ending: Default::default(), ..record };
            self.log.compare_and_set(name, Some(version), settled, None).await.map_err(stored)?;
        }
        Ok(receipt)
    }

    /// Whether both accounts have their half. `None` while the store lacks one of them, as during an import.
    pub fn is_whole(&self, name: &str, share: &Share) -> Result<Option<bool>, Failure> {
        let has_half =
            |key| self.store.account(&share.cluster, key).map(|it| it.map(|it| share.is_in(&it.value, name)));
        Ok(match (has_half(share.terms.from)?, has_half(share.terms.to)?) {
            (Some(false), _) | (_, Some(false)) => Some(false),
            (exporter, importer) => exporter.and(importer),
        })
    }

    /// Settles a share that no request is making any more.
    pub async fn withdraw_unless_whole(&self, name: &str) -> Result<(), Failure> {
        if let Some(Versioned { version, value: record }) = self.record(name)?
            && let Some(share) = record.policy.clone()
        {
            // The servers may hold the half that the store lacks.
            if let Ok(deliverer) = self.clusters.get(Some(&share.cluster)) {
                for key in [share.terms.from, share.terms.to] {
                    Box::pin(deliverer.adopt_before_changing(key)).await?;
                }
            }
            let Some(is_whole) = self.is_whole(name, &share)? else { return Ok(()) };
            let entry =
                AuditEntry::own(clock::now(), Action::DeleteShare).on(&share.cluster, Some(share.terms.from.into()));
            let entry = entry.detail(format!("share {name}, of which an account had no half"));
            let withdrawn = AuthRecord::with(Some(record), None, clock::now());
            if !is_whole && !self.log.compare_and_set(name, Some(version), withdrawn, Some(entry)).await? {
                return Err(Failure::new(Code::Overloaded, format!("share {name} is being changed; try again")));
            }
        }
        self.settle(name).await.map(drop)
    }

    /// Follows up the halves that an account has gained or lost by an adoption or its deletion.
    pub async fn check_account(&self, op: &Operation, account: &Account) -> Result<(), Failure> {
        let shares = &account.overlay.shares;
        for name in &shares.unchecked {
            let found = shares.halves.get(name).map(|half| Share::of(&account.cluster, half));
            let mark = |stored: Option<AuthRecord<Share>>| {
                let mut record = stored.unwrap_or_else(|| AuthRecord::with(None, found.clone(), clock::now()));
                record.ending.insert((account.cluster.clone(), account.key.into()));
                Ok(record)
            };
            self.log.update(name, None, mark).await?;
        }
        let outcomes = join_all(shares.unchecked.iter().map(|name| self.withdraw_unless_whole(name))).await;
        outcomes.into_iter().collect::<Result<(), _>>()?;
        if shares.unchecked.is_empty() {
            return Ok(());
        }
        let checked = self.committer.edit(op, None, SizeLimit::Full, |current| {
            let current = &mut current.overlay.shares;
            let has_changed =
                |name: &String| current.halves.get(name).is_some_and(|now| Some(now) != shares.halves.get(name));
            current.unchecked.retain(|name| !shares.unchecked.contains(name) || has_changed(name));
            Ok(())
        });
        checked.await.map(drop)
    }

    /// Finishes what a 503 or a crash has left in a cluster. It never returns, and may be dropped at any point.
    pub async fn keep_settling(&self, cluster: &Cluster) {
        loop {
            self.log.wait_while(|| self.store.has_unfinished_records::<AuthRecord<Share>>() == Ok(false)).await;
            sleep(RETRY_EVERY).await;
            if self.log.leads()
                && let Err(error) = self.settle_all(cluster).await
            {
                warn!(cluster = cluster.name, %error, "a share is not made or withdrawn yet; will try again");
            }
        }
    }

    async fn settle_all(&self, cluster: &Cluster) -> Result<(), Failure> {
        let (mut after, mut outcome) = (String::new(), Ok(()));
        while let page @ [.., (last, _)] = &self.store.unfinished_records::<AuthRecord<Share>>(&after, PAGE)?[..] {
            // The request that made a change gets the first try, and the time to add both halves.
            let is_due = |record: &AuthRecord<Share>| {
                let head_start =
                    GRACE + record.policy.as_ref().map_or(Duration::ZERO, |_| cluster.settings().config.deadline);
                record.clusters().contains(&cluster.name)
                    && clock::now().abs_diff(record.changed_at) > head_start.as_secs()
            };
            let due = page.iter().filter(|(_, record)| is_due(&record.value));
            outcome = join_all(due.map(|(name, _)| self.withdraw_unless_whole(name)))
                .await
                .into_iter()
                .fold(outcome, Result::and);
            after.clone_from(last);
        }
        outcome
    }

    fn record(&self, name: &str) -> Result<Option<Versioned<AuthRecord<Share>>>, Failure> {
        Ok(self.store.record(name)?)
    }

    /// Returns the account, unless it or its cluster is gone.
    async fn drop_other_half(&self, name: &str, cluster: &str, key: AccountKey) -> Result<Option<Account>, Failure> {
        let dropped = async {
            let op = Operation::new(self.clusters.get(Some(cluster))?, key);
            // The record is read within the edit, so that a later share of this name keeps its half.
            let edit = |account: &mut Account| {
                self.record(name)?
                    .iter()
                    .for_each(|it| account.drop_other_share(name, it.value.policy.as_ref(), it.version));
                Ok(())
            };
            let account = self.committer.edit(&op, None, SizeLimit::Full, edit).await?;
            Ok::<_, Failure>(account)
        };
        match dropped.await {
            Err(failure) if matches!(failure.code, Code::UnknownCluster | Code::NotFound) => Ok(None),
            account => account.map(Some),
        }
    }

    async fn deliver(&self, account: &Account) -> Result<Receipt, Failure> {
        let op = Operation::new(self.clusters.get(Some(&account.cluster))?, account.key);
        self.confirmer.deliver(&op, account).await
    }

    /// `was_reported` says that every server has reported it as valid before.
    async fn await_import(&self, share: &Share, receipt: &Receipt, was_reported: bool) -> Result<(), Failure> {
        let deliverer = self.clusters.get(Some(&share.cluster))?;
        let (cluster, deadline) = (&deliverer.cluster, deliverer.cluster.deadline());
        for key in [share.terms.from, share.terms.to] {
            // Its resume brings the import back.
            if cluster.current(key)?.served_claims()?.is_locked_out() {
                return Ok(());
            }
        }
        let servers: Vec<_> = receipt.servers.iter().filter(|server| server.outcome == Outcome::Confirmed).collect();
        loop {
            let session = cluster.session(deadline).await?;
            let asked = try_join_all(servers.iter().map(|server| session.has_valid_import(&server.id, &share.terms)));
            let reports = timeout_at(deadline, asked).await.unwrap_or(Err(NatsError::Timeout))?;
            let Some((server, _)) = servers.iter().zip(&reports).find(|(_, report)| **report == Some(false)) else {
                let is_unknown = reports.contains(&None) && !was_reported;
                return if is_unknown { Err(Failure::undelivered(CANNOT_REPORT)) } else { Ok(()) };
            };
            if Instant::now() + 2 * ASK_AGAIN_AFTER >= deadline {
                return Err(Failure::undelivered(format!(
                    "server {} does not report the import as valid",
                    server.name
                )));
            }
            sleep(ASK_AGAIN_AFTER).await;
        }
    }
}
