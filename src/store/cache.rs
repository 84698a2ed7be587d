//! What has been worked out from single rows. A value is kept until a commit changes its row.

use std::{
    any::Any,
    collections::{HashMap, HashSet},
    sync::Arc,
};

use hashlink::LruCache;
use parking_lot::Mutex;
use rusqlite::{Connection, functions::FunctionFlags};

use super::RowName;

/// Counted by the rows' sizes. The values that were used longest ago make room.
const MAX_BYTES: usize = 4 * 1024 * 1024;
const MAX_BYTES_OF_A_VALUE: usize = MAX_BYTES / 4;
const OVERHEAD_BYTES: usize = 256;

/// A commit that changes more rows than this empties the cache.
const MAX_CHANGED: usize = 4096;

/// An account's rows in every table and cluster go by this and its key. A record goes by its kind and id.
pub(super) const ACCOUNT: &str = "account";

pub struct Cache {
    state: Mutex<State>,
    changing: Arc<Mutex<Changing>>,
}

/// What the open transaction has done.
#[derive(Default)]
struct Changing {
    rows: Changed,
    /// The values that its rows have once it is committed, as far as their writers have said.
    written: HashMap<String, Value>,
}

struct State {
    rows: LruCache<String, Vec<Value>>,
    bytes: usize,
    commits: u64,
    is_committing: bool,
    /// The rows that the latest commit has changed.
    changed: Changed,
}

struct Value {
    value: Arc<dyn Any + Send + Sync>,
    bytes: usize,
}

#[derive(Default)]
struct Changed(HashSet<String>);

impl Changed {
    fn is_everything(&self) -> bool {
        self.0.len() > MAX_CHANGED
    }
}

impl Cache {
    /// Triggers tell it of the writer's changes, so that no statement can forget to.
    pub fn watching(writer: &Connection) -> rusqlite::Result<Self> {
        let changing = Arc::<Mutex<Changing>>::default();
        let shared = std::panic::AssertUnwindSafe(changing.clone());
        writer.create_scalar_function("note_change", 2, FunctionFlags::SQLITE_UTF8, move |call| {
            let Changing { rows, written } = &mut *shared.lock();
            // A row whose key is not text cannot have been cached.
            if let (Ok(kind), Ok(id), false) =
                (call.get_raw(0).as_str(), call.get_raw(1).as_str(), rows.is_everything())
            {
                let name = row_name(kind, id);
                written.remove(&name);
                rows.0.insert(name);
            }
            Ok(true)
        })?;
        for (event, row) in [("INSERT", "new"), ("UPDATE", "new"), ("DELETE", "old")] {
            let (account, record) = (format!("'{ACCOUNT}', {row}.key"), format!("{row}.kind, {row}.id"));
            for (table, name) in [("accounts", &account), ("undelivered", &account), ("records", &record)] {
                writer.execute_batch(&format!(
                    "CREATE TEMP TRIGGER note_{table}_{event} AFTER {event} ON {table} BEGIN SELECT note_change({name}); END"
                ))?;
            }
        }
        let (rows, changed) = (LruCache::new_unbounded(), Changed::default());
        Ok(Self { state: State { rows, bytes: 0, commits: 0, is_committing: false, changed }.into(), changing })
    }

    /// The row's value of this type, if it `fits`, or else a new one. `derive` also gives its size, unless it is not
    /// to be kept.
    pub fn get<T: Any + Send + Sync, E>(
        &self,
        (kind, id): (&str, &str),
        fits: impl FnOnce(&T) -> bool,
        derive: impl FnOnce() -> Result<(T, Option<usize>), E>,
    ) -> Result<Arc<T>, E> {
        let (name, mut state) = (row_name(kind, id), self.state.lock());
        let known = state.rows.get(&name).into_iter().flatten().find_map(|known| known.value.clone().downcast().ok());
        let (commits, was_committing) = (state.commits, state.is_committing);
        drop(state);
        if let Some(known) = known.filter(|known: &Arc<T>| fits(known)) {
            return Ok(known);
        }
        let (value, bytes) = derive()?;
        let (value, mut state) = (Arc::new(value), self.state.lock());
        let may_be_outdated = state.commits != commits
            || (was_committing && (state.changed.is_everything() || state.changed.0.contains(&name)));
        if let Some(bytes) = bytes.filter(|&bytes| bytes <= MAX_BYTES_OF_A_VALUE && !may_be_outdated) {
            state.insert(name, Value { value: value.clone(), bytes: bytes + OVERHEAD_BYTES });
        }
        Ok(value)
    }

