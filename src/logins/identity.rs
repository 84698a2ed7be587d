//! Who a checked credential says that a client is, and what that entitles it to.

use crate::claims::{AccountKey, UnixTime, UserAccess};

pub(super) struct Identity {
    /// Of the login or the issuer.
    pub name: String,
    pub revision: i64,
    pub connection_name: String,
    pub account: AccountKey,
    pub access: UserAccess,
    pub lifetime: Lifetime,
    /// An OIDC token's `sub`.
    pub subject: Option<String>,
}

impl Identity {
    /// What its private inbox is made from.
    pub fn full_name(&self) -> String {
        self.subject.iter().fold(self.connection_name.clone(), |name, subject| format!("{name}/{subject}"))
    }
}

/// How long a connection may last.
#[derive(Clone, Copy)]
pub(super) enum Lifetime {
    Open,
    Seconds(i64),
    Until(UnixTime),
}
