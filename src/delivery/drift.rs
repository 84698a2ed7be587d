//! Reads back what servers have loaded, and repairs what differs from the store. It makes no server load anything.
//!
//! A server cannot show an account that revokes past the year 9999. Such a one is pushed again instead, which is cheap for a
//! server that has the same JWT.

use std::{collections::HashSet, sync::atomic::Ordering, time::Duration};

use futures_util::{StreamExt, future::try_join_all, stream};
use tokio::time::{Instant, sleep, sleep_until};
use tracing::{debug, error, warn};

use super::{
    adoption::{Adopter, ServerCopies},
    cluster::Cluster,
    deliverer::Deliverer,
    replicas::Replicas,
    settings::Settings,
};
use crate::{
    claims::AccountKey,
    clock,
    link::LinkState,
    model::{Account, Action, AuditEntry, Code, Failure, IssuedUser, LastRestore, Need, PROVISIONAL, SizeLimit},
    nats::{LOOKUP_WINDOW, Loaded, Session},
    protocol::holds,
    store::StoreError,
};

const AT_ONCE: usize = 8;
const PAGE: u32 = 1024;
const GENTLE_PAUSE: Duration = Duration::from_millis(5);
const AFTER_FAILURE: Duration = Duration::from_secs(5);

const RECHECK_AFTER: Duration = LOOKUP_WINDOW.saturating_add(Duration::from_secs(1));

/// Which of the accounts that servers cannot show are pushed again.
#[derive(Clone, Copy, PartialEq)]
enum Repush {
    /// After a start, which by itself pushes nothing. The next check sees to them.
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

/// Only the lease holder checks.
#[derive(Clone, Copy)]
pub struct DriftCheck<'a> {
    deliverer: &'a Deliverer,
    cluster: &'a Cluster,
    adopter: &'a Adopter,
}

impl<'a> DriftCheck<'a> {
    pub fn of(deliverer: &'a Deliverer) -> Self {
        Self { deliverer, cluster: &deliverer.cluster, adopter: &deliverer.adopter }
    }

    /// Never returns.
    pub(super) async fn run(self) {
        tokio::join!(self.keep_checking(), self.keep_rechecking());
    }

    /// Checks at once when a server joins or the connection is new, and gently at intervals.
    async fn keep_checking(&self) {
        let (mut gently, mut wait) = (true, self.cluster.settings().config.audit_interval);

        loop {
            let check = async {
                sleep(wait).await;
                let all = gently || self.cluster.wakeups.is_suspicious.load(Ordering::Relaxed);
                self.check_all(gently, if all { Repush::All } else { Repush::None }).await
            };
            let outcome = tokio::select! {
                () = self.cluster.wakeups.check_drift.notified() => None,
                outcome = check => Some(outcome),
            };
            let interval = self.cluster.settings().config.audit_interval;
            (gently, wait) = match outcome {
                // A new reason starts over, so that recent changes come first.
                None => (false, Duration::ZERO),
                Some(Ok(())) => {
                    self.cluster.wakeups.is_suspicious.store(true, Ordering::Relaxed);
                    (true, interval)
                }
                Some(Err(error)) => {
                    warn!(cluster = self.cluster.name, %error, "the drift check is incomplete; will try again");
                    (gently, AFTER_FAILURE.min(interval))
                }
            };
        }
    }

    async fn keep_rechecking(&self) {
        let (mut queue, mut due) = (self.deliverer.due_rechecks.lock().await, Vec::new());
        while queue.recv_many(&mut due, PAGE as usize).await > 0 {
            sleep_until(due.last().map_or_else(Instant::now, |(pushed_at, _)| *pushed_at + RECHECK_AFTER)).await;
            let keys: HashSet<AccountKey> = due.drain(..).map(|(_, key)| key).collect();
            let Some((session, _)) = self.cluster.link.read(|link| link.pushing()) else {
                self.cluster.wakeups.check_drift.notify_one();
                continue;
            };
            if let Err(error) = self.verify_all(&session, keys.into_iter().collect(), false, Repush::Importers).await {
                warn!(cluster = self.cluster.name, %error, "a recent change could not be read back; the next drift check will compare it");
                self.cluster.wakeups.check_drift.notify_one();
            }
        }
    }

