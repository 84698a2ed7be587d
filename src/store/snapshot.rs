//! Reads a store that another process may be serving from: read-only, and without the folder's lock.

use std::path::{Path, PathBuf};

use rusqlite::Connection;

use super::{
    OpenError, StoreError, accounts,
    open::{self, APPLICATION_ID, FORMAT},
};
use crate::claims::{AccountKey, OperatorKey};

/// Each call is one statement, and so sees the store as of one commit.
pub struct Snapshot(Connection);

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

    fn open_file(path: &Path) -> Result<Self, SnapshotError> {
        let connection = open::reader(path)?;
        let (found, application): (i64, i64) = connection
            .query_one("SELECT * FROM pragma_user_version, pragma_application_id", [], |row| row.try_into())
            .map_err(|error| OpenError::Database(path.to_owned(), error))?;
        match (found, application) {
            (1..=FORMAT, APPLICATION_ID) => Ok(Self(connection)),
            (1.., APPLICATION_ID) => Err(OpenError::Newer { path: path.to_owned(), found }.into()),
            _ => Err(OpenError::Foreign(path.to_owned()).into()),
        }
    }

    pub fn is_a_replicas(&self) -> Result<bool, StoreError> {
        let format: i64 = self.0.pragma_query_value(None, "user_version", |row| row.get(0))?;
        Ok(format > 1 && super::replica::place(&self.0)?.following.is_some())
    }

    /// Visits every account of a cluster, whatever its state.
    pub fn each_served<E: From<StoreError>>(
        &self,
        cluster: &str,
        mut visit: impl FnMut(ServedRow) -> Result<(), E>,
    ) -> Result<(), E> {
        let sql = "SELECT key, issuer, served FROM accounts WHERE cluster = ?";
        let mut statement = self.0.prepare(sql).map_err(StoreError::from)?;
        let rows = statement.query_and_then([cluster], |row| -> Result<_, StoreError> {
            Ok(ServedRow { key: accounts::key(row, 0)?, issuer: accounts::key(row, 1)?, jwt: row.get(2)? })
        });
        rows.map_err(StoreError::from)?.try_for_each(|row| visit(row?))
    }

    /// Copies the store into an empty file with an absolute path, checks the copy, and counts its accounts.
    pub fn copy_into(&self, path: &Path) -> Result<i64, SnapshotError> {
        // SQLite's backup API starts over at every write unless it is given all pages at once, and copies free ones.
        let name = path.to_str().ok_or(SnapshotError::NotUtf8)?;
        self.0.execute("VACUUM INTO ?", [name]).map_err(SnapshotError::Copy)?;

        let copy = Self::open_file(path)?.0;
        let verdict: String =
            copy.query_one("PRAGMA integrity_check(1)", [], |row| row.get(0)).map_err(SnapshotError::Copy)?;
        if verdict != "ok" {
            return Err(SnapshotError::Damaged(verdict));
        }
        copy.query_one("SELECT count(*) FROM accounts", [], |row| row.get(0)).map_err(SnapshotError::Copy)
    }
}
