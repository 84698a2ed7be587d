//! Commits a change as a compare-and-set of one record.
//!
//! Use cases write only through [`Log`], and every prefix of their writes is safe, so nothing above depends on the
//! log being one SQLite file. When a commit returns, every lookup serves it.

mod keeper;
mod turns;

use std::sync::Arc;

pub use keeper::Keeper;
pub use turns::Turns;

use crate::{
    claims::AccountKey,
    model::{Account, AuditEntry, Failure, Record, Version},
    store::{Store, StoreError},
};

/// Writers in this process take turns, so a conflict is rare, and this many in a row is a fault.
const MAX_TRIES: usize = 16;

#[derive(Clone)]
pub struct Log {
    store: Store,
    turns: Arc<Turns>,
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
        Self { store, turns: Arc::default() }
    }

    /// Applies `edit` to the account as it is stored. The entry is recorded only if that changes it.
    pub async fn update_account(
        &self,
        id: AccountId<'_>,
        entry: Option<AuditEntry>,
        mut edit: impl FnMut(Option<Account>) -> Result<Account, Failure>,
    ) -> Result<Updated, Failure> {
        let _turn = self.turns.take(id.key).await;
        for _ in 0..MAX_TRIES {
            let (version, before) =
                self.store.account(id.cluster, id.key)?.map(|found| (found.version, found.value)).unzip();
            let account = edit(before.clone())?;
            let replaced = before.as_ref().map_or(0, |before| before.generation);
            if before.as_ref() != Some(&account) {
                match self.store.put_account(account.clone(), version, id.shared, entry.clone()).await {
                    Err(StoreError::Conflict) => continue,
                    result => result?,
                };
            }
            return Ok(Updated { account, replaced });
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
        for _ in 0..MAX_TRIES {
            let (version, before) = self.store.record::<R>(id)?.map(|found| (found.version, found.value)).unzip();
            let record = edit(before.clone())?;
            if before.as_ref() == Some(&record)
                || self.compare_and_set(id, version, record.clone(), entry.clone()).await?
            {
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
        match self.store.put(id.to_owned(), record, expected, entry).await {
            Ok(_) => Ok(true),
            Err(StoreError::Conflict) => Ok(false),
            Err(error) => Err(error.into()),
        }
    }

    /// Adds an entry that goes with no change to the audit trail.
    pub fn note(&self, entry: AuditEntry) {
        self.store.note(entry);
    }
}
