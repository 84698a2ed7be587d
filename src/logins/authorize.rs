//! Decides what a client gets once it is known who it is, and signs that.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    bans::Bans,
    destination::Destination,
    identity::{Attempt, Identity, Source},
    readiness::callout_may_place,
    records::Records,
    signer::Signer,
};
use crate::{
    claims::{AccountKey, AccountRef, ConnectionType, Inbox, NewUser, Permissions, UnixTime, UserKey},
    clock,
    delivery::{Cluster, ConfigMode},
    log::MasterKeyProvider,
    model::{Account, Denial, Failure, Reason, State},
    store::Store,
};

const NOT_CONNECTED: &str = "the callout has not been connected yet";

pub(super) struct Authorizer {
    pub store: Store,
    pub records: Arc<Records>,
    pub master_keys: Arc<MasterKeyProvider>,
    pub bans: Arc<Bans>,
}

pub(super) struct Terms {
    destination: Arc<Destination>,
    permissions: Permissions,
    pub expires_at: Option<UnixTime>,
    pub inbox_prefix: Option<String>,
    /// A leaf node's right to everything is spelled out, so the account's default permissions would not apply.
    pub allows_all: bool,
}

impl Authorizer {
    pub fn authorize(&self, cluster: &Cluster, identity: &Identity, attempt: &Attempt) -> Result<Terms, Denial> {
        let (key, now) = (identity.account, clock::now());
        // Whichever clock is behind, nothing that has expired may pass, and no ban may end early.
        let (earliest, latest) = (now.min(attempt.server_time), now.max(attempt.server_time));
        self.bans.check(identity, earliest)?;
        let expires_at = identity.lifetime.end(latest);
        if expires_at.is_some_and(|time| time <= latest) {
            return Err(Reason::Expired.because("its token or certificate has expired"));
        }

        // A server checks neither a lock-out nor an expiry for a user that the callout has approved.
        let destination = self.destination(cluster, key, &identity.access.role)?;
        if destination.expires_at.is_some_and(|time| time <= latest) {
            return Err(Reason::AccountExpired.because(format!("account {key} has expired")));
        }
        if let Some(key) = key.key().filter(|_| cluster.has_operator()) {
            self.check_jwts(cluster, key, identity, now)?;
        }
        let (privileges, inbox) = (destination.privileges(identity, &attempt.client)?, Inbox::of(&identity.name));
        let inbox_prefix = privileges.inbox_prefix(&inbox);
        if inbox_prefix.is_some() && matches!(&identity.source, Source::Issuer { subject, .. } if subject.is_empty()) {
            return Err(Reason::UnsafeClaim.because("a private inbox is made from the token's sub, and it has none"));
        }
        let is_leaf_node = attempt.client.connection_type == Some(ConnectionType::Leafnode);
        let allows_all = is_leaf_node && destination.inherits_from_sentinel(privileges);
        let permissions = destination.signer.permissions(identity, privileges)?;
        let permissions = if allows_all { permissions.allowing_all() } else { permissions };
        Ok(Terms { destination, permissions, expires_at, inbox_prefix, allows_all })
    }

    pub fn sign(&self, identity: &Identity, terms: &Terms, user: UserKey) -> Result<String, Denial> {
        let (Identity { account, name, access, .. }, Terms { permissions, expires_at, .. }) = (identity, terms);
        let user = NewUser { key: user, account: *account, name, permissions, expires_at: *expires_at };
        terms.destination.signer.sign(&user, &access.role, &self.master_keys)
    }

    /// What the JWTs of the account and of the callout account have against it.
    fn check_jwts(&self, cluster: &Cluster, key: AccountKey, identity: &Identity, now: UnixTime) -> Result<(), Denial> {
        if !callout_may_place(&self.store, cluster, key)? {
            return Err(Reason::NotAllowed.because(format!("the callout account's allowed_accounts lack {key}")));
        }
        if let Source::Login { nkey: Some(user) } = identity.source
            && active_account(&self.store, &cluster.name, key)?.served_claims()?.revoked_until(user) > Some(now)
        {
            return Err(Reason::Revoked.because(format!("the account revokes the nkey of login {}", identity.name)));
        }
        Ok(())
    }

    pub fn destination(
        &self,
        cluster: &Cluster,
        account: AccountRef,
        role: &Option<String>,
    ) -> Result<Arc<Destination>, Denial> {
        // Protection depends on the configuration, which changes without a commit, so it is not cached.
        if cluster.is_protected(account) {
            return Err(
                Reason::UnknownAccount.because(format!("account {account} is protected, so no login leads into it"))
            );
        }
        if let Some(servers) = ConfigMode::of(cluster) {
            return self.named_destination(cluster, servers, account, role).map(Arc::new);
        }
        let key =
            account.key().ok_or_else(|| Reason::UnknownAccount.because(format!("there is no account {account}")))?;
        let derive = || {
            let account = active_account(&self.store, &cluster.name, key)?;
            let pending = self.store.pending_delivery(&cluster.name, key).map_err(Failure::from)?;
            Ok(Destination::of(account, pending.is_none())?)
        };
        self.store.derived(key, |known: &Destination| known.cluster == cluster.name, derive)
    }

    fn named_destination(
        &self,
        cluster: &Cluster,
        servers: ConfigMode,
        account: AccountRef,
        role: &Option<String>,
    ) -> Result<Destination, Denial> {
        let (config, mut roles) = (cluster.settings().config.clone(), BTreeMap::new());
        let (callout, own) = config
            .callout
            .as_ref()
            .zip(servers.own_accounts())
            .ok_or_else(|| Reason::CalloutUnsafe.because(NOT_CONNECTED))?;
        if let Some(problem) = servers.exposes_requests_to(account) {
            return Err(Reason::CalloutUnsafe.because(problem));
        }
        if let Some(name) = role {
            roles.extend(self.records.named_role(&cluster.name, account, name)?.map(|role| (name.clone(), role)));
        }
        let signer = Signer::Issuer { seed: callout.issuer.clone(), is_for_callout_account: account == own.callout };
        Ok(Destination::named(&cluster.name, account, roles, signer))
    }
}

pub(super) fn active_account(store: &Store, cluster: &str, key: AccountKey) -> Result<Account, Denial> {
    let found = store.account(cluster, key).map_err(Failure::from)?.map(|found| found.value);
    let account = found.ok_or_else(|| Reason::UnknownAccount.because(format!("there is no account {key}")))?;
    match account.state() {
        State::Active => Ok(account),
        State::Suspended => Err(Reason::Suspended.because(format!("account {key} is suspended"))),
        State::Deleted => Err(Reason::UnknownAccount.because(format!("account {key} is deleted"))),
        State::Pending => Err(Reason::UnknownAccount.because(format!("account {key} is still being created"))),
    }
}
