//! What an account's claims grant a connection at the moment when it logs in.

use std::collections::BTreeSet;

use serde_json::Value;

use super::{
    AccountClaims, AccountKey, UnixTime, UserKey,
    jwt::{self, integer, list, string},
    rules,
};

/// Permissions as a server reads them, where neither order nor an empty list means anything.
#[derive(Debug, Default, PartialEq)]
pub struct Rights<'a> {
    allowed: [BTreeSet<&'a str>; 2],
    denied: [BTreeSet<&'a str>; 2],
    /// How many replies, and for how long.
    replies: Option<(i64, i64)>,
}

impl<'a> Rights<'a> {
    pub(super) fn of(permissions: &'a Value) -> Self {
        let subjects = |rule| ["pub", "sub"].map(|action| strings(&permissions[action][rule]));
        let replies = &permissions["resp"];
        Self {
            allowed: subjects("allow"),
            denied: subjects("deny"),
            replies: replies.is_object().then(|| (integer(&replies["max"]), integer(&replies["ttl"]))),
        }
    }

    pub fn is_unrestricted(&self) -> bool {
        *self == Self::default()
    }

    /// Whether they may keep a user from some subject whose first token is one of these.
    pub fn may_restrict(&self, first_tokens: &[&str]) -> bool {
        let is_hit = |subject: &&str| {
            let first = subject.split(['.', ' ']).next().unwrap_or_default();
            matches!(first, "*" | ">") || first_tokens.contains(&first)
        };
        // With `resp` a user may publish only what is allowed by name.
        let only_what_is_named = self.replies.is_some() || self.allowed.iter().any(|allowed| !allowed.is_empty());
        let allows_all = self.allowed[0].contains(">") && (self.allowed[1].is_empty() || self.allowed[1].contains(">"));
        (only_what_is_named && !allows_all) || self.denied.iter().flatten().any(is_hit)
    }

    fn mention(&self, placeholder: &str) -> bool {
        let mut subjects = self.allowed.iter().chain(&self.denied).flatten();
        subjects.any(|subject| subject.to_lowercase().contains(placeholder))
    }
}

/// The user of a JWT that a server has verified.
pub struct ShownUser {
    pub key: UserKey,
    pub name: String,
    pub issued_at: Option<UnixTime>,
    pub has_permissions: bool,
}

impl ShownUser {
    pub fn read(token: &str) -> Option<Self> {
        let claims = jwt::payload(token).ok()?;
        Some(Self {
            key: string(&claims["sub"]).parse().ok()?,
            name: string(&claims["name"]).to_owned(),
            issued_at: claims["iat"].as_i64(),
            has_permissions: !Rights::of(&claims["nats"]).is_unrestricted(),
        })
    }
}

impl AccountClaims {
    /// For users who have no permissions of their own.
    pub fn default_permissions(&self) -> Rights<'_> {
        Rights::of(&self.json()["nats"]["default_permissions"])
    }

    /// `None` unless this is a scoped signing key.
    pub fn scope_has_permissions(&self, key: AccountKey) -> Option<bool> {
        let keys = list(&self.json()["nats"]["signing_keys"]);
        let scope = keys.iter().rfind(|entry| rules::signing_key(entry) == key.as_str())?.as_object()?;
        Some(scope.get("template").is_some_and(|template| !Rights::of(template).is_unrestricted()))
    }

    /// The scoped signing keys whose templates use the account's name or tags, where those differ from `before`.
    pub fn keys_with_changed_placeholders(&self, before: &Self) -> BTreeSet<AccountKey> {
        let is_renamed = self.name() != before.name();
        let (tags, earlier) = (strings(&self.json()["nats"]["tags"]), strings(&before.json()["nats"]["tags"]));
        let placeholder = |tag: &&str| Some(format!("account-tag({})", tag.split_once(':')?.0.to_lowercase()));
        let mut changed: BTreeSet<String> = tags.symmetric_difference(&earlier).filter_map(placeholder).collect();
        changed.extend(is_renamed.then(|| "account-name()".to_owned()));
        // Looking for each of very many tags would take too long.
        if changed.len() > 16 {
            changed = ["account-".to_owned()].into();
        }
        let is_affected = |key: &&Value| {
            let rights = Rights::of(&key["template"]);
            changed.iter().any(|placeholder| rights.mention(placeholder))
        };
        let keys = list(&self.json()["nats"]["signing_keys"]).iter().filter(is_affected);
        keys.filter_map(|key| rules::signing_key(key).parse().ok()).collect()
    }

    /// `conn` or `leaf`; `None` is unlimited.
    pub fn connection_limit(&self, name: &str) -> Option<usize> {
        let limit = integer(&self.json()["nats"]["limits"][name]);
        (limit != -1).then(|| usize::try_from(limit).unwrap_or(0))
    }

    /// The users who get in without the account's callout.
    pub fn auth_users(&self) -> BTreeSet<&str> {
        strings(&self.json()["nats"]["authorization"]["auth_users"])
    }

    /// The other accounts in which its callout may place clients.
    pub fn callout_placements(&self) -> BTreeSet<&str> {
        strings(&self.json()["nats"]["authorization"]["allowed_accounts"])
    }
}

fn strings(items: &Value) -> BTreeSet<&str> {
    list(items).iter().map(string).collect()
}
