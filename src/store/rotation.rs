//! A rotation's reads and writes.
//!
//! The rows travel encoded. So the threads that sign do the decoding and encoding too, at their low priority, and each
//! record is allocated and freed by one thread.

use rusqlite::{Connection, Row};

use super::{
    Store, StoreError,
    accounts::{MAX_PAGE_BYTES, body_of, decode},
    checksum::{ACCOUNT, verify_account},
    progress::mark_change_undelivered,
    sql::next_versions,
    yielding::Yielding,
};
use crate::{
    claims::{AccountKey, OperatorKey, UnixTime},
    model::{Account, Version},
};

pub struct EncodedAccount {
    /// The version that it was read at.
    pub version: Version,
    row: i64,
    served: String,
    body: String,
}

/// An account after [`Account::sign_again`], on its way into the store.
pub struct SignedAgain {
    pub key: AccountKey,
    /// No server has the earlier JWT, so storing this one is all that it takes.
    pub is_delivered: bool,
    pub encoded: EncodedAccount,
    generation: i64,
    issuer: Option<OperatorKey>,
    since: UnixTime,
}

impl EncodedAccount {
    pub fn decode(&self) -> Result<Account, StoreError> {
        decode(self.served.clone(), &self.body)
    }

    /// `account` is what has become of this one.
    pub fn replace(&self, mut account: Account, is_delivered: bool) -> Result<SignedAgain, StoreError> {
        let body = body_of(&mut account)?;
        let Account { key, generation, served, .. } = account;
        let encoded = Self { served: served.jwt, body, ..*self };
        Ok(SignedAgain { key, is_delivered, encoded, generation, issuer: served.issuer, since: served.since })
    }

    fn read(row: &Row) -> Result<Self, StoreError> {
        verify_account(row)?;
        Ok(Self { served: row.get(2)?, body: row.get(3)?, version: row.get(4)?, row: row.get(6)? })
    }
}

impl Store {
    /// The accounts that were changed after a version and are not signed by `issuer`, oldest change first. It leaves
    /// damaged ones out.
    pub async fn not_signed_by(
        &self,
        cluster: &str,
        issuer: OperatorKey,
        after: Version,
        limit: usize,
    ) -> Result<Vec<EncodedAccount>, StoreError> {
        let sql = format!(
            "SELECT {ACCOUNT}, rowid FROM accounts WHERE cluster = ? AND version > ? AND issuer != ? ORDER BY version"
        );
        let (store, parameters) = (self.clone(), (cluster.to_owned(), after, issuer.to_string()));
        let read = move |db: &Connection| {
            let (mut statement, mut yielding) = (db.prepare_cached(&sql)?, Yielding::start());
            let (mut page, mut bytes) = (Vec::with_capacity(limit), 0);
            let rows = statement.query_and_then(parameters, EncodedAccount::read)?;
            for found in rows.filter_map(|found| store.unless_damaged(found)).take(limit) {
                let found = found?;
                bytes += found.served.len();
                page.push(found);
                if bytes > MAX_PAGE_BYTES {
                    break;
                }
                yielding.between_rows();
            }
            Ok(page)
        };
        self.scan(read).await
    }

    /// Stores those that still have the version that they were read at, and says how many. Their claims are as before,
    /// so no index but that of the versions is written.
    pub async fn put_signed_again(&self, cluster: &str, accounts: Vec<SignedAgain>) -> Result<u64, StoreError> {
        let sql = "UPDATE accounts
                   SET (version, generation, issuer, served, body, checksum) = (?5, ?6, ?7, ?8, ?9, digest(?2, ?3, ?8, ?9) + ?5)
                   WHERE rowid = ?1 AND key = ?2 AND cluster = ?3 AND version = ?4";
        let cluster = cluster.to_owned();
        let write = move |db: &Connection| {
            let (mut statement, mut written) = (db.prepare_cached(sql)?, 0);
            let (versions, mut yielding) = (next_versions(db, accounts.len() as i64)?, Yielding::start());
            for (account, version) in accounts.iter().zip(versions) {
                yielding.between_rows();
                let SignedAgain { key, is_delivered, encoded, generation, issuer, since } = account;
                let EncodedAccount { version: replaced, row, served, body } = encoded;
                let issuer = issuer.as_ref().map(OperatorKey::as_str);
                let columns = (row, key.as_str(), &cluster, replaced, version, generation, issuer, served, body);
                if statement.execute(columns)? == 0 {
                    continue;
                }
                written += 1;
                if !is_delivered {
                    mark_change_undelivered(db, (&cluster, *key), version, generation - 1, *since)?;
                }
            }
            Ok(written)
        };
        self.0.writer.commit(write).await.map(i64::unsigned_abs)
    }
}
