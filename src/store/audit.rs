//! The audit trail. Entries are appended, never changed, and removed only by age.

use rusqlite::{Connection, Row, params};

use super::{
    Store, StoreError,
    sql::{execute, rows},
};
use crate::{
    claims::{AccountRef, UnixTime},
    model::{Action, AuditEntry},
};

#[derive(Debug, Clone, Default)]
pub struct AuditFilter {
    pub account: Option<AccountRef>,
    pub actor: Option<String>,
    /// `None` is every cluster, and the entries that have none.
    pub clusters: Option<Vec<String>>,
    pub tenant: Option<Tenant>,
    pub since: UnixTime,
    pub after: i64,
    pub limit: u32,
}

/// It sees some actions on its accounts: its own, and others' that have succeeded.
#[derive(Debug, Clone)]
pub struct Tenant {
    pub actor: String,
    pub accounts: Vec<AccountRef>,
}

pub(super) const COLUMNS: &str = "id, time, actor, action, account, cluster, outcome, detail";

impl Store {
    /// Records how a request ended. The entry for a change is committed with the change instead.
    pub fn append_audit_lazily(&self, entry: AuditEntry) {
        self.0.writer.commit_lazily(move |db| append(db, &entry));
    }

    /// Entries with their ids, oldest first.
    pub async fn audit_log(&self, filter: AuditFilter) -> Result<Vec<(i64, AuditEntry)>, StoreError> {
        self.scan(move |db| {
            let account = if filter.account.is_some() { "account = ?1" } else { "?1 IS NULL" };
            let of_tenant = match filter.tenant {
                Some(_) => {
                    "account IN (SELECT value FROM json_each(?7, '$.accounts')) AND action IN (SELECT value FROM json_each(?7, '$.actions'))
                     AND (actor = ?7 ->> 'actor' OR outcome IN ('stored', 'delivered'))"
                }
                None => "?7 IS NULL",
            };
            let tenant = filter.tenant.map(|Tenant { actor, accounts }| {
                serde_json::json!({"actor": actor, "accounts": accounts, "actions": Action::shown_to_tenants()}).to_string()
            });
            let sql = format!(
                "SELECT {COLUMNS} FROM audit
                 WHERE {account} AND (?2 IS NULL OR actor = ?2) AND (?3 IS NULL OR cluster IN (SELECT value FROM json_each(?3)))
                 AND {of_tenant} AND time >= ?4 AND id > ?5 ORDER BY id LIMIT ?6"
            );
            let clusters = filter.clusters.map(|names| serde_json::to_string(&names)).transpose()?;
            let key = filter.account.map(|key| key.to_string());
            rows(db, &sql, params![key, filter.actor, clusters, filter.since, filter.after, filter.limit, tenant], entry)
        })
        .await
    }

    /// Removes those of the `limit` oldest entries that are from before a time, and says how many.
    pub async fn trim_audit_log(&self, before: UnixTime, limit: u32) -> Result<i64, StoreError> {
        let sql = "DELETE FROM audit WHERE id IN (SELECT id FROM audit ORDER BY id LIMIT ?) AND time < ?";
        self.0.writer.commit(move |db| Ok(execute(db, sql, (limit, before))? as i64)).await
    }
}

pub(super) fn append(db: &Connection, entry: &AuditEntry) -> Result<(), StoreError> {
    let AuditEntry { time, actor, action, account, cluster, outcome, detail } = entry;
    let columns = (time, actor, action, account.as_ref().map(AccountRef::as_str), cluster, outcome, detail);
    execute(db, "INSERT INTO audit VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, NULL, NULL)", columns).map(drop)
}

pub(super) fn entry(row: &Row) -> Result<(i64, AuditEntry), StoreError> {
    let (id, time, actor, action, account, cluster, outcome, detail) = row.try_into()?;
    let account = Option::map(account, |key: String| key.parse()).transpose()?;
    Ok((id, AuditEntry { time, actor, action, account, cluster, outcome, detail }))
}
