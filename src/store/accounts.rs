//! The accounts table.

use std::sync::Arc;

use rusqlite::{Connection, Row, ToSql, params};

use super::{
    Store, StoreError, audit,
    cache::{self, Cache},
    checksum::verify_account,
    progress::mark_change_undelivered,
    source_delta,
    sql::{execute, key, next_version, row, rows, size_of_row},
};
use crate::{
    claims::{AccountKey, AccountRef, OperatorKey, Reservation, UnixTime},
    model::{Account, AuditEntry, Source, State, Version, Versioned},
};

/// As [`account`] expects them.
const SELECT: &str = "SELECT key, cluster, served, body, version, checksum FROM accounts";

/// A page ends early at this size, so that large accounts cannot make it take gigabytes.
pub(super) const MAX_PAGE_BYTES: usize = 4 * 1024 * 1024;

#[derive(Debug, Clone, Default)]
pub struct AccountFilter {
    /// `None` is every cluster.
    pub clusters: Option<Vec<String>>,
    pub state: Option<State>,
    pub name: Option<String>,
    /// `None` is every account.
    pub keys: Option<Vec<AccountRef>>,
    /// Of the account, or of one of its roles.
    pub owner: Option<String>,
    pub has_roles: bool,
    /// A key and a cluster.
    pub after: (String, String),
    pub limit: usize,
}

/// How many accounts a cluster has, by state and issuer.
#[derive(Debug, Clone, Default)]
pub struct AccountCounts(Vec<(String, OperatorKey, i64)>);

impl AccountCounts {
    pub fn total(&self) -> i64 {
        self.signed_by(|_| true)
    }

    pub fn in_state(&self, state: State) -> i64 {
        self.0.iter().filter(|(name, ..)| *name == state.name()).map(|(.., count)| count).sum()
    }

    pub fn signed_by(&self, wanted: impl Fn(OperatorKey) -> bool) -> i64 {
        self.0.iter().filter(|(_, issuer, _)| wanted(*issuer)).map(|(.., count)| count).sum()
    }
}

/// An account as the cache has it, with the cluster that was asked for.
type Cached = (String, Option<Versioned<Account>>);

impl Store {
    pub fn served_jwt(&self, cluster: &str, key: AccountKey) -> Result<Option<String>, StoreError> {
        let sql = "SELECT key, cluster, served, body, version, checksum FROM accounts WHERE key = ? AND cluster = ?";
        self.read(|db| row(db, sql, [key.as_str(), cluster], |row| verify_account(row).and_then(|()| Ok(row.get(2)?))))
    }

    pub fn account(&self, cluster: &str, key: AccountKey) -> Result<Option<Versioned<Account>>, StoreError> {
        let read = || {
            let sql = format!("{SELECT} WHERE key = ? AND cluster = ?");
            let sized = |row: &Row| Ok((account(row)?, size_of_row(row)));
            let (found, bytes) = self.read(|db| row(db, &sql, [key.as_str(), cluster], sized))?.unzip();
            Ok::<_, StoreError>(((cluster.to_owned(), found), bytes.or(Some(0))))
        };
        let fits = |(known, _): &Cached| known == cluster;
        Ok(self.0.readers.cache.get((cache::ACCOUNT, key.as_str()), fits, read)?.1.clone())
    }

    /// One at most, except for a system account.
    pub fn clusters_of(&self, key: AccountKey) -> Result<Vec<String>, StoreError> {
        let sql = "SELECT cluster FROM accounts WHERE key = ?";
        let read =
            || self.read(|db| rows(db, sql, [key.as_str()], |row| Ok(row.get(0)?))).map(|names| (names, Some(0)));
        Ok(Arc::unwrap_or_clone(self.0.readers.cache.get((cache::ACCOUNT, key.as_str()), |_| true, read)?))
    }

    /// A page in order of key and cluster, and whether more follow.
    pub async fn list_accounts(&self, filter: AccountFilter) -> Result<(Vec<Account>, bool), StoreError> {
        let store = self.clone();
        self.scan(move |db| {
            let clusters = filter.clusters.map(|names| serde_json::to_string(&names)).transpose()?;
            // The SQL is built for each case, because an optional condition would not use the index of names.
            let named = if filter.name.is_some() { "name = ?5" } else { "?5 IS NULL" };
            let keys = filter.keys.map(|keys| serde_json::to_string(&keys)).transpose()?;
            let among = if keys.is_some() { "key IN (SELECT value FROM json_each(?6))" } else { "?6 IS NULL" };
            let sql = format!(
                "{SELECT} WHERE (key, cluster) > (?1, ?2) AND (?3 IS NULL OR cluster IN (SELECT value FROM json_each(?3)))
                 AND (?4 IS NULL OR state = ?4) AND {named} AND {among}
                 AND (?7 IS NULL OR iif(json_valid(body), body ->> 'managed_by' = ?7
                      OR ?7 IN (SELECT value FROM json_each(body, '$.overlay.role_owners'))))
                 AND (NOT ?8 OR iif(json_valid(body), body -> '$.overlay.roles' IS NOT NULL)) ORDER BY key, cluster"
            );
            let parameters = params![filter.after.0, filter.after.1, clusters, filter.state.map(State::name), filter.name, keys, filter.owner, filter.has_roles];
            let (page, has_more) = store.page_of_accounts(db, &sql, parameters, filter.limit)?;
            Ok((page.into_iter().map(|found| found.value).collect(), has_more))
        })
        .await
    }

