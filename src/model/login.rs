//! Logins: a credential that the auth callout takes, and the account that it leads to.

use std::{collections::BTreeSet, fmt, num::NonZeroU32};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Caller, Code, Failure, Record, Search, Version, etag_of};
use crate::claims::{AccountRef, UnixTime, UserAccess, UserKey, text::quote};

/// For how long a deleted login or issuer is remembered, so that repeating the deletion is no 404.
const TOMBSTONE_LIFETIME: UnixTime = 24 * 3600;

/// A login, an issuer, a ban or a share, by name. Changing or deleting it has to end what it has let in.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct AuthRecord<T> {
    /// `None` once it is deleted.
    #[serde(rename = "terms")]
    pub policy: Option<T>,
    /// Rises with each change of the policy.
    pub revision: i64,
    pub changed_at: UnixTime,
    /// The accounts, with their clusters, that may still have connections from an earlier policy.
    pub ending: BTreeSet<(String, AccountRef)>,
    /// The clusters in which any account may have some.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub ending_anywhere: BTreeSet<String>,
    /// The `owner` that a request has given it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub managed_by: Option<String>,
    /// The account that it belonged to when it was deleted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deleted_from: Option<AccountRef>,
}

/// A cluster, and one of its accounts or else any.
pub type Location = (String, Option<AccountRef>);

pub trait AuthPolicy: Clone + PartialEq + Serialize + serde::de::DeserializeOwned + Send + Sync + 'static {
    const KIND: &'static str;

    /// The accounts that it leads to, with their clusters.
    fn accounts(&self) -> BTreeSet<(String, AccountRef)>;

    fn owner(&self) -> Option<AccountRef>;

    fn clusters(&self) -> BTreeSet<String> {
        self.accounts().into_iter().map(|(cluster, _)| cluster).collect()
    }

    /// Where a change may leave connections that must not stay.
    fn outdated(before: Option<&Self>, _after: Option<&Self>) -> Vec<Location> {
        before.into_iter().flat_map(Self::accounts).map(|(cluster, account)| (cluster, Some(account))).collect()
    }

    /// Whether a change by somebody else leaves it with its owner.
    const KEEPS_OWNER: bool = true;

    /// When it stops having any effect.
    fn expires_at(&self) -> Option<UnixTime> {
        None
    }
}

/// A policy by which the callout admits or denies clients.
pub trait CalloutPolicy: AuthPolicy {
    /// How to find the connections that a change has outdated. `None` if it has outdated none.
    fn search(name: &str, policy: Option<&Self>) -> Option<Search>;
}

impl<T: AuthPolicy> AuthRecord<T> {
    /// The record with another policy. The same policy changes nothing.
    pub fn with(earlier: Option<Self>, policy: Option<T>, now: UnixTime) -> Self {
        let (ending, ending_anywhere, managed_by, deleted_from) = Default::default();
        let mut record = earlier.unwrap_or(Self {
            policy: None,
            revision: 0,
            changed_at: now,
            ending,
            ending_anywhere,
            managed_by,
            deleted_from,
        });
        if record.policy != policy {
            record.deleted_from = record.policy.as_ref().and_then(T::owner).filter(|_| policy.is_none());
            // A deleted one keeps its owner, who may have to see the deletion through.
            record.managed_by.take_if(|_| record.policy.is_none());
            record.mark_ending(T::outdated(record.policy.as_ref(), policy.as_ref()));
            (record.policy, record.revision, record.changed_at) = (policy, record.revision + 1, now);
        }
        record
    }

    /// `None` once it is deleted. The time tells it from an earlier record of its name, which had the same revisions.
    pub fn etag(&self) -> Option<String> {
        self.policy.as_ref().map(|_| etag_of(&(self.revision, self.changed_at, &self.managed_by)))
    }

    /// Whether it concerns some accounts, and only those that the caller reaches.
    pub fn is_within(&self, caller: &Caller) -> bool {
        let present = self.policy.iter().flat_map(T::accounts).chain(self.ending.iter().cloned());
        let mut accounts = present.map(|(_, account)| account).chain(self.deleted_from).peekable();
        caller.accounts.is_none()
            || (self.ending_anywhere.is_empty()
                && accounts.peek().is_some()
                && accounts.all(|it| caller.reaches_account(it)))
    }

    pub fn mark_ending(&mut self, locations: impl IntoIterator<Item = Location>) {
        for (cluster, account) in locations {
            match account {
                Some(account) => self.ending.insert((cluster, account)),
                None => self.ending_anywhere.insert(cluster),
            };
        }
    }

