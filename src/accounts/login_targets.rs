//! Logins and rules lead into accounts, so those have to be ready before one is stored.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, timeout_at};

use super::{
    confirm::Confirmer,
    locate::Locator,
    operation::Operation,
    users::{Users, check_open, nothing_issued},
    warnings::Warnings,
    write::Write,
};
use crate::{
    claims::{AccountRef, Member, Privileges, UserAccess, UserKey, text::quote},
    delivery::{Cluster, Clusters, ConfigMode, Deliverer},
    logins::{Logins, callout_problems},
    model::{Account, Code, Failure, Receipt, State},
    store::Store,
};

/// How long a silent server holds up a change that the others could enforce already.
const FIRST_CHECK: Duration = Duration::from_secs(1);

pub(super) struct Target {
    deliverer: Arc<Deliverer>,
    pub account: AccountRef,
    pub deadline: Instant,
    /// `None` for an account of nats.conf.
    stored: Option<Operation>,
    /// Whether a server has yet to say that it has the account.
    is_in_doubt: bool,
}

impl Target {
    pub fn cluster(&self) -> &Cluster {
        &self.deliverer.cluster
    }
}

pub(super) struct Targets {
    pub store: Store,
    pub clusters: Arc<Clusters>,
    pub logins: Arc<Logins>,
    pub locator: Arc<Locator>,
    pub confirmer: Arc<Confirmer>,
    pub warnings: Arc<Warnings>,
    pub users: Arc<Users>,
}

impl Targets {
    /// `if_protected` ends the sentence that refuses one of claimward's own accounts.
    pub async fn find(
        &self,
        write: &Write,
        account: AccountRef,
        cluster: Option<&str>,
        if_protected: &str,
    ) -> Result<Target, Failure> {
        let (deliverer, stored) = match (self.clusters.of_name(&write.caller, account, cluster)?, account.key()) {
            (Some(deliverer), _) => (deliverer, None),
            (None, key) => {
                let key = key.ok_or_else(Failure::needs_operator)?;
                let op =
                    self.locator.begin_in(write, key, Some(&self.locator.cluster_of(&write.caller, key, cluster)?))?;
                op.refuse_if_protected(if_protected)?;
                self.locator.stored(&op.deliverer.cluster.name, key)?.require_not_deleted()?;
                (op.deliverer.clone(), Some(op))
            }
        };
        let mut target =
            Target { deadline: deliverer.cluster.deadline(), deliverer, account, stored, is_in_doubt: false };
        if let Some(servers) = ConfigMode::of(&target.deliverer.cluster) {
            write.is_in(&target.deliverer);
            // Only then is it known which accounts are claimward's own.
            await_responder(target.cluster(), target.deadline).await?;
            if target.cluster().is_protected(account) {
                let detail = format!(
                    "{account} is the system, callout or replication account, so {if_protected}; \
                     allow_system_account and allow_callout_account in the callout's table open the first two"
                );
                return Err(Failure::new(Code::ProtectedAccount, detail));
            }
            servers
                .exposes_requests_to(account)
                .map_or(Ok(()), |problem| Err(Failure::new(Code::NoCallout, problem)))?;
            match servers.check_account(account, target.deadline.min(Instant::now() + FIRST_CHECK)).await {
                Err(failure) if failure.code == Code::NotFound => return Err(failure),
                outcome => target.is_in_doubt = outcome.is_err(),
            }
            target.cluster().log.require_current_format().await?;
        }
        Ok(target)
    }

    /// Refuses the name or the nkey of one of claimward's own users in nats.conf.
    pub fn check_not_own_user(&self, name: &str, nkey: Option<UserKey>, cluster: &Cluster) -> Result<(), Failure> {
        let is_its_own = |own: String| own == name || nkey.is_some_and(|key| key.as_str() == own);
        if !cluster.settings().config.own_users().any(|own| is_its_own(own.name())) {
            return Ok(());
        }
        Err(Failure::new(
            Code::ReservedUser,
            "claimward itself logs in with this name or nkey, which skips the callout",
        ))
    }

    /// Refuses a login that could not be used.
    pub fn check_login(&self, target: &Target, nkey: Option<UserKey>) -> Result<(), Failure> {
        let Some(servers) = ConfigMode::of(target.cluster()) else {
            return self.stored(target)?.iter().try_for_each(check_open);
        };
        let Some(names) = nkey.and(servers.without_nonce()) else { return Ok(()) };
        let detail = format!(
            "clients of {names} get no nonce to sign; a server sends one once its nats.conf has any user with an nkey"
        );
        Err(Failure::new(Code::NoCallout, detail))
    }

