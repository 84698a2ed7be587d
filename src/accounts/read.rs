//! Accounts, their revocations and their users, as the API shows them.

use std::sync::Arc;

use serde::Serialize;
use serde_json::Value;
use utoipa::ToSchema;

use super::{confirm::is_enforced, locate::Locator, managed::Managed, users::issued_user};
use crate::{
    claims::{AccountClaims, AccountKey, Inbox, OperatorKey, Privileges, UserKey},
    clock,
    delivery::Clusters,
    model::{Account, AuthRecord, Caller, ExternalId, Failure, IssuedUser, Login, NamedRole, State, rfc3339},
    nsc::NameIndex,
    store::{AccountFilter, Store},
};

#[derive(Serialize, ToSchema)]
#[schema(as = Account)]
pub struct AccountView {
    #[schema(value_type = String)]
    pub account: AccountKey,
    pub name: String,
    pub external_id: Option<String>,
    pub cluster: String,
    /// `explicit` or `default`.
    pub cluster_source: &'static str,
    pub state: State,
    pub generation: i64,
    /// The last generation that every server confirmed.
    pub observed_generation: i64,
    pub delivery_error: Option<String>,
    #[schema(value_type = String)]
    pub issuer: Option<OperatorKey>,
    /// The served JWT. It can name other accounts, so a token that is limited to accounts gets null, and claims without those.
    pub jwt: Option<String>,
    /// The served JWT's claims.
    #[schema(value_type = Object)]
    pub claims: Value,
    /// The same without revocations, roles, shares, claimward's signing keys and a lock-out.
    #[schema(value_type = Object)]
    pub own_claims: Value,
    /// It is the system, callout or replication account.
    pub protected: bool,
    #[serde(flatten)]
    pub managed: Managed,
}

#[derive(Serialize, ToSchema)]
pub struct History {
    /// Newest first.
    generations: Vec<GenerationView>,
    /// The oldest generation to which the account can be rolled back.
    earliest: i64,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Generation)]
struct GenerationView {
    generation: i64,
    time: Option<String>,
    /// A token's name, or `claimward`.
    actor: String,
    changed: Vec<String>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Revocation)]
pub struct RevocationView {
    /// A user key, or `*`.
    pub user: String,
    /// JWTs issued until then are revoked. Null is for all time.
    pub before: Option<String>,
    /// `overlay` for one made here, `source` for one in the account's own claims.
    pub origin: &'static str,
}

#[derive(Serialize, ToSchema)]
#[schema(as = User)]
pub struct UserView {
    #[schema(value_type = String)]
    pub key: UserKey,
    pub name: String,
    /// When its latest JWT was issued.
    pub issued_at: Option<String>,
    /// When the last of its JWTs expires, not counting revoked ones. Null is never.
    pub expires_at: Option<String>,
    /// Every JWT of it is revoked, or has lost its signing key. A suspension alone does not make this true.
    pub revoked: bool,
    /// `active`, `expired`, `revoked`, or `key_retired` if only its signing key is gone, so that it can be reissued.
    pub state: &'static str,
    /// The key that signed its latest JWT.
    #[schema(value_type = String)]
    pub signing_key: AccountKey,
    pub role: Option<String>,
}

impl UserView {
    fn of(user: &IssuedUser, claims: &AccountClaims) -> Self {
        let in_force = user.longest_lasting(|jwt| user.is_refused(jwt, claims));
        Self {
            revoked: in_force.is_none(),
            state: match in_force {
                Some(jwt) if jwt.expires_at.is_some_and(|time| time < clock::now()) => "expired",
                Some(_) => "active",
                None if user.revoked_in(claims) >= Some(user.issued_at) => "revoked",
                None => "key_retired",
            },
            key: user.key,
            issued_at: rfc3339(user.issued_at),
            expires_at: in_force.map_or(user.expires_at, |jwt| jwt.expires_at).and_then(rfc3339),
            name: user.name.clone(),
            signing_key: user.issuer,
            role: user.access.as_ref().and_then(|access| access.role.clone()),
        }
    }
}