    async fn check_all(&self, gently: bool, repush: Repush) -> Result<(), Failure> {
        let (session, epoch) = self.cluster.link.until(|link| link.pushing()).await;
        // Servers that are still being inspected would be passed over.
        let all_inspected =
            |link: &LinkState| link.roster.present(Instant::now()).all(|member| member.inspected).then_some(());
        self.cluster.link.wait(self.cluster.deadline(), all_inspected).await;

        self.await_other_replicas().await?;
        let servers = self.cluster.link.read(|link| link.reachable());
        let lists = try_join_all(servers.iter().map(|server| session.loaded_accounts(&server.id))).await?;
        let loaded: HashSet<AccountKey> = lists.into_iter().flatten().collect();
        let keys = self.cluster.store.by_recency(&self.cluster.name, loaded.iter().copied().collect()).await?;
        debug!(cluster = self.cluster.name, accounts = keys.len(), "checking the servers for drift");
        let verified = self.verify_all(&session, keys, gently, repush).await;
        let mut outcome = self.adopter.adopt_unknown(&session, loaded.clone()).await.and(verified);

        // A directory's file counts too, since the server would load it without asking.
        let mut after = 0;
        while self.adopter.directories() > 0 {
            let page = self.cluster.store.changed_after(&self.cluster.name, after, PAGE).await?;
            let Some(last) = page.last() else { break };
            after = last.version;
            let keys = page.iter().map(|account| account.value).filter(|key| !loaded.contains(key)).collect();
            outcome = both(outcome, self.verify_all(&session, keys, gently, Repush::None).await);
        }
        if !outcome? && !session.is_closed() {
            self.adopter.note_compared(&servers, (session.connection(), epoch));
        }
        // A server that has not been inspected yet may be the only one with a denial.
        let is_whole = |link: &LinkState| {
            link.roster.present(Instant::now()).all(|member| servers.iter().any(|server| server.id == member.id))
        };
        if self.cluster.store.is_restored(&self.cluster.name) {
            // The backup may be from before a move, and the later denials on the other cluster.
            let Settings { config, record, .. } = &*self.cluster.settings();
            if config.url != record.url {
                return Err(Failure::new(Code::Undelivered, "the restored store waits for the move to be confirmed"));
            }
            if session.is_closed() || !self.cluster.link.read(is_whole) {
                return Err(Failure::new(
                    Code::Undelivered,
                    "not every server has been compared with the restored store",
                ));
            }
            self.cluster.log.update(&self.cluster.name, None, |_| Ok(LastRestore { at: clock::now() })).await?;
            self.cluster.lookup.freshness.note_compared();
            self.cluster.store.note_compared(&self.cluster.name).await?;
        }
        Ok(())
    }

    /// A server may be ahead of a replica, and its own replica may even be ahead of the log.
    async fn await_other_replicas(&self) -> Result<(), Failure> {
        self.cluster.log.catch_up().await?;
        Replicas::of(self.cluster).await_applied(self.cluster.deadline()).await.map(drop)
    }

    /// Says whether a server has a JWT that could not be adopted.
    async fn verify_all(
        &self,
        session: &Session,
        keys: Vec<AccountKey>,
        gently: bool,
        repush: Repush,
    ) -> Result<bool, Failure> {
        let verify = |key| async move {
            if gently {
                sleep(GENTLE_PAUSE).await;
            }
            self.verify(session, key, repush).await
        };
        let outcomes = stream::iter(keys).map(verify).buffer_unordered(if gently { 1 } else { AT_ONCE });
        outcomes.fold(Ok(false), async |so_far, outcome| both(so_far, outcome)).await
    }

    async fn verify(&self, session: &Session, key: AccountKey, repush: Repush) -> Result<bool, Failure> {
        if self.cluster.link.read(|link| !link.is_holder()) {
            return Err(Failure::undelivered("the lease has changed hands"));
        }
        let account = match self.cluster.store.account(&self.cluster.name, key) {
            // What is provisional is delivered once it is in the log.
            Ok(Some(found)) if found.version != PROVISIONAL => found.value,
            // The store has reported it, and nothing of it is pushed.
            Ok(_) | Err(StoreError::Damaged(_)) => return Ok(false),
            Err(error) => return Err(error.into()),
        };
        let held = self.adopter.read_servers(session, &self.cluster.link.read(LinkState::reachable), key).await?;
        match self.adopter.adopt(key, &held, self.adopter.is_first_look(&held)).await {
            Ok(true) => return Ok(false),
            Ok(false) if self.deliverer.delivering.is_in_use(key) || self.cluster.is_distrusted(&account) => {
                return Ok(false);
            }
            Ok(false) => {}
            Err(failure) if failure.code != Code::Undelivered => return Err(failure),
            Err(error) => {
                error!(cluster = self.cluster.name, %error, "a server holds another JWT than the store, which cannot be adopted or replaced yet");
                return Ok(true);
            }
        }
        self.mend(session, &account, Comparison::of(held, &account), repush).await.map(|()| false)
    }

