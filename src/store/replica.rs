//! Applies a replicated log, and exports the store to fill one.

use rusqlite::{Connection, Row};

use super::{
    RowName, Store, StoreError, accounts, audit,
    cache::Cache,
    checksum::{ACCOUNT, RECORD, verify_account, verify_record},
    outbox,
    progress::mark_change_undelivered,
    records,
    sql::{execute, next_version, row, rows},
};
use crate::{
    claims::UnixTime,
    model::{Account, Change, Entry, Header, LegacyRoster, LogPosition, NotedAudit, PROVISIONAL, Record, Version},
};

/// More entries at once are a replica catching up, and nobody is about to read them.
const MAX_CACHED: usize = 1024;

/// An entry as it was read from the log.
pub struct ReceivedEntry {
    pub version: Version,
    pub entry: Entry,
    /// This process wrote it.
    pub is_own: bool,
    /// Another replica has said that every server has it.
    pub is_delivered: bool,
}

/// Where reading the store out goes on.
#[derive(Debug, Clone, Copy, Default)]
pub struct Cursor {
    table: usize,
    row: i64,
}

impl Store {
    pub fn log_position(&self) -> Result<LogPosition, StoreError> {
        self.read(log_position)
    }

    /// The highest version or audit number.
    pub fn highest_number(&self) -> Result<Version, StoreError> {
        let sql = "SELECT max(version, coalesce((SELECT max(id) FROM audit), 0)) FROM position";
        self.read(|db| Ok(db.prepare_cached(sql)?.query_one([], |row| row.get(0))?))
    }

    /// Stores entries and the place that they lead to, in one commit. Entries that it has are passed over.
    ///
    /// `Conflict` means that an entry replaces an older version than the store has, so the log has lost writes.
    pub async fn apply(
        &self,
        arrivals: Vec<ReceivedEntry>,
        header: &Header,
        reached: LogPosition,
        now: UnixTime,
    ) -> Result<(), StoreError> {
        let (header, readers) = (header.clone(), self.0.readers.clone());
        let base = header.base;
        let write = move |db: &Connection| {
            let mut news = Vec::with_capacity(arrivals.len());
            for arrival in arrivals {
                let held = held_version(db, &arrival.entry.change)?.filter(|&version| version > base);
                if held < Some(arrival.version) {
                    if arrival.entry.change.is_lasting() && arrival.entry.replaces < held {
                        return Err(StoreError::Conflict);
                    }
                    news.push(arrival);
                }
            }
            let latest = news.last().map_or(0, |arrival| arrival.version);
            let cache = Some(&readers.cache).filter(|_| news.len() <= MAX_CACHED);
            news.into_iter().try_for_each(|arrival| write_entry(db, arrival, &header, cache, now))?;
            if log_position(db)?.holds.history != reached.holds.history {
                drop_superseded(db, base)?;
            }
            let sql = "UPDATE position SET version = max(version, ?), place = ?";
            Ok(execute(db, sql, (latest, serde_json::to_string(&reached)?))? as i64)
        };
        self.0.writer.commit(write).await.map(drop)
    }

    pub async fn set_log_position(&self, place: &LogPosition) -> Result<(), StoreError> {
        let json = serde_json::to_string(place)?;
        self.0.writer.commit(move |db| Ok(execute(db, "UPDATE position SET place = ?", [json])? as i64)).await.map(drop)
    }

    /// Stores what lookups need before there is a log, unless the store has it. It is no part of any history.
    pub async fn put_provisional(&self, change: Change) -> Result<(), StoreError> {
        let write = move |db: &Connection| {
            match (held_version(db, &change)?, change) {
                (None, Change::Account(account)) => accounts::write_account(db, *account, PROVISIONAL, None)?,
                (None, Change::Record(record)) => records::write_raw(db, &record, PROVISIONAL)?,
                _ => {}
            }
            Ok(0)
        };
        self.0.writer.commit(write).await.map(drop)
    }

    pub fn version_of(&self, change: &Change) -> Result<Option<Version>, StoreError> {
        unless_damaged(self.read(|db| checked_version(db, change)))
    }

    pub fn change_named(&self, name: &RowName) -> Result<Option<(Version, Change)>, StoreError> {
        self.read(|db| change_named(db, name))
    }

    /// Stores a sound copy of a row, unless the row has been replaced meanwhile.
    pub async fn repair(&self, name: RowName, change: Change, version: Version) -> Result<(), StoreError> {
        let write = move |db: &Connection| {
            match (change_named(db, &name), change) {
                (Err(StoreError::Damaged(_)), Change::Account(account)) => {
                    accounts::write_account(db, *account, version, None)?
                }
                (Err(StoreError::Damaged(_)), Change::Record(record)) => records::write_raw(db, &record, version)?,
                _ => {}
            }
            Ok(0)
        };
        self.0.writer.commit(write).await.map(drop)
    }

