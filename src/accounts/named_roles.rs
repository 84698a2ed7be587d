//! Roles in config mode. Servers know nothing of them, so claimward closes a changed role's connections.

use std::sync::Arc;

use super::{
    login_targets::{Targets, no_role},
    role_members::{Members, Place},
    roles::RoleView,
    write::Write,
};
use crate::{
    claims::{AccountRef, Privileges},
    delivery::Deliverer,
    logins::Logins,
    model::{AuthRecord, Code, Failure, MAX_ROLES, NamedRole, Receipt, check_role_name},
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
        let roles = page
            .into_iter()
            .filter(|(id, _)| id.starts_with(&start))
            .filter_map(|(id, it)| Some((id, it.value.policy?)));
        roles.map(|(id, role)| RoleView::of(account, NamedRole::name_in(&id), role.privileges)).collect()
    }

    pub fn get(&self, cluster: &str, account: AccountRef, name: &str) -> Result<RoleView, Failure> {
        let role = self.logins.records.named_role(cluster, account, name)?;
        RoleView::of(account, name, role.ok_or_else(|| no_role(account, name))?)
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
        self.logins.editor.set_role(&write.caller, &id, Some(role), write.entry()).await?;
        self.logins.finisher.finish::<NamedRole>(&id).await?;
        let mut receipt = self.targets.confirm(&target, Receipt::default()).await?;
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
        let deleted = self.logins.editor.set_role(&write.caller, &id, None, write.entry()).await;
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

/// Returns the role's id.
fn begin(write: &Write, cluster: &str, account: AccountRef, name: &str) -> Result<String, Failure> {
    write.concerns(account);
    check_role_name(name)?;
    write.describe(format!("role {name}"));
    Ok(NamedRole::id(cluster, account, name))
}
