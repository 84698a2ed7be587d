//! Finishes what a request began and a crash or a 503 cut short, and does what falls due with time.

use std::{sync::Arc, time::Duration};

use futures_util::{
    FutureExt, StreamExt,
    stream::{self, FuturesUnordered},
};
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::{
    compaction::Compactor, enforcement::Enforcer, far_dated::FarDatedUsers, keys::SigningKeys, locate::Locator,
    lock_out::LockOuts, operation::Operation, share_settling::ShareSettler, tear_down::Cleanup,
};
use crate::{
    claims::UnixTime,
    clock,
    delivery::{Deliverer, Need},
    log::Log,
    model::{Account, Failure, Lifecycle, Purge, State},
    store::Store,
};

const PERIOD: Duration = Duration::from_secs(1);
const AFTER_FAILURE: Duration = Duration::from_secs(5);
const HEAD_START: Duration = Duration::from_secs(2);
const AT_ONCE: usize = 8;
const PAGE: u32 = 256;

/// An account with very many connections or importers needs more than a request's deadline.
const LONGEST_ENFORCEMENT: Duration = Duration::from_secs(600);

/// Each kind has its own loop, so that a tear-down waits for no server, and a lock-out for no enforcement.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Work {
    TearDown,
    Enforcement,
    LockOut,
    Shares,
    Retirement,
    Compaction,
}

impl Work {
    const ALL: [Self; 6] =
        [Self::TearDown, Self::Enforcement, Self::LockOut, Self::Shares, Self::Retirement, Self::Compaction];

    fn is_due(self, account: &Account, now: UnixTime) -> bool {
        let (overlay, has_come) = (&account.overlay, |time: Option<UnixTime>| time.is_some_and(|time| time <= now));
        let is_enforcing = account.enforcement.is_some() && !overlay.ending;
        match self {
            _ if account.state() == State::Pending => self == Self::TearDown,
            Self::TearDown => false,
            Self::Enforcement => is_enforcing,
            Self::LockOut => {
                !is_enforcing
                    && (overlay.ending || matches!(overlay.lifecycle, Lifecycle::Deleted { purge: Purge::Asked, .. }))
            }
            Self::Shares => !overlay.shares.unchecked.is_empty(),
            Self::Retirement => has_come(account.next_retirement()),
            Self::Compaction => has_come(overlay.review_at) && account.state() != State::Deleted,
        }
    }
}

pub struct Background {
    pub(super) store: Store,
    pub(super) log: Log,
    pub(super) enforcer: Arc<Enforcer>,
    pub(super) locator: Arc<Locator>,
    pub(super) cleanup: Arc<Cleanup>,
    pub(super) lock_outs: Arc<LockOuts>,
    pub(super) far_dated: Arc<FarDatedUsers>,
    pub(super) shares: Arc<ShareSettler>,
    pub(super) signing_keys: Arc<SigningKeys>,
    pub(super) compactor: Arc<Compactor>,
}

impl Background {
    /// Never returns, and may be dropped at any point.
    pub async fn run(&self, deliverer: &Arc<Deliverer>) {
        let mut loops = FuturesUnordered::from_iter(Work::ALL.map(|work| self.keep_finishing(deliverer, work).boxed()));
        loops.extend([
            self.shares.keep_settling(&deliverer.cluster).boxed(),
            self.far_dated.keep_far_dated_out(deliverer).boxed(),
        ]);
        loops.collect().await
    }

    async fn keep_finishing(&self, deliverer: &Arc<Deliverer>, work: Work) {
        let is_idle = || self.store.unfinished(&deliverer.cluster.name, UnixTime::MAX, None, 1) == Ok(Vec::new());
        loop {
            self.log.wait_while(is_idle).await;
            // What is left falls due with time: at a creation's deadline, or when its request has had the first try.
            sleep(PERIOD).await;
            if self.log.leads()
                && let Err(error) = self.finish_all(deliverer, work).await
            {
                warn!(cluster = deliverer.cluster.name, %error, ?work, "background work is unfinished; will try again");
                sleep(AFTER_FAILURE).await;
            }
        }
    }

    async fn finish_all(&self, deliverer: &Arc<Deliverer>, work: Work) -> Result<(), Failure> {
        let (mut after, mut outcome) = (None, Ok(()));
        loop {
            let keys = self.store.unfinished(&deliverer.cluster.name, clock::now(), after, PAGE)?;
            let Some(&last) = keys.last() else { return outcome };
            after = Some(last);
            let outcomes = stream::iter(keys)
                .map(|key| Box::pin(self.finish(Operation::new(deliverer.clone(), key), work)))
                .buffer_unordered(AT_ONCE);
            outcome = outcomes.fold(outcome, async |so_far, outcome| so_far.and(outcome)).await;
        }
    }

    async fn finish(&self, op: Operation, work: Work) -> Result<(), Failure> {
        let (cluster, key) = (op.deliverer.cluster.name.clone(), op.key);
        let account = self.locator.stored(&cluster, key)?;
        if !work.is_due(&account, clock::now()) || self.lock_outs.is_finishing(key) {
            return Ok(());
        }
        match work {
            Work::TearDown => drop(self.cleanup.tear_down(&op).await?),
            // The request that made the change gets the first try, and may be on another replica.
            Work::Enforcement if clock::now().abs_diff(account.served.since) < HEAD_START.as_secs() => return Ok(()),
            Work::Enforcement => self.finish_enforcement(&op, &account).await?,
            Work::LockOut => {
                let receipt = self.lock_outs.finish_lock_out(&op, &account).await?;
                if matches!(account.overlay.lifecycle, Lifecycle::Deleted { purge: Purge::Asked, .. }) {
                    self.lock_outs.purge(op, receipt).await?;
                }
            }
            Work::Shares => return Box::pin(self.shares.check_account(&op, &account)).await,
            Work::Retirement => return self.signing_keys.retire_due(&op).await,
            Work::Compaction => return Box::pin(self.compactor.compact(&op)).await,
        }
        info!(cluster, account = %key, "finished work that an earlier request had left");
        Ok(())
    }

    /// A server that is away must not keep the others' connections under the earlier claims.
    async fn finish_enforcement(&self, op: &Operation, account: &Account) -> Result<(), Failure> {
        let delivered = op.deliverer.deliver_in_background(account, Need::of(account)).await;
        let receipt = delivered.as_ref().map_or_else(|failure| failure.receipt.as_deref(), Some);
        if let Some(receipt) = receipt {
            let extended = Operation {
                deadline: Instant::now() + LONGEST_ENFORCEMENT,
                ..Operation::new(op.deliverer.clone(), op.key)
            };
            self.enforcer.enforce(&extended, account, receipt).await?;
        }
        delivered.map(drop)
    }
}
