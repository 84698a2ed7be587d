//! What servers leave undone when an account's claims change, and which open connections must be closed for it.
//! docs/reference/claims.md goes through the fields.

use std::{collections::BTreeSet, time::Duration};

use serde::{Deserialize, Serialize};
use time::OffsetDateTime;

use super::Version;
use crate::claims::{AccountClaims, AccountKey, AccountRef, ConnectionType, UnixTime, UserKey, text::Secret};

/// The work that is left after one or more changes. It is committed with them, and done after their delivery.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Enforcement {
    /// The latest generation that added to it.
    pub generation: i64,
    /// The ids of the servers on which it is done, so that a retry spares the clients that have come back.
    pub done_on: BTreeSet<String>,
    /// The store's version and the time when every server had it. An importer that was signed later is up to date.
    pub delivered_at: Option<(Version, UnixTime)>,
    pub default_permissions: bool,
    /// Scoped signing keys whose permissions are made from the account's name or tags, which changed, or whose users are
    /// bearers that the account now refuses.
    pub scoped_keys: BTreeSet<AccountKey>,
    /// Roles that were changed or deleted. A server does not check a login that the callout has already approved.
    pub roles: BTreeSet<String>,
    /// `conn` or `leaf` was lowered. A server counts only its own connections then, and no leaf nodes.
    pub limits: bool,
    /// Somebody who got in without the account's callout would now be sent to it.
    pub auth_users: bool,
    /// The accounts in which the callout could place clients, if it has lost one. `*` stands for all.
    pub placements: BTreeSet<String>,
    /// A server copies a service's `response_type` into each importer when it applies the importer's JWT.
    pub response_types: bool,
    /// A server tries a refused import again only once, at the exporter's next change.
    pub refused_imports: bool,
    /// The same for new shares, whose tokens can concern only these accounts.
    pub new_importers: BTreeSet<AccountKey>,
}

/// An open connection of a client or a leaf node.
#[derive(Clone)]
pub struct OpenConnection {
    pub id: u64,
    pub account: AccountRef,
    pub connection_type: ConnectionType,
    pub address: String,
    /// The name that the callout gave it, or else whatever the client has typed, which may be a secret.
    pub shown_as: Secret,
    /// Its JWT's `name`, where that is shown.
    pub name: Option<String>,
    pub certificate_sha256: Option<String>,
    pub started: OffsetDateTime,
    /// By its server's clock, when it was listed. `None` if that clock has gone back.
    pub age: Option<Duration>,
    /// Whether its JWT has permissions. Servers show no JWT after a callout, and newer ones none of a bearer.
    pub has_permissions: Option<bool>,
    /// Its JWT's `iat`, where that is shown.
    pub issued_at: Option<UnixTime>,
    /// Its user's key, as far as the server tells.
    pub key: Option<UserKey>,
    pub signing_key: Option<AccountKey>,
    /// It is a user of nats.conf, which has not come through the callout.
    pub is_static: bool,
}

impl OpenConnection {
    pub fn is_leaf(&self) -> bool {
        self.connection_type == ConnectionType::Leafnode
    }

    pub fn may_be_from_callout(&self) -> bool {
        self.has_permissions.is_none() && !self.is_static
    }
}