    /// Stores rows whatever the store has in their place, as changes that every server has to confirm. Versions then
    /// go on above `position`, so that the store counts as having all that another had up to there.
    pub async fn overwrite(&self, changes: Vec<Change>, position: Version) -> Result<(), StoreError> {
        let write = move |db: &Connection| {
            execute(db, "UPDATE position SET version = max(version, ?)", [position])?;
            for change in changes {
                match change {
                    Change::Account(account) => write_account(db, *account, next_version(db)?, None)?,
                    Change::Record(record) if record.kind == LegacyRoster::KIND => {
                        records::write_raw(db, &record, PROVISIONAL)?
                    }
                    Change::Record(record) => records::write_raw(db, &record, next_version(db)?)?,
                    _ => {}
                }
            }
            Ok(0)
        };
        self.0.writer.commit(write).await.map(drop)
    }

    /// To be called before a write that goes through no replicated log. A replica's store then starts a history of
    /// its own, so that it cannot pass for a copy of the log. Says whether it was a replica's.
    pub async fn stand_alone(&self, history: String) -> Result<bool, StoreError> {
        let before = self.log_position()?;
        if before.following.is_none() {
            return Ok(false);
        }
        let holds = crate::model::HistoryVersion { history, version: 0 };
        let alone = serde_json::to_string(&LogPosition { holds, ancestors: before.lineage(), following: None })?;
        let write = move |db: &Connection| {
            outbox::empty(db)?;
            execute(db, "UPDATE undelivered SET origin = 'repair'", [])?;
            Ok(execute(db, "UPDATE position SET place = ?", [alone])? as i64)
        };
        self.0.writer.commit(write).await.map(|_| true)
    }

    /// The next few accounts, records or audit entries. None are left when it gives none.
    pub async fn export_page(&self, mut cursor: Cursor, limit: u32) -> Result<(Vec<Change>, Cursor), StoreError> {
        type Table = (String, fn(&Row) -> Result<Change, StoreError>);
        let tables: [Table; 3] = [
            (format!("{ACCOUNT}, rowid FROM accounts WHERE version > 0 AND"), |row| {
                Ok(Change::Account(accounts::account(row)?.value.into()))
            }),
            (
                format!("{RECORD}, rowid FROM records WHERE version > 0 AND kind != '{}' AND", LegacyRoster::KIND),
                |row| records::raw(row).map(|found| Change::Record(found.value)),
            ),
            (format!("{}, rowid FROM audit WHERE", audit::COLUMNS), |row| {
                audit::entry(row).map(|(number, entry)| Change::Audit { number: Some(number), entry })
            }),
        ];
        self.scan(move |db| {
            while let Some((selection, change)) = tables.get(cursor.table) {
                let sql = format!("SELECT {selection} rowid > ? ORDER BY rowid LIMIT ?");
                let page = rows(db, &sql, (cursor.row, limit), |row| {
                    Ok((change(row)?, row.get::<_, i64>(row.as_ref().column_count() - 1)?))
                })?;
                if let Some(&(_, row)) = page.last() {
                    return Ok((page.into_iter().map(|(change, _)| change).collect(), Cursor { row, ..cursor }));
                }
                cursor = Cursor { table: cursor.table + 1, row: 0 };
            }
            Ok((Vec::new(), cursor))
        })
        .await
    }

    /// The ids and versions of the records of a kind that expired by a time.
    pub fn expired(&self, kind: &str, by: UnixTime, limit: u32) -> Result<Vec<(String, Version)>, StoreError> {
        let sql =
            &format!("SELECT {RECORD} FROM records INDEXED BY records_expiring WHERE expires_at <= ? AND kind = ?");
        self.read(|db| {
            let mut statement = db.prepare_cached(sql)?;
            let found =
                statement.query_and_then((by, kind), |row| records::raw(row).map(|it| (it.value.id, it.version)))?;
            found.filter_map(|found| self.unless_damaged(found)).take(limit as usize).collect()
        })
    }

    pub fn remove(&self, kind: &'static str, id: String, version: Version) {
        let sql = "DELETE FROM records WHERE kind = ? AND id = ? AND version = ?";
        self.0.writer.commit_lazily(move |db| execute(db, sql, (kind, id, version)).map(drop));
    }
}

