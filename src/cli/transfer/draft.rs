//! A file or folder under a temporary name, so that nothing half-written appears under the real one.

use std::{
    fs::{self, DirBuilder, File},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{self, Path, PathBuf},
};

use rustix::{
    fs::{CWD, RenameFlags, renameat_with},
    io::Errno,
};

use super::shown;
use crate::cli::files;

/// Whatever still has the temporary name is removed when this is dropped.
pub struct Draft {
    path: PathBuf,
    is_folder: bool,
}

impl Draft {
    pub fn file_beside(target: &Path) -> io::Result<Self> {
        let path = name_beside(target)?;
        File::options().write(true).create_new(true).mode(files::PRIVATE).open(&path)?;
        Ok(Self { path, is_folder: false })
    }

    pub fn folder_beside(target: &Path, mode: u32) -> io::Result<Self> {
        let path = name_beside(target)?;
        DirBuilder::new().mode(mode).create(&path)?;
        Ok(Self { path, is_folder: true })
    }

    /// It is absolute.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Syncs it and gives it its name, unless something has taken that meanwhile.
    pub fn publish(self, target: &Path) -> io::Result<()> {
        sync(&self.path)?;
        match renameat_with(CWD, &self.path, CWD, target, RenameFlags::NOREPLACE) {
            // NFS lacks the flag. A link replaces nothing, and a folder replaces only an empty one.
            Err(Errno::INVAL | Errno::NOSYS | Errno::NOTSUP) if self.is_folder => fs::rename(&self.path, target)?,
            Err(Errno::INVAL | Errno::NOSYS | Errno::NOTSUP) => fs::hard_link(&self.path, target)?,
            renamed => renamed?,
        }
        self.path.parent().map_or(Ok(()), sync)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let removed = if self.is_folder { fs::remove_dir_all(&self.path) } else { fs::remove_file(&self.path) };
        if let Some(error) = removed.err().filter(|error| error.kind() != io::ErrorKind::NotFound) {
            // There is nowhere left to report a failure of this.
            writeln!(io::stderr(), "claimward: cannot remove {}: {error}", shown::path(&self.path)).ok();
        }
    }
}

pub fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

fn name_beside(target: &Path) -> io::Result<PathBuf> {
    let random = getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?;
    Ok(path::absolute(target)?.with_file_name(format!(".claimward-{random:016x}.partial")))
}
