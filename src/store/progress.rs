//! Which accounts the servers have yet to confirm. Losing a confirmation only costs a push.

use rusqlite::Connection;

use super::{
    Store, StoreError,
    sql::{self, execute, row, rows},
};
use crate::{
    claims::{AccountKey, OperatorKey, UnixTime},
    model::{Version, Versioned},
};

#[derive(Debug, Clone)]
pub struct PendingDelivery {
    /// The last generation that every server confirmed.
    pub observed: i64,
    pub error: Option<String>,
    /// A server was away or has drifted, and so may have an earlier generation than `observed`.
    pub is_repair: bool,
}

#[derive(Debug, Clone, Copy)]
pub struct Backlog {
    pub accounts: i64,
    pub oldest: Option<UnixTime>,
}

/// Marks a change as undelivered. Any replica's word that it is delivered ends that. It does not end a `repair`, of
/// whose cause only this one knows.
pub(super) fn mark_change_undelivered(
    db: &Connection,
    (cluster, key): (&str, AccountKey),
    version: Version,
    observed: i64,
    since: UnixTime,
) -> Result<(), StoreError> {
    let sql = "INSERT INTO undelivered VALUES (?1, ?2, ?3, ?4, ?5, NULL, 'change') ON CONFLICT DO NOTHING";
    execute(db, sql, (cluster, key.as_str(), version, observed, since)).map(drop)
}

impl Store {
    pub fn pending_delivery(&self, cluster: &str, key: AccountKey) -> Result<Option<PendingDelivery>, StoreError> {
        let sql = "SELECT observed, error, origin = 'repair' FROM undelivered WHERE cluster = ? AND key = ?";
        self.read(|db| {
            row(db, sql, [cluster, key.as_str()], |row| {
                Ok(PendingDelivery { observed: row.get(0)?, error: row.get(1)?, is_repair: row.get(2)? })
            })
        })
    }

    /// Undelivered accounts below a version, latest change first. Or only the repairs among them.
    pub fn undelivered(
        &self,
        cluster: &str,
        before: Version,
        only_repairs: bool,
        limit: u32,
    ) -> Result<Vec<Versioned<AccountKey>>, StoreError> {
        let sql =
            "SELECT version, key FROM undelivered WHERE cluster = ? AND version < ? AND (origin = 'repair' OR NOT ?)
                   ORDER BY version DESC LIMIT ?";
        let pending = |row: &rusqlite::Row| Ok(Versioned { version: row.get(0)?, value: sql::key(row, 1)? });
        self.read(|db| rows(db, sql, (cluster, before, only_repairs, limit), pending))
    }

    pub fn repairs(&self, cluster: &str) -> Result<Vec<AccountKey>, StoreError> {
        let sql = "SELECT key FROM undelivered WHERE cluster = ? AND origin = 'repair'";
        self.read(|db| rows(db, sql, [cluster], |row| sql::key(row, 0)))
    }

    pub async fn backlog(&self, cluster: &str) -> Result<Backlog, StoreError> {
        let (sql, cluster) = ("SELECT count(*), min(since) FROM undelivered WHERE cluster = ?", cluster.to_owned());
        let backlog = |row: &rusqlite::Row| Ok(Backlog { accounts: row.get(0)?, oldest: row.get(1)? });
        self.scan(move |db| Ok(db.prepare_cached(sql)?.query_one([cluster], backlog)?)).await
    }