    /// Saves the next read of a row that the open transaction has just written.
    pub fn note_written<T: Any + Send + Sync>(&self, (kind, id): (&str, &str), value: T, bytes: usize) {
        let mut changing = self.changing.lock();
        if bytes <= MAX_BYTES_OF_A_VALUE && !changing.rows.is_everything() {
            changing
                .written
                .insert(row_name(kind, id), Value { value: Arc::new(value), bytes: bytes + OVERHEAD_BYTES });
        }
    }

    /// Forgets what an earlier transaction has done before it was rolled back.
    pub fn begin(&self) {
        *self.changing.lock() = Changing::default();
    }

    /// For a row that has been found damaged, so that every read reports that.
    pub fn forget(&self, row: &RowName) {
        let name = match row {
            RowName::Account { key, .. } => row_name(ACCOUNT, key),
            RowName::Record { kind, id } => row_name(kind, id),
        };
        let mut state = self.state.lock();
        state.bytes -= state.rows.remove(&name).iter().flatten().map(|value| value.bytes).sum::<usize>();
    }

    /// No value from before the commit is used once it has begun.
    pub fn around_commit<E>(&self, commit: impl FnOnce() -> Result<(), E>) -> Result<(), E> {
        let Changing { rows: changed, written } = std::mem::take(&mut *self.changing.lock());
        let mut state = self.state.lock();
        let mut outdated = Vec::from_iter(changed.0.iter().filter_map(|name| state.rows.remove(name)));
        if changed.is_everything() {
            outdated.extend(state.rows.drain().map(|(_, values)| values));
        }
        state.bytes -= outdated.iter().flatten().map(|value| value.bytes).sum::<usize>();
        (state.commits, state.is_committing, state.changed) = (state.commits + 1, true, changed);
        drop(state);
        let outcome = commit();
        let mut state = self.state.lock();
        state.is_committing = false;
        if outcome.is_ok() && !state.changed.is_everything() {
            written.into_iter().for_each(|(name, value)| state.insert(name, value));
        }
        outcome
    }
}

impl State {
    fn insert(&mut self, name: String, new: Value) {
        let mut values = self.rows.remove(&name).unwrap_or_default();
        let replaced = values.extract_if(.., |known| (*known.value).type_id() == (*new.value).type_id());
        self.bytes = self.bytes + new.bytes - replaced.map(|value| value.bytes).sum::<usize>();
        values.push(new);
        self.rows.insert(name, values);
        while self.bytes > MAX_BYTES
            && let Some((_, evicted)) = self.rows.remove_lru()
        {
            self.bytes -= evicted.iter().map(|value| value.bytes).sum::<usize>();
        }
    }
}

