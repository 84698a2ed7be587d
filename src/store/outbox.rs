//! Audit entries on their way into a replicated log, and those that have come out of it.

use rusqlite::{Connection, params};

use super::{
    Store, StoreError, audit,
    sql::{execute, row, rows},
};
use crate::{
    claims::{AccountRef, UnixTime},
    model::{AuditEntry, Header, NotedAudit, Version},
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

    pub fn remove_from_outbox(&self, sent: Vec<NotedAudit>) {
        self.0.writer.commit_lazily(move |db| sent.iter().try_for_each(|noted| remove_from_outbox(db, &noted.id)));
    }

    /// The entries that are due, in order, each with the number to go on after.
    pub fn outbox(&self, now: UnixTime, after: i64, limit: u32) -> Result<Vec<(i64, NotedAudit)>, StoreError> {
        let sql = "SELECT rowid, id, entry FROM outbox WHERE rowid > ? AND due <= ? ORDER BY rowid LIMIT ?";
        self.read(|db| {
            rows(db, sql, (after, now, limit), |row| {
                let entry = serde_json::from_str(&row.get::<_, String>(2)?)?;
                Ok((row.get(0)?, NotedAudit { id: row.get(1)?, number: None, entry }))
            })
        })
    }

    /// The version up to which to trim: at most `limit` entries from before a time, and not the latest `kept`.
    /// Entries that share a version go when the last of them may.
    pub async fn oldest_logged(&self, before: UnixTime, limit: u32, kept: u32) -> Result<Option<Version>, StoreError> {
        let sql = "SELECT max(version) FROM (SELECT id, time, version FROM audit ORDER BY id LIMIT ?) AS old
                   WHERE time < ? AND id <= (SELECT id FROM audit ORDER BY id DESC LIMIT 1 OFFSET ?)
                   AND version IS NOT (SELECT version FROM audit WHERE id > old.id ORDER BY id LIMIT 1)";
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

/// An id that the trail has is passed over, unless it is from an earlier history, whose entries are about to be dropped.
pub(super) fn write_logged(
    db: &Connection,
    logged: &[NotedAudit],
    version: Version,
    header: &Header,
) -> Result<(), StoreError> {
    // With OR REPLACE, SQLite would copy each page that a row touches, to be able to take the statement back.
    let sql = "INSERT OR FAIL INTO audit VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10)
               ON CONFLICT (noted_as) WHERE noted_as IS NOT NULL DO UPDATE SET id = ?1, version = ?9 WHERE version <= ?11
               ON CONFLICT (id) DO UPDATE SET (time, actor, action, account, cluster, outcome, detail, version, noted_as)
               = (?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10)";
    for (NotedAudit { id, number: initial, entry }, number) in logged.iter().zip(header.audit_numbers(version)) {
        let AuditEntry { time, actor, action, account, cluster, outcome, detail } = entry;
        let (number, noted_as) = initial.map_or((number, Some(id)), |initial| (initial, None));
        let account = account.as_ref().map(AccountRef::as_str);
        execute(
            db,
            sql,
            (number, time, actor, action, account, cluster, outcome, detail, version, noted_as, header.base),
        )?;
        noted_as.map(|id| remove_from_outbox(db, id)).transpose()?;
    }
    Ok(())
}

/// Numbers and versions rise together, so the numbers bound the search.
pub(super) fn trim_logged(db: &Connection, through: Version, header: &Header) -> Result<(), StoreError> {
    let sql = "DELETE FROM audit WHERE id < ? AND version <= ?";
    execute(db, sql, [header.audit_numbers(through).end, through]).map(drop)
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

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::*;
    use crate::{
        model::{Action, Change, Entry},
        store::{AuditFilter, ReceivedEntry},
    };

    struct Replica {
        store: Store,
        header: Header,
        version: Version,
        _folder: TempDir,
    }

    impl Replica {
        /// Its log begins above version 1,000.
        fn new(more_of_header: &str) -> Self {
            let header = format!(r#"{{"format": 2, "history": "one", "base": 1000, "ancestors": []{more_of_header}}}"#);
            let (folder, header) = (TempDir::new().unwrap(), serde_json::from_str(&header).unwrap());
            Self { store: Store::open(folder.path()).unwrap(), header, version: 1000, _folder: folder }
        }

        async fn apply(&mut self, entry: Entry) {
            self.version += 1;
            let arrival = ReceivedEntry { version: self.version, entry, is_own: false, is_delivered: false };
            self.store.apply(vec![arrival], &self.header, self.store.log_position().unwrap(), 0).await.unwrap();
        }

        /// Each audit entry's id is its time. An entry of the log has room for so many.
        async fn log(&mut self, times: &[UnixTime], room: usize) {
            let noted = |&time: &UnixTime| NotedAudit {
                id: time.to_string(),
                number: None,
                entry: AuditEntry::own(time, Action::Push),
            };
            let fits = |entry: &Entry| matches!(&entry.change, Change::Audits(some) if some.len() <= room);
            for entry in Entry::of_audits(&Vec::from_iter(times.iter().map(noted)), &self.header, fits) {
                self.apply(entry).await;
            }
        }

        /// Numbers and times.
        async fn trail(&self) -> Vec<(i64, UnixTime)> {
            let trail = self.store.audit_log(AuditFilter { limit: 99, ..AuditFilter::default() }).await.unwrap();
            trail.into_iter().map(|(number, entry)| (number, entry.time)).collect()
        }
    }

    #[tokio::test]
    async fn entries_keep_their_order_and_one_that_is_logged_twice_counts_once() {
        let mut replica = Replica::new(r#", "audits_per_entry": 4"#);

        replica.log(&[1, 2, 3, 4, 5], 4).await;
        replica.log(&[5, 6, 2, 7], 2).await;

        let numbers = [1004, 1005, 1006, 1007, 1008, 1013, 1017];
        assert_eq!(replica.trail().await, Vec::from_iter(numbers.into_iter().zip(1..)));
    }

    #[tokio::test]
    async fn in_a_log_of_an_earlier_release_each_has_an_entry_and_its_version_for_a_number() {
        let mut replica = Replica::new("");

        replica.log(&[1, 2], 4).await;

        assert_eq!(replica.trail().await, [(1001, 1), (1002, 2)]);
    }

    #[tokio::test]
    async fn entries_that_share_a_version_are_trimmed_when_the_last_is_old_enough() {
        let mut replica = Replica::new(r#", "audits_per_entry": 2"#);
        replica.log(&[1, 2, 3, 4, 5], 2).await;

        for (before, limit, kept, through) in [
            (2, 9, 0, None),
            (4, 9, 0, Some(1001)),
            (9, 3, 0, Some(1001)),
            (9, 9, 2, Some(1001)),
            (9, 9, 0, Some(1003)),
        ] {
            assert_eq!(replica.store.oldest_logged(before, limit, kept).await, Ok(through), "{before} {limit} {kept}");
        }
        replica.apply(Entry::new("trim".into(), Change::Trim { through: 1002 })).await;

        assert_eq!(replica.trail().await, [(1006, 5)]);
    }
}
