//! The table of every record that is not an account.

use std::{collections::HashMap, sync::Arc};

use rusqlite::{Connection, Row};

use super::{
    Store, StoreError, audit,
    checksum::{RECORD, verify_record},
    sql::{execute, next_version, row, rows, size_of_row},
};
use crate::{
    claims::{AccountKey, AccountRef, UnixTime},
    model::{AuditEntry, AuthRecord, Ban, IssuedUser, RawRecord, Record, Version, Versioned},
};

/// A record with its id, unless it is damaged.
type Checked<R> = Result<(String, Versioned<R>), StoreError>;

impl Store {
    pub fn record<R: Record>(&self, id: &str) -> Result<Option<Versioned<R>>, StoreError> {
        // That there is none is not kept, as the id may be a password in the wrong field.
        let read = || {
            let sql = format!("SELECT {RECORD} FROM records WHERE kind = ? AND id = ?");
            let sized = |row: &Row| Ok((record::<R>(row)?.1, size_of_row(row)));
            Ok::<_, StoreError>(self.read(|db| row(db, &sql, [R::KIND, id], sized))?.unzip())
        };
        Ok(Arc::unwrap_or_clone(self.0.readers.cache.get((R::KIND, id), |_| true, read)?))
    }

    /// For kinds of which there are few. In order of id, for a search that may end before a damaged one.
    pub fn each<R: Record>(&self) -> Result<Vec<Checked<R>>, StoreError> {
        let sql = &format!("SELECT {RECORD} FROM records WHERE kind = ? ORDER BY id");
        self.read(|db| rows(db, sql, [R::KIND], |row| Ok(self.record_damage(record(row)))))
    }

    /// The bans that were written after a version, oldest first.
    pub fn bans_since(&self, version: Version) -> Result<Vec<Checked<AuthRecord<Ban>>>, StoreError> {
        let sql = &format!(
            "SELECT {RECORD} FROM records INDEXED BY bans_by_version WHERE kind = 'ban' AND version > ? ORDER BY version"
        );
        self.read(|db| rows(db, sql, [version], |row| Ok(self.record_damage(record(row)))))
    }

    pub fn page<R: Record>(&self, after: &str, limit: u32) -> Result<Vec<(String, Versioned<R>)>, StoreError> {
        let sql = &format!("SELECT {RECORD} FROM records WHERE kind = ? AND id > ? ORDER BY id");
        self.intact(sql, (R::KIND, after), limit)
    }

    pub fn unfinished_records<R: Record>(
        &self,
        after: &str,
        limit: u32,
    ) -> Result<Vec<(String, Versioned<R>)>, StoreError> {
        let sql = &format!(
            "SELECT {RECORD} FROM records INDEXED BY records_unfinished
                   WHERE kind = ? AND unfinished AND id > ? ORDER BY id"
        );
        self.intact(sql, (R::KIND, after), limit)
    }

    /// Damaged ones count too, as a replica may repair them at any time.
    pub fn has_unfinished_records<R: Record>(&self) -> Result<bool, StoreError> {
        let sql = "SELECT 1 FROM records INDEXED BY records_unfinished WHERE kind = ? AND unfinished LIMIT 1";
        self.read(|db| Ok(row(db, sql, [R::KIND], |_| Ok(()))?.is_some()))
    }

    /// An account's records of one kind, in order of id.
    pub fn owned_by<R: Record>(
        &self,
        owner: impl Into<AccountRef>,
        after: &str,
        limit: u32,
    ) -> Result<Vec<(String, Versioned<R>)>, StoreError> {
        let sql = &format!(
            "SELECT {RECORD} FROM records INDEXED BY records_by_owner
                   WHERE kind = ? AND owner = ? AND id > ? ORDER BY id"
        );
        self.intact(sql, (R::KIND, owner.into().as_str(), after), limit)
    }