    /// Refuses access with which the callout would admit nobody, and returns warnings.
    pub async fn check_access(
        &self,
        target: &Target,
        access: &UserAccess,
        member: Member<'_>,
    ) -> Result<Vec<String>, Failure> {
        let role = access.role.as_deref().map(|role| self.role(target, role)).transpose()?;
        let mut warnings =
            role.as_ref().map(|role| access.check_against(role, member)).transpose()?.unwrap_or_default();
        let privileges = role.as_ref().unwrap_or(&access.privileges);
        if let Some(problem) = privileges.callout_problem() {
            return Err(Failure::new(Code::InvalidClaims, problem));
        }
        if !access.has_only_permissions() {
            target.cluster().log.require_current_format().await?;
        }
        warnings.extend(privileges.callout_warning());
        Ok(warnings)
    }

    /// Succeeds when a client that the callout approves for this account would get in.
    pub async fn make_ready(&self, write: &Write, target: &Target, role: Option<&str>) -> Result<Receipt, Failure> {
        let Some(op) = &target.stored else { return Ok(Receipt::default()) };
        let callout = self.callout_account(target.cluster())?;
        if !callout.served_claims()?.callout_may_place(op.key) {
            return Err(Failure::new(
                Code::NoCallout,
                format!("the callout account's allowed_accounts lack {}", op.key),
            ));
        }
        let (_, receipt) = self.users.with_own_key(write, op, role).await?;
        self.confirmer.confirm_unless_settled(op, &callout).await.map_err(nothing_issued)?;
        await_responder(target.cluster(), op.deadline).await.map(|()| receipt)
    }

    /// The receipt for a login that is stored. In config mode one is stored before the servers have a callout, so that
    /// their users can be taken over first.
    pub async fn confirm(&self, write: &Write, target: &Target, mut ready: Receipt) -> Result<Receipt, Failure> {
        if let Some(servers) = ConfigMode::of(target.cluster()) {
            return servers.confirm(target.account, target.is_in_doubt, target.deadline).await;
        } else if let Some((op, account)) = target.stored.as_ref().zip(self.stored(target)?)
            // They tell of the accounts that it imports from.
            && !write.caller.is_tenant()
        {
            ready.warnings.extend(self.warnings.warnings(op, &account, &account.served_claims()?).await?);
        }
        Ok(ready)
    }

    /// Checks a rule that picks its account at each login. Returns warnings.
    pub async fn check_for_any_tenant(&self, cluster: &Cluster, access: &UserAccess) -> Result<Vec<String>, Failure> {
        cluster.settings().config.operator()?;
        if let Some(problem) = access.privileges.callout_problem() {
            return Err(Failure::new(Code::InvalidClaims, problem));
        }
        let is_open = self.callout_account(cluster)?.served_claims()?.callout_placements().contains("*");
        await_responder(cluster, cluster.deadline()).await?;
        let closed =
            "the callout account's allowed_accounts lack *, so tokens of the accounts that it does not list are denied";
        Ok(access.privileges.callout_warning().into_iter().chain((!is_open).then(|| closed.to_owned())).collect())
    }

    fn callout_account(&self, cluster: &Cluster) -> Result<Account, Failure> {
        let no_callout = |detail| Err(Failure::new(Code::NoCallout, detail));
        let Some(callout) = cluster.settings().config.callout_account() else {
            return no_callout(format!(
                "cluster {0} has no auth callout; add [clusters.{0}.callout] to the configuration",
                cluster.name
            ));
        };
        callout_problems(&self.store, cluster)?
            .pop()
            .map_or_else(|| self.locator.stored(&cluster.name, callout), no_callout)
    }

    /// A deletion at the same time may have erased the account's logins before this one was there.
    pub async fn undo_if_deleted(&self, write: &Write, target: &Target) -> Result<(), Failure> {
        let Some(account) = self.stored(target)? else { return Ok(()) };
        if account.state() == State::Deleted {
            self.logins.editor.erase_account(account.key, &write.entry().outcome("deleted")).await?;
        }
        account.require_not_deleted()
    }

    fn stored(&self, target: &Target) -> Result<Option<Account>, Failure> {
        target.stored.as_ref().map(|op| self.locator.stored(&target.cluster().name, op.key)).transpose()
    }

    fn role(&self, target: &Target, name: &str) -> Result<Privileges, Failure> {
        match self.stored(target)? {
            Some(account) => account.role(name).cloned(),
            None => self
                .logins
                .records
                .named_role(&target.cluster().name, target.account, name)?
                .ok_or_else(|| no_role(target.account, name)),
        }
    }
}

pub(super) fn no_role(account: AccountRef, name: &str) -> Failure {
    Failure::new(Code::NotFound, format!("account {account} has no role {}", quote(name)))
}

async fn await_responder(cluster: &Cluster, deadline: Instant) -> Result<(), Failure> {
    let mut responder = cluster.responder.subscribe();
    timeout_at(deadline, responder.wait_for(|it| it.state.is_ok())).await.ok();
    let state = responder.borrow().state.clone();
    state.map_err(|reason| {
        Failure::new(Code::ClusterUnavailable, format!("the callout is not being answered: {reason}"))
    })
}
