//! Applies a replicated log, and reads the store out to seed one.

use rusqlite::{Connection, Row};

use super::{Store, StoreError, accounts, audit, execute, outbox, progress::Origin, records, row, rows};
use crate::{
    claims::UnixTime,
    model::{Account, Change, Entry, Header, PROVISIONAL, Place, RawRecord, Record, RosterRecord, Version},
};

/// An entry as it was read from the log.
pub struct Arrival {
    pub version: Version,
    pub entry: Entry,
    /// This process wrote it, and is delivering it.
    pub is_own: bool,
}

/// Where reading the store out goes on.
#[derive(Debug, Clone, Copy, Default)]
pub struct Cursor {
    table: usize,
    row: i64,
}

impl Store {
    pub fn place(&self) -> Result<Place, StoreError> {
        self.read(place)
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
        arrivals: Vec<Arrival>,
        header: &Header,
        reached: Place,
        now: UnixTime,
    ) -> Result<(), StoreError> {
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
            news.into_iter().try_for_each(|arrival| write_entry(db, arrival, now))?;
            if place(db)?.holds.history != reached.holds.history {
                drop_unseeded(db, base)?;
            }
            let sql = "UPDATE position SET version = max(version, ?), place = ?";
            Ok(execute(db, sql, (latest, serde_json::to_string(&reached)?))? as i64)
        };
        self.0.writer.commit(write).await.map(drop)
    }

    pub async fn set_place(&self, place: &Place) -> Result<(), StoreError> {
        let json = serde_json::to_string(place)?;
        self.0.writer.commit(move |db| Ok(execute(db, "UPDATE position SET place = ?", [json])? as i64)).await.map(drop)
    }

    /// Stores what lookups need before there is a log, unless the store has it. It is no part of any history.
    pub async fn put_provisional(&self, change: Change) -> Result<(), StoreError> {
        let write = move |db: &Connection| {
            match (held_version(db, &change)?, change) {
                (None, Change::Account(account)) => accounts::write_account(db, *account, PROVISIONAL)?,
                (None, Change::Record(record)) => records::write_raw(db, &record, PROVISIONAL)?,
                _ => {}
            }
            Ok(0)
        };
        self.0.writer.commit(write).await.map(drop)
    }

    /// The roster is this process's own view, and never goes into a log.
    pub async fn put_roster(
        &self,
        cluster: &str,
        roster: impl FnOnce() -> RosterRecord + Send + 'static,
    ) -> Result<(), StoreError> {
        let cluster = cluster.to_owned();
        // Taken in the writer's turn, so that an older view cannot replace a newer one.
        let write = move |db: &Connection| {
            records::write_raw(db, &RawRecord::of(&cluster, &roster())?, PROVISIONAL).map(|()| 0)
        };
        self.0.writer.commit(write).await.map(drop)
    }

    pub fn version_of(&self, change: &Change) -> Result<Option<Version>, StoreError> {
        self.read(|db| held_version(db, change))
    }

    /// To be called before a write that goes through no replicated log. A replica's store then starts a history of
    /// its own, so that it cannot pass for a copy of the log. Says whether it was a replica's.
    pub async fn stand_alone(&self, history: String) -> Result<bool, StoreError> {
        let before = self.place()?;
        if before.following.is_none() {
            return Ok(false);
        }
        let holds = crate::model::Mark { history, version: 0 };
        let alone = serde_json::to_string(&Place { holds, ancestors: before.lineage(), following: None })?;
        let write = move |db: &Connection| {
            outbox::empty(db)?;
            execute(db, "UPDATE undelivered SET origin = 'repair'", [])?;
            Ok(execute(db, "UPDATE position SET place = ?", [alone])? as i64)
        };
        self.0.writer.commit(write).await.map(|_| true)
    }

    /// The next few accounts, records or audit entries. None are left when it gives none.
    pub async fn read_out(&self, mut cursor: Cursor, limit: u32) -> Result<(Vec<Change>, Cursor), StoreError> {
        type Table = (String, fn(&Row) -> Result<Change, StoreError>);
        let tables: [Table; 3] = [
            ("version, served, body, rowid FROM accounts WHERE version > 0 AND".into(), |row| {
                Ok(Change::Account(accounts::account(row)?.value.into()))
            }),
            (
                format!(
                    "{}, rowid FROM records WHERE version > 0 AND kind != '{}' AND",
                    records::RAW,
                    RosterRecord::KIND
                ),
                |row| records::raw(row).map(Change::Record),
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

    /// The ids and versions of records that may leave the log.
    pub fn removable(&self, now: UnixTime, limit: u32) -> Result<Vec<(String, Version)>, StoreError> {
        let sql =
            "SELECT id, version FROM records INDEXED BY records_expiring WHERE expires_at <= ? AND kind = ? LIMIT ?";
        self.read(|db| rows(db, sql, (now, RawRecord::REMOVABLE, limit), |row| Ok(row.try_into()?)))
    }

    pub fn remove(&self, id: String, version: Version) {
        let sql = "DELETE FROM records WHERE kind = ? AND id = ? AND version = ?";
        self.0.writer.commit_lazily(move |db| execute(db, sql, (RawRecord::REMOVABLE, id, version)).map(drop));
    }
}

pub(super) fn place(db: &Connection) -> Result<Place, StoreError> {
    let (position, json): (Version, String) =
        db.prepare_cached("SELECT version, place FROM position")?.query_one([], |row| row.try_into())?;
    let mut place: Place = serde_json::from_str(&json)?;
    if place.following.is_none() {
        place.holds.version = position;
    }
    Ok(place)
}

fn held_version(db: &Connection, change: &Change) -> Result<Option<Version>, StoreError> {
    let (sql, names) = match change {
        Change::Account(account) => {
            ("SELECT version FROM accounts WHERE key = ? AND cluster = ?", [account.key.as_str(), &account.cluster])
        }
        Change::Record(record) => {
            ("SELECT version FROM records WHERE kind = ? AND id = ?", [record.kind.as_str(), &record.id])
        }
        _ => return Ok(None),
    };
    row(db, sql, names, |row| Ok(row.get(0)?))
}

fn write_entry(db: &Connection, arrival: Arrival, now: UnixTime) -> Result<(), StoreError> {
    let Arrival { version, entry: Entry { id, change, audit, .. }, is_own } = arrival;
    if let Some(entry) = audit {
        outbox::queue_for_change(db, &id, &entry, is_own, now)?;
    }
    match change {
        Change::Account(account) => {
            write_account(db, *account, version, if is_own { Origin::Own } else { Origin::Peer })
        }
        Change::Record(record) => records::write_raw(db, &record, version),
        Change::Audit { number, entry } => outbox::write_logged(db, &id, number.unwrap_or(version), version, &entry),
        Change::Trim { through } => outbox::trim_logged(db, through),
        Change::Begin | Change::Open | Change::Barrier { .. } => Ok(()),
    }
}

fn write_account(db: &Connection, account: Account, version: Version, origin: Origin) -> Result<(), StoreError> {
    let sql = "SELECT generation, served = ? FROM accounts WHERE key = ? AND cluster = ? AND version > 0";
    let held: Option<(i64, bool)> =
        row(db, sql, [&account.served.jwt, account.key.as_str(), &account.cluster], |row| Ok(row.try_into()?))?;
    let (replaced, is_same) = held.unwrap_or_default();
    if !is_same {
        origin.owe(db, &account, version, replaced.min(account.generation - 1))?;
    }
    accounts::write_account(db, account, version)
}

/// The seed has replaced all that this store held, but for what had expired there or was never acknowledged.
fn drop_unseeded(db: &Connection, base: Version) -> Result<(), StoreError> {
    execute(db, "DELETE FROM records WHERE version BETWEEN 1 AND ? AND kind != ?", (base, RosterRecord::KIND))?;
    execute(db, "DELETE FROM audit WHERE coalesce(version, 0) <= ?", [base])?;
    execute(db, "UPDATE accounts SET version = ?2 WHERE version BETWEEN 1 AND ?1", (base, PROVISIONAL)).map(drop)
}
