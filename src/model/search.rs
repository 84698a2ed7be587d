//! Which of the callout's connections a change has to close.

use serde::{Deserialize, Serialize};

use super::BanTarget;
use crate::claims::AccountRef;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Selector {
    /// `None` is every account.
    pub accounts: Option<Vec<AccountRef>>,
    pub search: Search,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Search {
    All,
    Role(String),
    Login(String),
    /// Those of this issuer that it would no longer admit on the same terms.
    Issuer(String),
    Banned(BanTarget),
}

impl Selector {
    pub fn in_account(account: AccountRef, search: Search) -> Self {
        Self { accounts: Some(vec![account]), search }
    }

    pub fn covers(&self, account: AccountRef) -> bool {
        self.accounts.as_ref().is_none_or(|accounts| accounts.contains(&account))
    }
}

/// What a connection through an issuer is called.
pub fn issuer_identity(issuer: &str, subject: &str) -> String {
    format!("issuer/{issuer}/{subject}")
}

/// The issuer and the subject in such a name. A connection that has been open since an upgrade has no subject.
pub fn split_issuer_identity(identity: &str) -> Option<(&str, Option<&str>)> {
    let rest = identity.strip_prefix("issuer/")?;
    Some(rest.split_once('/').map_or((rest, None), |(issuer, subject)| (issuer, Some(subject))))
}