fn row_name(kind: &str, id: &str) -> String {
    [kind, id].join(" ")
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    struct Rig {
        db: Connection,
        cache: Cache,
        runs: Cell<usize>,
    }

    impl Rig {
        fn new() -> Self {
            let db = Connection::open_in_memory().unwrap();
            db.execute_batch(
                "CREATE TABLE accounts (key); CREATE TABLE undelivered (key); CREATE TABLE records (kind, id)",
            )
            .unwrap();
            Self { cache: Cache::watching(&db).unwrap(), db, runs: Cell::new(0) }
        }

        /// Whether it had to be worked out.
        fn misses_while(&self, row: (&str, &str), bytes: usize, meanwhile: impl FnOnce()) -> bool {
            let before = self.runs.get();
            let derive = || {
                meanwhile();
                self.runs.set(before + 1);
                Ok::<_, ()>(((), Some(bytes)))
            };
            self.cache.get(row, |()| true, derive).unwrap();
            self.runs.get() > before
        }

        fn misses(&self, row: (&str, &str)) -> bool {
            self.misses_while(row, 0, || ())
        }

        fn commit(&self, sql: &str, meanwhile: impl FnOnce()) {
            self.db.execute_batch(sql).unwrap();
            self.cache.around_commit(|| Ok::<_, ()>(()).inspect(|()| meanwhile())).unwrap();
        }
    }

    const ROWS: [(&str, &str); 3] = [(ACCOUNT, "a"), (ACCOUNT, "b"), ("login", "a")];

    #[test]
    fn a_commit_drops_the_values_of_the_rows_that_it_changes() {
        let rig = Rig::new();
        assert_eq!(ROWS.map(|row| rig.misses(row)), [true; 3]);
        let many = format!(
            "WITH RECURSIVE n(n) AS (VALUES (0) UNION SELECT n + 1 FROM n LIMIT {MAX_CHANGED} + 1)
             INSERT INTO accounts SELECT 'key' || n FROM n"
        );
        for (sql, dropped) in [
            ("INSERT INTO accounts VALUES ('a')", [true, false, false]),
            ("INSERT INTO undelivered VALUES ('b')", [false, true, false]),
            ("INSERT INTO records VALUES ('login', 'a'), ('ban', 'b')", [false, false, true]),
            ("UPDATE accounts SET key = key; DELETE FROM records", [true, false, true]),
            ("", [false; 3]),
            (&many, [true; 3]),
        ] {
            rig.commit(sql, || ());
            assert_eq!(ROWS.map(|row| rig.misses(row)), dropped, "{sql}");
        }
    }

    #[test]
    fn a_value_that_may_be_from_before_a_commit_is_not_kept() {
        let (rig, sql) = (Rig::new(), "INSERT INTO accounts VALUES ('a')");
        rig.misses_while(ROWS[0], 0, || rig.commit(sql, || ()));
        assert!(rig.misses(ROWS[0]));

        rig.commit(sql, || assert_eq!(ROWS.map(|row| rig.misses(row)), [true; 3]));

        assert_eq!(ROWS.map(|row| rig.misses(row)), [true, false, false]);
    }

    #[test]
    fn a_value_that_does_not_fit_is_derived_again() {
        let rig = Rig::new();
        let get =
            |wanted: u8| *rig.cache.get(ROWS[0], |known| *known >= wanted, || Ok::<_, ()>((wanted, Some(0)))).unwrap();
        assert_eq!([2, 1, 3, 2].map(get), [2, 2, 3, 3]);
    }

    #[test]
    fn a_written_value_is_kept_only_if_its_row_is_committed_as_it_was_then() {
        let misses_after = |rest: fn(&Rig)| {
            let rig = Rig::new();
            rig.db.execute_batch("INSERT INTO accounts VALUES ('a')").unwrap();
            rig.cache.note_written(ROWS[0], (), 0);
            rest(&rig);
            rig.misses(ROWS[0])
        };
        assert!(!misses_after(|rig| rig.commit("INSERT INTO accounts VALUES ('b')", || ())));

        assert!(misses_after(|_| ()));
        assert!(misses_after(|rig| rig.commit("UPDATE accounts SET key = key", || ())));
        assert!(misses_after(|rig| rig.cache.around_commit(|| Err(())).unwrap_err()));
        assert!(misses_after(|rig| {
            rig.cache.begin();
            rig.commit("", || ());
        }));
    }

    #[test]
    fn the_least_used_make_room() {
        let rig = Rig::new();
        let large = |id| rig.misses_while(("user", id), MAX_BYTES_OF_A_VALUE, || ());
        assert_eq!(["a", "b", "c", "a", "d", "a", "b"].map(large), [true, true, true, false, true, false, true]);
        let too_large = || rig.misses_while(("user", "e"), MAX_BYTES_OF_A_VALUE + 1, || ());
        assert!(too_large() && too_large());
    }
}
