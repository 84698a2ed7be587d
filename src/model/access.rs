//! Who is calling, and what they may do.

use std::{collections::BTreeSet, fmt};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use utoipa::ToSchema;

use super::{Code, Failure};
use crate::claims::{AccountKey, AccountRef};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Scope {
    Read,
    Push,
    Issue,
    Revoke,
    Purge,
    Admin,
}

/// The holder of an API token.
#[derive(Debug, Clone)]
pub struct Caller {
    pub name: String,
    pub digest: TokenDigest,
    pub scopes: Vec<Scope>,
    /// `None` is every cluster.
    pub clusters: Option<Vec<String>>,
    /// `None` is every account. A tenant's token has some.
    pub accounts: Option<BTreeSet<AccountRef>>,
}

impl Caller {
    pub fn has(&self, scope: Scope) -> bool {
        self.scopes.contains(&scope) || self.scopes.contains(&Scope::Admin)
    }

    pub fn reaches(&self, cluster: &str) -> bool {
        self.clusters.as_ref().is_none_or(|clusters| clusters.iter().any(|name| name == cluster))
    }

    pub fn is_tenant(&self) -> bool {
        self.accounts.is_some()
    }

    pub fn reaches_account(&self, account: AccountRef) -> bool {
        self.accounts.as_ref().is_none_or(|accounts| accounts.contains(&account))
    }

    /// Another's account gets the same answer as one that does not exist.
    pub fn require_account(&self, account: impl Into<AccountRef>) -> Result<(), Failure> {
        match self.reaches_account(account.into()) {
            true => Ok(()),
            false => Err(Failure::new(Code::NotFound, format!("token {} has no such account", self.name))),
        }
    }

    /// A message without the keys of accounts that are not the caller's.
    pub fn redact(&self, message: &str) -> String {
        let is_foreign = |word: &str| word.parse::<AccountKey>().is_ok_and(|key| !self.reaches_account(key.into()));
        let words =
            message.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| self.is_tenant() && is_foreign(word));
        words.fold(message.to_owned(), |message, key| message.replace(key, "(not shown)"))
    }

    pub fn require(&self, scope: Scope, what: &str) -> Result<(), Failure> {
        if self.has(scope) {
            return Ok(());
        }
        let scope = format!("{scope:?}").to_lowercase();
        Err(Failure::new(
            Code::Forbidden,
            format!("{what} needs a token with scope {scope}, which {} lacks", self.name),
        ))
    }

    pub fn require_cluster(&self, cluster: &str) -> Result<(), Failure> {
        if self.reaches(cluster) {
            return Ok(());
        }
        Err(Failure::new(Code::Forbidden, format!("token {} is limited to other clusters", self.name)))
    }

    /// Takes away what `newer`, the same token in a later configuration, no longer has. It grants nothing.
    pub fn narrow_to(&mut self, newer: &Self) {
        self.scopes = self
            .scopes
            .iter()
            .chain(&newer.scopes)
            .copied()
            .filter(|&scope| self.has(scope) && newer.has(scope))
            .collect();
        if let Some(clusters) = &newer.clusters {
            self.clusters = Some(clusters.iter().filter(|cluster| self.reaches(cluster)).cloned().collect());
        }
    }
}

/// The SHA-256 of an API token. Comparing two takes constant time.
#[derive(Clone, Copy)]
pub struct TokenDigest(pub [u8; 32]);

impl TokenDigest {
    pub fn of(token: &[u8]) -> Self {
        Self(Sha256::digest(token).into())
    }
}

impl PartialEq for TokenDigest {
    fn eq(&self, other: &Self) -> bool {
        self.0.ct_eq(&other.0).into()
    }
}

impl fmt::Debug for TokenDigest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("TokenDigest(..)")
    }
}