impl Enforcement {
    /// Adds what a change from `before` to `after` needs to the work that is left.
    pub fn extend(left: Option<Self>, before: &AccountClaims, after: &AccountClaims, generation: i64) -> Option<Self> {
        let is_lowered = |name| {
            let (before, after) = (before.connection_limit(name), after.connection_limit(name));
            after.is_some_and(|after| before.is_none_or(|before| after < before))
        };
        let (users_before, users_after) = (before.auth_users(), after.auth_users());
        let (placements_before, placements_after) = (before.callout_placements(), after.callout_placements());
        let has_lost_a_placement = !placements_after.contains("*") && !placements_before.is_subset(&placements_after);
        let new = Self {
            default_permissions: before.default_permissions() != after.default_permissions(),
            scoped_keys: after
                .keys_with_changed_placeholders(before)
                .into_iter()
                .chain(after.keys_of_refused_bearers(before))
                .collect(),
            // A lock-out closes every connection that the callout has approved.
            roles: if after.is_locked_out() { BTreeSet::new() } else { after.changed_roles(before) },
            limits: is_lowered("conn") || is_lowered("leaf"),
            auth_users: users_before.is_empty() != users_after.is_empty() || !users_before.is_subset(&users_after),
            placements: placements_before.into_iter().filter(|_| has_lost_a_placement).map(str::to_owned).collect(),
            // A lock-out drops the exports, which servers do follow.
            response_types: !after.is_locked_out() && before.response_types() != after.response_types(),
            refused_imports: after.may_export_more_than(before),
            new_importers: after.new_importers_since(before),
            ..Self::default()
        };
        if new == Self::default() {
            return left;
        }
        let left = left.unwrap_or_default();
        Some(Self {
            generation,
            done_on: BTreeSet::new(),
            delivered_at: None,
            default_permissions: left.default_permissions || new.default_permissions,
            scoped_keys: &left.scoped_keys | &new.scoped_keys,
            roles: &left.roles | &new.roles,
            limits: left.limits || new.limits,
            auth_users: left.auth_users || new.auth_users,
            placements: &left.placements | &new.placements,
            response_types: left.response_types || new.response_types,
            refused_imports: left.refused_imports || new.refused_imports,
            new_importers: &left.new_importers | &new.new_importers,
        })
    }

    pub fn concerns_every_importer(&self) -> bool {
        self.response_types || self.refused_imports
    }

    /// Whether it concerns the account's own connections.
    pub fn needs_connections(&self) -> bool {
        self.default_permissions || !self.scoped_keys.is_empty() || self.limits || self.auth_users
    }

    /// Whether a connection of the account may hold rights that `claims` no longer give, or lack some that they do.
    /// A server that updates default permissions does so for clients only: a leaf node is told its own when it links.
    pub fn is_outdated(
        &self,
        connection: &OpenConnection,
        claims: &AccountClaims,
        server_updates_defaults: bool,
    ) -> bool {
        let OpenConnection { has_permissions, key, signing_key, .. } = connection;
        let may_use_defaults =
            || signing_key.and_then(|key| claims.scope_has_permissions(key)).or(*has_permissions) != Some(true);
        let is_on_wrong_side_of_callout = || match claims.has_callout() {
            true => key.is_none_or(|key| !claims.auth_users().contains(key.as_str())),
            false => connection.may_be_from_callout(),
        };
        (self.default_permissions && (connection.is_leaf() || !server_updates_defaults) && may_use_defaults())
            || signing_key.is_some_and(|key| self.scoped_keys.contains(&key))
            || (self.auth_users && is_on_wrong_side_of_callout())
    }

    /// Whether the callout could place clients in this other account, and no longer can.
    pub fn has_lost(&self, account: AccountKey, claims: &AccountClaims) -> bool {
        (self.placements.contains("*") || self.placements.contains(account.as_str()))
            && !claims.callout_may_place(account)
    }
}

/// The newest of a cluster's connections that are over the account's limits. Spared ones count, and are not chosen.
pub fn over_the_limits<'a, S: Copy>(
    mut open: Vec<(S, &'a OpenConnection)>,
    claims: &AccountClaims,
    is_spared: impl Fn(&OpenConnection) -> bool,
) -> Vec<(S, &'a OpenConnection)> {
    open.sort_by_key(|(_, connection)| (!is_spared(connection), connection.started));
    let over = |(limit, of_leafs)| {
        let counted = open.iter().filter(move |(_, connection)| connection.is_leaf() == of_leafs);
        counted.skip(claims.connection_limit(limit).unwrap_or(usize::MAX))
    };
    [("conn", false), ("leaf", true)].into_iter().flat_map(over).filter(|(_, one)| !is_spared(one)).copied().collect()
}
