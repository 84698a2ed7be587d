//! Notices a database that was removed, replaced or overwritten under the running process.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
};

use super::StoreError;

/// The database and its journal, with the inodes that their paths led to at the start.
pub struct Files {
    pub path: PathBuf,
    inodes: [Option<u64>; 2],
    /// Kept open, since closing any descriptor of the database drops SQLite's locks on it.
    database: File,
}

impl Files {
    pub fn at(path: PathBuf) -> io::Result<Self> {
        Ok(Self { inodes: inodes(&path), database: File::open(&path)?, path })
    }

    /// An open connection would go on with files that the next start does not find, and a new one would read others.
    pub fn check(&self) -> Result<(), StoreError> {
        if inodes(&self.path) == self.inodes && !is_backup(&self.database).map_err(StoreError::failed)? {
            return Ok(());
        }
        Err(StoreError::failed("its files were removed or replaced while claimward runs, so restart it"))
    }
}

/// Only a backup is a store without a write-ahead log, which SQLite's header says in its two format versions.
pub fn is_backup(database: &File) -> io::Result<bool> {
    let mut versions = [0; 2];
    database.read_exact_at(&mut versions, 18).map(|()| versions == [1, 1])
}

fn inodes(database: &Path) -> [Option<u64>; 2] {
    let mut journal = database.as_os_str().to_owned();
    journal.push("-wal");
    [database, journal.as_ref()].map(|path| Some(fs::metadata(path).ok()?.ino()))
}
