//! Logins and issuers lead into accounts, so those have to be ready before one is stored.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use futures_util::future::try_join_all;
use serde_json::{Map, Value};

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
    logins::{AccessChange, Logins, NewCredential, callout_problems},
    model::{Account, Code, Failure, Issuer, Login, Method, Provider, Receipt, Rule, State, check_auth_name},
    store::Store,
};

const MAX_RULES: usize = 1000;

/// Without an account or a credential, the login keeps the one that it has.
pub struct LoginRequest {
    pub account: Option<AccountKey>,
    pub credential: Option<NewCredential>,
    pub access: AccessChange,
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
    pub account: AccountKey,
    pub access: UserAccess,
}

pub struct LoginEdits {
    pub(super) store: Store,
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
        let LoginRequest { account: named, credential, access: change, may_create } = request;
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
            Ok(Login { cluster: account.cluster.clone(), account: op.key, credential, access, session })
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

    pub async fn put_issuer(
        &self,
        write: &Write,
        name: &str,
        provider: Provider,
        audience: String,
        rules: Vec<RuleRequest>,
        erased_rules: &[Map<String, Value>],
    ) -> Result<Receipt, Failure> {
        check_auth_name(name)?;
        write.describe(format!("issuer {name}"));
        check_label("issuer", &provider.issuer, 1).and(check_label("audience", &audience, 1))?;
        self.logins.oidc.check_provider(&provider)?;
        if rules.len() + erased_rules.len() > MAX_RULES {
            return Err(Failure::new(Code::TooLarge, format!("an issuer may have {MAX_RULES} rules")));
        }
        let (mut issuer, mut ops, mut warnings) =
            (Issuer { provider, audience, rules: Vec::new() }, BTreeMap::new(), BTreeSet::new());
        for RuleRequest { conditions, account, access } in rules {
            Rule::check(&conditions, &access)?;
            let cluster = self.locator.cluster_of(&write.caller, account, None)?;
            let op = self.locator.begin_in(write, account, Some(&cluster))?;
            op.refuse_if_protected("no rule leads into it")?;
            let stored = self.locator.stored(&cluster, account)?;
            stored.require_not_deleted()?;
            warnings.extend(check_access(&op, &stored, &Rule::sample_of(&access)?, Member::Rule).await?);
            ops.insert((account, access.role.clone()), op);
            issuer.rules.push(Rule { conditions, cluster, account, access, erased: false });
        }
        issuer.check_rules()?;
        let earlier = match self.logins.records.is_lost::<Issuer>(name) {
            true => None,
            false => self.logins.records.policy::<Issuer>(&write.caller, name)?.map(|earlier| earlier.rules),
        };
        issuer.keep_erased_rules(&earlier.unwrap_or_default(), erased_rules)?;
        try_join_all(ops.iter().map(|((_, role), op)| self.make_ready(write, op, role.as_deref()))).await?;

        warnings.extend(self.logins.editor.put_issuer(&write.caller, name, issuer, write.entry()).await?);
        try_join_all(ops.values().map(|op| self.undo_if_deleted(write, op))).await?;
        Ok(Receipt { warnings: warnings.into_iter().collect(), ..self.logins.finisher.finish::<Issuer>(name).await? })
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
        let no_callout = |detail| Err(Failure::new(Code::NoCallout, detail));
        let Some(callout) = cluster.settings().config.callout.as_ref().map(|callout| callout.account()) else {
            return no_callout(format!(
                "cluster {0} has no auth callout; add [clusters.{0}.callout] to the configuration",
                cluster.name
            ));
        };
        if let Some(problem) = callout_problems(&self.store, cluster)?.pop() {
            return no_callout(problem);
        }
        let callout = self.locator.stored(&cluster.name, callout)?;
        if !callout.served_claims()?.callout_may_place(op.key) {
            return no_callout(format!("the callout account's allowed_accounts lack {}", op.key));
        }
        let ready = self.users.with_own_key(write, op, role).await?;
        self.confirmer.confirm_unless_settled(op, &callout).await.map_err(nothing_issued)?;
        let mut responder = cluster.responder.subscribe();
        tokio::time::timeout_at(op.deadline, responder.wait_for(|it| it.state.is_ok())).await.ok();
        let responder = responder.borrow().state.clone();
        responder.map(|()| ready).map_err(|reason| {
            Failure::new(Code::ClusterUnavailable, format!("the callout is not being answered: {reason}"))
        })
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
