//! Reads back what servers have loaded, and repairs what differs from the store. It makes no server load anything.
//!
//! A server cannot show an account that revokes for all time. Such a one is pushed again instead, which is cheap for a
//! server that has the same JWT.

use std::{
    collections::{HashSet, VecDeque},
    sync::atomic::Ordering,
    time::Duration,
};

use futures_util::{StreamExt, future::try_join_all, stream};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tracing::{debug, warn};

use super::{
    Courier, Need,
    read_back::{holds, is_expired},
};
use crate::{
    claims::AccountKey,
    clock,
    model::{Account, Action, AuditEntry, Failure, PROVISIONAL, Question},
    nats::{Loaded, Session},
};

const AT_ONCE: usize = 8;
const PAGE: u32 = 1024;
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

/// Which of the accounts that servers cannot show are pushed again.
#[derive(Clone, Copy, PartialEq)]
enum Blindly {
    /// After a start, which by itself pushes nothing. The next audit sees to them.
    None,
    /// After a change: only imports can make an older JWT land this late.
    Importers,
    All,
}

struct Comparison {
    /// The names of the servers that hold something else.
    drifted: Vec<String>,
    /// Whether any could not show what it holds.
    opaque: bool,
    /// Whether any shows one JWT and enforces another.
    torn: bool,
}

impl Courier {
    /// Audits at once when a server joins or the connection is new, and gently at intervals.
    pub(super) async fn keep_auditing(&self) {
        let (mut gently, mut wait) = (true, self.cluster.settings().config.audit_interval);

        loop {
            let audit = async {
                sleep(wait).await;
                let all = gently || self.suspicious.load(Ordering::Relaxed);
                self.audit(gently, if all { Blindly::All } else { Blindly::None }).await
            };
            let outcome = tokio::select! {
                () = self.audit_now.notified() => None,
                outcome = audit => Some(outcome),
            };
            let interval = self.cluster.settings().config.audit_interval;
            (gently, wait) = match outcome {
                // A new reason starts over, so that recent changes come first.
                None => (false, Duration::ZERO),
                Some(Ok(())) => {
                    self.suspicious.store(true, Ordering::Relaxed);
                    (true, interval)
                }
                Some(Err(error)) => {
                    warn!(cluster = self.cluster.name, %error, "the audit of the servers is incomplete; will try again");
                    (gently, AFTER_FAILURE.min(interval))
                }
            };
        }
    }

    pub(super) fn audit_returned_server(&self) {
        self.suspicious.store(true, Ordering::Relaxed);
        self.audit_now.notify_one();
    }

    pub(super) async fn keep_rechecking(&self) {
        loop {
            sleep(RECHECK_AFTER / 8).await;
            let session = self.cluster.connected().await;
            if let Err(error) = self
                .verify_all(&session, self.rechecks.take_due().into_iter().collect(), false, Blindly::Importers)
                .await
            {
                warn!(cluster = self.cluster.name, %error, "a recent change could not be read back; the audit will");
                self.audit_now.notify_one();
            }
        }
    }

    async fn audit(&self, gently: bool, blindly: Blindly) -> Result<(), Failure> {
        let session = self.cluster.connected().await;
        // Servers that are still being inspected would be passed over.
        let all_inspected = |link: &crate::nats::LinkState| {
            link.roster.present(Instant::now()).all(|member| member.inspected).then_some(())
        };
        self.cluster.link.wait(self.cluster.deadline(), all_inspected).await;

        self.await_other_replicas().await?;
        let servers = self.cluster.link.read(|link| link.reachable());
        let lists = try_join_all(servers.iter().map(|server| session.loaded_accounts(&server.id))).await?;
        let loaded: HashSet<AccountKey> = lists.into_iter().flatten().collect();
        let keys = self.store.by_recency(&self.cluster.name, loaded.iter().copied().collect()).await?;
        debug!(cluster = self.cluster.name, accounts = keys.len(), "auditing the servers");
        let mut outcome =
            self.verify_all(&session, keys, gently, blindly).await.and(self.adopt_unknown(&session).await);

        // A directory's file counts too, since the server would load it without asking.
        let mut after = 0;
        while self.directories() > 0 {
            let page = self.store.not_signed_by(&self.cluster.name, None, after, PAGE).await?;
            let Some(last) = page.last() else { break };
            after = last.version;
            let keys = page.iter().map(|account| account.value).filter(|key| !loaded.contains(key)).collect();
            outcome = outcome.and(self.verify_all(&session, keys, gently, Blindly::None).await);
        }
        outcome.inspect(|()| self.directories_read.store(!session.is_closed(), Ordering::Relaxed))
    }

