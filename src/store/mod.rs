//! Records in SQLite, and sealed secrets.
//!
//! One thread writes. Reads use connections of their own, so they never wait for it.

mod accounts;
mod audit;
mod files;
mod open;
mod outbox;
mod progress;
mod readers;
mod records;
mod replica;
mod snapshot;
mod vault;
mod writer;

#[cfg(test)]
mod tests;

use std::{fs::File, path::Path, sync::Arc};

use rusqlite::Connection;
use tokio::sync::Semaphore;

pub use accounts::{AccountFilter, Census};
pub use audit::AuditFilter;
pub use open::OpenError;
pub use replica::{Arrival, Cursor};
pub use snapshot::{ServedRow, Snapshot, SnapshotError};
pub use vault::Vault;

use crate::model::{Code, Failure, Version};

/// Queries that may read many rows share this many threads.
const MAX_SCANS: usize = 4;

#[derive(Clone)]
pub struct Store(Arc<Shared>);

struct Shared {
    was_empty: bool,
    readers: Arc<readers::Readers>,
    scans: Semaphore,
    writer: writer::Writer,
    /// Declared last, so that it is released after the writer has stopped.
    _folder_lock: File,
}

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum StoreError {
    #[error("the record was changed at the same time; try again")]
    Conflict,
    #[error("too many writes are waiting for the disk; try again")]
    Busy,
    #[error("the store failed: {0}; check the data folder's disk")]
    Failed(String),
}

impl Store {
    /// Creates or migrates the store in `folder`, and keeps other processes out of it.
    pub fn open(folder: &Path) -> Result<Self, OpenError> {
        let opened = open::open(folder)?;
        let readers = Arc::new(readers::Readers::new(opened.path));
        Ok(Self(Arc::new(Shared {
            was_empty: opened.was_empty,
            readers: readers.clone(),
            scans: Semaphore::new(MAX_SCANS),
            writer: writer::Writer::start(opened.connection, readers),
            _folder_lock: opened.lock,
        })))
    }

    /// Whether this process created the store, so that no earlier one can have served from it.
    pub fn was_empty(&self) -> bool {
        self.0.was_empty
    }

    /// Waits until what was handed over lazily can be read.
    pub async fn settle(&self) -> Result<(), StoreError> {
        self.0.writer.settle().await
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
    fn read<T>(&self, query: impl FnOnce(&Connection) -> Result<T, StoreError>) -> Result<T, StoreError> {
        self.0.readers.read(query)
    }

    async fn scan<T: Send + 'static>(
        &self,
        query: impl FnOnce(&Connection) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, StoreError> {
        let _turn = self.0.scans.acquire().await.map_err(StoreError::failed)?;
        let store = self.clone();
        tokio::task::spawn_blocking(move || store.read(query)).await.map_err(StoreError::failed)?
    }
}

fn next_version(connection: &Connection) -> Result<Version, StoreError> {
    // RETURNING would make and drop a temporary table each time.
    execute(connection, "UPDATE position SET version = version + 1", [])?;
    Ok(connection.prepare_cached("SELECT version FROM position")?.query_one([], |row| row.get(0))?)
}

/// Runs a query and maps each of its rows.
fn rows<T>(
    connection: &Connection,
    sql: &str,
    parameters: impl rusqlite::Params,
    map: impl FnMut(&rusqlite::Row) -> Result<T, StoreError>,
) -> Result<Vec<T>, StoreError> {
    connection.prepare_cached(sql)?.query_and_then(parameters, map)?.collect()
}

fn row<T>(
    connection: &Connection,
    sql: &str,
    parameters: impl rusqlite::Params,
    map: impl FnMut(&rusqlite::Row) -> Result<T, StoreError>,
) -> Result<Option<T>, StoreError> {
    connection.prepare_cached(sql)?.query_and_then(parameters, map)?.next().transpose()
}

fn execute(connection: &Connection, sql: &str, parameters: impl rusqlite::Params) -> Result<usize, StoreError> {
    Ok(connection.prepare_cached(sql)?.execute(parameters)?)
}

impl StoreError {
    fn failed(cause: impl ToString) -> Self {
        Self::Failed(cause.to_string())
    }
}

impl From<rusqlite::Error> for StoreError {
    fn from(error: rusqlite::Error) -> Self {
        Self::failed(error)
    }
}

impl From<serde_json::Error> for StoreError {
    fn from(error: serde_json::Error) -> Self {
        Self::Failed(format!("a record is damaged ({error})"))
    }
}

impl From<crate::claims::ClaimError> for StoreError {
    fn from(error: crate::claims::ClaimError) -> Self {
        Self::Failed(format!("a key is damaged ({error})"))
    }
}

impl From<StoreError> for Failure {
    fn from(error: StoreError) -> Self {
        let code = if matches!(error, StoreError::Failed(_)) { Code::StoreUnavailable } else { Code::Overloaded };
        Self::new(code, error.to_string())
    }
}
