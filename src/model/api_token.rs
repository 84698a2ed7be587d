//! API tokens that are made through the API. Those of the configuration are not stored.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;

use super::{AuthPolicy, Caller, Location, Record, Scope, TokenDigest, sha256_hex};
use crate::claims::{AccountRef, UnixTime};

/// A token is this, its name, a dot and its secret, so that its record is found without an index.
const PREFIX: &str = "cwa_";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ApiToken {
    pub sha256: String,
    pub scopes: Vec<Scope>,
    /// `None` is every cluster.
    pub clusters: Option<Vec<String>>,
    /// `None` is every account.
    pub accounts: Option<BTreeSet<AccountRef>>,
    pub expires_at: Option<UnixTime>,
    pub created_by: String,
}

impl ApiToken {
    pub fn text(name: &str, secret: &str) -> String {
        format!("{PREFIX}{name}.{secret}")
    }

    pub fn name_in(token: &str) -> Option<&str> {
        Some(token.strip_prefix(PREFIX)?.rsplit_once('.')?.0)
    }

    /// Who presents it, if it is this token and still counts.
    pub fn caller(self, token: &str, now: UnixTime) -> Option<Caller> {
        let is_it = bool::from(sha256_hex(token).as_bytes().ct_eq(self.sha256.as_bytes()));
        let Self { scopes, clusters, accounts, expires_at, .. } = self;
        let (name, digest) = (Self::name_in(token)?.to_owned(), TokenDigest::of(token.as_bytes()));
        (is_it && expires_at.is_none_or(|time| time > now)).then_some(Caller {
            name,
            digest,
            scopes,
            clusters,
            accounts,
        })
    }
}

impl AuthPolicy for ApiToken {
    const KIND: &str = "token";

    fn accounts(&self) -> BTreeSet<(String, AccountRef)> {
        BTreeSet::new()
    }

    fn owner(&self) -> Option<AccountRef> {
        None
    }

    /// No cluster has this name, so only a caller without a limit reaches a token without one.
    fn clusters(&self) -> BTreeSet<String> {
        self.clusters.clone().unwrap_or_else(|| vec!["*".into()]).into_iter().collect()
    }

    fn outdated(_: Option<&Self>, _: Option<&Self>) -> Vec<Location> {
        Vec::new()
    }

    fn expires_at(&self) -> Option<UnixTime> {
        self.expires_at
    }
}

/// When a token was last used, under its name.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TokenUse {
    /// Of the token's record, as an earlier token may have had the name.
    pub etag: String,
    pub at: UnixTime,
}

impl Record for TokenUse {
    const KIND: &str = "token_use";
}
