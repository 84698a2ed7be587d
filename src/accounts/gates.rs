//! Logins and issuers lead into accounts, so those have to be ready before one is stored.

use std::{collections::BTreeSet, time::Duration};

use futures_util::future::try_join_all;
use serde_json::{Map, Value};

use super::{Accounts, Aim, Write};
use crate::{
    claims::{AccountKey, Permissions, text::Secret},
    logins::{NewCredential, callout_problems},
    model::{Account, Code, Failure, Issuer, Login, Provider, Receipt, Rule, State, check_gate_name},
};

const MAX_RULES: usize = 1000;

pub struct LoginRequest {
    pub account: AccountKey,
    pub credential: NewCredential,
    pub permissions: Permissions,
    pub session: Option<Duration>,
}

pub struct RuleRequest {
    pub conditions: Map<String, Value>,
    pub account: AccountKey,
    pub template: Value,
}

impl Accounts {
    /// Also returns a generated token.
    pub async fn put_login(
        &self,
        write: &Write,
        name: &str,
        request: LoginRequest,
    ) -> Result<(Receipt, Option<Secret>), Failure> {
        check_gate_name(name)?;
        write.describe(format!("login {name}"));
        let aim = self.aim(write, request.account)?;
        aim.refuse_if_protected("no login leads into it")?;
        super::users::check_open(&self.stored(&aim.courier.cluster.name, aim.key)?)?;
        let (credential, token) = self.logins.prepare(name, request.credential, aim.deadline).await?;
        let (account, mut receipt) = self.make_ready(write, &aim).await?;

        let session = request.session.map(|session| session.as_secs_f64().ceil() as i64);
        let login = Login {
            cluster: account.cluster.clone(),
            account: aim.key,
            credential,
            permissions: request.permissions,
            session,
        };
        self.logins.put_login(&write.caller, name, login, write.entry()).await?;
        self.undo_if_deleted(write, &aim).await?;
        self.logins.finish::<Login>(name).await.map_err(|mut failure| {
            if token.is_some() {
                failure.detail += "; the earlier credential is void and no token is handed out, so repeat the request";
            }
            failure
        })?;
        receipt.warnings = self.warnings(&aim, &account, &account.served_claims()?).await?;
        Ok((receipt, token))
    }

    pub async fn delete_login(&self, write: &Write, name: &str) -> Result<Receipt, Failure> {
        check_gate_name(name)?;
        write.describe(format!("login {name}"));
        let login = self.logins.get::<Login>(&write.caller, name).ok().and_then(|gate| gate.terms);
        let entry =
            login.as_ref().map_or_else(|| write.entry(), |login| write.entry().on(&login.cluster, Some(login.account)));
        login.iter().for_each(|login| write.concerns(login.account));
        self.logins.delete_login(&write.caller, name, entry).await?;
        Ok(Receipt { account: login.map(|login| login.account), ..self.logins.finish::<Login>(name).await? })
    }

    pub async fn put_issuer(
        &self,
        write: &Write,
        name: &str,
        provider: Provider,
        audience: String,
        rules: Vec<RuleRequest>,
    ) -> Result<Receipt, Failure> {
        check_gate_name(name)?;
        write.describe(format!("issuer {name}"));
        super::check_label("issuer", &provider.issuer, 1).and(super::check_label("audience", &audience, 1))?;
        self.logins.check_provider(&provider)?;
        if rules.len() > MAX_RULES {
            return Err(Failure::new(Code::TooLarge, format!("an issuer may have {MAX_RULES} rules")));
        }
        let (mut issuer, mut aims, mut seen) =
            (Issuer { provider, audience, rules: Vec::new() }, Vec::new(), BTreeSet::new());
        for RuleRequest { conditions, account, template } in rules {
            Rule::check(&conditions, &template)?;
            let cluster = self.cluster_of(&write.caller, account, None)?;
            if seen.insert(account) {
                let aim = self.aim_in(write, account, Some(&cluster))?;
                aim.refuse_if_protected("no rule leads into it")?;
                self.stored(&cluster, account)?.require_not_deleted()?;
                aims.push(aim);
            }
            issuer.rules.push(Rule { conditions, cluster, account, template, erased: false });
        }
        try_join_all(aims.iter().map(|aim| self.make_ready(write, aim))).await?;

        let warning = self.logins.put_issuer(&write.caller, name, issuer, write.entry()).await?;
        try_join_all(aims.iter().map(|aim| self.undo_if_deleted(write, aim))).await?;
        Ok(Receipt { warnings: warning.into_iter().collect(), ..self.logins.finish::<Issuer>(name).await? })
    }

    pub async fn delete_issuer(&self, write: &Write, name: &str) -> Result<Receipt, Failure> {
        check_gate_name(name)?;
        write.describe(format!("issuer {name}"));
        self.logins.delete_issuer(&write.caller, name, write.entry()).await?;
        self.logins.finish::<Issuer>(name).await
    }

    /// Succeeds when a client that the callout approves for this account would get in.
    async fn make_ready(&self, write: &Write, aim: &Aim) -> Result<(Account, Receipt), Failure> {
        let cluster = &aim.courier.cluster;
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
        let callout = self.stored(&cluster.name, callout)?;
        if !callout.served_claims()?.callout_may_place(aim.key) {
            return no_callout(format!("the callout account's allowed_accounts lack {}", aim.key));
        }
        let ready = self.with_own_key(write, aim).await?;
        self.confirm_if_owed(aim, &callout).await.map_err(super::users::nothing_issued)?;
        cluster.link.wait(aim.deadline, |link| link.responder.clone().ok()).await;
        let responder = cluster.link.read(|link| link.responder.clone());
        responder.map(|()| ready).map_err(|reason| {
            Failure::new(Code::ClusterUnavailable, format!("the callout is not being answered: {reason}"))
        })
    }

    /// A deletion at the same time may have erased the account's logins before this one was there.
    async fn undo_if_deleted(&self, write: &Write, aim: &Aim) -> Result<(), Failure> {
        let account = self.stored(&aim.courier.cluster.name, aim.key)?;
        if account.state() == State::Deleted {
            self.logins.erase_account(aim.key, &write.entry().outcome("deleted")).await?;
        }
        account.require_not_deleted()
    }
}
