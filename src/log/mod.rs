//! Commits a change as a compare-and-set of one record: in the store, or in JetStream.
//!
//! Use cases write only through [`Log`], and every prefix of their writes is safe, so nothing above depends on where
//! the log is. When a commit returns, every lookup of this process serves it.

mod ids;
mod keyed_mutex;
mod master_key;
mod replica;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures_util::future::join_all;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};
use tracing::{debug, warn};

pub use keyed_mutex::KeyedMutex;
pub use master_key::MasterKeyProvider;
pub use replica::{Answers, Inquiry, LogError, Replica, Reply};

use self::ids::random_id;
use crate::{
    claims::{AccountKey, text::scrub},
    clock,
    config::{ClusterConfig, Config},
    model::{
        Account, AuditEntry, Change, ConnectionId, Failure, Hello, IssuedUser, PROVISIONAL, Process, RawRecord, Record,
        Version,
    },
    nats::Session,
    store::{SignedAgain, Store, StoreError},
};

/// Writers in one process take turns, so there a conflict is rare, and this many in a row is a fault.
const MAX_TRIES: usize = 16;
const RECHECK_AFTER: Duration = Duration::from_millis(100);
const PRUNE_BATCH: u32 = 1000;

/// An account's entry in a replicated log holds its source, its served JWT and its overlay, in one message.
const JWTS_IN_AN_ENTRY: usize = 3;

/// As JSON the overlay is a quarter smaller than in a JWT. The history gets half of what that leaves.
const HISTORY_SHARE: usize = 8;

#[derive(Clone)]
pub struct Log {
    store: Store,
    locks: Arc<KeyedMutex>,
    replica: Option<Arc<Replica>>,
    is_provisional: bool,
    instance: Arc<str>,
    changes: watch::Sender<()>,
}

/// Names an account's record.
#[derive(Debug, Clone, Copy)]
pub struct AccountId<'a> {
    pub cluster: &'a str,
    pub key: AccountKey,
    /// A system account may have a record in several clusters.
    pub shared: bool,
    /// Who makes the change, for the account's history.
    pub actor: &'a str,
    /// The largest JWT that the servers and the log take.
    pub max_jwt_bytes: usize,
}

impl AccountId<'_> {
    /// Adds a change to the account's history.
    pub fn note_generation(&self, account: &mut Account, before: Option<&Account>) -> Result<(), Failure> {
        account.note_generation(before, self.actor, clock::now(), history_room(self.max_jwt_bytes))
    }
}

/// The bytes that an account's record can spare for its history.
pub fn history_room(max_jwt_bytes: usize) -> usize {
    max_jwt_bytes / HISTORY_SHARE
}

pub struct Updated {
    pub account: Account,
    /// The generation before the update; 0 for a new account.
    pub replaced: i64,
}

impl Log {
    pub fn local(store: Store) -> Self {
        let (locks, changes) = Default::default();
        Self { store, locks, replica: None, is_provisional: false, instance: random_id().into(), changes }
    }

    /// The log that the configuration asks for.
    pub async fn open(store: Store, config: &Config) -> Result<Self, StoreError> {
        let Some((name, own)) = config.replication() else { return Self::alone(store).await };
        let local = Self::local(store.clone());
        let replica = Replica::new(store, name, &config.clusters[name], own, local.instance.to_string())?;
        *replica.audit.retention.lock() = config.audit_retention;
        Ok(Self { replica: Some(Arc::new(replica)), ..local })
    }

    /// A local log, also over a store that has been a replica's.
    pub async fn alone(store: Store) -> Result<Self, StoreError> {
        if store.stand_alone(random_id()).await? {
            warn!("this store was a replica's, and now stands alone; it can seed a log, and cannot follow its old one");
        }
        Ok(Self::local(store))
    }

    /// For the work that only replicas have. Everything else is the same alone or replicated.
    pub fn replica(&self) -> Option<&Replica> {
        self.replica.as_deref()
    }

    pub fn is_replicated(&self) -> bool {
        self.replica.is_some()
    }

    /// Whether a damaged record comes back by itself.
    pub fn repairs_damage(&self) -> bool {
        self.replica.is_some()
    }

    /// Whether an earlier process may have answered servers just now. A replica's folder may have been emptied meanwhile.
    pub fn may_have_served_before(&self) -> bool {
        self.replica.is_some() || !self.store.was_empty()
    }