/// A user, and what its latest JWT was given. One from an earlier release shows nothing of that.
#[derive(Serialize, ToSchema)]
pub struct UserDetails {
    #[serde(flatten)]
    pub user: UserView,
    pub tags: Vec<String>,
    #[serde(flatten)]
    pub privileges: Option<Privileges>,
    /// `pub`, `sub` and `resp` as servers get them: its own, or its role's.
    #[schema(value_type = Option<Object>)]
    pub effective_permissions: Option<Value>,
    pub inbox_prefix: Option<String>,
}

pub struct Reads {
    pub(super) store: Store,
    pub(super) clusters: Arc<Clusters>,
    pub(super) locator: Arc<Locator>,
}

impl Reads {
    pub async fn get(&self, caller: &Caller, key: AccountKey, cluster: Option<&str>) -> Result<AccountView, Failure> {
        self.store.flush_lazy_writes().await?;
        self.view(caller, self.locator.visible(caller, key, cluster)?)
    }

    pub fn etag(&self, caller: &Caller, key: AccountKey, cluster: Option<&str>) -> Result<String, Failure> {
        Ok(self.locator.visible(caller, key, cluster)?.etag())
    }

    pub fn history(&self, caller: &Caller, key: AccountKey, cluster: Option<&str>) -> Result<History, Failure> {
        let account = self.locator.visible(caller, key, cluster)?;
        let earliest = account.earliest_restorable();
        let generations = account.history.entries.into_iter().rev().map(|entry| GenerationView {
            generation: entry.generation,
            time: rfc3339(entry.time),
            actor: entry.actor,
            changed: entry.changed,
        });
        Ok(History { generations: generations.collect(), earliest })
    }

    /// A page, and whether more follow.
    pub async fn list(
        &self,
        caller: &Caller,
        mut filter: AccountFilter,
        external_id: Option<&str>,
    ) -> Result<(Vec<AccountView>, bool), Failure> {
        for name in filter.clusters.iter().flatten() {
            caller.require_cluster(name)?;
            if !self.clusters.names().contains(name) {
                self.clusters.get(Some(name))?;
            }
        }
        filter.clusters = filter.clusters.or_else(|| caller.clusters.clone());
        filter.keys = caller.accounts.as_ref().map(|accounts| accounts.iter().copied().collect());
        if let Some(id) = external_id {
            let holder = self.store.record::<ExternalId>(id)?.map(|record| record.value.creation.account.into());
            filter.keys = Some(holder.into_iter().filter(|&key| caller.reaches_account(key)).collect());
        }
        self.store.flush_lazy_writes().await?;
        let (accounts, more) = self.store.list_accounts(filter).await?;
        Ok((accounts.into_iter().map(|account| self.view(caller, account)).collect::<Result<_, _>>()?, more))
    }

    pub fn revocations(
        &self,
        caller: &Caller,
        key: AccountKey,
        cluster: Option<&str>,
    ) -> Result<Vec<RevocationView>, Failure> {
        let account = self.locator.visible(caller, key, cluster)?;
        let in_force = account.unlocked_claims(account.source_claims()?).revocations();
        let view = |(target, time)| RevocationView {
            origin: if account.overlay.revocations.get(&target) == Some(&time) { "overlay" } else { "source" },
            user: format!("{target}"),
            before: rfc3339(time),
        };
        Ok(in_force.into_iter().map(view).collect())
    }

    /// A page in order of key, and whether more follow.
    pub fn users(
        &self,
        caller: &Caller,
        key: AccountKey,
        cluster: Option<&str>,
        after: Option<UserKey>,
        limit: u32,
    ) -> Result<(Vec<UserView>, bool), Failure> {
        let account = self.locator.visible(caller, key, cluster)?;
        let claims = account.unlocked_claims(account.source_claims()?);
        let after = after.map(|user| IssuedUser::id(key, user)).unwrap_or_default();
        let users = self.store.owned_by::<IssuedUser>(key, &after, limit + 1)?;
        let more = users.len() > limit as usize;
        Ok((users.into_iter().take(limit as usize).map(|(_, user)| UserView::of(&user.value, &claims)).collect(), more))
    }