    /// The record once the outdated connections are closed.
    pub fn finished(self) -> Self {
        Self { ending: BTreeSet::new(), ending_anywhere: BTreeSet::new(), ..self }
    }

    /// The clusters that it leads to, or still has connections in.
    pub fn clusters(&self) -> BTreeSet<String> {
        let ending = self.ending.iter().map(|(cluster, _)| cluster).chain(&self.ending_anywhere);
        self.policy.iter().flat_map(T::clusters).chain(ending.cloned()).collect()
    }

    pub fn is_gone(&self) -> bool {
        self.policy.is_none() && !self.is_unfinished()
    }
}

impl<T: AuthPolicy> Record for AuthRecord<T> {
    const KIND: &str = T::KIND;

    fn owner(&self) -> Option<AccountRef> {
        self.policy.as_ref()?.owner()
    }

    fn expires_at(&self) -> Option<UnixTime> {
        let over_at = self.policy.as_ref().map_or(Some(self.changed_at), T::expires_at);
        over_at.filter(|_| !self.is_unfinished()).map(|time| time + TOMBSTONE_LIFETIME)
    }

    fn is_unfinished(&self) -> bool {
        !self.ending.is_empty() || !self.ending_anywhere.is_empty()
    }
}

/// Names become user names on servers, and must not be mistaken for a user key or an issuer's connections.
pub fn check_auth_name(name: &str) -> Result<(), Failure> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.@+-".contains(&byte));
    let is_key = name.len() >= 56 && name.bytes().all(|byte| byte.is_ascii_uppercase() || byte.is_ascii_digit());
    if is_plain && !is_key && (1..=128).contains(&name.len()) {
        return Ok(());
    }
    Err(Failure::new(
        Code::Malformed,
        format!("{} is no name: one has 1 to 128 letters, digits and _.@+- and is not a key", quote(name)),
    ))
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Login {
    pub cluster: String,
    pub account: AccountRef,
    pub credential: Credential,
    #[serde(flatten)]
    pub access: UserAccess,
    /// Seconds after which a connection ends.
    pub session: Option<i64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_connections: Option<NonZeroU32>,
}

impl CalloutPolicy for Login {
    fn search(name: &str, _: Option<&Self>) -> Option<Search> {
        Some(Search::Login(name.to_owned()))
    }
}

impl AuthPolicy for Login {
    const KIND: &str = "login";

    fn accounts(&self) -> BTreeSet<(String, AccountRef)> {
        [(self.cluster.clone(), self.account)].into()
    }

    fn owner(&self) -> Option<AccountRef> {
        Some(self.account)
    }
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Credential {
    /// An Argon2 or bcrypt hash.
    Password(String),
    /// The SHA-256 of a generated token, which is too random to need a slow hash.
    Token(String),
    Nkey(UserKey),
    /// A subject in its canonical form, or an alternative name.
    Certificate(String),
}

impl Credential {
    pub fn method(&self) -> Method {
        match self {
            Self::Password(_) => Method::Password,
            Self::Token(_) => Method::Token,
            Self::Nkey(_) => Method::Nkey,
            Self::Certificate(_) => Method::Certificate,
        }
    }

    /// The id under which a credential that comes without a name leads to its login.
    pub fn index_id(&self) -> Option<String> {
        match self {
            Self::Password(_) => None,
            Self::Token(digest) => Some(format!("token {digest}")),
            Self::Nkey(key) => Some(format!("nkey {key}")),
            Self::Certificate(name) => Some(format!("certificate {name}")),
        }
    }
}

impl fmt::Debug for Credential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Credential({:?})", self.method())
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Method {
    Password,
    Token,
    Oidc,
    Nkey,
    Certificate,
    None,
}

impl Method {
    pub const ALL: [Self; 6] = [Self::Password, Self::Token, Self::Oidc, Self::Nkey, Self::Certificate, Self::None];

    /// Generated tokens have no dot.
    pub fn of_token(token: &str) -> Self {
        if token.contains('.') { Self::Oidc } else { Self::Token }
    }

    pub fn name(self) -> String {
        super::audit::wire_name(self)
    }
}

/// Which login has a credential. It is written before the login, and counts only while that login agrees.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct CredentialIndex {
    pub login: String,
    /// The login's version when this was written. While that stands and `until` is ahead, its write may yet come.
    pub login_version: Option<Version>,
    pub until: UnixTime,
    /// Set once the login has given the credential up.
    pub expires_at: Option<UnixTime>,
}

impl Record for CredentialIndex {
    const KIND: &str = "credential";

    fn expires_at(&self) -> Option<UnixTime> {
        self.expires_at
    }
}
