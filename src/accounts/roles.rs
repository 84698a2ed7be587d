//! Roles. Each is a scoped signing key, so servers close its users' connections when it changes.

use std::sync::Arc;

use serde::Serialize;
use serde_json::Value;
use utoipa::ToSchema;

use super::{
    admit::check_privileges,
    commit::Committer,
    confirm::{Confirmer, is_enforced},
    keys::ensure_key,
    locate::Locator,
    managed::Managed,
    operation::Operation,
    role_members::{Members, Place},
    users::each_user,
    write::Write,
};
use crate::{
    claims::{AccountKey, AccountRef, Member, Privileges},
    clock,
    delivery::Cluster,
    log::{Log, MasterKeyProvider},
    model::{Account, Caller, Code, Failure, IssuedUser, Receipt, SizeLimit, check_role_name},
    store::{AccountFilter, Store},
};

#[derive(Serialize, ToSchema)]
#[schema(as = Role)]
pub struct RoleView {
    pub name: String,
    #[schema(value_type = String)]
    pub account: AccountRef,
    #[serde(flatten)]
    pub privileges: Privileges,
    /// `pub`, `sub` and `resp` as servers get them.
    #[schema(value_type = Object)]
    pub effective_permissions: Value,
    pub cluster: String,
    #[serde(flatten)]
    pub managed: Managed,
}

pub struct Roles {
    pub(super) store: Store,
    pub(super) log: Log,
    pub(super) master_keys: Arc<MasterKeyProvider>,
    pub(super) locator: Arc<Locator>,
    pub(super) committer: Arc<Committer>,
    pub(super) confirmer: Arc<Confirmer>,
}

impl Roles {
    pub async fn list(
        &self,
        caller: &Caller,
        key: AccountKey,
        cluster: Option<&str>,
    ) -> Result<Vec<RoleView>, Failure> {
        self.store.flush_lazy_writes().await?;
        let account = self.locator.visible(caller, key, cluster)?;
        account.overlay.roles.keys().map(|name| self.view(&account, name)).collect()
    }

    /// Those of a page of the accounts that have any, and the key to go on after.
    pub async fn page(
        &self,
        caller: &Caller,
        after: &str,
        limit: u32,
    ) -> Result<(Vec<RoleView>, Option<String>), Failure> {
        let (after, limit) = ((after.to_owned(), "~".into()), limit as usize);
        let filter =
            AccountFilter { clusters: caller.clusters.clone(), has_roles: true, after, limit, ..Default::default() };
        self.store.flush_lazy_writes().await?;
        let (accounts, more) = self.store.list_accounts(filter).await?;
        let roles =
            accounts.iter().flat_map(|account| account.overlay.roles.keys().map(|name| self.view(account, name)));
        Ok((roles.collect::<Result<_, _>>()?, accounts.last().filter(|_| more).map(|last| last.key.to_string())))
    }

    pub async fn get(
        &self,
        caller: &Caller,
        key: AccountKey,
        cluster: Option<&str>,
        name: &str,
    ) -> Result<RoleView, Failure> {
        self.store.flush_lazy_writes().await?;
        self.view(&self.locator.visible(caller, key, cluster)?, name)
    }

    pub async fn put(&self, write: &Write, key: AccountKey, name: &str, role: Privileges) -> Result<Receipt, Failure> {
        let op = self.begin(write, key, name)?;
        role.check_as_role()?;
        let (cluster, vault) = (&op.deliverer.cluster, self.master_keys.vault().await?);
        op.await_servers().await;
        let account = self.locator.stored(&cluster.name, key)?;
        let warnings = self.check(cluster, &account, name, &role).await?;
        self.log.require_current_format().await?;
        let account = self.committer.edit(&op, Some(write.entry()), SizeLimit::KeepReserve, |account| {
            write.precondition.check(account.role_etag(name).as_deref())?;
            account.put_role(name, role.clone())?;
            account.overlay.role_owners.extend(write.owner.clone().map(|owner| (name.to_owned(), owner)));
            ensure_key(account, Some(name), &vault).and(account.check_validity(clock::now()))
        });
        let mut receipt = self.confirmer.deliver(&op, &account.await?).await?;
        receipt.warnings.extend(warnings);
        Ok(receipt)
    }

