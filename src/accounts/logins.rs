//! Storing and deleting logins and issuers.

use std::{
    collections::{BTreeMap, BTreeSet},
    num::NonZeroU32,
    sync::Arc,
};

use futures_util::future::try_join_all;
use serde_json::{Map, Value};

use super::{admit::check_label, login_targets::Targets, read::Reads, write::Write};
use crate::{
    claims::{AccountRef, Member, UserAccess, text::Secret},
    delivery::Clusters,
    log::Log,
    logins::{AccessChange, Author, Logins, NewCredential, check_rules},
    model::{Code, Failure, Issuer, Login, Method, Provider, Receipt, Rule, RuleAccount, check_auth_name},
};

const MAX_RULES: usize = 1000;

/// Without an account or a credential, the login keeps the one that it has.
pub struct LoginRequest {
    pub account: Option<AccountRef>,
    /// Of an account in nats.conf, where several clusters could have it.
    pub cluster: Option<String>,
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

#[derive(Clone)]
pub struct RuleRequest {
    pub conditions: Map<String, Value>,
    pub when: Option<String>,
    pub account: RuleAccount,
    /// For an account by its external id, or by its name in nats.conf.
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

impl IssuerRequest {
    /// The issuer, if it is sound as far as can be told without the store. A rule that names no cluster has an empty one.
    pub fn draft(&self) -> Result<Issuer, Failure> {
        let Self { provider, audience, subject_claim, rules, erased_rules } = self;
        check_label("issuer", &provider.issuer, 1).and(check_label("audience", audience, 1))?;
        subject_claim.iter().try_for_each(|claim| check_label("subject_claim", claim, 1))?;
        if rules.len() + erased_rules.len() > MAX_RULES {
            return Err(Failure::new(Code::TooLarge, format!("an issuer may have {MAX_RULES} rules")));
        }
        let (provider, audience, subject_claim) = (provider.clone(), audience.clone(), subject_claim.clone());
        let mut issuer = Issuer { provider, audience, subject_claim, rules: Vec::new() };
        for RuleRequest { conditions, when, account, cluster, access, max_connections } in rules.iter().cloned() {
            Rule::check(&conditions, &access)?;
            let cluster = cluster.unwrap_or_default();
            issuer.rules.push(Rule { conditions, when, cluster, account, access, max_connections, erased: false });
        }
        check_rules(&issuer)?;
        Ok(issuer)
    }
}

pub struct LoginEdits {
    pub(super) log: Log,
    pub(super) clusters: Arc<Clusters>,
    pub(super) logins: Arc<Logins>,
    pub(super) targets: Arc<Targets>,
    pub(super) reads: Arc<Reads>,
}

impl LoginEdits {
    pub async fn set_login(&self, write: &Write, name: &str, request: LoginRequest) -> Result<SetLogin, Failure> {
        check_auth_name(name)?;
        write.describe(format!("login {name}"));
        let LoginRequest { account: named, cluster, credential, access: change, max_connections, may_create } = request;
        let missing = || {
            let advice = if may_create { "; a new one needs an account and a credential" } else { "" };
            Failure::new(Code::NotFound, format!("there is no login {name}{advice}"))
        };
        if write.caller.is_tenant() {
            if let Some(NewCredential::Certificate(_)) = credential {
                let detail =
                    "a token that is limited to accounts cannot name a certificate, which could be another tenant's";
                return Err(Failure::new(Code::Forbidden, detail));
            } else if may_create && self.logins.records.is_taken::<Login>(&write.caller, name)? {
                return Err(Failure::new(Code::NameTaken, "this name is not free; choose another"));
            }
        }
        let present = self.logins.records.policy::<Login>(&write.caller, name)?;
        if present.is_none() && !(may_create && credential.is_some()) {
            return Err(missing());
        }
        // Before the account is touched, so that a faulty request changes nothing.
        let (access, _) = change.applied_to(present.as_ref())?;
        let account = named.or(present.as_ref().map(|login| login.account)).ok_or_else(missing)?;
        let cluster = cluster.or(present.filter(|login| login.account == account).map(|login| login.cluster));
        write.concerns(account);
        let nkey = if let Some(NewCredential::Nkey(key)) = credential { Some(key) } else { None };
        if let Some(deliverer) = self.clusters.of_name(&write.caller, account, cluster.as_deref())? {
            self.targets.check_not_own_user(name, nkey, &deliverer.cluster)?;
        }
        let target = self.targets.find(write, account, cluster.as_deref(), "no login leads into it").await?;
        self.targets.check_login(&target, nkey)?;
        let warnings = self.targets.check_access(&target, &access, Member::Login(name)).await?;
        if max_connections.flatten().is_some() {
            self.log.require_current_format().await?;
        }
        let (credential, token) = match credential {
            Some(new) => {
                self.logins.editor.prepare(name, new, target.deadline).await.map(|(new, token)| (Some(new), token))?
            }
            None => (None, None),
        };
        let receipt = self.targets.make_ready(write, &target, access.role.as_deref()).await?;

        // Another request may have changed the login meanwhile. What this one does not name comes from that.
        let edit = |present: Option<&Login>| {
            match present {
                None if !may_create || named.is_none() => return Err(missing()),
                Some(login) if named.is_none() && login.account != account => {
                    return Err(Failure::new(Code::Stale, "the login has just moved to another account; try again"));
                }
                _ => {}
            }
            let credential =
                credential.as_ref().or(present.map(|login| &login.credential)).ok_or_else(missing)?.clone();
            let (access, session) = change.applied_to(present)?;
            let max_connections = max_connections.unwrap_or(present.and_then(|login| login.max_connections));
            Ok(Login { cluster: target.cluster().name.clone(), account, credential, access, session, max_connections })
        };
        let login = self.logins.editor.change_login(write.author(), name, credential.as_ref(), edit).await?;
        self.targets.undo_if_deleted(write, &target).await?;
        let finished = async {
            self.logins.finisher.finish::<Login>(name).await?;
            self.targets.confirm(write, &target, receipt).await
        };
        let mut receipt = finished.await.map_err(|mut failure| {
            if token.is_some() {
                failure.detail += "; the earlier credential is void and no token is handed out, so repeat the request";
            }
            failure
        })?;
        receipt.warnings.extend(warnings);
        Ok(SetLogin {
            receipt,
            method: login.credential.method(),
            token,
            inbox_prefix: self.reads.inbox_prefix(&login, name)?,
        })
    }

