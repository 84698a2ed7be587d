//! Reads a store that another process may be serving from: read-only, and without the folder's lock.

use std::path::{Path, PathBuf};

use rusqlite::Connection;

use super::{
    OpenError, StoreError, checksum,
    open::{self, APPLICATION_ID, FORMAT},
    replica, sql,
};
use crate::{
    claims::{AccountKey, OperatorKey},
    model::LogPosition,
};

/// Each call is one statement, and so sees the store as of one commit.
pub struct Snapshot {
    pub(super) connection: Connection,
    format: i64,
}

pub struct ServedRow {
    pub key: AccountKey,
    pub issuer: OperatorKey,
    pub jwt: String,
}

#[derive(Debug, thiserror::Error)]
pub enum SnapshotError {
    #[error("there is no store at {0}; check data_dir")]
    Missing(PathBuf),
    #[error("the copy fails SQLite's integrity check: {0}")]
    Damaged(String),
    #[error("SQLite cannot write to a path that is not UTF-8")]
    NotUtf8,
    #[error("cannot copy the store: {0}")]
    Copy(rusqlite::Error),
    #[error(transparent)]
    Open(#[from] OpenError),
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl Snapshot {
    /// The store's name in its data folder.
    pub const FILE: &str = open::FILE;

    pub fn open(folder: &Path) -> Result<Self, SnapshotError> {
        let path = folder.join(Self::FILE);
        if !path.try_exists().map_err(|error| OpenError::Folder(folder.to_owned(), error))? {
            return Err(SnapshotError::Missing(path));
        }
        Self::open_file(&path)
    }

    pub fn open_file(path: &Path) -> Result<Self, SnapshotError> {
        let connection = open::reader(path)?;
        let (found, application): (i64, i64) = connection
            .query_one("SELECT * FROM pragma_user_version, pragma_application_id", [], |row| row.try_into())
            .map_err(|error| OpenError::Database(path.to_owned(), error))?;
        match (found, application) {
            (1..=FORMAT, APPLICATION_ID) => {
                checksum::register(&connection).map_err(StoreError::from)?;
                Ok(Self { connection, format: found })
            }
            (1.., APPLICATION_ID) => Err(OpenError::Newer { path: path.to_owned(), found }.into()),
            _ => Err(OpenError::Foreign(path.to_owned()).into()),
        }
    }

    pub fn log_position(&self) -> Result<LogPosition, StoreError> {
        replica::log_position(&self.connection)
    }

    pub fn is_a_replicas(&self) -> Result<bool, StoreError> {
        Ok(self.format > 1 && self.log_position()?.following.is_some())
    }

    /// As [`super::Store::is_restored`] would say once it is opened.
    pub fn is_restored(&self, cluster: &str) -> Result<bool, StoreError> {
        let journal: String = self.connection.pragma_query_value(None, "journal_mode", |row| row.get(0))?;
        let is_noted = || self.connection.prepare("SELECT 1 FROM restored WHERE cluster = ?")?.exists([cluster]);
        Ok(journal != "wal" || (self.format >= 3 && is_noted()?))
    }

    /// Formats before 3 have no checksums, so their rows pass as they are.
    pub(super) fn with_checksum(&self, columns: &str) -> String {
        let content = columns.trim_end_matches(", version, checksum");
        if self.format < 3 { format!("{content}, version, digest({content}) + version") } else { columns.to_owned() }
    }

    /// Visits every account of a cluster, whatever its state.
    pub fn each_served<E: From<StoreError>>(
        &self,
        cluster: &str,
        mut visit: impl FnMut(ServedRow) -> Result<(), E>,
    ) -> Result<(), E> {
        let sql = format!("SELECT {}, issuer FROM accounts WHERE cluster = ?", self.with_checksum(checksum::ACCOUNT));
        let mut statement = self.connection.prepare(&sql).map_err(StoreError::from)?;
        let rows = statement.query_and_then([cluster], |row| -> Result<_, StoreError> {
            checksum::verify_account(row)?;
            Ok(ServedRow { key: sql::key(row, 0)?, issuer: sql::key(row, 6)?, jwt: row.get(2)? })
        });
        rows.map_err(StoreError::from)?.try_for_each(|row| visit(row?))
    }

    /// Copies the store into an empty file with an absolute path, checks the copy, and counts its accounts.
    pub fn copy_into(&self, path: &Path) -> Result<i64, SnapshotError> {
        // SQLite's backup API starts over at every write unless it is given all pages at once, and copies free ones.
        let name = path.to_str().ok_or(SnapshotError::NotUtf8)?;
        self.connection.execute("VACUUM INTO ?", [name]).map_err(SnapshotError::Copy)?;

        let copy = Self::open_file(path)?.connection;
        let verdict: String =
            copy.query_one("PRAGMA integrity_check(1)", [], |row| row.get(0)).map_err(SnapshotError::Copy)?;
        if verdict != "ok" {
            return Err(SnapshotError::Damaged(verdict));
        }
        copy.query_one("SELECT count(*) FROM accounts", [], |row| row.get(0)).map_err(SnapshotError::Copy)
    }
}
