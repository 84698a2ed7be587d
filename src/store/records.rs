//! The table of every record that is not an account.

use rusqlite::{Connection, Row};

use super::{Store, StoreError, audit, execute, next_version, row, rows};
use crate::{
    claims::{AccountKey, UnixTime},
    model::{AuditEntry, RawRecord, Record, Version, Versioned},
};

impl Store {
    pub fn record<R: Record>(&self, id: &str) -> Result<Option<Versioned<R>>, StoreError> {
        let found = self.read(|db| {
            row(db, "SELECT id, version, body FROM records WHERE kind = ? AND id = ?", [R::KIND, id], record)
        })?;
        Ok(found.map(|(_, record)| record))
    }

    /// For kinds of which there are few.
    pub fn all<R: Record>(&self) -> Result<Vec<(String, Versioned<R>)>, StoreError> {
        self.read(all)
    }

    pub fn page<R: Record>(&self, after: &str, limit: u32) -> Result<Vec<(String, Versioned<R>)>, StoreError> {
        let sql = "SELECT id, version, body FROM records WHERE kind = ? AND id > ? ORDER BY id LIMIT ?";
        self.read(|db| rows(db, sql, (R::KIND, after, limit), record))
    }

    pub fn unfinished_records<R: Record>(
        &self,
        after: &str,
        limit: u32,
    ) -> Result<Vec<(String, Versioned<R>)>, StoreError> {
        let sql = "SELECT id, version, body FROM records INDEXED BY records_unfinished
                   WHERE kind = ? AND unfinished AND id > ? ORDER BY id LIMIT ?";
        self.read(|db| rows(db, sql, (R::KIND, after, limit), record))
    }

    /// An account's records of one kind, in order of id.
    pub fn owned_by<R: Record>(
        &self,
        owner: AccountKey,
        after: &str,
        limit: u32,
    ) -> Result<Vec<(String, Versioned<R>)>, StoreError> {
        let sql = "SELECT id, version, body FROM records INDEXED BY records_by_owner
                   WHERE kind = ? AND owner = ? AND id > ? ORDER BY id LIMIT ?";
        self.read(|db| rows(db, sql, (R::KIND, owner.as_str(), after, limit), record))
    }

    /// Stores the record if its version is as expected.
    pub async fn put<R: Record + Send + 'static>(
        &self,
        id: String,
        record: R,
        expected: Option<Version>,
        entry: Option<AuditEntry>,
    ) -> Result<Version, StoreError> {
        let write = move |db: &Connection| {
            let sql = "SELECT version FROM records WHERE kind = ? AND id = ?";
            if row(db, sql, [R::KIND, &id], |row| Ok(row.get(0)?))? != expected {
                return Err(StoreError::Conflict);
            }
            entry.map(|entry| audit::append(db, &entry)).transpose()?;
            write_record(db, &id, &record)
        };
        self.0.writer.commit(write).await
    }

    /// Removes up to `limit` records whose time is over, and says how many.
    pub async fn remove_expired(&self, now: UnixTime, limit: u32) -> Result<i64, StoreError> {
        let sql = "DELETE FROM records WHERE rowid IN (SELECT rowid FROM records WHERE expires_at <= ? LIMIT ?)";
        self.0.writer.commit(move |db| Ok(execute(db, sql, (now, limit))? as i64)).await
    }
}

pub(super) fn all<R: Record>(db: &Connection) -> Result<Vec<(String, Versioned<R>)>, StoreError> {
    rows(db, "SELECT id, version, body FROM records WHERE kind = ? ORDER BY id", [R::KIND], record)
}

pub(super) fn write_record<R: Record>(db: &Connection, id: &str, record: &R) -> Result<Version, StoreError> {
    let version = next_version(db)?;
    write_raw(db, &RawRecord::of(id, record)?, version).map(|()| version)
}

pub(super) fn write_raw(db: &Connection, record: &RawRecord, version: Version) -> Result<(), StoreError> {
    let RawRecord { kind, id, owner, expires_at, unfinished, body } = record;
    let columns = (kind, id, version, owner.as_ref().map(AccountKey::as_str), expires_at, unfinished, body);
    execute(db, "INSERT OR REPLACE INTO records VALUES (?, ?, ?, ?, ?, ?, ?)", columns).map(drop)
}

pub(super) const RAW: &str = "kind, id, owner, expires_at, unfinished, body";

pub(super) fn raw(row: &Row) -> Result<RawRecord, StoreError> {
    let (kind, id, owner, expires_at, unfinished, body) = row.try_into()?;
    let owner = Option::map(owner, |key: String| key.parse()).transpose()?;
    Ok(RawRecord { kind, id, owner, expires_at, unfinished, body })
}

fn record<R: Record>(row: &Row) -> Result<(String, Versioned<R>), StoreError> {
    Ok((row.get(0)?, Versioned { version: row.get(1)?, value: serde_json::from_str(&row.get::<_, String>(2)?)? }))
}
