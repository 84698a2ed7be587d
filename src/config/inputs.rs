//! Reads the files that a configuration names, and remembers them, so that a change can be noticed.

use std::{
    collections::BTreeMap,
    fmt,
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

use serde::{Deserialize, Deserializer};
use sha2::{Digest, Sha256};
use zeroize::Zeroizing;

use super::ConfigError;
use crate::claims::text::{self, Secret};

/// Room for the largest JWT in UTF-16.
const MAX_FILE_BYTES: u64 = 4 * 1024 * 1024;

/// A setting's content: in a file, or given directly by a variable.
#[derive(Clone)]
pub enum Input {
    File(PathBuf),
    Variable {
        name: &'static str,
        value: Secret,
    },
    /// A file that a variable names. Errors should name the variable.
    VariableFile {
        name: String,
        path: PathBuf,
    },
}

impl Input {
    pub fn path(&self) -> Option<&Path> {
        match self {
            Self::File(path) | Self::VariableFile { path, .. } => Some(path),
            Self::Variable { .. } => None,
        }
    }
}

impl<'de> Deserialize<'de> for Input {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        PathBuf::deserialize(deserializer).map(Self::File)
    }
}

#[derive(Default)]
pub struct Inputs {
    /// Where relative paths start.
    pub folder: PathBuf,
    seen: Fingerprint,
}

impl Inputs {
    pub fn parse<T, E: fmt::Display>(
        &mut self,
        key: &str,
        input: &Input,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<T, ConfigError> {
        let (place, text) = match input {
            Input::Variable { name, value } => (name.to_string(), Ok(value.clone())),
            Input::File(path) => (format!("{key} ({})", shown(path)), self.read(path)),
            Input::VariableFile { name, path } => (format!("{name} ({})", shown(path)), self.read(path)),
        };
        let text = text.map_err(|problem| ConfigError::new(&place, problem))?;
        parse(&text).map_err(|problem| ConfigError::new(&place, problem))
    }

    pub fn read(&mut self, path: &Path) -> Result<Secret, String> {
        let path = self.folder.join(path);
        let text = read_text(&path);
        // Keep the first digest. If the file changes between two reads of one load, the next check must trigger a reload.
        self.seen.0.entry(path).or_insert(digest(&text));
        text
    }

    pub fn fingerprint(self) -> Fingerprint {
        self.seen
    }
}

/// The contents of every file that was read, as digests. Times and inodes would miss a swapped symlink.
#[derive(Default)]
pub struct Fingerprint(BTreeMap<PathBuf, Option<[u8; 32]>>);

impl Fingerprint {
    pub fn is_outdated(&self) -> bool {
        // A pipe can be read only once.
        let is_pipe = |path: &Path| path.metadata().is_ok_and(|metadata| !metadata.is_file() && !metadata.is_dir());
        self.0.iter().any(|(path, seen)| !is_pipe(path) && digest(&read_text(path)) != *seen)
    }
}

fn digest(text: &Result<Secret, String>) -> Option<[u8; 32]> {
    text.as_ref().ok().map(|text| Sha256::digest(text.as_bytes()).into())
}

pub fn read_text(path: &Path) -> Result<Secret, String> {
    let mut bytes = Zeroizing::new(Vec::new());
    let read =
        |bytes: &mut Vec<u8>| -> io::Result<usize> { File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(bytes) };
    if read(&mut bytes).map_err(|error| format!("cannot be read: {error}"))? as u64 > MAX_FILE_BYTES {
        return Err("is larger than 4 MiB".into());
    }
    text::decode(&bytes).map_err(|error| error.to_string())
}

/// A secret is easily pasted where its file's name belongs, so a name that could be one is shown only if it exists.
pub fn shown(path: &Path) -> String {
    let text = path.to_string_lossy();
    let is_one_word = text.len() >= 16 && !text.contains('.') && path.parent().is_none_or(|parent| !parent.is_dir());
    if path.exists() {
        text.escape_debug().to_string()
    } else if is_one_word {
        "a name that is not shown, as it may be a secret".into()
    } else {
        text::quote(&text)
    }
}
