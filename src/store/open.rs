//! Locks the data folder, and brings its database to this release's format.

use std::{
    fs::{self, DirBuilder, File, TryLockError},
    io,
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use rusqlite::{Connection, OpenFlags};

use super::{
    StoreError,
    cache::Cache,
    files::{Files, is_backup},
};
use crate::model::{ClusterRecord, Record};

/// `user_version` counts how many of these have run. A released one never changes.
const MIGRATIONS: &[&str] = &[
    include_str!("../../sql/0001_records.sql"),
    include_str!("../../sql/0002_replicas.sql"),
    include_str!("../../sql/0003_checksums.sql"),
    include_str!("../../sql/0004_audit_ids.sql"),
];

pub const FORMAT: i64 = MIGRATIONS.len() as i64;
pub const FILE: &str = "claimward.db";

/// A restore keeps the files that it replaces in this folder of the data folder, until it has finished.
pub const RESTORING: &str = "restoring";

/// The writer's page cache, in KiB.
const PAGE_CACHE: i64 = 8192;

/// A commit keeps up to this many KiB of changed pages in memory, so that a large one writes each page once.
const CHANGED_PAGES: i64 = 32_768;

/// The journal moves into the database at this many pages. A page that many commits have changed moves once.
const CHECKPOINT_PAGES: i64 = 8192;

const HEADER_BYTES: u64 = 100;

/// "CLWD"
pub const APPLICATION_ID: i64 = 0x434C_5744;

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("the data folder {0} is in use by another claimward process")]
    InUse(PathBuf),
    #[error("{path} has format version {found}, from a newer release; this one reads up to {}, and has left it untouched", MIGRATIONS.len())]
    Newer { path: PathBuf, found: i64 },
    #[error("{0} is not a claimward store")]
    Foreign(PathBuf),
    #[error(
        "{0} is cut short, or gone from beside its journal; restore a backup, or remove the data folder to start anew"
    )]
    Lost(PathBuf),
    #[error(
        "{0} is a backup, and the {FILE}-wal beside it is another database's; put that database back and run \
         `claimward restore`, or remove the -wal file and lose the changes in it"
    )]
    ForeignJournal(PathBuf),
    #[error("a restore into {0} was cut short; run `claimward restore` again")]
    Restoring(PathBuf),
    #[error("cannot use the data folder {0}: {1}")]
    Folder(PathBuf, io::Error),
    #[error("cannot open {0}: {1}")]
    Database(PathBuf, rusqlite::Error),
}

pub struct Opened {
    pub files: Files,
    pub connection: Connection,
    pub cache: Cache,
    pub lock: File,
    pub was_empty: bool,
}

/// Creates the folder if need be, and keeps other processes out of it for as long as the file is open.
pub fn lock(folder: &Path) -> Result<File, OpenError> {
    let unusable = |error| OpenError::Folder(folder.to_owned(), error);
    DirBuilder::new().recursive(true).mode(0o700).create(folder).map_err(unusable)?;
    let lock = create(&folder.join("lock")).map_err(unusable)?;
    lock.try_lock().map_err(|error| match error {
        TryLockError::WouldBlock => OpenError::InUse(folder.to_owned()),
        TryLockError::Error(error) => unusable(error),
    })?;
    Ok(lock)
}

fn create(path: &Path) -> io::Result<File> {
    File::options().append(true).create(true).mode(0o600).open(path)
}

