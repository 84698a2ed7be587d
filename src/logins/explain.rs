//! Says what would become of a login, by the code that real logins run. It changes nothing.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use serde::Serialize;
use tokio::time::{Instant, timeout_at};
use utoipa::ToSchema;

use super::{
    authorize::{Authorizer, active_account},
    identify::Identifier,
    identity::{Attempt, ClientFacts, Source},
    readiness::callout_problems,
    slots::{connections_of, servers_to_count},
};
use crate::{
    claims::{
        AccountClaims, AccountKey, AccountRef, Client, ConnectionType, Dialect, EffectiveUser, Presented, Release,
        User, UserKey, UserSeed, looks_like_token, text::Secret,
    },
    clock,
    delivery::{Cluster, ConfigMode},
    model::{Code, Denial, Failure, IssuedUser, Method, Reason, rfc3339},
    nats::Facts,
    store::Store,
};

/// What a client would present, and what it would then do.
pub struct Inquiry {
    pub jwt: Option<Secret>,
    pub presented: Presented,
    pub certificate: Option<String>,
    pub client: ClientFacts,
    /// The address against which a wrong password counts.
    pub sender: String,
    pub publish: Vec<String>,
    pub subscribe: Vec<String>,
}

#[derive(Default, Serialize, ToSchema)]
pub struct Explanation {
    pub admitted: bool,
    /// Null if it is admitted.
    pub reason: Option<Reason>,
    pub detail: String,
    pub remedy: Option<&'static str>,
    pub cluster: String,
    #[schema(value_type = Option<String>)]
    pub account: Option<AccountRef>,
    pub identity: Option<String>,
    /// Of a user with credentials.
    #[schema(value_type = Option<String>)]
    pub key: Option<UserKey>,
    pub issuer: Option<String>,
    /// The place of the rule that applied among the issuer's, from 0.
    pub rule: Option<usize>,
    pub role: Option<String>,
    pub inbox_prefix: Option<String>,
    /// When the connection would end.
    pub expires_at: Option<String>,
    pub publish: BTreeMap<String, bool>,
    pub subscribe: BTreeMap<String, bool>,
    /// What could not be checked.
    pub warnings: Vec<String>,
}

pub struct Explainer {
    pub(super) store: Store,
    pub(super) identifier: Arc<Identifier>,
    pub(super) authorizer: Arc<Authorizer>,
}

impl Explainer {
    pub async fn explain(&self, cluster: &Cluster, inquiry: &Inquiry) -> Explanation {
        let mut answer = Explanation { cluster: cluster.name.clone(), ..Explanation::default() };
        let outcome = self.log_in(cluster, inquiry, &mut answer).await;
        let verdicts = |subjects: &[String], may: fn(&EffectiveUser, &str) -> bool| {
            subjects
                .iter()
                .map(|subject| (subject.clone(), outcome.as_ref().is_ok_and(|user| may(user, subject))))
                .collect()
        };
        answer.publish = verdicts(&inquiry.publish, EffectiveUser::may_publish);
        answer.subscribe = verdicts(&inquiry.subscribe, EffectiveUser::may_subscribe);
        match outcome {
            Ok(user) => {
                (answer.admitted, answer.detail) = (true, "servers would admit it".into());
                if inquiry.client.address.is_none() && !user.networks().is_empty() {
                    answer.warnings.push(format!(
                        "it may connect only from {}; give an address to check that",
                        user.networks().join(", ")
                    ));
                }
                answer.warnings.extend(
                    user.has_connect_times()
                        .then(|| "it may connect only at certain times of day, which are not checked".into()),
                );
            }
            Err(Denial { reason, detail, identity, account }) => {
                (answer.reason, answer.remedy, answer.detail) = (Some(reason), Some(reason.remedy()), detail);
                (answer.identity, answer.account) = (answer.identity.or(identity), answer.account.or(account));
            }
        }
        if dialects(cluster).len() > 1 {
            answer.warnings.push("the servers' versions differ, and this goes by the oldest".into());
        }
        if !cluster.log.is_current() {
            answer.warnings.push("this replica may lack the latest changes".into());
        }
        answer
    }

