//! Notices a database that was removed or replaced under the running process.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use super::StoreError;

/// The database and its journal, with the inodes that their paths led to at the start.
pub struct Files {
    pub path: PathBuf,
    inodes: [Option<u64>; 2],
}

impl Files {
    pub fn at(path: PathBuf) -> Self {
        Self { inodes: inodes(&path), path }
    }

    /// An open connection would go on with files that the next start does not find, and a new one would read others.
    pub fn check(&self) -> Result<(), StoreError> {
        if inodes(&self.path) == self.inodes {
            return Ok(());
        }
        Err(StoreError::failed("its files were removed or replaced while claimward runs, so restart it"))
    }
}

fn inodes(database: &Path) -> [Option<u64>; 2] {
    let mut journal = database.as_os_str().to_owned();
    journal.push("-wal");
    [database, journal.as_ref()].map(|path| Some(fs::metadata(path).ok()?.ino()))
}