    pub async fn delete_login(&self, write: &Write, name: &str) -> Result<Receipt, Failure> {
        check_auth_name(name)?;
        write.describe(format!("login {name}"));
        let login = self.logins.records.get::<Login>(&write.caller, name).ok().and_then(|record| record.policy);
        let entry =
            login.as_ref().map_or_else(|| write.entry(), |login| write.entry().on(&login.cluster, Some(login.account)));
        login.iter().for_each(|login| write.concerns(login.account));
        self.logins.editor.delete_login(Author { entry, ..write.author() }, name).await?;
        Ok(Receipt { account: login.map(|login| login.account), ..self.logins.finisher.finish::<Login>(name).await? })
    }

    pub async fn put_issuer(&self, write: &Write, name: &str, request: IssuerRequest) -> Result<Receipt, Failure> {
        check_auth_name(name)?;
        write.describe(format!("issuer {name}"));
        let (mut issuer, mut targets, mut warnings) = (request.draft()?, BTreeMap::new(), BTreeSet::new());
        self.logins.oidc.check_provider(&issuer.provider)?;
        for (Rule { cluster, account, access, .. }, asked) in issuer.rules.iter_mut().zip(&request.rules) {
            *cluster = match account.named() {
                Some(account) => {
                    let target =
                        self.targets.find(write, account, asked.cluster.as_deref(), "no rule leads into it").await?;
                    warnings.extend(self.targets.check_access(&target, &Rule::sample_of(access)?, Member::Rule).await?);
                    let cluster = target.cluster().name.clone();
                    targets.insert((cluster.clone(), account, access.role.clone()), target);
                    cluster
                }
                None => {
                    let deliverer = self.clusters.get(asked.cluster.as_deref())?;
                    write.caller.require_cluster(&deliverer.cluster.name)?;
                    warnings.extend(self.targets.check_for_any_tenant(&deliverer.cluster, access).await?);
                    deliverer.cluster.name.clone()
                }
            };
        }
        if !issuer.has_only_plain_rules() {
            self.log.require_current_format().await?;
        }
        let earlier = match self.logins.records.is_lost::<Issuer>(name) {
            true => None,
            false => self.logins.records.policy::<Issuer>(&write.caller, name)?.map(|earlier| earlier.rules),
        };
        issuer.keep_erased_rules(&earlier.unwrap_or_default(), &request.erased_rules)?;
        try_join_all(
            targets.iter().map(|((.., role), target)| self.targets.make_ready(write, target, role.as_deref())),
        )
        .await?;

        warnings.extend(self.logins.editor.put_issuer(write.author(), name, issuer).await?);
        try_join_all(targets.values().map(|target| self.targets.undo_if_deleted(write, target))).await?;
        let receipt = self.logins.finisher.finish_issuer(name).await?;
        for target in targets.values() {
            if !target.cluster().has_operator() {
                warnings.extend(self.targets.confirm(write, target, Receipt::default()).await?.warnings);
            }
        }
        Ok(Receipt { warnings: warnings.into_iter().collect(), ..receipt })
    }

    pub async fn delete_issuer(&self, write: &Write, name: &str) -> Result<Receipt, Failure> {
        check_auth_name(name)?;
        write.describe(format!("issuer {name}"));
        self.logins.editor.delete_issuer(write.author(), name).await?;
        self.logins.finisher.finish::<Issuer>(name).await
    }
}
