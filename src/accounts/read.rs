//! Accounts, their revocations and their users, as the API shows them.

use serde::Serialize;
use serde_json::Value;
use utoipa::ToSchema;

use super::Accounts;
use crate::{
    claims::{AccountKey, OperatorKey, UserKey},
    model::{Account, Caller, Failure, IssuedUser, State, rfc3339},
    store::AccountFilter,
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
    /// The served JWT.
    pub jwt: String,
    /// The served JWT's claims.
    #[schema(value_type = Object)]
    pub claims: Value,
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
    pub issued_at: Option<String>,
    pub expires_at: Option<String>,
    /// A suspension alone does not make this true.
    pub revoked: bool,
}

impl Accounts {
    pub async fn get(&self, caller: &Caller, key: AccountKey, cluster: Option<&str>) -> Result<AccountView, Failure> {
        self.store.settle().await?;
        self.view(self.visible(caller, key, cluster)?)
    }

    /// A page, and whether more follow.
    pub async fn list(&self, caller: &Caller, mut filter: AccountFilter) -> Result<(Vec<AccountView>, bool), Failure> {
        for name in filter.clusters.iter().flatten() {
            caller.require_cluster(name)?;
            if !self.clusters.names().contains(name) {
                self.clusters.get(Some(name))?;
            }
        }
        filter.clusters = filter.clusters.or_else(|| caller.clusters.clone());
        self.store.settle().await?;
        let (accounts, more) = self.store.list_accounts(filter).await?;
        Ok((accounts.into_iter().map(|account| self.view(account)).collect::<Result<_, _>>()?, more))
    }

    pub fn revocations(
        &self,
        caller: &Caller,
        key: AccountKey,
        cluster: Option<&str>,
    ) -> Result<Vec<RevocationView>, Failure> {
        let account = self.visible(caller, key, cluster)?;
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
        let account = self.visible(caller, key, cluster)?;
        let claims = account.unlocked_claims(account.source_claims()?);
        let after = after.map(|user| IssuedUser::id(key, user)).unwrap_or_default();
        let users = self.store.owned_by::<IssuedUser>(key, &after, limit + 1)?;
        let view = |user: IssuedUser| UserView {
            revoked: claims.revoked_until(user.key) >= Some(user.issued_at)
                || account.overlay.own_keys.iter().any(|own| own.key == user.issuer && own.withdrawn),
            key: user.key,
            name: user.name,
            issued_at: rfc3339(user.issued_at),
            expires_at: user.expires_at.and_then(rfc3339),
        };
        let more = users.len() > limit as usize;
        Ok((users.into_iter().take(limit as usize).map(|(_, user)| view(user.value)).collect(), more))
    }

    pub fn operator_jwt(&self, caller: &Caller, cluster: Option<&str>) -> Result<String, Failure> {
        let courier = self.clusters.get(cluster)?;
        caller.require_cluster(&courier.cluster.name).map(|()| courier.cluster.desk.operator_jwt())
    }

    fn visible(&self, caller: &Caller, key: AccountKey, cluster: Option<&str>) -> Result<Account, Failure> {
        self.stored(&self.cluster_of(caller, key, cluster)?, key)
    }

    fn view(&self, account: Account) -> Result<AccountView, Failure> {
        let owed = self.store.owed(&account.cluster, account.key)?;
        Ok(AccountView {
            account: account.key,
            cluster_source: if account.explicit_cluster { "explicit" } else { "default" },
            state: account.state(),
            generation: account.generation,
            observed_generation: owed.as_ref().map_or(account.generation, |owed| owed.observed.min(account.generation)),
            delivery_error: owed.and_then(|owed| owed.error),
            issuer: account.served.issuer,
            claims: account.served_claims()?.json().clone(),
            name: account.served.name,
            external_id: account.external_id,
            cluster: account.cluster,
            jwt: account.served.jwt,
        })
    }
}