pub fn open(folder: &Path) -> Result<Opened, OpenError> {
    let (lock, unusable) = (lock(folder)?, |error| OpenError::Folder(folder.to_owned(), error));
    let create = |path: &Path| create(path).map_err(unusable);
    if size_of(&folder.join(RESTORING)).map_err(unusable)?.is_some() {
        return Err(OpenError::Restoring(folder.to_owned()));
    }

    let path = folder.join(FILE);
    let failed = |error| OpenError::Database(path.clone(), error);
    let has_journal = size_of(&folder.join(format!("{FILE}-wal"))).map_err(unusable)? > Some(0);
    match size_of(&path).map_err(unusable)? {
        // SQLite would take these for a new database, and every account and revocation would be forgotten.
        Some(0..HEADER_BYTES) => return Err(OpenError::Lost(path)),
        None if has_journal => return Err(OpenError::Lost(path)),
        // SQLite would write the journal's pages into the backup.
        Some(_) if has_journal && File::open(&path).and_then(|file| is_backup(&file)).map_err(unusable)? => {
            return Err(OpenError::ForeignJournal(path));
        }
        // It gets its name when it has a header, so that no crash leaves an empty one.
        None => {
            let draft = folder.join(format!("{FILE}.new"));
            // SQLite gives its journal files the mode of this one.
            create(&draft)?.set_len(0).map_err(unusable)?;
            let header = format!("PRAGMA journal_mode = OFF; PRAGMA application_id = {APPLICATION_ID}");
            Connection::open(&draft).and_then(|draft| draft.execute_batch(&header)).map_err(failed)?;
            File::open(&draft).and_then(|file| file.sync_all()).map_err(unusable)?;
            fs::rename(&draft, &path).and_then(|()| File::open(folder)?.sync_all()).map_err(unusable)?;
        }
        // SQLite would open a read-only file without a word.
        Some(_) => drop(create(&path)?),
    }
    let (found, application, tables) = identify(&path).map_err(failed)?;
    if found > FORMAT {
        return Err(OpenError::Newer { path, found });
    }
    if found < 0 || (application != APPLICATION_ID && tables > 0) {
        return Err(OpenError::Foreign(path));
    }
    let connection = migrate(&path, found).map_err(failed)?;
    let cache = Cache::watching(&connection).map_err(failed)?;
    Ok(Opened { files: Files::at(path).map_err(unusable)?, connection, cache, lock, was_empty: found == 0 })
}

fn size_of(path: &Path) -> io::Result<Option<u64>> {
    match fs::metadata(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        metadata => metadata.map(|file| Some(file.len())),
    }
}

/// Read-only, since even closing a writable connection would move a newer release's journal into its file.
fn identify(path: &Path) -> rusqlite::Result<(i64, i64, i64)> {
    Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY)?.query_one(
        "SELECT *, (SELECT count(*) FROM sqlite_schema) FROM pragma_user_version, pragma_application_id",
        [],
        |row| row.try_into(),
    )
}

fn migrate(path: &Path, found: i64) -> rusqlite::Result<Connection> {
    let mut connection =
        Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX)?;
    connection.set_prepared_statement_cache_capacity(64);
    // secure_delete, so that an erased seed does not stay in a free page.
    connection.execute_batch(
        "PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA secure_delete = ON;
         PRAGMA journal_size_limit = 67108864; PRAGMA temp_store = MEMORY;",
    )?;
    connection.pragma_update(None, "cache_size", -PAGE_CACHE)?;
    connection.pragma_update(None, "cache_spill", -CHANGED_PAGES)?;
    connection.pragma_update(None, "wal_autocheckpoint", CHECKPOINT_PAGES)?;
    super::checksum::register(&connection)?;
    // Only a backup is a store without a write-ahead log. It gets one when that has been noted.
    let is_backup =
        found > 0 && connection.pragma_query_value(None, "journal_mode", |row| row.get::<_, String>(0))? != "wal";
    if !is_backup {
        connection.pragma_update(None, "journal_mode", "WAL")?;
    }
    for (version, sql) in (1..).zip(MIGRATIONS).filter(|(version, _)| *version > found) {
        let transaction = connection.transaction()?;
        transaction.execute_batch(sql)?;
        transaction.pragma_update(None, "application_id", APPLICATION_ID)?;
        transaction.pragma_update(None, "user_version", version)?;
        transaction.commit()?;
    }
    if is_backup {
        connection
            .execute("INSERT OR IGNORE INTO restored SELECT id FROM records WHERE kind = ?", [ClusterRecord::KIND])?;
        connection.pragma_update(None, "journal_mode", "WAL")?;
    }
    // A restored backup has no journal until it is read, and the writer watches that file from now on.
    connection.query_one("SELECT version FROM position", [], |_| Ok(()))?;
    Ok(connection)
}

pub fn reader(path: &Path) -> Result<Connection, StoreError> {
    let connection =
        Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_NO_MUTEX)?;
    connection.set_prepared_statement_cache_capacity(64);
    connection.pragma_update(None, "temp_store", "MEMORY")?;
    Ok(connection)
}
