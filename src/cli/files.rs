//! Writing new files: never over an old one, and on disk before anything depends on them.

use std::{
    fs::File,
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::Path,
};

use data_encoding::HEXLOWER;
use zeroize::Zeroizing;

use super::Error;
use crate::claims::text::Secret;

pub const PRIVATE: u32 = 0o600;
pub const PUBLIC: u32 = 0o644;

pub fn create(path: &Path, mode: u32, text: &str) -> Result<(), Error> {
    let write = || -> io::Result<()> {
        let mut file = File::options().write(true).create_new(true).mode(mode).open(path)?;
        writeln!(file, "{}", text.trim_end())?;
        file.sync_all()?;
        sync_folder_of(path)
    };
    write().map_err(|error| format!("cannot write {}: {error}", path.display()).into())
}

pub fn sync_folder_of(path: &Path) -> io::Result<()> {
    File::open(path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new(".")))?.sync_all()
}

/// 32 random bytes as hex, for a master key or an API token.
pub fn random_secret() -> Result<Secret, Error> {
    let mut bytes = Zeroizing::new([0; 32]);
    getrandom::fill(&mut *bytes).map_err(|error| format!("the system gives no random bytes: {error}"))?;
    Ok(HEXLOWER.encode(&*bytes).into())
}

pub fn shell_word(path: &Path) -> String {
    crate::claims::text::shell_word(&path.to_string_lossy())
}