    /// Refuses a role that would not work for those who have it. Returns warnings.
    pub(super) async fn check(
        &self,
        cluster: &Cluster,
        account: &Account,
        name: &str,
        role: &Privileges,
    ) -> Result<Vec<String>, Failure> {
        check_privileges(cluster, &account.source_claims()?, role)?;
        let members = self.members(account, name, role).await?;
        if let Some((first, problem)) = members.callout.first().zip(role.callout_problem()) {
            return Err(Failure::new(Code::InvalidClaims, format!("{problem} ({first} has this role)")));
        }
        Ok(members.warnings(role, account.role(name).is_err()))
    }

    pub async fn delete(&self, write: &Write, key: AccountKey, name: &str, force: bool) -> Result<Receipt, Failure> {
        let op = self.begin(write, key, name)?;
        let account = self.locator.stored(&op.deliverer.cluster.name, key)?;
        if force {
            write.describe(format!("role {name}, force"));
        } else if let Ok(role) = account.role(name) {
            self.store.check_owned_by::<IssuedUser>(key).await?;
            self.members(&account, name, role).await?.require_none(name)?;
        }
        let deleted = self.committer.edit(&op, Some(write.entry()), SizeLimit::Full, |account| {
            write.precondition.check(account.role_etag(name).as_deref()).and_then(|()| account.delete_role(name))
        });
        self.confirmer.deliver(&op, &deleted.await?).await
    }

    fn begin(&self, write: &Write, key: AccountKey, name: &str) -> Result<Operation, Failure> {
        let op = self.locator.begin(write, key)?;
        check_role_name(name)?;
        write.describe(format!("role {name}"));
        op.refuse_if_protected("it has no roles").map(|()| op)
    }

    async fn members(&self, account: &Account, name: &str, role: &Privileges) -> Result<Members, Failure> {
        let (mut members, now) = (Members::default(), clock::now());
        let claims = account.unlocked_claims(account.source_claims()?);
        let keys: Vec<_> =
            account.overlay.own_keys.iter().filter(|own| own.is_for(Some(name))).map(|own| own.key).collect();
        if !keys.is_empty() {
            let count = |user: &IssuedUser| {
                if user.working_jwts(&claims, now).any(|jwt| keys.contains(&jwt.issuer)) {
                    members.users += 1;
                    members.misfits += user
                        .access
                        .iter()
                        .filter(|it| it.check_against(role, Member::User(&user.name)).is_err())
                        .count();
                }
            };
            each_user(&self.store, account.key, count).await?;
        }
        let place = Place {
            cluster: &account.cluster,
            account: account.key.into(),
            has_external_id: account.external_id.is_some(),
        };
        members.add_those_of_the_callout(&self.store, place, name, role).await?;
        Ok(members)
    }

    fn view(&self, account: &Account, name: &str) -> Result<RoleView, Failure> {
        let (owner, enforced) = (account.overlay.role_owners.get(name).cloned(), is_enforced(&self.store, account)?);
        let managed = Managed { etag: account.role_etag(name), owner, enforced };
        RoleView::of(account.cluster.clone(), account.key.into(), name, account.role(name)?.clone(), managed)
    }
}

impl RoleView {
    pub(super) fn of(
        cluster: String,
        account: AccountRef,
        name: &str,
        privileges: Privileges,
        managed: Managed,
    ) -> Result<Self, Failure> {
        let effective_permissions = privileges.effective_permissions(None)?;
        Ok(Self { name: name.to_owned(), account, privileges, effective_permissions, cluster, managed })
    }
}