    async fn log_in(
        &self,
        cluster: &Cluster,
        inquiry: &Inquiry,
        answer: &mut Explanation,
    ) -> Result<EffectiveUser, Denial> {
        let deadline = cluster.deadline();
        // A server without an operator ignores it.
        let user = inquiry.jwt.as_ref().filter(|_| cluster.has_operator()).map(|jwt| User::read(jwt)).transpose()?;
        let callout = cluster.settings().config.callout_account();
        if let Some(user) = user {
            // A sentinel only leads to the callout.
            match self.log_in_as(cluster, &user, &inquiry.client, answer) {
                Err(denial) if denial.reason == Reason::NoCredential && Some(user.account) == callout => {
                    *answer = Explanation { cluster: cluster.name.clone(), ..Explanation::default() };
                }
                outcome => {
                    let (effective, claims) = outcome?;
                    self.check_account(cluster, user.account, &claims, inquiry, answer, deadline).await?;
                    return Ok(effective);
                }
            }
        }

        if let Some(problem) = callout_problems(&self.store, cluster)?.pop().or(cluster
            .settings()
            .config
            .callout
            .is_none()
            .then(|| "the cluster has no auth callout".into()))
        {
            return Err(Reason::CalloutUnsafe.because(problem));
        }
        let Inquiry { presented, certificate, client, sender, .. } = inquiry;
        // The callout is not told whether MQTT or a leaf node comes over WebSocket.
        let client = ClientFacts { connection_type: client.connection_type.map(|it| it.alike()[0]), ..client.clone() };
        let attempt = Attempt {
            presented,
            certificate: certificate.as_deref(),
            client,
            sender,
            server_time: server_time(cluster),
        };
        let is_oidc = matches!(presented, Presented::Token(token) | Presented::Password { password: token, .. } if looks_like_token(token) && Method::of_token(token) == Method::Oidc);
        if is_oidc && attempt.client.address.is_none() && self.identifier.oidc.goes_by_address()? {
            answer
                .warnings
                .push("an issuer has a rule that asks for the client's address; give one to check that".into());
        }
        let identity = self.identifier.identify(&cluster.name, &attempt, deadline).await?;
        (answer.identity, answer.account, answer.role) =
            (Some(identity.name.clone()), Some(identity.account), identity.access.role.clone());
        if let Source::Issuer { rule, login, .. } = &identity.source {
            (answer.issuer, answer.rule) = (Some(login.issuer.clone()), Some(*rule));
        }
        let terms = self.authorizer.authorize(cluster, &identity, &attempt)?;
        (answer.inbox_prefix, answer.expires_at) = (terms.inbox_prefix.clone(), terms.expires_at.and_then(rfc3339));
        if let Some(max) = identity.max_connections
            && count(cluster, identity.account, Some(&identity.name), |_| true, answer, deadline).await
                >= max.get() as usize
        {
            return Err(Reason::TooManyConnections.because(format!("it has its max_connections of {max}")));
        }
        // The JWT that a server would get, for a key that nobody has.
        let user = User::read(&self.authorizer.sign(&identity, &terms, UserSeed::generate().public())?)?;
        if let Some(servers) = ConfigMode::of(cluster) {
            check_named_account(servers, identity.account, inquiry, answer, deadline).await?;
            return Ok(EffectiveUser::in_named_account(&user, dialects(cluster)[0]));
        }
        let claims = active_account(&self.store, &cluster.name, user.account)?.served_claims()?;
        self.check_account(cluster, user.account, &claims, inquiry, answer, deadline).await?;
        Ok(claims.effective_user(&user, dialects(cluster)[0])?)
    }

    fn log_in_as(
        &self,
        cluster: &Cluster,
        user: &User,
        client: &ClientFacts,
        answer: &mut Explanation,
    ) -> Result<(EffectiveUser, AccountClaims), Denial> {
        (answer.identity, answer.key, answer.account) =
            (Some(user.shown_name()), Some(user.key), Some(user.account.into()));
        answer.expires_at = user.jwt.claims()["exp"].as_i64().filter(|&time| time > 0).and_then(rfc3339);
        if let Some(account) = self.store.account(&cluster.name, user.account).map_err(Failure::from)? {
            let claims = account.value.served_claims()?;
            answer.role = claims
                .signing_keys()
                .find(|(key, _)| *key == user.issuer)
                .and_then(|(_, role)| role.map(str::to_owned));
            let issued =
                self.store.record::<IssuedUser>(&IssuedUser::id(user.account, user.key)).map_err(Failure::from)?;
            let access = issued.and_then(|issued| issued.value.access);
            answer.inbox_prefix = access.and_then(|access| account.value.inbox_prefix(&access, user.key.as_str()));
        }
        check_user(&self.store, cluster, user, client)
    }