    async fn mend(
        &self,
        session: &Session,
        account: &Account,
        found: Comparison,
        repush: Repush,
    ) -> Result<(), Failure> {
        let key = account.key;
        let wanted = repush == Repush::All || (repush == Repush::Importers && !account.imports.is_empty());
        if found.drifted.is_empty() && found.opaque && wanted && !account.has_expired(clock::now()) {
            if self.make_showable(account).await? {
                return Ok(());
            }
            self.deliverer.pusher.push(&session.inbox(), key).await?;
            // Its answers come after the push's, so the check keeps the servers' pace.
            return self.compare(session, account).await.map(drop);
        }
        if found.drifted.is_empty() {
            return Ok(());
        }
        // A server may have a change from a replica that is ahead of this one.
        self.cluster.log.catch_up().await?;
        if self.deliverer.delivering.is_in_use(key) || self.cluster.current(key)?.generation != account.generation {
            return Ok(());
        }
        self.cluster.store.flush_lazy_writes().await?;
        if self.cluster.store.pending_delivery(&self.cluster.name, key)?.is_some() {
            // An earlier holder's word that it is delivered may be from before the drift.
            self.cluster.store.mark_undelivered(&self.cluster.name, key, clock::now()).await?;
            self.deliverer.retry_soon();
            return Ok(());
        }

        if found.torn {
            self.deliverer.pusher.suspect(key);
        }
        self.repair(session, key, &found.drifted.join(", ")).await
    }

    /// A later restore needs the servers to show the account. Says whether it has changed.
    async fn make_showable(&self, account: &Account) -> Result<bool, Failure> {
        let shorten = |stored: Option<Account>| {
            let mut account = stored.unwrap_or_else(|| account.clone());
            let key = account.key;
            account.shorten_revocations(|user| {
                self.cluster.store.record::<IssuedUser>(&IssuedUser::id(key, user)).map(|it| it.is_some())
            })?;
            self.cluster.render(account, SizeLimit::Full)
        };
        if !shorten(None).is_ok_and(|new| new.generation > account.generation) {
            return Ok(false);
        }
        self.cluster.log.update_account(self.cluster.id(account.key), None, shorten).await?;
        self.deliverer.retry_soon();
        Ok(true)
    }

    /// Delivers an account of which `place` has, or had, another JWT.
    pub async fn repair(&self, session: &Session, key: AccountKey, place: &str) -> Result<(), Failure> {
        let _delivering = self.deliverer.delivering.mark(key);
        self.cluster.store.mark_undelivered(&self.cluster.name, key, clock::now()).await?;
        let delivered = self.deliverer.deliver_in_background(&self.cluster.current(key)?, Need::Everyone).await;
        warn!(cluster = self.cluster.name, account = %key, place, "pushed an account again, as another JWT of it was found");
        let outcome = delivered.map_or_else(|failure| failure.code.name(), |_| "delivered".into());
        self.cluster.log.note(
            AuditEntry::own(clock::now(), Action::Repair)
                .on(&self.cluster.name, Some(key.into()))
                .outcome(outcome)
                .detail(place),
        );
        if self.compare(session, &self.cluster.current(key)?).await?.drifted.is_empty() {
            self.cluster.metrics.drift_repaired.inc();
        }
        Ok(())
    }

    async fn compare(&self, session: &Session, account: &Account) -> Result<Comparison, Failure> {
        let servers = self.cluster.link.read(LinkState::reachable);
        Ok(Comparison::of(self.adopter.read_servers(session, &servers, account.key).await?, account))
    }
}

impl Comparison {
    fn of(ServerCopies { loaded, files }: ServerCopies, account: &Account) -> Self {
        let opaque = loaded.iter().any(|(_, loaded)| *loaded == Loaded::Opaque);
        let torn = loaded.iter().any(|(_, loaded)| loaded.is_torn());
        let differing = loaded.into_iter().filter(|(_, loaded)| !holds(loaded, account, clock::now()));
        let mut drifted: Vec<String> = differing.map(|(server, _)| server.name).collect();
        // Servers remove the files of expired accounts.
        if !account.has_expired(clock::now()) && files.iter().any(|file| *file != account.served.jwt) {
            drifted.push("a server's directory".into());
        }
        Self { drifted, opaque, torn }
    }
}

fn both(first: Result<bool, Failure>, second: Result<bool, Failure>) -> Result<bool, Failure> {
    Ok(first? | second?)
}
