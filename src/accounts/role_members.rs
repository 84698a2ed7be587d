//! Whom a change of a role concerns.

use crate::{
    claims::{AccountRef, Member, Privileges},
    model::{AuthRecord, Code, Failure, Issuer, Login, Rule},
    store::{Store, StoreError},
};

const PAGE: u32 = 256;

#[derive(Default)]
pub(super) struct Members {
    pub users: usize,
    /// Logins and issuers.
    pub callout: Vec<String>,
    /// How many of them all do not fit its placeholders.
    pub misfits: usize,
}

/// The role's account.
pub(super) struct Place<'a> {
    pub cluster: &'a str,
    pub account: AccountRef,
    pub has_external_id: bool,
}

impl Members {
    pub async fn add_those_of_the_callout(
        &mut self,
        store: &Store,
        Place { cluster, account, has_external_id }: Place<'_>,
        name: &str,
        role: &Privileges,
    ) -> Result<(), Failure> {
        let mut after = String::new();
        while let page @ [.., (last, _)] = &store.owned_by::<AuthRecord<Login>>(account, &after, PAGE)?[..] {
            let logins = page.iter().filter_map(|(login, record)| {
                Some((login, &record.value.policy.as_ref().filter(|it| it.cluster == cluster)?.access))
            });
            for (login, access) in logins.filter(|(_, access)| access.role.as_deref() == Some(name)) {
                self.callout.push(format!("login {login}"));
                self.misfits += usize::from(access.check_against(role, Member::Login(login)).is_err());
            }
            after.clone_from(last);
            tokio::task::yield_now().await;
        }
        for issuer in store.each::<AuthRecord<Issuer>>()? {
            let (issuer, record) = match issuer {
                // It admits nobody.
                Err(StoreError::Damaged(_)) => continue,
                issuer => issuer?,
            };
            let rules = record.value.policy.iter().flat_map(|issuer| &issuer.rules);
            // A rule that picks its account from a claim may pick this one.
            let leads_here = |rule: &Rule| {
                rule.cluster == cluster && rule.account.named().map_or(has_external_id, |it| it == account)
            };
            let rules: Vec<_> = rules.filter(|it| leads_here(it) && it.access.role.as_deref() == Some(name)).collect();
            let fits = |rule: &&Rule| {
                Rule::sample_of(&rule.access).and_then(|it| it.check_against(role, Member::Rule)).is_ok()
            };
            self.misfits += rules.iter().filter(|rule| !fits(rule)).count();
            self.callout.extend(rules.first().map(|_| format!("issuer {issuer}")));
        }
        Ok(())
    }

    pub fn require_none(&self, role: &str) -> Result<(), Failure> {
        let (users, others) = (self.users, self.callout.len());
        let detail =
            format!("role {role} has {users} live users, and {others} logins or issuers; ?force=true shuts them out");
        if users + others == 0 { Ok(()) } else { Err(Failure::new(Code::RoleInUse, detail)) }
    }

    /// For the receipt of a role that has been put.
    pub fn warnings(&self, role: &Privileges, is_new: bool) -> Vec<String> {
        let mut warnings = Vec::new();
        if self.misfits > 0 {
            let warning = "of its users, logins and rules do not fit its placeholders, and cannot connect any more";
            warnings.push(format!("{} {warning}", self.misfits));
        }
        if let Some(first) = self.callout.first() {
            let (count, warning) = (self.callout.len(), "logins or issuers still named this role, and work again");
            warnings.extend(is_new.then(|| format!("{count} {warning}, such as {first}")));
            warnings.extend(role.callout_warning());
        }
        warnings
    }
}