    pub fn has_caught_up(&self) -> bool {
        self.replica().is_none_or(|replica| replica.progress.has_caught_up())
    }

    pub fn largest_jwt(&self, max_payload: usize) -> usize {
        max_payload / if self.replica.is_some() { JWTS_IN_AN_ENTRY } else { 1 }
    }

    /// Gives a replicated log the configured size and number of copies.
    pub async fn resize(&self) -> Result<(), Failure> {
        let Some(replica) = self.replica() else { return Ok(()) };
        Ok(replica.seeder.follow_settings().await?)
    }

    /// To be called before a write that an earlier release would misread: it would take a role's key for one without
    /// limits. From then on no such replica follows the log.
    pub async fn require_current_format(&self) -> Result<(), Failure> {
        let Some(replica) = self.replica() else { return Ok(()) };
        if let Some(peer) = self.peers().into_iter().find(|peer| !peer.report.uses_lease) {
            let detail =
                format!("replica {} runs an earlier release, which cannot store this; upgrade it", scrub(&peer.name));
            return Err(Failure::undelivered(detail));
        }
        Ok(replica.seeder.raise_format().await?)
    }

    /// Replaces a replicated log with one that is seeded from this store.
    pub async fn reseed(&self) -> Result<(), Failure> {
        let Some(replica) = self.replica() else { return Ok(()) };
        Ok(replica.seeder.reseed().await?)
    }

    pub fn process(&self) -> Process {
        Process {
            replica: self.replica().map(|replica| replica.peers.name.clone()),
            instance: self.instance.to_string(),
        }
    }

    /// Marked when a record or an account has changed, and when the log is reached or lost.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    /// For background work: returns once it is no longer idle. A burst of changes shares one look.
    pub async fn wait_while(&self, is_idle: impl Fn() -> bool) {
        let mut changes = self.changes();
        while is_idle() && changes.changed().await.is_ok() {
            sleep(RECHECK_AFTER).await;
            changes.mark_unchanged();
        }
    }

    /// Follows the replicated log over a session, until that ends.
    pub async fn follow(&self, session: &Session) {
        if let Some(replica) = &self.replica {
            replica.follow(session, &self.changes).await;
        }
    }

    pub fn disconnected(&self, reason: &str) {
        self.replica().inspect(|replica| replica.disconnected(reason.to_owned()));
        self.changes.send_replace(());
    }

    /// The session over which the replicated log is being followed.
    pub fn session(&self) -> Option<Session> {
        self.replica().filter(|_| self.is_current())?.progress.session()
    }

    /// The connection to the log's account, whether or not the log can be followed over it.
    pub fn connection(&self) -> Option<ConnectionId> {
        Some(self.replica()?.progress.session()?.connection())
    }

    pub fn configure(&self, config: &ClusterConfig) {
        self.replica().zip(config.replication.as_ref()).inspect(|(replica, own)| replica.configure(config, own));
    }

    /// For what the configuration gives, which lookups need before a replicated log can be reached. A replica keeps
    /// a new record to itself and leaves others unchanged, until the update is repeated through the log itself.
    pub fn provisional(&self) -> Self {
        Self { is_provisional: true, ..self.clone() }
    }

    /// Returns once the store has all that was committed before now, by anybody.
    pub async fn catch_up(&self) -> Result<(), Failure> {
        match &self.replica {
            Some(replica) => Ok(replica.progress.catch_up().await?),
            None => Ok(()),
        }
    }

    /// Why the store cannot be said to have all of the log, if it cannot.
    pub fn standing(&self) -> Result<(), Failure> {
        Ok(self.replica().map_or(Ok(()), |replica| replica.progress.standing())?)
    }

    /// Whether the store has all that was committed before a time, or lately.
    pub fn is_current_since(&self, since: Option<Instant>) -> bool {
        self.replica().is_none_or(|replica| replica.progress.is_current_since(since))
    }

    pub fn is_current(&self) -> bool {
        self.is_current_since(None)
    }

    /// Whether another replica is known to have, or may have, changes that this one lacks.
    pub fn is_behind_another(&self) -> bool {
        self.replica().is_some_and(|replica| replica.peers.is_behind_another())
    }

