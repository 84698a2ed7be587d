//! The connections that read, and what has been worked out from their answers.
//!
//! Only this process writes, so until its next commit nothing that was read can change. For that long a connection keeps
//! its snapshot, which saves each query two locks of the file, and a derived value stays right.

use std::{
    any::{Any, TypeId},
    collections::HashMap,
    sync::Arc,
};

use parking_lot::Mutex;
use rusqlite::Connection;
use tracing::warn;

use super::{StoreError, files::Files, open, sql::execute};
use crate::claims::AccountKey;

const MAX_DERIVED: usize = 1024;

pub struct Readers {
    pub files: Files,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    idle: Vec<Connection>,
    derived: HashMap<(TypeId, AccountKey), Arc<dyn Any + Send + Sync>>,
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
    pub fn new(files: Files) -> Self {
        Self { files, state: Mutex::default() }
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
    pub fn around_commit<T>(&self, commit: impl FnOnce() -> T) -> T {
        let mut state = self.state.lock();
        (state.commits, state.committing) = (state.commits + 1, true);
        state.idle.retain(end_snapshot);
        let derived = std::mem::take(&mut state.derived);
        drop(state);
        drop(derived);
        let outcome = commit();
        self.state.lock().committing = false;
        outcome
    }

    pub fn derived<T: Any + Send + Sync, E>(
        &self,
        account: AccountKey,
        fits: impl FnOnce(&T) -> bool,
        derive: impl FnOnce() -> Result<T, E>,
    ) -> Result<Arc<T>, E> {
        let id = (TypeId::of::<T>(), account);
        let state = self.state.lock();
        let (known, quiet_period) = (state.derived.get(&id).cloned(), state.quiet_period());
        drop(state);
        if let Some(known) = known.and_then(|known| known.downcast::<T>().ok()).filter(|known| fits(known)) {
            return Ok(known);
        }
        let value = Arc::new(derive()?);
        let mut state = self.state.lock();
        if state.is_still(quiet_period) {
            if state.derived.len() >= MAX_DERIVED {
                state.derived.clear();
            }
            state.derived.insert(id, value.clone());
        }
        Ok(value)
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
    use std::cell::Cell;

    use tempfile::TempDir;

    use super::*;
    use crate::{
        claims::{AccountSeed, OperatorSeed},
        model::{Account, Source, Version},
        store::{AccountFilter, Store},
    };

    async fn put(store: &Store, key: AccountKey, text: &str, expected: Option<Version>) -> Version {
        let mut account = Account::new(key, "a", false, Source::Pushed { jwt: "source".into() });
        (account.served.jwt, account.served.name) = (text.into(), text.into());
        account.served.issuer = Some(OperatorSeed::generate().public());
        store.put_account(account, expected, false, None).await.unwrap()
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

    #[tokio::test]
    async fn a_derived_value_is_kept_only_between_two_commits() {
        let folder = TempDir::new().unwrap();
        let (store, key) = (Store::open(folder.path()).unwrap(), AccountSeed::generate().public());
        let (readers, runs) = (&store.0.readers, Cell::new(0));
        let run = || Ok::<_, ()>(runs.replace(runs.get() + 1) + 1);
        let derived = || *store.derived(key, |_| true, run).unwrap();
        assert_eq!((derived(), derived()), (1, 1));
        assert_eq!(*store.derived(key, |_| false, run).unwrap(), 2);

        put(&store, key, "first", None).await;
        assert_eq!((derived(), derived()), (3, 3));
        assert_eq!(readers.around_commit(|| (derived(), derived())), (4, 5));
        assert_eq!(*store.derived(key, |_| true, || readers.around_commit(run)).unwrap(), 6);
        assert_eq!(derived(), 7);
    }
}
