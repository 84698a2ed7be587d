//! Writes to a store's tables, with its durability and none of claimward's records or decisions.

use std::{path::Path, thread, time::Duration};

use rusqlite::Connection;
use tokio::sync::{mpsc, oneshot};

use crate::{
    Result,
    claims::{AccountClaims, OperatorSeed},
    rig::{keys::Account, process::ensure, signatures::thread_cpu},
};

/// As in a rotation.
const BATCH: i64 = 256;

/// About what a new account's record has beside its JWT.
const BODY_BYTES: usize = 350;

/// About what a rotation adds to a record: a line of history, and the pushed JWT's signature and issuer.
const GROWTH_BYTES: usize = 380;

/// Commits new accounts on a thread of its own. Whatever is waiting shares a commit.
pub struct Inserter(mpsc::UnboundedSender<(Account, oneshot::Sender<()>)>);

impl Inserter {
    /// Each commit waits `gather_for` for more.
    pub fn create(database: &Path, gather_for: Duration) -> Result<Self> {
        let (mut db, (sender, mut accounts)) = (open(database)?, mpsc::unbounded_channel());
        db.execute_batch(include_str!("../../../../sql/0001_records.sql"))?;
        thread::spawn(move || {
            let mut group = Vec::new();
            while accounts.blocking_recv_many(&mut group, usize::MAX) > 0 {
                thread::sleep(gather_for);
                group.extend(std::iter::from_fn(|| accounts.try_recv().ok()));
                if let Err(error) = commit(&mut db, std::mem::take(&mut group)) {
                    eprintln!("{error}");
                }
            }
        });
        Ok(Self(sender))
    }

    /// Returns when its row and one audit entry are on disk.
    pub async fn insert(&self, account: Account) -> Result {
        let (done, committed) = oneshot::channel();
        self.0.send((account, done)).map_err(|_| "the inserting thread has ended")?;
        Ok(committed.await?)
    }
}

fn commit(db: &mut Connection, group: Vec<(Account, oneshot::Sender<()>)>) -> Result {
    let (transaction, body) = (db.transaction()?, " ".repeat(BODY_BYTES));
    for (Account { key, jwt }, _) in &group {
        let row =
            "INSERT INTO accounts VALUES (?, 'main', last_insert_rowid(), 1, 'active', '', '', NULL, NULL, 0, 0, ?, ?)";
        transaction.prepare_cached(row)?.execute((key, str::from_utf8(jwt)?, &body))?;
        let entry = "INSERT INTO audit VALUES (NULL, 0, 'bench', 'push', ?, 'main', 'stored', '')";
        transaction.prepare_cached(entry)?.execute([key])?;
    }
    transaction.commit()?;
    group.into_iter().try_for_each(|(_, done)| done.send(()).map_err(|()| "a push has ended before its commit".into()))
}

/// What a rotation writes beside the JWT.
#[derive(Clone, Copy)]
pub enum Rewrite {
    Nothing,
    /// The issuer, which a rotation resumes by, a new version, and a record that is longer as a rotation leaves it.
    Columns,
}

/// Signs every account's JWT again, and stores it in its row. Returns the CPU that this took.
pub fn sign_and_rewrite(database: &Path, rewrite: Rewrite) -> Result<Duration> {
    let (mut db, seed, before) = (open(database)?, OperatorSeed::generate(), thread_cpu()?);
    let (issuer, growth) = (seed.public(), " ".repeat(GROWTH_BYTES));
    let last: i64 = db.query_one("SELECT max(rowid) FROM accounts", [], |row| row.get(0))?;
    for first in (1..=last).step_by(BATCH as usize) {
        let batch = db.transaction()?;
        for id in first..=last.min(first + BATCH - 1) {
            let jwt: String = batch
                .prepare_cached("SELECT served FROM accounts WHERE rowid = ?")?
                .query_one([id], |row| row.get(0))?;
            let claims = AccountClaims::of_stored(&jwt)?;
            let jwt = claims.sign(&seed, claims.issued_at() + 1);
            let columns = "UPDATE accounts SET (served, issuer, version, generation, body)
                           = (?, ?, version + ?, generation + 1, body || ?) WHERE rowid = ?";
            match rewrite {
                Rewrite::Nothing => {
                    batch.prepare_cached("UPDATE accounts SET served = ? WHERE rowid = ?")?.execute((jwt, id))
                }
                Rewrite::Columns => {
                    batch.prepare_cached(columns)?.execute((jwt, issuer.as_str(), 2 * last, &growth, id))
                }
            }?;
        }
        batch.commit()?;
    }
    Ok(thread_cpu()? - before)
}

/// Inserts a store's accounts and audit entries into a new database with the same tables and indexes, in one commit.
pub fn insert_rows(from: &Path, into: &Path) -> Result {
    let db = open(into)?;
    db.execute("ATTACH ? AS old", [from.to_str().ok_or("the store's path is not text")?])?;
    let sql = "SELECT group_concat(sql, ';') FROM old.sqlite_schema
               WHERE tbl_name IN ('accounts', 'audit') AND type != 'trigger'";
    db.execute_batch(&db.query_one(sql, [], |row| row.get::<_, String>(0))?)?;
    // The order keeps SQLite from copying the indexes, which a replica does not get either.
    Ok(db.execute_batch(
        "BEGIN; INSERT INTO main.accounts SELECT * FROM old.accounts ORDER BY rowid;
         INSERT INTO main.audit SELECT * FROM old.audit ORDER BY rowid; COMMIT",
    )?)
}

/// As for a backup: every index has to agree with its table.
pub fn check(database: &Path) -> Result {
    let verdict: String = open(database)?.query_one("PRAGMA integrity_check(1)", [], |row| row.get(0))?;
    ensure(verdict == "ok", &verdict)
}

fn open(database: &Path) -> Result<Connection> {
    let db = Connection::open(database)?;
    db.execute_batch(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA temp_store = MEMORY;
         PRAGMA cache_size = -32768; PRAGMA wal_autocheckpoint = 8192",
    )?;
    Ok(db)
}
