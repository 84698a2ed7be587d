//! Audit entries on their way into a replicated log, and those that have come out of it.

use rusqlite::{Connection, params};

use super::{
    Store, StoreError, audit,
    sql::{execute, row, rows},
};
use crate::{
    claims::UnixTime,
    model::{AuditEntry, Change, Entry, Version},
};

const MAX_WAITING: i64 = 100_000;

/// A change's writer has this long to put its entry into the trail, before the other replicas do.
const WRITERS_TURN: UnixTime = 10;

/// The entry of a change that is older than this has long been in the trail, and may have been trimmed from it.
const LONG_AGO: UnixTime = 3600;

impl Store {
    pub fn add_to_outbox(&self, id: String, entry: AuditEntry) {
        self.0.writer.commit_lazily(move |db| add_to_outbox(db, &id, &entry, 0));
    }

    pub fn remove_from_outbox(&self, id: String) {
        self.0.writer.commit_lazily(move |db| remove_from_outbox(db, &id));
    }

    /// The entries that are due, in order, each with the number to go on after.
    pub fn outbox(&self, now: UnixTime, after: i64, limit: u32) -> Result<Vec<(i64, Entry)>, StoreError> {
        let sql = "SELECT rowid, id, entry FROM outbox WHERE rowid > ? AND due <= ? ORDER BY rowid LIMIT ?";
        self.read(|db| {
            rows(db, sql, (after, now, limit), |row| {
                let entry = serde_json::from_str(&row.get::<_, String>(2)?)?;
                Ok((row.get(0)?, Entry::new(row.get(1)?, Change::Audit { number: None, entry })))
            })
        })
    }

    /// The version up to which to trim: at most `limit` entries from before a time, and not the latest `kept`.
    pub async fn oldest_logged(&self, before: UnixTime, limit: u32, kept: u32) -> Result<Option<Version>, StoreError> {
        let sql = "SELECT max(version) FROM (SELECT id, time, version FROM audit ORDER BY id LIMIT ?)
                   WHERE time < ? AND id <= (SELECT id FROM audit ORDER BY id DESC LIMIT 1 OFFSET ?)";
        self.scan(move |db| Ok(row(db, sql, (limit, before, kept), |row| Ok(row.get(0)?))?.flatten())).await
    }
}

pub(super) fn queue_for_change(
    db: &Connection,
    id: &str,
    entry: &AuditEntry,
    is_own: bool,
    now: UnixTime,
) -> Result<(), StoreError> {
    match is_own {
        true => add_to_outbox(db, id, entry, 0),
        false if entry.time > now - LONG_AGO => add_to_outbox(db, id, entry, now + WRITERS_TURN),
        false => Ok(()),
    }
}

pub(super) fn write_logged(
    db: &Connection,
    id: &str,
    number: i64,
    version: Version,
    entry: &AuditEntry,
) -> Result<(), StoreError> {
    audit::insert(db, Some(number), Some(version), entry)?;
    remove_from_outbox(db, id)
}

/// Numbers and versions rise together, and a number is never above its version.
pub(super) fn trim_logged(db: &Connection, through: Version) -> Result<(), StoreError> {
    execute(db, "DELETE FROM audit WHERE id <= ?1 AND version <= ?1", [through]).map(drop)
}

/// Moves what is waiting into the store's own trail.
pub(super) fn empty(db: &Connection) -> Result<(), StoreError> {
    for json in rows(db, "SELECT entry FROM outbox ORDER BY rowid", [], |row| Ok(row.get::<_, String>(0)?))? {
        audit::append(db, &serde_json::from_str(&json)?)?;
    }
    execute(db, "DELETE FROM outbox", []).map(drop)
}

fn add_to_outbox(db: &Connection, id: &str, entry: &AuditEntry, due: UnixTime) -> Result<(), StoreError> {
    execute(db, "INSERT OR IGNORE INTO outbox VALUES (?, ?, ?)", params![id, due, serde_json::to_string(entry)?])?;
    if execute(db, "DELETE FROM outbox WHERE rowid <= (SELECT max(rowid) FROM outbox) - ?", [MAX_WAITING])? > 0 {
        tracing::error!("an audit entry was dropped, as too many are waiting for the log");
    }
    Ok(())
}

fn remove_from_outbox(db: &Connection, id: &str) -> Result<(), StoreError> {
    execute(db, "DELETE FROM outbox WHERE id = ?", [id]).map(drop)
}