    /// What depends on the servers' present state.
    async fn check_account(
        &self,
        cluster: &Cluster,
        key: AccountKey,
        claims: &AccountClaims,
        inquiry: &Inquiry,
        answer: &mut Explanation,
        deadline: Instant,
    ) -> Result<(), Denial> {
        if self.store.pending_delivery(&cluster.name, key).map_err(Failure::from)?.is_some() {
            answer.warnings.push("not every server has confirmed the account's latest change".into());
        }
        let is_leaf = inquiry.client.connection_type.is_some_and(|it| it.alike().contains(&ConnectionType::Leafnode));
        let name = if is_leaf { "leaf" } else { "conn" };
        match claims.connection_limit(name) {
            Some(limit)
                if count(cluster, key.into(), None, |leaf| leaf == is_leaf, answer, deadline).await >= limit =>
            {
                Err(Reason::TooManyConnections.because(format!("its account has reached its limits.{name} of {limit}")))
            }
            _ => Ok(()),
        }
    }
}

/// What servers tell of an account in nats.conf.
async fn check_named_account(
    servers: ConfigMode<'_>,
    account: AccountRef,
    inquiry: &Inquiry,
    answer: &mut Explanation,
    deadline: Instant,
) -> Result<(), Denial> {
    let is_mqtt = inquiry.client.connection_type.is_some_and(|it| it.alike().contains(&ConnectionType::Mqtt));
    match servers.check_account(account, deadline).await {
        Ok(false) if is_mqtt => {
            return Err(Reason::NoJetStream.because(format!("MQTT needs JetStream, which account {account} lacks")));
        }
        Ok(_) => {}
        Err(failure) if failure.code == Code::NotFound => return Err(Reason::UnknownAccount.because(failure.detail)),
        Err(failure) => answer.warnings.push(format!("its account is not checked: {failure}")),
    }
    Ok(())
}

/// What servers make of a user with credentials of its own.
pub(super) fn check_user(
    store: &Store,
    cluster: &Cluster,
    user: &User,
    client: &ClientFacts,
) -> Result<(EffectiveUser, AccountClaims), Denial> {
    let (key, now) = (user.account, server_time(cluster));
    let account = active_account(store, &cluster.name, key)?;
    let claims = account.served_claims()?;
    if claims.expires_at().is_some_and(|time| time <= now) {
        return Err(Reason::AccountExpired.because(format!("account {key} has expired")));
    } else if cluster.is_distrusted(&account) {
        return Err(Reason::UnknownSigner
            .because(format!("a server does not trust the operator key that signed account {key}")));
    }
    let connection_types = client.connection_type.as_slice();
    let way = Client { connection_types, address: client.address.as_deref(), dialect: dialects(cluster)[0] };
    let effective = claims.admit(user, cluster.settings().config.is_strict(), way, now)?;
    if client.connection_type.is_some_and(|it| it.alike().contains(&ConnectionType::Mqtt)) && !claims.uses_jetstream() {
        return Err(Reason::NoJetStream.because(format!("MQTT needs JetStream, which account {key} lacks")));
    }
    Ok((effective, claims))
}

/// Those of the servers, the oldest first. There is at least one.
fn dialects(cluster: &Cluster) -> Vec<Dialect> {
    let of = |facts: &Facts| Dialect { release: facts.release(), has_wildcard_gaps: facts.has_wildcard_gaps() };
    let found: BTreeSet<Dialect> =
        cluster.link.read(|link| link.roster.members().filter_map(|it| it.facts.as_ref().map(of)).collect());
    if found.is_empty() {
        vec![Dialect { release: Release::V2_12, has_wildcard_gaps: false }]
    } else {
        found.into_iter().collect()
    }
}

/// Servers go by their own clocks. What is known of those is up to a second old.
fn server_time(cluster: &Cluster) -> i64 {
    let now = clock::now();
    cluster.server_clocks().into_iter().map(|(_, time)| time).max().filter(|time| time.abs_diff(now) > 2).unwrap_or(now)
}

/// If the servers do not say, it is 0 and the answer gets a warning.
async fn count(
    cluster: &Cluster,
    account: AccountRef,
    identity: Option<&str>,
    counts: impl Fn(bool) -> bool,
    answer: &mut Explanation,
    deadline: Instant,
) -> usize {
    let servers = servers_to_count(cluster, std::iter::empty());
    let Ok(Ok(open)) = timeout_at(deadline, connections_of(cluster, &servers, account, identity)).await else {
        answer.warnings.push("a limit on connections is not checked, as not every server has answered".into());
        return 0;
    };
    open.iter().filter(|(_, one)| counts(one.is_leaf())).count()
}