    /// Fails if [`Self::owned_by`] leaves one out as damaged.
    pub async fn check_owned_by<R: Record>(&self, owner: AccountKey) -> Result<(), StoreError> {
        self.scan(move |db| {
            let sql = format!("SELECT {RECORD} FROM records INDEXED BY records_by_owner WHERE kind = ? AND owner = ?");
            rows(db, &sql, [R::KIND, owner.as_str()], verify_record).map(drop)
        })
        .await
    }

    /// What a write has to expect to replace a record that fails its checksum.
    pub fn unchecked_version<R: Record>(&self, id: &str) -> Result<Option<Version>, StoreError> {
        let sql = "SELECT version FROM records WHERE kind = ? AND id = ?";
        self.read(|db| row(db, sql, [R::KIND, id], |row| Ok(row.get(0)?)))
    }

    /// Each record's stored checksum, by id, whether or not it holds. For kinds of which there are few.
    pub fn checksums<R: Record>(&self) -> Result<HashMap<String, i64>, StoreError> {
        let sql = "SELECT id, checksum FROM records WHERE kind = ?";
        let found = self.read(|db| rows(db, sql, [R::KIND], |row| Ok(row.get(0).ok().zip(row.get(1).ok()))))?;
        Ok(found.into_iter().flatten().collect())
    }

    fn intact<R: Record>(
        &self,
        sql: &str,
        parameters: impl rusqlite::Params,
        limit: u32,
    ) -> Result<Vec<(String, Versioned<R>)>, StoreError> {
        self.read(|db| {
            let mut statement = db.prepare_cached(sql)?;
            let found = statement.query_and_then(parameters, record)?;
            found.filter_map(|found| self.unless_damaged(found)).take(limit as usize).collect()
        })
    }

    /// Stores the record if its version is as expected.
    pub async fn put<R: Record>(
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

    /// Removes up to `limit` records whose time is over, and says how many. A user goes only if it expired by `users_by`.
    pub async fn remove_expired(
        &self,
        now: UnixTime,
        users_by: Option<UnixTime>,
        limit: u32,
    ) -> Result<i64, StoreError> {
        let sql = "DELETE FROM records WHERE rowid IN (SELECT rowid FROM records WHERE expires_at <= ? AND (kind != ? OR expires_at <= ?)
            AND checksum = digest(kind, id, owner, expires_at, unfinished, body) + version LIMIT ?)";
        self.0.writer.commit(move |db| Ok(execute(db, sql, (now, IssuedUser::KIND, users_by, limit))? as i64)).await
    }
}

pub(super) fn all<R: Record>(db: &Connection) -> Result<Vec<(String, Versioned<R>)>, StoreError> {
    rows(db, &format!("SELECT {RECORD} FROM records WHERE kind = ? ORDER BY id"), [R::KIND], record)
}

pub(super) fn write_record<R: Record>(db: &Connection, id: &str, record: &R) -> Result<Version, StoreError> {
    let version = next_version(db)?;
    write_raw(db, &RawRecord::of(id, record)?, version).map(|()| version)
}

pub(super) fn write_raw(db: &Connection, record: &RawRecord, version: Version) -> Result<(), StoreError> {
    let RawRecord { kind, id, owner, expires_at, unfinished, body } = record;
    let columns = (kind, id, version, owner.as_ref().map(AccountRef::as_str), expires_at, unfinished, body);
    execute(
        db,
        "INSERT OR REPLACE INTO records VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, digest(?1, ?2, ?4, ?5, ?6, ?7) + ?3)",
        columns,
    )
    .map(drop)
}

pub(super) fn raw(row: &Row) -> Result<Versioned<RawRecord>, StoreError> {
    verify_record(row)?;
    let (kind, id, owner, expires_at, unfinished, body, version) = row.try_into()?;
    let owner = Option::map(owner, |key: String| key.parse()).transpose()?;
    Ok(Versioned { version, value: RawRecord { kind, id, owner, expires_at, unfinished, body } })
}

fn record<R: Record>(row: &Row) -> Result<(String, Versioned<R>), StoreError> {
    verify_record(row)?;
    Ok((row.get(1)?, Versioned { version: row.get(6)?, value: serde_json::from_str(&row.get::<_, String>(5)?)? }))
}