pub(super) fn log_position(db: &Connection) -> Result<LogPosition, StoreError> {
    let (position, json): (Version, String) =
        db.prepare_cached("SELECT version, place FROM position")?.query_one([], |row| row.try_into())?;
    let mut place: LogPosition = serde_json::from_str(&json)?;
    if place.following.is_none() {
        place.holds.version = position;
    }
    Ok(place)
}

pub(super) fn change_named(db: &Connection, name: &RowName) -> Result<Option<(Version, Change)>, StoreError> {
    match name {
        RowName::Account { key, cluster } => {
            let sql = format!("SELECT {ACCOUNT} FROM accounts WHERE key = ? AND cluster = ?");
            let found = row(db, &sql, [key, cluster], accounts::account)?;
            Ok(found.map(|found| (found.version, Change::Account(found.value.into()))))
        }
        RowName::Record { kind, id } => {
            let found =
                row(db, &format!("SELECT {RECORD} FROM records WHERE kind = ? AND id = ?"), [kind, id], records::raw)?;
            Ok(found.map(|found| (found.version, Change::Record(found.value))))
        }
    }
}

/// A damaged row has none, so that any entry replaces it.
fn held_version(db: &Connection, change: &Change) -> Result<Option<Version>, StoreError> {
    unless_damaged(checked_version(db, change))
}

fn unless_damaged(version: Result<Option<Version>, StoreError>) -> Result<Option<Version>, StoreError> {
    if matches!(version, Err(StoreError::Damaged(_))) { Ok(None) } else { version }
}

fn checked_version(db: &Connection, change: &Change) -> Result<Option<Version>, StoreError> {
    match change {
        Change::Account(account) => {
            let sql = format!("SELECT {ACCOUNT} FROM accounts WHERE key = ? AND cluster = ?");
            row(db, &sql, [account.key.as_str(), &account.cluster], |row| {
                verify_account(row).and_then(|()| Ok(row.get(4)?))
            })
        }
        Change::Record(record) => {
            let sql = format!("SELECT {RECORD} FROM records WHERE kind = ? AND id = ?");
            row(db, &sql, [&record.kind, &record.id], |row| verify_record(row).and_then(|()| Ok(row.get(6)?)))
        }
        _ => Ok(None),
    }
}

fn write_entry(
    db: &Connection,
    arrival: ReceivedEntry,
    header: &Header,
    cache: Option<&Cache>,
    now: UnixTime,
) -> Result<(), StoreError> {
    for (id, entry) in arrival.entry.audit_entries() {
        outbox::queue_for_change(db, &id, entry, arrival.is_own, now)?;
    }
    let ReceivedEntry { version, entry: Entry { id, change, .. }, is_delivered, .. } = arrival;
    match change {
        Change::Account(account) if is_delivered => accounts::write_account(db, *account, version, None),
        Change::Account(account) => write_account(db, *account, version, cache),
        Change::Record(record) => records::write_raw(db, &record, version),
        Change::Audit { number, entry } => {
            outbox::write_logged(db, &[NotedAudit { id, number, entry }], version, header)
        }
        Change::Audits(noted) => outbox::write_logged(db, &noted, version, header),
        Change::Trim { through } => outbox::trim_logged(db, through, header),
        Change::Begin | Change::Open | Change::Barrier { .. } => Ok(()),
    }
}

fn write_account(db: &Connection, account: Account, version: Version, cache: Option<&Cache>) -> Result<(), StoreError> {
    let sql = "SELECT generation, served = ? FROM accounts WHERE key = ? AND cluster = ? AND version > 0";
    let held: Option<(i64, bool)> =
        row(db, sql, [&account.served.jwt, account.key.as_str(), &account.cluster], |row| Ok(row.try_into()?))?;
    let (replaced, is_same) = held.unwrap_or_default();
    if !is_same {
        let observed = replaced.min(account.generation - 1);
        mark_change_undelivered(db, (&account.cluster, account.key), version, observed, account.served.since)?;
    }
    accounts::write_account(db, account, version, cache)
}

/// The log's initial entries have replaced all that this store held, but for what had expired there or was never acknowledged.
fn drop_superseded(db: &Connection, base: Version) -> Result<(), StoreError> {
    execute(db, "DELETE FROM records WHERE version BETWEEN 1 AND ? AND kind != ?", (base, LegacyRoster::KIND))?;
    execute(db, "DELETE FROM audit WHERE coalesce(version, 0) <= ?", [base])?;
    execute(
        db,
        "UPDATE accounts SET version = ?2, checksum = checksum - version + ?2 WHERE version BETWEEN 1 AND ?1",
        (base, PROVISIONAL),
    )
    .map(drop)
}