    /// A server may be ahead of a replica, and its own replica may even be ahead of the log.
    async fn await_other_replicas(&self) -> Result<(), Failure> {
        self.log.catch_up().await?;
        self.cluster.ask_replicas(self.cluster.deadline(), |_| Question::Applied).await.map(drop)
    }

    async fn verify_all(
        &self,
        session: &Session,
        keys: Vec<AccountKey>,
        gently: bool,
        blindly: Blindly,
    ) -> Result<(), Failure> {
        let verify = |key| async move {
            if gently {
                sleep(GENTLE_PAUSE).await;
            }
            self.verify(session, key, blindly).await
        };
        let outcomes = stream::iter(keys).map(verify).buffer_unordered(if gently { 1 } else { AT_ONCE });
        outcomes.fold(Ok(()), async |so_far, outcome| so_far.and(outcome)).await
    }

    async fn verify(&self, session: &Session, key: AccountKey, blindly: Blindly) -> Result<(), Failure> {
        // What is provisional is delivered once it is in the log.
        let stored = self.store.account(&self.cluster.name, key)?.filter(|found| found.version != PROVISIONAL);
        let Some(account) = stored.map(|found| found.value) else { return Ok(()) };
        if self.delivering.is_wanted(key) || self.cluster.is_distrusted(&account) {
            return Ok(());
        }
        let mut found = self.compare(session, &account).await?;
        let wanted = blindly == Blindly::All || (blindly == Blindly::Importers && !account.imports.is_empty());
        if found.drifted.is_empty() && found.opaque && wanted && !is_expired(&account) {
            self.push(&session.inbox(), key, self.cluster.deadline()).await??;
            // Its answers come after the push's, so the audit keeps the servers' pace.
            return self.compare(session, &account).await.map(drop);
        }
        if found.drifted.is_empty() {
            return Ok(());
        }
        self.await_other_replicas().await?;
        if self.delivering.is_wanted(key) || self.current(key)?.generation != account.generation {
            return Ok(());
        }
        self.store.settle().await?;
        if self.store.owed(&self.cluster.name, key)?.is_some() {
            // Another replica's word that it is delivered may be from before the drift.
            self.store.owe(&self.cluster.name, key, clock::now()).await?;
            self.retry_soon();
            return Ok(());
        }

        // Another replica may have been delivering it at the first look.
        if self.cluster.replica.is_some() {
            found = self.compare(session, &account).await?;
        }
        if found.drifted.is_empty() || self.current(key)?.generation != account.generation {
            return Ok(());
        }
        if found.torn {
            self.overlaps.suspect(key, None);
        }
        self.repair(session, key, &found.drifted.join(", ")).await
    }

    /// Delivers an account of which `place` has, or had, another JWT. If that one is newer, a directory's is taken.
    pub async fn repair(&self, session: &Session, key: AccountKey, place: &str) -> Result<(), Failure> {
        let _delivering = self.delivering.mark(key);
        self.store.owe(&self.cluster.name, key, clock::now()).await?;
        let adopted = self.adopt_newer(session, key).await?;
        let delivered = self.deliver_in_background(&self.current(key)?, Need::Everyone).await;
        if adopted {
            return Ok(());
        }
        warn!(cluster = self.cluster.name, account = %key, place, "pushed an account again, as another JWT of it was found");
        let outcome = delivered.map_or_else(|failure| failure.code.name(), |_| "delivered".into());
        self.log.note(
            AuditEntry::own(clock::now(), Action::Repair)
                .on(&self.cluster.name, Some(key))
                .outcome(outcome)
                .detail(place),
        );
        if self.compare(session, &self.current(key)?).await?.drifted.is_empty() {
            self.cluster.metrics.drift_repaired.inc();
        }
        Ok(())
    }

    async fn compare(&self, session: &Session, account: &Account) -> Result<Comparison, Failure> {
        let servers = self.cluster.link.read(|link| link.reachable());
        let loaded = try_join_all(servers.iter().map(|server| session.read_back(&server.id, account.key))).await?;
        let opaque = loaded.contains(&Some(Loaded::Opaque));
        let torn = loaded.iter().flatten().any(Loaded::is_torn);
        let differing = servers
            .into_iter()
            .zip(loaded)
            .filter(|(_, loaded)| loaded.as_ref().is_some_and(|loaded| !holds(loaded, account)));
        let mut drifted: Vec<String> = differing.map(|(server, _)| server.name).collect();
        // Servers remove the files of expired accounts.
        if !is_expired(account)
            && self.files(session, account.key).await?.iter().any(|file| *file != account.served.jwt)
        {
            drifted.push("a server's directory".into());
        }
        Ok(Comparison { drifted, opaque, torn })
    }
}
