//! Which files an import reads, and the JWTs in each.

use std::{
    fs::{self, File},
    io::Read,
    path::{Path, PathBuf},
};

use walkdir::WalkDir;
use zeroize::Zeroizing;

use super::{preload, shown};
use crate::claims::text::{self, Secret};

/// Room for a configuration that preloads some 50,000 accounts.
const MAX_FILE_BYTES: u64 = 64 * 1024 * 1024;

pub struct Source {
    pub path: PathBuf,
    /// It was named itself, not found in a folder, so somebody expects an account in it.
    pub is_named: bool,
}

/// What should be a JWT, or why there is none in its place.
pub struct Candidate {
    pub line: Option<usize>,
    /// The account that a `resolver_preload` block lists it under.
    pub listed_as: Option<String>,
    pub token: Result<Secret, String>,
}

/// The file itself, or the `*.jwt` files below a folder. So an nsc store's keys and creds are never opened.
pub fn under(root: &Path) -> impl Iterator<Item = Result<Source, String>> {
    // Links are followed because Kubernetes mounts every file as one.
    WalkDir::new(root).follow_links(true).into_iter().filter_map(move |entry| match entry {
        Ok(entry) if entry.file_type().is_dir() => None,
        Ok(entry) => {
            let (is_named, extension) = (entry.depth() == 0, entry.path().extension().unwrap_or_default());
            let is_wanted = extension.eq_ignore_ascii_case("jwt") || (is_named && extension != "deleted");
            is_wanted.then(|| Ok(Source { path: entry.into_path(), is_named }))
        }
        Err(error) => {
            let cause = error.io_error().map_or("it links to a folder above it".into(), ToString::to_string);
            Some(Err(format!("{}: cannot be read: {cause}", shown::path(error.path().unwrap_or(root)))))
        }
    })
}

pub fn candidates(path: &Path) -> Result<Vec<Candidate>, String> {
    let text = read(path)?;
    if let Some(entries) = preload::entries(&text) {
        let candidate = |entry: preload::Entry| Candidate {
            line: Some(entry.line),
            listed_as: entry.pair.ok().map(|(key, _)| key.to_owned()),
            token: entry.pair.map(|(_, jwt)| text::piece(jwt, |_| true)).map_err(str::to_owned),
        };
        return Ok(entries.into_iter().map(candidate).collect());
    }
    let mut pieces = text::pieces(&text);
    let first = pieces.first().map_or("nothing", |piece| text::describe(piece));
    pieces.retain(|piece| piece.starts_with("ey"));
    if pieces.is_empty() {
        return Err(format!("expected an account JWT or a resolver_preload block, found {first}"));
    }
    Ok(pieces.into_iter().map(|token| Candidate { line: None, listed_as: None, token: Ok(token) }).collect())
}

fn read(path: &Path) -> Result<Secret, String> {
    let unreadable = |error| format!("cannot be read: {error}");
    if !fs::metadata(path).map_err(unreadable)?.is_file() {
        return Err("is not a regular file, and an import reads each one twice".into());
    }
    let mut bytes = Zeroizing::new(Vec::new());
    File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)).map_err(unreadable)?;
    match bytes.len() as u64 {
        0 => Err("is empty".into()),
        1..=MAX_FILE_BYTES => text::decode(&bytes).map_err(|error| error.to_string()),
        _ => Err("is larger than 64 MiB".into()),
    }
}
