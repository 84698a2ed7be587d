//! Swaps the store in a data folder, which may be a mount point and so cannot be renamed.
//!
//! The old files first move into a folder whose presence keeps claimward from starting. So after a crash it never
//! starts on half of them, or on none.

use std::{
    fs::{self, DirBuilder, File},
    io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use crate::{
    cli::{
        Error,
        transfer::{
            draft::{Draft, sync},
            shown,
        },
    },
    clock,
    store::{self, OpenError, RESTORING, Snapshot},
};

/// Among the files that are set aside, it says that there was no store.
const NO_STORE: &str = "no-store";

pub struct DataFolder {
    path: PathBuf,
    _lock: File,
}

impl DataFolder {
    pub fn lock(path: &Path) -> Result<Self, Error> {
        let lock = store::lock(path).map_err(|error| match error {
            OpenError::InUse(_) => format!("{error}; stop it first"),
            _ => error.to_string(),
        })?;
        Ok(Self { path: path.to_owned(), _lock: lock })
    }

    pub fn draft(&self) -> Result<Draft, Error> {
        Draft::folder_beside(&self.path.join(Snapshot::FILE), 0o700).map_err(|error| self.unusable(error))
    }

    /// Where the store is that will be replaced.
    pub fn replaced(&self) -> Result<PathBuf, Error> {
        let aside = self.path.join(RESTORING);
        if !aside.try_exists().map_err(|error| self.unusable(error))? {
            return Ok(self.path.clone());
        }
        self.move_aside().map_err(|error| self.unusable(error))?;
        Ok(aside)
    }

    /// Returns where the replaced files are kept, if there were any.
    pub fn replace_with(&self, draft: Draft) -> Result<Option<PathBuf>, Error> {
        let (aside, new) = (self.path.join(RESTORING), draft.path().join(Snapshot::FILE));
        if draft.path().join(format!("{}-wal", Snapshot::FILE)).metadata().is_ok_and(|journal| journal.len() > 0) {
            return Err("the restored store could not be closed, so nothing was replaced; check the disk".into());
        }
        let swap = || {
            sync(&new)?;
            self.move_aside()?;
            fs::rename(&new, self.path.join(Snapshot::FILE))?;
            sync(&self.path)?;
            // In one step, as a folder that has lost its mark would be taken for one that is still being filled.
            let mut time = clock::now();
            let name = |time| self.path.join(format!("replaced-{time}"));
            while name(time).try_exists()? {
                time += 1;
            }
            let kept = name(time);
            fs::rename(&aside, &kept)?;
            sync(&self.path)?;
            if kept.join(NO_STORE).try_exists()? {
                fs::remove_file(kept.join(NO_STORE))?;
            }
            if fs::read_dir(&kept)?.next().is_some() { Ok(Some(kept)) } else { fs::remove_dir(kept).map(|()| None) }
        };
        swap().map_err(|error| self.unusable(error))
    }

    /// A file that is there already is the original. The one in its place is then an interrupted restore's.
    fn move_aside(&self) -> io::Result<()> {
        let aside = self.path.join(RESTORING);
        DirBuilder::new().recursive(true).mode(0o700).create(&aside)?;
        sync(&self.path)?;
        let is_done = aside.join(NO_STORE).try_exists()?;
        for name in ["-shm", "-wal", ""].map(|ending| format!("{}{ending}", Snapshot::FILE)) {
            let (from, to) = (self.path.join(&name), aside.join(&name));
            if from.try_exists()? {
                if is_done || to.try_exists()? { fs::remove_file(from) } else { fs::rename(from, to) }?;
            }
        }
        if !aside.join(Snapshot::FILE).try_exists()? {
            File::create(aside.join(NO_STORE))?;
        }
        sync(&aside).and_then(|()| sync(&self.path))
    }

    fn unusable(&self, error: io::Error) -> Error {
        format!("cannot use the data folder {}: {error}", shown::path(&self.path)).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_output_of_an_interrupted_restore_is_never_taken_for_the_replaced_store() {
        for original in [None, Some("original")] {
            let path = tempfile::tempdir().unwrap();
            let (folder, store) = (DataFolder::lock(path.path()).unwrap(), path.path().join(Snapshot::FILE));
            original.iter().for_each(|content| fs::write(&store, content).unwrap());
            folder.move_aside().unwrap();
            fs::write(&store, "output").unwrap();

            let replaced = folder.replaced().unwrap().join(Snapshot::FILE);

            assert_eq!(fs::read_to_string(replaced).ok().as_deref(), original);
        }
    }
}