    /// Whether servers may start on this process's lookups.
    pub fn readiness(&self) -> Result<(), Failure> {
        Ok(self.replica().map_or(Ok(()), Replica::readiness)?)
    }

    /// Whether background work is up to this process, as the lease holder.
    pub fn leads(&self) -> bool {
        self.replica().is_none_or(Replica::leads)
    }

    pub fn may_hold_lease(&self) -> bool {
        self.replica().is_none_or(|Replica { peers, .. }| {
            let is_restored = peers.report.lock().is_restored;
            peers.table.borrow().may_hold_lease(is_restored, Instant::now())
        })
    }

    /// Fails while two replicas have one name.
    pub fn check_names(&self) -> Result<(), Failure> {
        self.replica().map_or(Ok(()), |replica| replica.peers.check_names()).map_err(Failure::undelivered)
    }

    /// The other replicas that a write waits for: those `of_servers`, and any that is still connected.
    pub fn awaited(&self, of_servers: impl FnOnce() -> BTreeSet<String>) -> BTreeSet<String> {
        let Some(Replica { peers, .. }) = self.replica() else { return BTreeSet::new() };
        let mut names = of_servers();
        names.extend(peers.table.borrow().all().filter(|peer| peer.is_awaited).map(|peer| peer.hello.name.clone()));
        names.remove(&peers.name);
        names
    }

    /// The other replicas that are in touch.
    pub fn peers(&self) -> Vec<Hello> {
        self.replica().map(|replica| replica.peers.in_touch()).unwrap_or_default()
    }

    /// Succeeds when every replica of the inquiry has answered. A single node has nobody to ask.
    pub async fn ask<T>(
        &self,
        deadline: Instant,
        servers: watch::Receiver<T>,
        inquiry: impl Fn(&Answers) -> Inquiry,
    ) -> Result<Answers, Failure> {
        match &self.replica {
            Some(replica) => replica.rpc.ask(deadline, servers, inquiry).await,
            None => Ok(Answers::new()),
        }
    }

    /// Applies `edit` to the account as it is stored. The entries are recorded only if that changes it.
    pub async fn update_account(
        &self,
        id: AccountId<'_>,
        entries: impl IntoIterator<Item = AuditEntry>,
        mut edit: impl FnMut(Option<Account>) -> Result<Account, Failure>,
    ) -> Result<Updated, Failure> {
        let entries = Vec::from_iter(entries);
        let _turn = self.locks.lock(id.key).await;
        for _ in self.tries() {
            let (version, before) =
                self.store.account(id.cluster, id.key)?.map(|found| (found.version, found.value)).unzip();
            let mut account = edit(before.clone())?;
            id.note_generation(&mut account, before.as_ref())?;
            let replaced = before.as_ref().map_or(0, |before| before.generation);
            let is_stored = before.as_ref() == Some(&account) && version != Some(PROVISIONAL);
            if is_stored || self.compare_and_set_account(id, version, account.clone(), entries.clone()).await? {
                return Ok(Updated { account, replaced });
            }
        }
        Err(StoreError::Conflict.into())
    }

    /// Says whether the account still had the expected version, and so was written.
    async fn compare_and_set_account(
        &self,
        id: AccountId<'_>,
        expected: Option<Version>,
        account: Account,
        entries: Vec<AuditEntry>,
    ) -> Result<bool, Failure> {
        match &self.replica {
            Some(replica) => self.commit(replica, Change::Account(account.into()), expected, entries).await,
            None => self.was_written(self.store.put_account(account, expected, id.shared, entries).await),
        }
    }

    /// A compare-and-set of each account. Returns how many were written. `refused` hears of those that never can be.
    pub async fn store_signed_again(
        &self,
        cluster: &str,
        accounts: Vec<SignedAgain>,
        refused: impl Fn(AccountKey, &Failure),
    ) -> Result<u64, Failure> {
        let Some(replica) = &self.replica else {
            let written = self.store.put_signed_again(cluster, accounts).await?;
            self.changes.send_replace(());
            return Ok(written);
        };
        let commit = async |SignedAgain { encoded, .. }: &SignedAgain| {
            self.commit(replica, Change::Account(encoded.decode()?.into()), Some(encoded.version), Vec::new()).await
        };
        let outcomes = join_all(accounts.iter().map(commit)).await;
        let written = accounts.iter().zip(outcomes).map(|(account, outcome)| match outcome {
            Err(error) if !error.code.is_temporary() => {
                refused(account.key, &error);
                Ok(0)
            }
            outcome => outcome.map(u64::from),
        });
        written.sum()
    }

