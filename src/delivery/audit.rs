//! Reads back what servers have loaded, and repairs what differs from the store. It makes no server load anything.

use std::{
    collections::{HashSet, VecDeque},
    time::Duration,
};

use futures_util::{StreamExt, future::try_join_all, stream};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tracing::{debug, warn};

use super::{Courier, Need, attempt::holds};
use crate::{
    claims::AccountKey,
    clock,
    model::{Account, Action, AuditEntry, Failure},
    nats::Session,
};

const AT_ONCE: usize = 8;
const GENTLE_PAUSE: Duration = Duration::from_millis(5);
const AFTER_FAILURE: Duration = Duration::from_secs(5);

/// Longer than a lookup can be in flight.
const RECHECK_AFTER: Duration = Duration::from_secs(3);
const MAX_RECHECKS: usize = 10_000;

/// Accounts that were changed a moment ago, and when to read each back.
#[derive(Default)]
pub(super) struct Rechecks(Mutex<VecDeque<(Instant, AccountKey)>>);

impl Rechecks {
    /// What does not fit is left to the periodic audit.
    pub fn schedule(&self, key: AccountKey) {
        let mut queue = self.0.lock();
        if queue.len() < MAX_RECHECKS {
            queue.push_back((Instant::now() + RECHECK_AFTER, key));
        }
    }

    fn take_due(&self) -> HashSet<AccountKey> {
        let mut queue = self.0.lock();
        let due = queue.partition_point(|(time, _)| *time <= Instant::now());
        queue.drain(..due).map(|(_, key)| key).collect()
    }
}

impl Courier {
    /// Audits at once when a server joins or the connection is new, and gently at intervals.
    pub(super) async fn keep_auditing(&self) {
        let (mut gently, mut wait) = (true, self.cluster.settings().config.audit_interval);
        loop {
            let audit = async {
                sleep(wait).await;
                self.audit(gently).await
            };
            (gently, wait) = tokio::select! {
                // A new reason starts over, so that recent changes come first.
                () = self.audit_now.notified() => (false, Duration::ZERO),
                outcome = audit => match outcome {
                    Ok(()) => (true, self.cluster.settings().config.audit_interval),
                    Err(error) => {
                        warn!(cluster = self.cluster.name, %error, "the audit of the servers is incomplete; will try again");
                        (gently, AFTER_FAILURE.min(self.cluster.settings().config.audit_interval))
                    }
                },
            };
        }
    }

    pub(super) async fn keep_rechecking(&self) {
        loop {
            sleep(RECHECK_AFTER / 8).await;
            let session = self.cluster.connected().await;
            if let Err(error) = self.verify_all(&session, self.rechecks.take_due().into_iter().collect(), false).await {
                warn!(cluster = self.cluster.name, %error, "a recent change could not be read back; the audit will");
                self.audit_now.notify_one();
            }
        }
    }

    async fn audit(&self, gently: bool) -> Result<(), Failure> {
        let session = self.cluster.connected().await;
        // Servers that are still being inspected would be passed over.
        let all_inspected = |link: &crate::nats::LinkState| {
            link.roster.present(Instant::now()).all(|member| member.inspected).then_some(())
        };
        self.cluster.link.wait(self.cluster.deadline(), all_inspected).await;

        let servers = self.cluster.link.read(|link| link.reachable());
        let lists = try_join_all(servers.iter().map(|server| session.loaded_accounts(&server.id))).await?;
        let loaded: HashSet<AccountKey> = lists.into_iter().flatten().collect();
        let keys = self.store.by_recency(&self.cluster.name, loaded.into_iter().collect()).await?;
        debug!(cluster = self.cluster.name, accounts = keys.len(), "auditing the servers");
        self.verify_all(&session, keys, gently).await
    }

    async fn verify_all(&self, session: &Session, keys: Vec<AccountKey>, gently: bool) -> Result<(), Failure> {
        let verify = |key| async move {
            if gently {
                sleep(GENTLE_PAUSE).await;
            }
            self.verify(session, key).await
        };
        let outcomes = stream::iter(keys).map(verify).buffer_unordered(if gently { 1 } else { AT_ONCE });
        outcomes.fold(Ok(()), async |so_far, outcome| so_far.and(outcome)).await
    }

    async fn verify(&self, session: &Session, key: AccountKey) -> Result<(), Failure> {
        let account = self.current(key)?;
        if self.delivering.is_wanted(key) || self.cluster.is_distrusted(&account) {
            return Ok(());
        }
        let drifted = self.servers_that_differ(session, &account).await?;
        if drifted.is_empty() || self.delivering.is_wanted(key) || self.current(key)?.generation != account.generation {
            return Ok(());
        }
        self.store.settle().await?;
        if self.store.owed(&self.cluster.name, key)?.is_some() {
            self.retry_soon();
            return Ok(());
        }

        let servers = drifted.join(", ");
        warn!(cluster = self.cluster.name, account = %key, servers, "servers hold another JWT than the store; repairing");
        let _delivering = self.delivering.mark(key);
        self.store.owe(&self.cluster.name, key, clock::now()).await?;
        let outcome = match self.deliver_in_background(&account, Need::Everyone).await {
            Ok(_) => "delivered".into(),
            Err(failure) => failure.code.name(),
        };
        if self.servers_that_differ(session, &self.current(key)?).await?.is_empty() {
            self.cluster.metrics.drift_repaired.inc();
        }
        self.log.note(
            AuditEntry::own(clock::now(), Action::Repair)
                .on(&self.cluster.name, Some(key))
                .outcome(outcome)
                .detail(servers),
        );
        Ok(())
    }

    async fn servers_that_differ(&self, session: &Session, account: &Account) -> Result<Vec<String>, Failure> {
        let servers = self.cluster.link.read(|link| link.reachable());
        let loaded = try_join_all(servers.iter().map(|server| session.read_back(&server.id, account.key))).await?;
        let differing = servers
            .into_iter()
            .zip(loaded)
            .filter(|(_, loaded)| loaded.as_ref().is_some_and(|loaded| !holds(loaded, account)));
        Ok(differing.map(|(server, _)| server.name).collect())
    }
}