    /// The accounts that were changed after a version, oldest change first.
    pub async fn changed_after(
        &self,
        cluster: &str,
        after: Version,
        limit: u32,
    ) -> Result<Vec<Versioned<AccountKey>>, StoreError> {
        let sql = "SELECT version, key FROM accounts WHERE cluster = ? AND version > ? ORDER BY version LIMIT ?";
        let parameters = (cluster.to_owned(), after, limit);
        self.scan(move |db| {
            rows(db, sql, parameters, |row| Ok(Versioned { version: row.get(0)?, value: key(row, 1)? }))
        })
        .await
    }

    /// Leaves damaged ones out, and says whether more follow.
    fn page_of_accounts(
        &self,
        db: &Connection,
        sql: &str,
        parameters: impl rusqlite::Params,
        limit: usize,
    ) -> Result<(Vec<Versioned<Account>>, bool), StoreError> {
        let (mut statement, mut page, mut bytes) = (db.prepare_cached(sql)?, Vec::new(), 0);
        for found in statement.query_and_then(parameters, account)?.filter_map(|found| self.unless_damaged(found)) {
            if page.len() == limit || bytes > MAX_PAGE_BYTES {
                return Ok((page, true));
            }
            let found = found?;
            bytes += found.value.served.jwt.len();
            page.push(found);
        }
        Ok((page, false))
    }

    /// Those of the keys that the cluster has, latest change first.
    pub async fn by_recency(&self, cluster: &str, keys: Vec<AccountKey>) -> Result<Vec<AccountKey>, StoreError> {
        let sql = "SELECT a.key FROM json_each(?) AS wanted CROSS JOIN accounts AS a ON a.key = wanted.value AND a.cluster = ?
                   ORDER BY a.version DESC";
        let cluster = cluster.to_owned();
        self.scan(move |db| rows(db, sql, [serde_json::to_string(&keys)?, cluster], |row| key(row, 0))).await
    }

    /// A page of the accounts that have a step left, in order of key.
    pub fn unfinished(
        &self,
        cluster: &str,
        now: UnixTime,
        after: Option<AccountKey>,
        limit: u32,
    ) -> Result<Vec<AccountKey>, StoreError> {
        let sql = "SELECT key FROM accounts INDEXED BY accounts_unfinished
            WHERE cluster = ? AND unfinished_from <= ? AND key > ? ORDER BY key LIMIT ?";
        let after = after.as_ref().map_or("", AccountKey::as_str);
        self.read(|db| rows(db, sql, (cluster, now, after, limit), |row| key(row, 0)))
    }

    pub fn account_counts(&self, cluster: &str) -> Result<AccountCounts, StoreError> {
        let sql = "SELECT state, issuer, count FROM account_counts WHERE cluster = ? AND count > 0";
        self.read(|db| rows(db, sql, [cluster], |row| Ok((row.get(0)?, key(row, 1)?, row.get(2)?)))).map(AccountCounts)
    }

    pub async fn expiring(&self, cluster: &str, by: UnixTime) -> Result<i64, StoreError> {
        let sql = "SELECT count(*) FROM accounts WHERE cluster = ? AND expires_at <= ?";
        let parameters = (cluster.to_owned(), by);
        self.scan(move |db| Ok(db.prepare_cached(sql)?.query_one(parameters, |row| row.get(0))?)).await
    }

    /// How many accounts that are not deleted have a JWT of at least this size, and of more than 2 KiB.
    pub async fn at_least_of_size(&self, cluster: &str, bytes: usize) -> Result<i64, StoreError> {
        let sql = "SELECT count(*) FROM accounts INDEXED BY accounts_large
                   WHERE cluster = ? AND octet_length(served) > 2048 AND state != 'deleted' AND octet_length(served) >= ?";
        let parameters = (cluster.to_owned(), bytes as i64);
        self.scan(move |db| Ok(db.prepare_cached(sql)?.query_one(parameters, |row| row.get(0))?)).await
    }

    /// The JetStream storage that the cluster's other accounts reserve.
    pub async fn reserved_besides(&self, cluster: &str, key: AccountKey) -> Result<Reservation, StoreError> {
        // total() is a float, and so cannot overflow.
        let sql = "SELECT CAST(total(reserved_memory) AS INTEGER), CAST(total(reserved_disk) AS INTEGER) FROM accounts
                   WHERE cluster = ? AND key != ? AND (reserved_memory > 0 OR reserved_disk > 0)";
        let parameters = (cluster.to_owned(), key.to_string());
        let totals = |row: &Row| Ok(Reservation { memory: row.get(0)?, disk: row.get(1)? });
        self.scan(move |db| Ok(db.prepare_cached(sql)?.query_one(parameters, totals)?)).await
    }

