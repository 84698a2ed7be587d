//! What a login needs of its account, and whether a client fits the limits that servers leave to the callout.

use std::{collections::BTreeMap, sync::OnceLock};

use super::identity::{ClientFacts, Identity, Source};
use crate::{
    claims::{AccountKey, AccountSeed, ConnectionType, Member, Privileges, UnixTime},
    model::{Account, Denial, Failure, Reason, Sealed},
    store::Vault,
};

/// It is cached, since opening a seed costs as much as the signatures do.
pub(super) struct Destination {
    pub cluster: String,
    pub expires_at: Option<UnixTime>,
    pub has_default_permissions: bool,
    has_jetstream: bool,
    key: AccountKey,
    seal_context: String,
    roles: BTreeMap<String, Privileges>,
    /// By role.
    seeds: BTreeMap<Option<String>, (Sealed, OnceLock<AccountSeed>)>,
}

impl Destination {
    /// Until the account `is_delivered`, a server may lack the key that a rotation has just made.
    pub fn of(account: Account, is_delivered: bool) -> Result<Self, Failure> {
        let seed_of = |role: Option<&String>| {
            let name = role.map(String::as_str);
            let sealed = account.own_seed(name).filter(|_| is_delivered).or_else(|| account.oldest_seed(name))?;
            Some((role.cloned(), (sealed.clone(), OnceLock::new())))
        };
        let claims = account.served_claims()?;
        Ok(Self {
            has_jetstream: claims.uses_jetstream(),
            seeds: account.overlay.roles.keys().map(Some).chain([None]).filter_map(seed_of).collect(),
            has_default_permissions: !claims.default_permissions().is_unrestricted(),
            seal_context: account.seal_context(),
            expires_at: account.served.expires_at,
            key: account.key,
            cluster: account.cluster,
            roles: account.overlay.roles,
        })
    }

    pub fn signing_key(&self, role: &Option<String>, vault: &Vault) -> Result<&AccountSeed, Denial> {
        let (sealed, opened) = self.seeds.get(role).ok_or_else(|| {
            Reason::Internal.because(format!("account {} has lost its seed; put one of its logins again", self.key))
        })?;
        if let Some(seed) = opened.get() {
            return Ok(seed);
        }
        let seed = AccountSeed::read(&vault.open(&self.seal_context, sealed)?).map_err(Failure::from)?;
        Ok(opened.get_or_init(|| seed))
    }

    /// The client's privileges, unless they keep it out.
    pub fn privileges<'a>(&'a self, identity: &'a Identity, client: &ClientFacts) -> Result<&'a Privileges, Denial> {
        let (Identity { access, name, source, .. }, is) = (identity, |wanted| client.connection_type == Some(wanted));
        let member = if matches!(source, Source::Issuer { .. }) { Member::Rule } else { Member::Login(name) };
        let mut privileges = &access.privileges;
        if let Some(role) = &access.role {
            let missing = || Reason::NoRole.because(format!("account {} has no role {role}", self.key));
            privileges = self.roles.get(role).ok_or_else(missing)?;
            access.check_against(privileges, member).map_err(|error| Reason::UnsafeClaim.because(error))?;
        }
        let problem = if let Some(problem) = privileges.callout_problem() {
            problem
        } else if !privileges.allows_any(client.connection_type.map_or(&[], ConnectionType::alike)) {
            "this is not among its connection_types"
        } else if client.address.as_ref().is_some_and(|address| !privileges.allows_address(address)) {
            "the address is not in its source_networks"
        } else if is(ConnectionType::Leafnode) && access.role.is_some() && self.inherits_from_sentinel(privileges) {
            "a leaf node would carry nothing, as the role has no permissions; allow \">\" in it"
        } else if is(ConnectionType::Mqtt) && !self.has_jetstream {
            return Err(Reason::NoJetStream.because(format!("MQTT needs JetStream, which account {} lacks", self.key)));
        } else {
            return Ok(privileges);
        };
        Err(Reason::NotAllowed.because(problem))
    }

    /// A server tells a leaf node the last permissions that it was given. Without any, those are the sentinel's.
    pub fn inherits_from_sentinel(&self, privileges: &Privileges) -> bool {
        !self.has_default_permissions && privileges.is_unrestricted()
    }
}
