//! Roles in config mode. Servers know nothing of them, so claimward closes a changed role's connections.

use std::sync::Arc;

use super::{
    login_targets::{Targets, no_role},
    managed::Managed,
    role_members::{Members, Place},
    roles::RoleView,
    write::Write,
};
use crate::{
    claims::{AccountRef, Privileges},
    delivery::{Cluster, ConfigMode, Deliverer},
    logins::Logins,
    model::{AuthRecord, Caller, Code, Failure, MAX_ROLES, NamedRole, Receipt, check_role_name},
    store::Store,
};

pub struct NamedRoles {
    pub(super) store: Store,
    pub(super) logins: Arc<Logins>,
    pub(super) targets: Arc<Targets>,
}

impl NamedRoles {
    pub fn list(&self, cluster: &str, account: AccountRef) -> Result<Vec<RoleView>, Failure> {
        let start = NamedRole::id(cluster, account, "");
        // Requests at the same time can take an account a little past its limit.
        let page = self.store.owned_by::<AuthRecord<NamedRole>>(account, &start, 2 * MAX_ROLES as u32)?;
        page.into_iter().filter(|(id, _)| id.starts_with(&start)).filter_map(|(id, it)| view(&id, it.value)).collect()
    }

    /// The same, but an account that no server has is an error, unless roles of it are left.
    pub async fn list_checked(&self, cluster: &Cluster, account: AccountRef) -> Result<Vec<RoleView>, Failure> {
        let roles = self.list(&cluster.name, account)?;
        if let Some(servers) = ConfigMode::of(cluster).filter(|_| roles.is_empty()) {
            servers.check_account(account, cluster.deadline()).await?;
        }
        Ok(roles)
    }

    /// Of every account, and the id to go on after. One that is deleted and still has connections grants nothing.
    pub fn page(&self, caller: &Caller, after: &str, limit: u32) -> Result<(Vec<RoleView>, Option<String>), Failure> {
        let (page, next) = self.logins.records.list::<NamedRole>(caller, None, after, limit)?;
        let view = |(id, record): (String, AuthRecord<NamedRole>)| match record
            .ending
            .first()
            .filter(|_| record.policy.is_none())
        {
            Some((cluster, account)) => {
                let (name, nothing) =
                    (NamedRole::name_in(&id), Privileges { grants: Some(Vec::new()), ..Default::default() });
                Some(RoleView::of(cluster.clone(), *account, name, nothing, Managed::of(&record)))
            }
            None => view(&id, record),
        };
        Ok((page.into_iter().filter_map(view).collect::<Result<_, _>>()?, next))
    }

    pub fn get(&self, cluster: &str, account: AccountRef, name: &str) -> Result<RoleView, Failure> {
        let id = NamedRole::id(cluster, account, name);
        self.store.record(&id)?.and_then(|record| view(&id, record.value)).ok_or_else(|| no_role(account, name))?
    }

    pub async fn put(
        &self,
        write: &Write,
        cluster: &str,
        account: AccountRef,
        name: &str,
        role: Privileges,
    ) -> Result<Receipt, Failure> {
        let id = begin(write, cluster, account, name)?;
        role.check_as_role()?;
        let names_the_account = role.template()?.to_string().contains("{{account-subject()}}");
        let problem = names_the_account.then_some("{{account-subject()}} is an account's key, and this one has none");
        if let Some(problem) = problem.or(role.callout_problem()) {
            return Err(Failure::new(Code::InvalidClaims, problem));
        }
        let target = self.targets.find(write, account, Some(cluster), "it has no roles").await?;
        let present = self.list(cluster, account)?;
        let is_new = present.iter().all(|other| other.name != name);
        if is_new && present.len() >= MAX_ROLES {
            return Err(Failure::new(Code::TooLarge, format!("an account may have {MAX_ROLES} roles")));
        }
        let warnings = self.members(cluster, account, name, &role).await?.warnings(&role, is_new);
        let role = NamedRole { cluster: cluster.to_owned(), account, privileges: role };
        self.logins.editor.replace(write.author(), &id, Some(role)).await?;
        self.logins.finisher.finish::<NamedRole>(&id).await?;
        let mut receipt = self.targets.confirm(write, &target, Receipt::default()).await?;
        receipt.warnings.extend(warnings);
        Ok(receipt)
    }

    /// It works for an account that the servers no longer have, too.
    pub async fn delete(
        &self,
        write: &Write,
        deliverer: &Arc<Deliverer>,
        account: AccountRef,
        name: &str,
        force: bool,
    ) -> Result<Receipt, Failure> {
        let cluster = &deliverer.cluster.name;
        write.is_in(deliverer);
        let id = begin(write, cluster, account, name)?;
        if force {
            write.describe(format!("role {name}, force"));
        } else if let Some(role) = self.logins.records.named_role(cluster, account, name)? {
            self.members(cluster, account, name, &role).await?.require_none(name)?;
        }
        let deleted = self.logins.editor.replace::<NamedRole>(write.author(), &id, None).await;
        deleted.map_err(|failure| if failure.code == Code::NotFound { no_role(account, name) } else { failure })?;
        Ok(Receipt { account: Some(account), ..self.logins.finisher.finish::<NamedRole>(&id).await? })
    }

    async fn members(
        &self,
        cluster: &str,
        account: AccountRef,
        name: &str,
        role: &Privileges,
    ) -> Result<Members, Failure> {
        let (mut members, place) = (Members::default(), Place { cluster, account, has_external_id: false });
        members.add_those_of_the_callout(&self.store, place, name, role).await.map(|()| members)
    }
}

/// `None` if it is deleted.
fn view(id: &str, record: AuthRecord<NamedRole>) -> Option<Result<RoleView, Failure>> {
    let (managed, NamedRole { cluster, account, privileges }) = (Managed::of(&record), record.policy?);
    Some(RoleView::of(cluster, account, NamedRole::name_in(id), privileges, managed))
}

/// Returns the role's id.
fn begin(write: &Write, cluster: &str, account: AccountRef, name: &str) -> Result<String, Failure> {
    write.concerns(account);
    check_role_name(name)?;
    write.describe(format!("role {name}"));
    Ok(NamedRole::id(cluster, account, name))
}
