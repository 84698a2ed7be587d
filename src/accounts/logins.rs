//! Logins and issuers lead into accounts, so those have to be ready before one is stored.

use std::{
    collections::{BTreeMap, BTreeSet},
    num::NonZeroU32,
    sync::Arc,
};

use futures_util::future::try_join_all;
use serde_json::{Map, Value};
use tokio::time::{Instant, timeout_at};

use super::{
    admit::check_label,
    confirm::Confirmer,
    locate::Locator,
    operation::Operation,
    users::{Users, check_open, nothing_issued},
    warnings::Warnings,
    write::Write,
};
use crate::{
    claims::{AccountKey, Member, UserAccess, text::Secret},
    delivery::{Cluster, Clusters},
    log::Log,
    logins::{AccessChange, Logins, NewCredential, callout_problems},
    model::{
        Account, Code, Failure, Issuer, Login, Method, Provider, Receipt, Rule, RuleAccount, State, check_auth_name,
    },
    store::Store,
};

const MAX_RULES: usize = 1000;

/// Without an account or a credential, the login keeps the one that it has.
pub struct LoginRequest {
    pub account: Option<AccountKey>,
    pub credential: Option<NewCredential>,
    pub access: AccessChange,
    /// `None` if the request leaves it out.
    pub max_connections: Option<Option<NonZeroU32>>,
    pub may_create: bool,
}

pub struct SetLogin {
    pub receipt: Receipt,
    pub method: Method,
    /// A generated one.
    pub token: Option<Secret>,
    pub inbox_prefix: Option<String>,
}

pub struct RuleRequest {
    pub conditions: Map<String, Value>,
    pub when: Option<String>,
    pub account: RuleAccount,
    /// For an account by its external id.
    pub cluster: Option<String>,
    pub access: UserAccess,
    pub max_connections: Option<NonZeroU32>,
}

pub struct IssuerRequest {
    pub provider: Provider,
    pub audience: String,
    pub subject_claim: Option<String>,
    pub rules: Vec<RuleRequest>,
    pub erased_rules: Vec<Map<String, Value>>,
}

pub struct LoginEdits {
    pub(super) store: Store,
    pub(super) log: Log,
    pub(super) clusters: Arc<Clusters>,
    pub(super) logins: Arc<Logins>,
    pub(super) locator: Arc<Locator>,
    pub(super) confirmer: Arc<Confirmer>,
    pub(super) warnings: Arc<Warnings>,
    pub(super) users: Arc<Users>,
}

impl LoginEdits {
    pub async fn set_login(&self, write: &Write, name: &str, request: LoginRequest) -> Result<SetLogin, Failure> {
        check_auth_name(name)?;
        write.describe(format!("login {name}"));
        let LoginRequest { account: named, credential, access: change, max_connections, may_create } = request;
        let missing = || {
            let advice = if may_create { "; a new one needs an account and a credential" } else { "" };
            Failure::new(Code::NotFound, format!("there is no login {name}{advice}"))
        };
        let present = self.logins.records.policy::<Login>(&write.caller, name)?;
        if present.is_none() && !(may_create && credential.is_some()) {
            return Err(missing());
        }
        // Before the account is touched, so that a faulty request changes nothing.
        let (access, _) = change.applied_to(present.as_ref())?;
        let op = self.locator.begin(write, named.or(present.map(|login| login.account)).ok_or_else(missing)?)?;
        op.refuse_if_protected("no login leads into it")?;
        let account = self.locator.stored(&op.deliverer.cluster.name, op.key)?;
        check_open(&account)?;
        let warnings = check_access(&op, &account, &access, Member::Login(name)).await?;
        if max_connections.flatten().is_some() {
            op.deliverer.cluster.log.require_current_format().await?;
        }
        let (credential, token) = match credential {
            Some(new) => {
                self.logins.editor.prepare(name, new, op.deadline).await.map(|(new, token)| (Some(new), token))?
            }
            None => (None, None),
        };
        let (account, mut receipt) = self.make_ready(write, &op, access.role.as_deref()).await?;

        // Another request may have changed the login meanwhile. What this one does not name comes from that.
        let edit = |present: Option<&Login>| {
            match present {
                None if !may_create || named.is_none() => return Err(missing()),
                Some(login) if named.is_none() && login.account != op.key => {
                    return Err(Failure::new(Code::Stale, "the login has just moved to another account; try again"));
                }
                _ => {}
            }
            let credential =
                credential.as_ref().or(present.map(|login| &login.credential)).ok_or_else(missing)?.clone();
            let (access, session) = change.applied_to(present)?;
            let max_connections = max_connections.unwrap_or(present.and_then(|login| login.max_connections));
            Ok(Login {
                cluster: account.cluster.clone(),
                account: op.key,
                credential,
                access,
                session,
                max_connections,
            })
        };
        let login =
            self.logins.editor.change_login(&write.caller, name, credential.as_ref(), write.entry(), edit).await?;
        self.undo_if_deleted(write, &op).await?;
        self.logins.finisher.finish::<Login>(name).await.map_err(|mut failure| {
            if token.is_some() {
                failure.detail += "; the earlier credential is void and no token is handed out, so repeat the request";
            }
            failure
        })?;
        receipt.warnings.extend(self.warnings.warnings(&op, &account, &account.served_claims()?).await?);
        receipt.warnings.extend(warnings);
        Ok(SetLogin {
            receipt,
            method: login.credential.method(),
            token,
            inbox_prefix: account.inbox_prefix(&login.access, name),
        })
    }