    /// Applies `edit` to any other record.
    pub async fn update<R: Record + PartialEq>(
        &self,
        id: &str,
        entry: Option<AuditEntry>,
        mut edit: impl FnMut(Option<R>) -> Result<R, Failure>,
    ) -> Result<R, Failure> {
        for _ in self.tries() {
            let (version, before) = self.store.record::<R>(id)?.map(|found| (found.version, found.value)).unzip();
            let record = edit(before.clone())?;
            let is_stored = before.as_ref() == Some(&record) && version != Some(PROVISIONAL);
            if is_stored || self.compare_and_set(id, version, record.clone(), entry.clone()).await? {
                return Ok(record);
            }
        }
        Err(StoreError::Conflict.into())
    }

    /// Says whether the record still had the expected version, and so was written.
    pub async fn compare_and_set<R: Record>(
        &self,
        id: &str,
        expected: Option<Version>,
        record: R,
        entry: Option<AuditEntry>,
    ) -> Result<bool, Failure> {
        let Some(replica) = &self.replica else {
            return self.was_written(self.store.put(id.to_owned(), record, expected, entry).await);
        };
        let change = Change::Record(RawRecord::of(id, &record).map_err(StoreError::from)?);
        self.commit(replica, change, expected, Vec::from_iter(entry)).await
    }

    /// Adds an entry that goes with no change to the audit trail.
    pub fn note(&self, entry: AuditEntry) {
        match &self.replica {
            Some(replica) => replica.audit.note(entry),
            None => self.store.append_audit_lazily(entry),
        }
    }

    /// Waits until what was noted can be read. Without a quorum, a replica's trail is read as far as it has come.
    pub async fn flush_audit(&self) -> Result<(), Failure> {
        if let Some(replica) = &self.replica
            && let Err(error) = replica.audit.flush().await
        {
            debug!(%error, "the audit trail may lack its latest entries");
        }
        Ok(self.store.flush_lazy_writes().await?)
    }

    /// Removes expired records, old audit entries, and the users that expired as long ago.
    pub async fn prune(&self, audit_retention: Option<Duration>) -> Result<(), Failure> {
        let audit_from = audit_retention.map(|retention| clock::now() - retention.as_secs() as i64);
        if let Some(replica) = &self.replica {
            *replica.audit.retention.lock() = audit_retention;
            replica.audit.remove_expired(RawRecord::REMOVABLE, clock::now()).await?;
            if replica.leads() {
                replica.audit.trim().await?;
            }
            if let Some(time) = audit_from
                && !self.store.expired(IssuedUser::KIND, time, 1)?.is_empty()
            {
                self.require_current_format().await?;
                replica.audit.remove_expired(IssuedUser::KIND, time).await?;
            }
            return Ok(());
        }
        while self.store.remove_expired(clock::now(), audit_from, PRUNE_BATCH).await? == i64::from(PRUNE_BATCH) {}
        if let Some(time) = audit_from {
            while self.store.trim_audit_log(time, PRUNE_BATCH).await? == i64::from(PRUNE_BATCH) {}
        }
        Ok(())
    }

    async fn commit(
        &self,
        replica: &Replica,
        change: Change,
        expected: Option<Version>,
        entries: Vec<AuditEntry>,
    ) -> Result<bool, Failure> {
        if !self.is_provisional {
            return replica.writer.commit(change, expected, entries).await;
        }
        if expected.is_none() {
            self.store.put_provisional(change).await?;
        }
        Ok(true)
    }

    /// Replicas do not take turns, so one may lose many times while the others write.
    fn tries(&self) -> impl Iterator<Item = usize> + use<> {
        let until = self.replica.as_ref().map(|replica| replica.progress.step_deadline());
        (0..).take_while(move |&tried| tried < MAX_TRIES || until.is_some_and(|until| Instant::now() < until))
    }

    fn was_written(&self, outcome: Result<Version, StoreError>) -> Result<bool, Failure> {
        if outcome == Err(StoreError::Conflict) {
            return Ok(false);
        }
        outcome?;
        self.changes.send_replace(());
        Ok(true)
    }
}
