//! Which accounts the servers have yet to confirm. Losing a confirmation only costs a push.

use super::{Store, StoreError, accounts, execute, row, rows};
use crate::{
    claims::{AccountKey, UnixTime},
    model::{Version, Versioned},
};

#[derive(Debug, Clone)]
pub struct Owed {
    /// The last generation that every server confirmed.
    pub observed: i64,
    pub error: Option<String>,
}

#[derive(Debug, Clone, Copy)]
pub struct Backlog {
    pub accounts: i64,
    pub oldest: Option<UnixTime>,
}

impl Store {
    pub fn owed(&self, cluster: &str, key: AccountKey) -> Result<Option<Owed>, StoreError> {
        let sql = "SELECT observed, error FROM undelivered WHERE cluster = ? AND key = ?";
        self.read(|db| {
            row(db, sql, [cluster, key.as_str()], |row| Ok(Owed { observed: row.get(0)?, error: row.get(1)? }))
        })
    }

    /// Undelivered accounts below a version, latest change first.
    pub fn undelivered(
        &self,
        cluster: &str,
        before: Version,
        limit: u32,
    ) -> Result<Vec<Versioned<AccountKey>>, StoreError> {
        let sql =
            "SELECT version, key FROM undelivered WHERE cluster = ? AND version < ? ORDER BY version DESC LIMIT ?";
        let owed = |row: &rusqlite::Row| Ok(Versioned { version: row.get(0)?, value: accounts::key(row, 1)? });
        self.read(|db| rows(db, sql, (cluster, before, limit), owed))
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
        let cluster = cluster.to_owned();
        self.0.writer.commit_lazily(move |db| {
            let parameters = (cluster.as_str(), key.as_str(), generation);
            let current = "(SELECT generation FROM accounts WHERE cluster = ?1 AND key = ?2)";
            if execute(
                db,
                &format!("DELETE FROM undelivered WHERE cluster = ?1 AND key = ?2 AND ?3 >= {current}"),
                parameters,
            )? == 0
            {
                execute(
                    db,
                    "UPDATE undelivered SET observed = max(observed, ?3) WHERE cluster = ?1 AND key = ?2",
                    parameters,
                )?;
            }
            Ok(())
        });
    }

    pub fn note_undelivered(&self, cluster: &str, key: AccountKey, error: String) {
        let sql = "UPDATE undelivered SET error = ?3 WHERE cluster = ?1 AND key = ?2 AND error IS NOT ?3";
        let parameters = (cluster.to_owned(), key.to_string(), error);
        self.0.writer.commit_lazily(move |db| execute(db, sql, parameters).map(drop));
    }

    /// Marks an account as undelivered again.
    pub async fn owe(&self, cluster: &str, key: AccountKey, now: UnixTime) -> Result<(), StoreError> {
        let parameters = (cluster.to_owned(), key.to_string(), now);
        self.0.writer.commit(move |db| Ok(execute(db, &owe_where("key = ?2"), parameters)? as i64)).await.map(drop)
    }

    /// Marks every account that changed after a version as undelivered again, and says how many were not already.
    pub async fn owe_since(&self, cluster: &str, after: Version, now: UnixTime) -> Result<i64, StoreError> {
        let parameters = (cluster.to_owned(), after, now);
        self.0.writer.commit(move |db| Ok(execute(db, &owe_where("version > ?2"), parameters)? as i64)).await
    }
}

fn owe_where(condition: &str) -> String {
    format!(
        "INSERT INTO undelivered SELECT cluster, key, version, generation - 1, ?3, NULL FROM accounts
         WHERE cluster = ?1 AND {condition} ON CONFLICT DO NOTHING"
    )
}
