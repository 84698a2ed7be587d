//! Where the newest JWT of each account is. The tokens are not kept, but read again when their turn comes.

use std::{
    collections::{BTreeMap, HashMap, hash_map},
    path::{Path, PathBuf},
    sync::Arc,
};

use sha2::{Digest, Sha256};

use super::{
    report::Report,
    shown,
    sources::{self, Candidate, Source},
};
use crate::{
    claims::{AccountKey, UnixTime, text::Secret},
    cli::Error,
    model::{Code, Push},
};

type TokenHash = [u8; 32];

#[derive(Default)]
pub struct Catalog(HashMap<AccountKey, Newest>);

struct Newest {
    /// The `iat`, and then the number of revocations: of two JWTs of one second, the stricter is the safer guess.
    rank: (UnixTime, usize),
    hash: TokenHash,
    path: Arc<Path>,
}

pub struct AccountFile {
    pub key: AccountKey,
    pub path: Arc<Path>,
    pub token: Result<Secret, String>,
}

impl Catalog {
    pub fn scan(roots: &[PathBuf], report: &mut Report) -> Result<Self, Error> {
        let mut catalog = Self::default();
        for source in roots.iter().flat_map(|root| sources::under(root)) {
            match source {
                Ok(source) => catalog.add_file(&source, report)?,
                Err(problem) => report.unreadable(&problem)?,
            }
            report.advance();
        }
        Ok(catalog)
    }

    pub fn accounts(&self) -> usize {
        self.0.len()
    }

    /// Holds one file's tokens at a time.
    pub fn into_tokens(self) -> impl Iterator<Item = AccountFile> {
        let mut by_file = BTreeMap::<_, Vec<_>>::new();
        for (key, newest) in self.0 {
            by_file.entry(newest.path).or_default().push((key, newest.hash));
        }
        by_file.into_iter().flat_map(|(path, wanted)| {
            let mut tokens = sources::candidates(&path).map(|candidates| {
                let tokens = candidates.into_iter().filter_map(|candidate| candidate.token.ok());
                tokens.map(|token| (hash(&token), token)).collect::<HashMap<_, _>>()
            });
            wanted.into_iter().map(move |(key, hash)| {
                let token = match &mut tokens {
                    Ok(tokens) => tokens.remove(&hash).ok_or("changed during the import; run it again".into()),
                    Err(problem) => Err(problem.clone()),
                };
                AccountFile { key, path: path.clone(), token }
            })
        })
    }

    fn add_file(&mut self, source: &Source, report: &mut Report) -> Result<(), Error> {
        let path: Arc<Path> = source.path.as_path().into();
        let candidates = match sources::candidates(&path) {
            Ok(candidates) => candidates,
            Err(problem) => return report.unreadable(&format!("{}: {problem}", shown::path(&path))),
        };
        for candidate in candidates {
            let line = candidate.line.map(|line| format!(":{line}")).unwrap_or_default();
            match account_in(candidate, source) {
                Ok(Some((push, hash))) => {
                    let rank = (push.claims.issued_at(), push.claims.revocations().len());
                    self.add(push.key, Newest { rank, hash, path: path.clone() }, report)?;
                }
                Ok(None) => {}
                Err(problem) => report.unreadable(&format!("{}{line}: {problem}", shown::path(&path)))?,
            }
        }
        Ok(())
    }

    fn add(&mut self, key: AccountKey, mut other: Newest, report: &mut Report) -> Result<(), Error> {
        let newest = match self.0.entry(key) {
            hash_map::Entry::Occupied(known) => known.into_mut(),
            hash_map::Entry::Vacant(unknown) => {
                unknown.insert(other);
                return Ok(());
            }
        };
        // The hash settles a tie, so that the order of the files never does.
        if (other.rank, other.hash) > (newest.rank, newest.hash) {
            std::mem::swap(newest, &mut other);
        }
        if other.rank.0 == newest.rank.0 && other.hash != newest.hash {
            let (taken, left) = (shown::path(&newest.path), shown::path(&other.path));
            report.note(&format!("warning: {key} has two JWTs of the same second; {taken} goes before {left}"))?;
        }
        Ok(())
    }
}

/// `None` for the operator and user JWTs that an nsc store has beside its accounts.
fn account_in(candidate: Candidate, source: &Source) -> Result<Option<(Push, TokenHash)>, String> {
    let token = candidate.token?;
    match Push::read(&token) {
        Ok(push) if candidate.listed_as.is_some_and(|key| key != push.key.as_str()) => {
            Err(format!("the JWT is for account {}, and is listed under another key", push.key))
        }
        Ok(push) => Ok(Some((push, hash(&token)))),
        Err(failure) if failure.code == Code::WrongType && !source.is_named => Ok(None),
        Err(failure) => Err(failure.detail),
    }
}

fn hash(token: &str) -> TokenHash {
    Sha256::digest(token).into()
}