    pub async fn delete_login(&self, write: &Write, name: &str) -> Result<Receipt, Failure> {
        check_auth_name(name)?;
        write.describe(format!("login {name}"));
        let login = self.logins.records.get::<Login>(&write.caller, name).ok().and_then(|record| record.policy);
        let entry =
            login.as_ref().map_or_else(|| write.entry(), |login| write.entry().on(&login.cluster, Some(login.account)));
        login.iter().for_each(|login| write.concerns(login.account));
        self.logins.editor.delete_login(&write.caller, name, entry).await?;
        Ok(Receipt { account: login.map(|login| login.account), ..self.logins.finisher.finish::<Login>(name).await? })
    }

    pub async fn put_issuer(&self, write: &Write, name: &str, request: IssuerRequest) -> Result<Receipt, Failure> {
        let IssuerRequest { provider, audience, subject_claim, rules, erased_rules } = request;
        check_auth_name(name)?;
        write.describe(format!("issuer {name}"));
        check_label("issuer", &provider.issuer, 1).and(check_label("audience", &audience, 1))?;
        subject_claim.iter().try_for_each(|claim| check_label("subject_claim", claim, 1))?;
        self.logins.oidc.check_provider(&provider)?;
        if rules.len() + erased_rules.len() > MAX_RULES {
            return Err(Failure::new(Code::TooLarge, format!("an issuer may have {MAX_RULES} rules")));
        }
        let (mut issuer, mut ops, mut warnings) =
            (Issuer { provider, audience, subject_claim, rules: Vec::new() }, BTreeMap::new(), BTreeSet::new());
        for RuleRequest { conditions, when, account, cluster, access, max_connections } in rules {
            Rule::check(&conditions, &access)?;
            let cluster = match account.key() {
                Some(key) => {
                    let cluster = self.locator.cluster_of(&write.caller, key, cluster.as_deref())?;
                    let op = self.locator.begin_in(write, key, Some(&cluster))?;
                    op.refuse_if_protected("no rule leads into it")?;
                    let stored = self.locator.stored(&cluster, key)?;
                    stored.require_not_deleted()?;
                    warnings.extend(check_access(&op, &stored, &Rule::sample_of(&access)?, Member::Rule).await?);
                    ops.insert((key, access.role.clone()), op);
                    cluster
                }
                None => {
                    let deliverer = self.clusters.get(cluster.as_deref())?;
                    write.caller.require_cluster(&deliverer.cluster.name)?;
                    warnings.extend(self.check_for_any_tenant(&deliverer.cluster, &access).await?);
                    deliverer.cluster.name.clone()
                }
            };
            issuer.rules.push(Rule { conditions, when, cluster, account, access, max_connections, erased: false });
        }
        self.logins.oidc.check_rules(&issuer)?;
        if !issuer.has_only_plain_rules() {
            self.log.require_current_format().await?;
        }
        let earlier = match self.logins.records.is_lost::<Issuer>(name) {
            true => None,
            false => self.logins.records.policy::<Issuer>(&write.caller, name)?.map(|earlier| earlier.rules),
        };
        issuer.keep_erased_rules(&earlier.unwrap_or_default(), &erased_rules)?;
        try_join_all(ops.iter().map(|((_, role), op)| self.make_ready(write, op, role.as_deref()))).await?;

        warnings.extend(self.logins.editor.put_issuer(&write.caller, name, issuer, write.entry()).await?);
        try_join_all(ops.values().map(|op| self.undo_if_deleted(write, op))).await?;
        Ok(Receipt { warnings: warnings.into_iter().collect(), ..self.logins.finisher.finish_issuer(name).await? })
    }

