//! Commits a change as a compare-and-set of one record: in the store, or in JetStream.
//!
//! Use cases write only through [`Log`], and every prefix of their writes is safe, so nothing above depends on where
//! the log is. When a commit returns, every lookup of this process serves it.

mod keeper;
mod replica;
mod turns;

use std::{sync::Arc, time::Duration};

use data_encoding::HEXLOWER;
use tokio::time::Instant;
use tracing::{debug, warn};

pub use keeper::Keeper;
pub use replica::{Answers, Inquiry, Replica};
pub use turns::Turns;

use crate::{
    claims::AccountKey,
    clock,
    config::Config,
    model::{Account, AuditEntry, Change, Failure, PROVISIONAL, RawRecord, Record, Version},
    store::{Store, StoreError},
};

/// Writers in one process take turns, so there a conflict is rare, and this many in a row is a fault.
const MAX_TRIES: usize = 16;
const TIDY_BATCH: u32 = 1000;

#[derive(Clone)]
pub struct Log {
    store: Store,
    turns: Arc<Turns>,
    replica: Option<Arc<Replica>>,
    is_provisional: bool,
}

/// Names an account's record.
#[derive(Debug, Clone, Copy)]
pub struct AccountId<'a> {
    pub cluster: &'a str,
    pub key: AccountKey,
    /// A system account may have a record in several clusters.
    pub shared: bool,
}

pub struct Updated {
    pub account: Account,
    /// The generation before the update; 0 for a new account.
    pub replaced: i64,
}

impl Log {
    pub fn local(store: Store) -> Self {
        Self { store, turns: Arc::default(), replica: None, is_provisional: false }
    }

    /// The log that the configuration asks for.
    pub async fn open(store: Store, config: &Config) -> Result<Self, StoreError> {
        let Some((name, own)) = config.replication() else { return Self::alone(store).await };
        let replica = Replica::new(store.clone(), name, &config.clusters[name], own)?;
        Ok(Self { replica: Some(Arc::new(replica)), ..Self::local(store) })
    }

    /// A local log, also over a store that has been a replica's.
    pub async fn alone(store: Store) -> Result<Self, StoreError> {
        if store.stand_alone(random_id()).await? {
            warn!("this store was a replica's, and now stands alone; it can seed a log, and cannot follow its old one");
        }
        Ok(Self::local(store))
    }

    pub fn replica(&self) -> Option<&Arc<Replica>> {
        self.replica.as_ref()
    }

    /// For what the configuration gives, which lookups need before a replicated log can be reached. A replica keeps
    /// a new record to itself and leaves others unchanged, until the update is repeated through the log itself.
    pub fn provisional(&self) -> Self {
        Self { is_provisional: true, ..self.clone() }
    }

    /// Returns once the store has all that was committed before now, by anybody.
    pub async fn catch_up(&self) -> Result<(), Failure> {
        match &self.replica {
            Some(replica) => replica.catch_up().await,
            None => Ok(()),
        }
    }

    /// Whether background work is up to this process.
    pub fn leads(&self) -> bool {
        self.replica.as_ref().is_none_or(|replica| replica.leads(|_| true))
    }

    /// Applies `edit` to the account as it is stored. The entry is recorded only if that changes it.
    pub async fn update_account(
        &self,
        id: AccountId<'_>,
        entry: Option<AuditEntry>,
        mut edit: impl FnMut(Option<Account>) -> Result<Account, Failure>,
    ) -> Result<Updated, Failure> {
        let _turn = self.turns.take(id.key).await;
        for _ in self.tries() {
            let (version, before) =
                self.store.account(id.cluster, id.key)?.map(|found| (found.version, found.value)).unzip();
            let account = edit(before.clone())?;
            let replaced = before.as_ref().map_or(0, |before| before.generation);
            let is_stored = before.as_ref() == Some(&account) && version != Some(PROVISIONAL);
            let written = match &self.replica {
                _ if is_stored => true,
                Some(replica) => {
                    self.commit(replica, Change::Account(account.clone().into()), version, entry.clone()).await?
                }
                None => was_written(self.store.put_account(account.clone(), version, id.shared, entry.clone()).await)?,
            };
            if written {
                return Ok(Updated { account, replaced });
            }
        }
        Err(StoreError::Conflict.into())
    }

    /// The same for any other record.
    pub async fn update<R: Record + Clone + PartialEq + Send + 'static>(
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
    pub async fn compare_and_set<R: Record + Send + 'static>(
        &self,
        id: &str,
        expected: Option<Version>,
        record: R,
        entry: Option<AuditEntry>,
    ) -> Result<bool, Failure> {
        let Some(replica) = &self.replica else {
            return was_written(self.store.put(id.to_owned(), record, expected, entry).await);
        };
        let change = Change::Record(RawRecord::of(id, &record).map_err(StoreError::from)?);
        self.commit(replica, change, expected, entry).await
    }

    /// Adds an entry that goes with no change to the audit trail.
    pub fn note(&self, entry: AuditEntry) {
        match &self.replica {
            Some(replica) => replica.note(entry),
            None => self.store.note(entry),
        }
    }

    /// Waits until what was noted can be read. Without a quorum, a replica's trail is read as far as it has come.
    pub async fn settle_trail(&self) -> Result<(), Failure> {
        if let Some(replica) = &self.replica
            && let Err(error) = replica.settle_trail().await
        {
            debug!(%error, "the audit trail may lack its latest entries");
        }
        Ok(self.store.settle().await?)
    }

    /// Removes expired records and old audit entries.
    pub async fn tidy(&self, audit_retention: Option<Duration>) -> Result<(), Failure> {
        let trail_from = audit_retention.map(|retention| clock::now() - retention.as_secs() as i64);
        if let Some(replica) = &self.replica {
            return Ok(replica.tidy(trail_from).await?);
        }
        while self.store.remove_expired(clock::now(), TIDY_BATCH).await? == i64::from(TIDY_BATCH) {}
        if let Some(time) = trail_from {
            while self.store.trim_audit_trail(time, TIDY_BATCH).await? == i64::from(TIDY_BATCH) {}
        }
        Ok(())
    }

    async fn commit(
        &self,
        replica: &Replica,
        change: Change,
        expected: Option<Version>,
        entry: Option<AuditEntry>,
    ) -> Result<bool, Failure> {
        if !self.is_provisional {
            return replica.commit(change, expected, entry).await;
        }
        if expected.is_none() {
            self.store.put_provisional(change).await?;
        }
        Ok(true)
    }

    /// Replicas do not take turns, so one may lose many times while the others write.
    fn tries(&self) -> impl Iterator<Item = usize> + use<> {
        let until = self.replica.as_ref().map(|replica| replica.step_deadline());
        (0..).take_while(move |&tried| tried < MAX_TRIES || until.is_some_and(|until| Instant::now() < until))
    }
}

fn was_written(outcome: Result<Version, StoreError>) -> Result<bool, Failure> {
    match outcome {
        Ok(_) => Ok(true),
        Err(StoreError::Conflict) => Ok(false),
        Err(error) => Err(error.into()),
    }
}

fn random_id() -> String {
    let mut bytes = [0; 12];
    getrandom::fill(&mut bytes).expect("the system gives random bytes");
    HEXLOWER.encode(&bytes)
}
