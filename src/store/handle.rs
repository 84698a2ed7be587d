//! The open store: its connections, and how a query reaches them. The tables' files add the queries.

use std::{any::Any, collections::BTreeSet, fs::File, path::Path, sync::Arc};

use parking_lot::Mutex;
use rusqlite::Connection;
use tokio::sync::{Notify, Semaphore};
use tracing::error;

use super::{
    OpenError, RowName, StoreError, cache, open,
    readers::Readers,
    sql::{execute, row},
    writer::Writer,
};
use crate::claims::AccountKey;

/// Queries that may read many rows share this many threads.
const MAX_SCANS: usize = 4;

/// Of the damaged rows, this many are remembered for status and repair.
const MAX_NAMED: usize = 256;

/// What a derived value counts as in the cache.
const DERIVED_BYTES: usize = 4096;

#[derive(Clone)]
pub struct Store(pub(super) Arc<Shared>);

pub(super) struct Shared {
    was_empty: bool,
    pub(super) readers: Arc<Readers>,
    scans: Semaphore,
    pub(super) damage: Damage,
    pub(super) writer: Writer,
    /// Declared last, so that it is released after the writer has stopped.
    _folder_lock: File,
}

/// The rows that failed their check when they were last read.
#[derive(Default)]
pub(super) struct Damage {
    pub(super) rows: Mutex<BTreeSet<RowName>>,
    pub(super) found: Notify,
}

impl Store {
    /// Creates or migrates the store in `folder`, and keeps other processes out of it.
    pub fn open(folder: &Path) -> Result<Self, OpenError> {
        let opened = open::open(folder)?;
        let readers = Arc::new(Readers::new(opened.files, opened.cache));
        Ok(Self(Arc::new(Shared {
            was_empty: opened.was_empty,
            readers: readers.clone(),
            scans: Semaphore::new(MAX_SCANS),
            damage: Damage::default(),
            writer: Writer::start(opened.connection, readers),
            _folder_lock: opened.lock,
        })))
    }

    /// Whether this process created the store, so that no earlier one can have served from it.
    pub fn was_empty(&self) -> bool {
        self.0.was_empty
    }

    /// Whether it comes from a backup, and has not been compared with the cluster's servers since. If that cannot be
    /// read, it may.
    pub fn is_restored(&self, cluster: &str) -> bool {
        self.read(|db| row(db, "SELECT 1 FROM restored WHERE cluster = ?", [cluster], |_| Ok(()))) != Ok(None)
    }

    pub async fn note_compared(&self, cluster: &str) -> Result<(), StoreError> {
        let (sql, cluster) = ("DELETE FROM restored WHERE cluster = ?", cluster.to_owned());
        self.0.writer.commit(move |db| Ok(execute(db, sql, [cluster])? as i64)).await.map(drop)
    }

    /// Waits until what was handed over lazily can be read.
    pub async fn flush_lazy_writes(&self) -> Result<(), StoreError> {
        self.0.writer.flush_lazy_writes().await
    }

    /// Waits for every commit that has been handed over, also for those whose caller has gone.
    pub async fn flush(&self) -> Result<(), StoreError> {
        self.0.writer.commit(|_| Ok(0)).await.map(drop)
    }

    /// Why the latest commit failed, if it did.
    pub fn fault(&self) -> Option<StoreError> {
        self.0.writer.fault()
    }

    /// A read of a few rows. It takes microseconds, less than the handover to another thread would.
    pub(super) fn read<T>(&self, query: impl FnOnce(&Connection) -> Result<T, StoreError>) -> Result<T, StoreError> {
        self.record_damage(self.0.readers.read(query))
    }

    pub(super) async fn scan<T: Send + 'static>(
        &self,
        query: impl FnOnce(&Connection) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, StoreError> {
        let _turn = self.0.scans.acquire().await.map_err(StoreError::failed)?;
        let store = self.clone();
        tokio::task::spawn_blocking(move || store.read(query)).await.map_err(StoreError::failed)?
    }

    /// What `derive` makes of an account, kept until a commit changes the account or its delivery.
    ///
    /// `fits` compares whatever else went into the value. A failure is not kept.
    pub fn derived<T: Any + Send + Sync, E>(
        &self,
        account: AccountKey,
        fits: impl FnOnce(&T) -> bool,
        derive: impl FnOnce() -> Result<T, E>,
    ) -> Result<Arc<T>, E> {
        self.0.readers.cache.get((cache::ACCOUNT, account.as_str()), fits, || Ok((derive()?, Some(DERIVED_BYTES))))
    }

    /// Remembers a damaged row that a read has come across.
    pub(super) fn record_damage<T>(&self, outcome: Result<T, StoreError>) -> Result<T, StoreError> {
        if let Err(StoreError::Damaged(name)) = &outcome {
            self.0.readers.cache.forget(name);
            let mut rows = self.0.damage.rows.lock();
            if rows.len() < MAX_NAMED && rows.insert(name.clone()) {
                error!(record = %name, "a record fails its checksum, and is not used; check the disk, and restore a backup");
                self.0.damage.found.notify_one();
            }
        }
        outcome
    }

    /// Skips a damaged row, so that it does not fail a whole list. Status reports it.
    pub(super) fn unless_damaged<T>(&self, outcome: Result<T, StoreError>) -> Option<Result<T, StoreError>> {
        Some(self.record_damage(outcome)).filter(|outcome| !matches!(outcome, Err(StoreError::Damaged(_))))
    }
}