    /// Deleted accounts whose lock-out or purge the servers have not confirmed.
    pub fn unfinished_deletions(&self, cluster: &str) -> Result<i64, StoreError> {
        let sql = "SELECT count(*) FROM accounts WHERE cluster = ?1 AND state = 'deleted' AND key IN (
                   SELECT key FROM undelivered WHERE cluster = ?1 UNION SELECT key FROM accounts WHERE cluster = ?1 AND unfinished_from IS NOT NULL)";
        self.read(|db| Ok(db.prepare_cached(sql)?.query_one([cluster], |row| row.get(0))?))
    }

    /// The version of the latest commit.
    pub fn position(&self) -> Result<Version, StoreError> {
        self.read(|db| Ok(db.prepare_cached("SELECT version FROM position")?.query_one([], |row| row.get(0))?))
    }

    /// The version up to which every change in the cluster has been delivered.
    pub fn delivered_through(&self, cluster: &str) -> Result<Version, StoreError> {
        let sql =
            "SELECT coalesce((SELECT min(version) - 1 FROM undelivered WHERE cluster = ?), version) FROM position";
        self.read(|db| Ok(db.prepare_cached(sql)?.query_one([cluster], |row| row.get(0))?))
    }

    pub fn note_delivered(&self, cluster: &str, key: AccountKey, generation: i64) {
        self.confirm(cluster, key, generation, true);
    }

    pub fn note_change_delivered(&self, cluster: &str, key: AccountKey, generation: i64) {
        self.confirm(cluster, key, generation, false);
    }

    fn confirm(&self, cluster: &str, key: AccountKey, generation: i64, ends_repair: bool) {
        const DONE: &str = "DELETE FROM undelivered WHERE cluster = ?1 AND key = ?2 AND (?4 OR origin != 'repair')
                            AND ?3 >= (SELECT generation FROM accounts WHERE cluster = ?1 AND key = ?2)";
        const PARTLY: &str = "UPDATE undelivered SET observed = max(observed, ?3)
                              WHERE cluster = ?1 AND key = ?2 AND (?4 OR origin != 'repair')";
        let parameters = (cluster.to_owned(), key.to_string(), generation, ends_repair);
        self.0.writer.commit_lazily(move |db| match execute(db, DONE, parameters.clone())? {
            0 => execute(db, PARTLY, parameters).map(drop),
            _ => Ok(()),
        });
    }

    /// Another replica has seen every change up to this version delivered.
    pub fn note_delivered_through(&self, cluster: &str, version: Version) {
        let sql = "DELETE FROM undelivered WHERE cluster = ?1 AND version <= ?2 AND origin != 'repair'
                   AND (SELECT version FROM accounts WHERE cluster = ?1 AND key = undelivered.key) <= ?2";
        let parameters = (cluster.to_owned(), version);
        self.0.writer.commit_lazily(move |db| execute(db, sql, parameters).map(drop));
    }

    pub fn note_undelivered(&self, cluster: &str, key: AccountKey, error: String) {
        let sql = "UPDATE undelivered SET error = ?3 WHERE cluster = ?1 AND key = ?2 AND error IS NOT ?3";
        let parameters = (cluster.to_owned(), key.to_string(), error);
        self.0.writer.commit_lazily(move |db| execute(db, sql, parameters).map(drop));
    }

    /// Marks an account as undelivered again.
    pub async fn mark_undelivered(&self, cluster: &str, key: AccountKey, now: UnixTime) -> Result<(), StoreError> {
        self.mark_each_undelivered(cluster, vec![key], now).await
    }

    pub async fn mark_each_undelivered(
        &self,
        cluster: &str,
        keys: Vec<AccountKey>,
        now: UnixTime,
    ) -> Result<(), StoreError> {
        let (sql, cluster) = (mark_where("key = ?2"), cluster.to_owned());
        let mark = move |db: &Connection| {
            for key in &keys {
                execute(db, &sql, (&cluster, key.as_str(), now))?;
            }
            Ok(0)
        };
        self.0.writer.commit(mark).await.map(drop)
    }

    pub async fn mark_undelivered_signed_by(
        &self,
        cluster: &str,
        issuer: OperatorKey,
        now: UnixTime,
    ) -> Result<(), StoreError> {
        let parameters = (cluster.to_owned(), issuer.to_string(), now);
        self.0.writer.commit(move |db| Ok(execute(db, &mark_where("issuer = ?2"), parameters)? as i64)).await.map(drop)
    }

    /// Marks every account that changed after a version as undelivered again, and says how many were not already.
    pub async fn mark_undelivered_since(
        &self,
        cluster: &str,
        after: Version,
        now: UnixTime,
    ) -> Result<i64, StoreError> {
        let parameters = (cluster.to_owned(), after, now);
        self.0.writer.commit(move |db| Ok(execute(db, &mark_where("version > ?2"), parameters)? as i64)).await
    }
}

fn mark_where(condition: &str) -> String {
    format!(
        "INSERT INTO undelivered SELECT cluster, key, version, generation - 1, ?3, NULL, 'repair' FROM accounts
         WHERE cluster = ?1 AND {condition} ON CONFLICT DO UPDATE SET origin = 'repair' WHERE origin != 'repair'"
    )
}