    /// Stores the account if its version is as expected. Unless `shared`, a new one must be new to every cluster.
    pub async fn put_account(
        &self,
        account: Account,
        expected: Option<Version>,
        shared: bool,
        entries: Vec<AuditEntry>,
    ) -> Result<Version, StoreError> {
        let readers = self.0.readers.clone();
        let write = move |db: &Connection| {
            let sql = "SELECT cluster, version, generation FROM accounts WHERE key = ?";
            let stored: Vec<(String, Version, i64)> = rows(db, sql, [account.key.as_str()], |row| Ok(row.try_into()?))?;
            let here = stored.iter().find(|(cluster, ..)| *cluster == account.cluster);
            if here.map(|(_, version, _)| *version) != expected || (here.is_none() && !stored.is_empty() && !shared) {
                return Err(StoreError::Conflict);
            }
            let (version, replaced) = (next_version(db)?, here.map_or(0, |(.., generation)| *generation));
            if replaced != account.generation {
                mark_change_undelivered(db, (&account.cluster, account.key), version, replaced, account.served.since)?;
            }
            write_account(db, account, version, Some(&readers.cache))?;
            entries.iter().try_for_each(|entry| audit::append(db, entry))?;
            Ok(version)
        };
        self.0.writer.commit(write).await
    }
}

/// The record without what its served JWT has. The account stays equal, and only forgets its decoded claims.
pub(super) fn body_of(account: &mut Account) -> Result<String, StoreError> {
    let served = std::mem::take(&mut account.served.jwt);
    let pushed = match &mut account.source {
        Source::Pushed { jwt, .. } => Some(std::mem::replace(jwt, source_delta::shorten(jwt, &served))),
        Source::Claims { .. } => None,
    };
    let body = serde_json::to_string(account);
    account.served.jwt = served;
    if let Some(jwt) = pushed {
        account.source = Source::pushed(jwt);
    }
    Ok(body?)
}

/// With a `cache`, its delivery need not read it back.
pub(super) fn write_account(
    db: &Connection,
    mut account: Account,
    version: Version,
    cache: Option<&Cache>,
) -> Result<(), StoreError> {
    let (body, served) = (body_of(&mut account)?, &account.served);
    let columns: [&dyn ToSql; 13] = [
        &account.key.as_str(),
        &account.cluster,
        &version,
        &account.generation,
        &account.state().name(),
        &served.name,
        &served.issuer.map(|key| key.to_string()),
        &served.expires_at,
        &account.unfinished_from(),
        &served.reservation.memory,
        &served.reservation.disk,
        &served.jwt,
        &body,
    ];
    let sql = "INSERT INTO accounts VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13, digest(?1, ?2, ?12, ?13) + ?3)
        ON CONFLICT DO UPDATE SET
               (version, generation, state, issuer, expires_at, unfinished_from, reserved_memory, reserved_disk, served, body, checksum)
               = (?3, ?4, ?5, ?7, ?8, ?9, ?10, ?11, ?12, ?13, excluded.checksum)";
    execute(db, sql, columns)?;
    // A statement of its own, because setting even the same name would write a page of its index.
    let rename = "UPDATE accounts SET name = ?3 WHERE key = ?1 AND cluster = ?2 AND name != ?3";
    execute(db, rename, [account.key.as_str(), &account.cluster, &served.name])?;
    if let Some(cache) = cache {
        let (key, bytes) = (account.key, served.jwt.len() + body.len());
        let value: Cached = (account.cluster.clone(), Some(Versioned { version, value: account }));
        cache.note_written((cache::ACCOUNT, key.as_str()), value, bytes);
    }
    Ok(())
}

/// The first account after a key and cluster.
pub(super) fn next_account(db: &Connection, after: (&str, &str)) -> Result<Option<Account>, StoreError> {
    let sql = format!("{SELECT} WHERE (key, cluster) > (?, ?) ORDER BY key, cluster LIMIT 1");
    Ok(row(db, &sql, after, account)?.map(|found| found.value))
}

pub(super) fn account(row: &Row) -> Result<Versioned<Account>, StoreError> {
    verify_account(row)?;
    let value = decode(row.get(2)?, row.get_ref(3)?.as_str().map_err(rusqlite::Error::from)?)?;
    Ok(Versioned { version: row.get(4)?, value })
}

pub(super) fn decode(served: String, body: &str) -> Result<Account, StoreError> {
    let mut account: Account = serde_json::from_str(body)?;
    account.served.jwt = served;
    if let Source::Pushed { jwt: pushed, .. } = &mut account.source {
        let restored = source_delta::restore(pushed, &account.served.jwt);
        *pushed = restored.ok_or_else(|| StoreError::failed("an account's pushed JWT cannot be read"))?;
    }
    Ok(account)
}
