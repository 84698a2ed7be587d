//! The connections that read.
//!
//! Only this process writes, so until its next commit nothing that was read can change. For that long a connection keeps
//! its snapshot, which saves each query two locks of the file.

use parking_lot::Mutex;
use rusqlite::Connection;
use tracing::warn;

use super::{StoreError, cache::Cache, files::Files, open, sql::execute};

pub struct Readers {
    pub files: Files,
    pub cache: Cache,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    idle: Vec<Connection>,
    commits: u64,
    committing: bool,
}

impl State {
    /// Identifies the period between two commits. `None` during a commit.
    fn quiet_period(&self) -> Option<u64> {
        (!self.committing).then_some(self.commits)
    }

    fn is_still(&self, quiet_period: Option<u64>) -> bool {
        quiet_period.is_some() && quiet_period == self.quiet_period()
    }
}

impl Readers {
    pub fn new(files: Files, cache: Cache) -> Self {
        Self { files, cache, state: Mutex::default() }
    }

    /// A connection whose query has failed is not used again.
    pub fn read<T>(&self, query: impl FnOnce(&Connection) -> Result<T, StoreError>) -> Result<T, StoreError> {
        let mut state = self.state.lock();
        let (idle, quiet_period) = (state.idle.pop(), state.quiet_period());
        drop(state);
        let connection = idle.map_or_else(|| self.files.check().and_then(|()| open::reader(&self.files.path)), Ok)?;
        if quiet_period.is_some() && connection.is_autocommit() {
            execute(&connection, "BEGIN", [])?;
        }
        let result = query(&connection)?;
        let mut state = self.state.lock();
        if state.is_still(quiet_period) || end_snapshot(&connection) {
            state.idle.push(connection);
        }
        Ok(result)
    }

    /// Nothing from before the commit is used once it has begun, so no read is older than a commit that anybody has seen.
    pub fn around_commit<E>(&self, commit: impl FnOnce() -> Result<(), E>) -> Result<(), E> {
        let mut state = self.state.lock();
        (state.commits, state.committing) = (state.commits + 1, true);
        state.idle.retain(end_snapshot);
        drop(state);
        let outcome = self.cache.around_commit(commit);
        self.state.lock().committing = false;
        outcome
    }

    /// The writer's connection has to be the last, since only it can move the journal into the database.
    pub fn close(&self) {
        self.state.lock().idle.clear();
    }
}

/// Says whether the connection can be used again. Closing it ends its snapshot too.
fn end_snapshot(connection: &Connection) -> bool {
    connection.is_autocommit()
        || execute(connection, "COMMIT", [])
            .inspect_err(|error| warn!(%error, "closing a connection to the store"))
            .is_ok()
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::*;
    use crate::{
        claims::{AccountKey, AccountSeed, OperatorSeed},
        model::{Account, Source, Version},
        store::{AccountFilter, Store},
    };

    async fn put(store: &Store, key: AccountKey, text: &str, expected: Option<Version>) -> Version {
        let mut account = Account::new(key, "a", false, Source::pushed("source"));
        (account.served.jwt, account.served.name) = (text.into(), text.into());
        account.served.issuer = Some(OperatorSeed::generate().public());
        store.put_account(account, expected, false, Vec::new()).await.unwrap()
    }

    #[tokio::test]
    async fn a_commit_is_seen_by_a_connection_that_was_idle_and_by_one_that_was_reading() {
        let folder = TempDir::new().unwrap();
        let (store, key) = (Store::open(folder.path()).unwrap(), AccountSeed::generate().public());
        let served = || store.served_jwt("a", key).unwrap();
        assert_eq!(served(), None);
        let first = put(&store, key, "first", None).await;
        assert_eq!(served().unwrap(), "first");

        let other = store.clone();
        let commit_meanwhile = move |db: &Connection| {
            db.query_one("SELECT count(*) FROM accounts", [], |row| row.get::<_, i64>(0))?;
            Ok(tokio::runtime::Handle::current().block_on(put(&other, key, "second", Some(first))))
        };
        store.scan(commit_meanwhile).await.unwrap();
        assert_eq!(served().unwrap(), "second");
        let name = Some("second".into());
        let renamed = AccountFilter { name, limit: 9, ..Default::default() };
        assert_eq!(store.list_accounts(renamed).await.unwrap().0.len(), 1);

        drop(store);
        assert!(!folder.path().join("claimward.db-wal").exists());
    }
}