    pub fn user(
        &self,
        caller: &Caller,
        key: AccountKey,
        cluster: Option<&str>,
        user: UserKey,
    ) -> Result<UserDetails, Failure> {
        let (account, inbox) = (self.locator.visible(caller, key, cluster)?, Inbox::of(user.as_str()));
        let record = issued_user(&self.store, key, user)?;
        let user = UserView::of(&record, &account.unlocked_claims(account.source_claims()?));
        let own = record.access.as_ref().map(|access| &access.privileges);
        let (in_force, own_inbox) = match &user.role {
            Some(role) => (account.overlay.roles.get(role), None),
            None => (own, Some(&inbox)),
        };
        Ok(UserDetails {
            tags: record.access.iter().flat_map(|access| access.tags.clone()).collect(),
            privileges: own.cloned(),
            effective_permissions: in_force.map(|it| it.effective_permissions(own_inbox)).transpose()?,
            inbox_prefix: in_force.and_then(|it| it.inbox_prefix(&inbox)),
            user,
        })
    }

    pub fn inbox_prefix(&self, login: &Login, name: &str) -> Result<Option<String>, Failure> {
        if login.access.role.is_none() {
            return Ok(login.access.privileges.inbox_prefix(&Inbox::of(name)));
        }
        let stored = login.account.key().map(|key| self.store.account(&login.cluster, key)).transpose()?.flatten();
        if let Some(account) = stored {
            return Ok(account.value.inbox_prefix(&login.access, name));
        }
        let id = NamedRole::id(&login.cluster, login.account, login.access.role.as_deref().unwrap_or_default());
        let role = self.store.record::<AuthRecord<NamedRole>>(&id)?.and_then(|record| record.value.policy);
        Ok(role.and_then(|role| role.privileges.inbox_prefix(&Inbox::of(name))))
    }

    /// The served JWT, for nsc to store under its name.
    pub async fn pull(
        &self,
        caller: &Caller,
        key: AccountKey,
        cluster: Option<&str>,
        names: &NameIndex,
    ) -> Result<String, Failure> {
        let account = self.locator.visible(caller, key, cluster)?;
        let deliverer = self.clusters.get(Some(&account.cluster))?;
        names.refresh(&account.cluster).await?;
        names.check_pull(&deliverer.cluster, &account).await.map(|()| account.served.jwt)
    }

    pub fn operator_jwt(&self, caller: &Caller, cluster: Option<&str>) -> Result<String, Failure> {
        let deliverer = self.clusters.get(cluster)?;
        caller.require_cluster(&deliverer.cluster.name)?;
        deliverer.cluster.settings().config.operator().map(|_| deliverer.cluster.lookup.operator_jwt())
    }

    fn view(&self, caller: &Caller, account: Account) -> Result<AccountView, Failure> {
        let pending = self.store.pending_delivery(&account.cluster, account.key)?;
        let external_id = self.external_id_of(&account)?;
        let shown = |claims: AccountClaims| {
            if caller.is_tenant() { claims.without_other_accounts() } else { claims }.json().clone()
        };
        let (etag, enforced) = (Some(account.etag()), is_enforced(&self.store, &account)? && !account.overlay.ending);
        Ok(AccountView {
            protected: self.clusters.get(Some(&account.cluster)).is_ok_and(|it| it.cluster.is_protected(account.key)),
            account: account.key,
            cluster_source: if account.explicit_cluster { "explicit" } else { "default" },
            state: account.state(),
            generation: account.generation,
            observed_generation: pending
                .as_ref()
                .map_or(account.generation, |pending| pending.observed.min(account.generation)),
            delivery_error: pending.and_then(|pending| pending.error).map(|error| caller.redact(&error)),
            issuer: account.served.issuer,
            claims: shown(account.served_claims()?),
            own_claims: shown(account.own_claims()?),
            name: account.served.name,
            external_id,
            cluster: account.cluster,
            jwt: Some(account.served.jwt).filter(|_| !caller.is_tenant()),
            managed: Managed { etag, owner: account.managed_by, enforced },
        })
    }

    /// A deleted account shows the id that it had. Any other has it only while the id's record says so.
    fn external_id_of(&self, account: &Account) -> Result<Option<String>, Failure> {
        let Some(id) = &account.external_id else { return Ok(None) };
        let has_it = account.state() == State::Deleted
            || self.store.record::<ExternalId>(id)?.is_none_or(|record| record.value.creation.account == account.key);
        Ok(has_it.then(|| id.clone()))
    }
}
