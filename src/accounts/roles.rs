//! Roles. Each is a scoped signing key, so servers close its users' connections when it changes.

use std::sync::Arc;

use serde::Serialize;
use serde_json::Value;
use utoipa::ToSchema;

use super::{
    admit::check_privileges, commit::Committer, confirm::Confirmer, keys::ensure_key, locate::Locator,
    operation::Operation, users::each_user, write::Write,
};
use crate::{
    claims::{AccountKey, Member, Privileges},
    clock,
    log::{Log, MasterKeyProvider},
    model::{
        Account, AuthRecord, Caller, Code, Failure, IssuedUser, Issuer, Login, Receipt, Rule, SizeLimit,
        check_role_name,
    },
    store::{Store, StoreError},
};

const PAGE: u32 = 256;

#[derive(Serialize, ToSchema)]
#[schema(as = Role)]
pub struct RoleView {
    pub name: String,
    #[schema(value_type = String)]
    pub account: AccountKey,
    #[serde(flatten)]
    pub privileges: Privileges,
    /// `pub`, `sub` and `resp` as servers get them.
    #[schema(value_type = Object)]
    pub effective_permissions: Value,
}

/// Whom a role concerns.
#[derive(Default)]
struct Members {
    users: usize,
    /// Logins and issuers.
    callout: Vec<String>,
    /// How many of them all do not fit its placeholders.
    misfits: usize,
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
    pub fn list(&self, caller: &Caller, key: AccountKey, cluster: Option<&str>) -> Result<Vec<RoleView>, Failure> {
        let account = self.locator.visible(caller, key, cluster)?;
        account.overlay.roles.keys().map(|name| view(&account, name)).collect()
    }

    pub fn get(
        &self,
        caller: &Caller,
        key: AccountKey,
        cluster: Option<&str>,
        name: &str,
    ) -> Result<RoleView, Failure> {
        view(&self.locator.visible(caller, key, cluster)?, name)
    }

    pub async fn put(&self, write: &Write, key: AccountKey, name: &str, role: Privileges) -> Result<Receipt, Failure> {
        let op = self.begin(write, key, name)?;
        role.check_as_role()?;
        let (cluster, vault) = (&op.deliverer.cluster, self.master_keys.vault().await?);
        op.await_servers().await;
        let account = self.locator.stored(&cluster.name, key)?;
        check_privileges(cluster, &account.source_claims()?, &role)?;
        let members = self.members(&account, name, &role).await?;
        if let Some((first, problem)) = members.callout.first().zip(role.callout_problem()) {
            return Err(Failure::new(Code::InvalidClaims, format!("{problem} ({first} has this role)")));
        }
        let is_new = account.role(name).is_err();
        self.log.require_current_format().await?;
        let account = self.committer.edit(&op, Some(write.entry()), SizeLimit::KeepReserve, |account| {
            account.put_role(name, role.clone())?;
            ensure_key(account, Some(name), &vault).and(account.check_validity(clock::now()))
        });
        let mut receipt = self.confirmer.deliver(&op, &account.await?).await?;
        if members.misfits > 0 {
            let warning = "of its users, logins and rules do not fit its placeholders, and cannot connect any more";
            receipt.warnings.push(format!("{} {warning}", members.misfits));
        }
        if let Some(first) = members.callout.first() {
            let (count, warning) = (members.callout.len(), "logins or issuers still named this role, and work again");
            receipt.warnings.extend(is_new.then(|| format!("{count} {warning}, such as {first}")));
            receipt.warnings.extend(role.callout_warning());
        }
        Ok(receipt)
    }

    pub async fn delete(&self, write: &Write, key: AccountKey, name: &str, force: bool) -> Result<Receipt, Failure> {
        let op = self.begin(write, key, name)?;
        let account = self.locator.stored(&op.deliverer.cluster.name, key)?;
        if force {
            write.describe(format!("role {name}, force"));
        } else if let Ok(role) = account.role(name) {
            self.store.check_owned_by::<IssuedUser>(key).await?;
            let Members { users, callout, .. } = self.members(&account, name, role).await?;
            if users + callout.len() > 0 {
                let others = callout.len();
                let detail = format!(
                    "role {name} has {users} live users, and {others} logins or issuers; ?force=true shuts them out"
                );
                return Err(Failure::new(Code::RoleInUse, detail));
            }
        }
        let deleted =
            self.committer.edit(&op, Some(write.entry()), SizeLimit::Full, |account| account.delete_role(name));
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
        let mut after = String::new();
        while let page @ [.., (last, _)] = &self.store.owned_by::<AuthRecord<Login>>(account.key, &after, PAGE)?[..] {
            let logins = page.iter().filter_map(|(login, record)| Some((login, &record.value.policy.as_ref()?.access)));
            for (login, access) in logins.filter(|(_, access)| access.role.as_deref() == Some(name)) {
                members.callout.push(format!("login {login}"));
                members.misfits += usize::from(access.check_against(role, Member::Login(login)).is_err());
            }
            after.clone_from(last);
            tokio::task::yield_now().await;
        }
        for issuer in self.store.each::<AuthRecord<Issuer>>()? {
            let (issuer, record) = match issuer {
                // It admits nobody.
                Err(StoreError::Damaged(_)) => continue,
                issuer => issuer?,
            };
            let rules = record.value.policy.iter().flat_map(|issuer| &issuer.rules);
            // A rule that picks its account from a claim may pick this one.
            let leads_here = |rule: &Rule| {
                rule.account
                    .key()
                    .map_or(account.external_id.is_some() && rule.cluster == account.cluster, |key| key == account.key)
            };
            let rules: Vec<_> = rules.filter(|it| leads_here(it) && it.access.role.as_deref() == Some(name)).collect();
            let fits = |rule: &&Rule| {
                Rule::sample_of(&rule.access).and_then(|it| it.check_against(role, Member::Rule)).is_ok()
            };
            members.misfits += rules.iter().filter(|rule| !fits(rule)).count();
            members.callout.extend(rules.first().map(|_| format!("issuer {issuer}")));
        }
        Ok(members)
    }
}

fn view(account: &Account, name: &str) -> Result<RoleView, Failure> {
    let privileges = account.role(name)?.clone();
    let effective_permissions = privileges.effective_permissions(None)?;
    Ok(RoleView { name: name.to_owned(), account: account.key, privileges, effective_permissions })
}
