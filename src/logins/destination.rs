//! What a login needs of its account, and whether a client fits the limits that servers leave to the callout.

use std::collections::BTreeMap;

use super::{
    identity::{ClientFacts, Identity, Source},
    signer::Signer,
};
use crate::{
    claims::{AccountRef, ConnectionType, Member, Privileges, UnixTime},
    model::{Account, Denial, Failure, Reason},
};

pub(super) struct Destination {
    pub cluster: String,
    pub expires_at: Option<UnixTime>,
    pub has_default_permissions: bool,
    pub signer: Signer,
    has_jetstream: bool,
    account: AccountRef,
    roles: BTreeMap<String, Privileges>,
}

impl Destination {
    pub fn of(account: Account, is_delivered: bool) -> Result<Self, Failure> {
        let claims = account.served_claims()?;
        Ok(Self {
            has_jetstream: claims.uses_jetstream(),
            signer: Signer::of(&account, is_delivered),
            has_default_permissions: !claims.default_permissions().is_unrestricted(),
            expires_at: account.served.expires_at,
            account: account.key.into(),
            cluster: account.cluster,
            roles: account.overlay.roles,
        })
    }

    /// An account of nats.conf. Only the server knows whether it has JetStream. There is no sentinel to inherit from.
    pub fn named(cluster: &str, account: AccountRef, roles: BTreeMap<String, Privileges>, signer: Signer) -> Self {
        let cluster = cluster.to_owned();
        Self { cluster, expires_at: None, has_default_permissions: true, signer, has_jetstream: true, account, roles }
    }

    /// The client's privileges, unless they keep it out.
    pub fn privileges<'a>(&'a self, identity: &'a Identity, client: &ClientFacts) -> Result<&'a Privileges, Denial> {
        let (Identity { access, name, source, .. }, is) = (identity, |wanted| client.connection_type == Some(wanted));
        let member = if matches!(source, Source::Issuer { .. }) { Member::Rule } else { Member::Login(name) };
        let mut privileges = &access.privileges;
        if let Some(role) = &access.role {
            let missing = || Reason::NoRole.because(format!("account {} has no role {role}", self.account));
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
            return Err(
                Reason::NoJetStream.because(format!("MQTT needs JetStream, which account {} lacks", self.account))
            );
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