    pub async fn delete_issuer(&self, write: &Write, name: &str) -> Result<Receipt, Failure> {
        check_auth_name(name)?;
        write.describe(format!("issuer {name}"));
        self.logins.editor.delete_issuer(&write.caller, name, write.entry()).await?;
        self.logins.finisher.finish::<Issuer>(name).await
    }

    /// Succeeds when a client that the callout approves for this account would get in.
    async fn make_ready(
        &self,
        write: &Write,
        op: &Operation,
        role: Option<&str>,
    ) -> Result<(Account, Receipt), Failure> {
        let cluster = &op.deliverer.cluster;
        let callout = self.callout_account(cluster)?;
        if !callout.served_claims()?.callout_may_place(op.key) {
            return Err(Failure::new(
                Code::NoCallout,
                format!("the callout account's allowed_accounts lack {}", op.key),
            ));
        }
        let ready = self.users.with_own_key(write, op, role).await?;
        self.confirmer.confirm_unless_settled(op, &callout).await.map_err(nothing_issued)?;
        await_responder(cluster, op.deadline).await.map(|()| ready)
    }

    /// The same for a rule that picks its account at each login. Returns warnings.
    async fn check_for_any_tenant(&self, cluster: &Cluster, access: &UserAccess) -> Result<Vec<String>, Failure> {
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
        let Some(callout) = cluster.settings().config.callout.as_ref().map(|callout| callout.account()) else {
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
    async fn undo_if_deleted(&self, write: &Write, op: &Operation) -> Result<(), Failure> {
        let account = self.locator.stored(&op.deliverer.cluster.name, op.key)?;
        if account.state() == State::Deleted {
            self.logins.editor.erase_account(op.key, &write.entry().outcome("deleted")).await?;
        }
        account.require_not_deleted()
    }
}

async fn await_responder(cluster: &Cluster, deadline: Instant) -> Result<(), Failure> {
    let mut responder = cluster.responder.subscribe();
    timeout_at(deadline, responder.wait_for(|it| it.state.is_ok())).await.ok();
    let state = responder.borrow().state.clone();
    state.map_err(|reason| {
        Failure::new(Code::ClusterUnavailable, format!("the callout is not being answered: {reason}"))
    })
}

/// Refuses access with which the callout would admit nobody, and returns warnings.
async fn check_access(
    op: &Operation,
    account: &Account,
    access: &UserAccess,
    member: Member<'_>,
) -> Result<Vec<String>, Failure> {
    let role = access.role.as_deref().map(|role| account.role(role)).transpose()?;
    let mut warnings = role.map(|role| access.check_against(role, member)).transpose()?.unwrap_or_default();
    let privileges = role.unwrap_or(&access.privileges);
    if let Some(problem) = privileges.callout_problem() {
        return Err(Failure::new(Code::InvalidClaims, problem));
    }
    if !access.has_only_permissions() {
        op.deliverer.cluster.log.require_current_format().await?;
    }
    warnings.extend(privileges.callout_warning());
    Ok(warnings)
}
