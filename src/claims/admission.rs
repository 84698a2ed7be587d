//! What a server makes of a user's JWT: whether it lets the user in, and with which permissions.

use serde_json::{Value, json};

use super::{
    AccountClaims, ConnectionType, Release, UnixTime, User,
    access::Rights,
    jwt::{self, integer, list, string},
    merge_patch,
    placeholders::{UserFacts, expand},
    privileges::is_in_network,
    rules, subject,
    wildcard_gaps::is_missed,
};

#[derive(Debug, Clone, Copy, PartialEq, thiserror::Error)]
pub enum UserRefusal {
    #[error("it has expired")]
    Expired,
    #[error("it is not valid yet")]
    NotYetValid,
    #[error("its permissions have a subject that is not valid")]
    InvalidSubject,
    #[error("the key that issued it is not among the account's signing keys")]
    UnknownSigner,
    #[error("the key that issued it is scoped, and it has permissions or limits of its own")]
    OwnLimitsInScope,
    #[error("it lacks a name or a tag that its role's subjects need")]
    UnfitForTemplate,
    #[error("it is revoked")]
    Revoked,
    #[error("the limit on connections, subscriptions or payload is 0 or below -1, or overflows 32 bits")]
    ClosedLimits,
    #[error("its limit on subscriptions is 0 or is missing, so servers close it at once")]
    NoSubscriptions,
    #[error("the account refuses bearer users")]
    Bearer,
    #[error("this is not among its connection types")]
    ConnectionType,
    #[error("the address is not in its source networks")]
    Address,
    #[error("it is not among the auth_users, so it is sent to the auth callout")]
    SentToCallout,
}

/// How a client connects.
#[derive(Clone, Copy)]
pub struct Client<'a> {
    /// What it may be. A server does not tell the callout whether MQTT or a leaf node comes over WebSocket.
    pub connection_types: &'a [ConnectionType],
    /// Without one, source networks are not checked.
    pub address: Option<&'a str>,
    /// Of the server that it connects to.
    pub dialect: Dialect,
}

/// How one server's version reads permissions.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Dialect {
    pub release: Release,
    pub has_wildcard_gaps: bool,
}

/// The fields of a user's JWT as a server applies them: its own, or its scoped key's with the placeholders filled in.
pub struct EffectiveUser {
    fields: Value,
    /// The account's default permissions, if the user has none.
    defaults: Option<Value>,
    dialect: Dialect,
}

impl AccountClaims {
    /// Why a server that holds these claims would turn the user away, whenever and however it connects.
    pub fn refusal_of(&self, user: &User, strict_signing_keys: bool) -> Option<UserRefusal> {
        let nats = &self.0["nats"];
        let signing_key =
            list(&nats["signing_keys"]).iter().rfind(|key| rules::signing_key(key) == user.issuer.as_str());
        if signing_key.is_none() && (strict_signing_keys || self.0["sub"] != user.issuer.as_str()) {
            Some(UserRefusal::UnknownSigner)
        } else if signing_key.is_some_and(Value::is_object) && user.has_own_limits() {
            Some(UserRefusal::OwnLimitsInScope)
        } else if self.revoked_until(user.key).is_some_and(|time| time >= user.jwt.issued_at()) {
            Some(UserRefusal::Revoked)
        } else if self.closed_limits().next().is_some() {
            Some(UserRefusal::ClosedLimits)
        } else if self.refuses_bearers() && (user.is_bearer() || self.template_of(user.issuer)["bearer_token"] == true)
        {
            Some(UserRefusal::Bearer)
        } else if self.has_callout() && !self.auth_users().contains(user.key.as_str()) {
            Some(UserRefusal::SentToCallout)
        } else {
            None
        }
    }

    /// The same for one login.
    pub fn admit(
        &self,
        user: &User,
        strict: bool,
        client: Client,
        now: UnixTime,
    ) -> Result<EffectiveUser, UserRefusal> {
        let claims = user.jwt.claims();
        rules::check_permissions("", &claims["nats"]).map_err(|_| UserRefusal::InvalidSubject)?;
        let refusal = self.refusal_of(user, strict);
        // Where several hold, a revocation is named, since a new expiry would not help.
        if refusal != Some(UserRefusal::Revoked) && jwt::expiry(claims).is_some_and(|time| time < now) {
            return Err(UserRefusal::Expired);
        } else if integer(&claims["nbf"]) > now {
            return Err(UserRefusal::NotYetValid);
        }
        refusal.map_or(Ok(()), Err)?;
        let effective = self.effective_user(user, client.dialect)?;
        let types = list(&effective.fields["allowed_connection_types"]);
        let is_listed = |one: &ConnectionType| types.iter().any(|listed| string(listed).to_uppercase() == json!(one));
        let networks = effective.networks();
        if effective.fields["subs"] == 0 {
            Err(UserRefusal::NoSubscriptions)
        } else if !types.is_empty() && !client.connection_types.iter().any(is_listed) {
            Err(UserRefusal::ConnectionType)
        } else if !networks.is_empty()
            && client.address.is_some_and(|address| !networks.iter().any(|network| is_in_network(address, network)))
        {
            Err(UserRefusal::Address)
        } else {
            Ok(effective)
        }
    }

    pub fn effective_user(&self, user: &User, dialect: Dialect) -> Result<EffectiveUser, UserRefusal> {
        let claims = user.jwt.claims();
        let fields = match self.scope_has_permissions(user.issuer) {
            None if user.jwt.is_version_1() => claims["nats"].clone(),
            // A limit that is missing is 0 in a user's JWT, and unlimited in a template.
            None => {
                let mut fields = json!({"subs": 0, "payload": 0});
                merge_patch(&mut fields, &claims["nats"]);
                fields
            }
            Some(_) => expand(
                self.template_of(user.issuer),
                &UserFacts { user: claims, account: &self.0, release: dialect.release },
            )
            .ok_or(UserRefusal::UnfitForTemplate)?,
        };
        let defaults = Rights::of(&fields).is_unrestricted().then(|| self.0["nats"]["default_permissions"].clone());
        Ok(EffectiveUser { fields, defaults, dialect })
    }
}

impl EffectiveUser {
    /// A user that the callout has put into an account of nats.conf, whose default permissions no server shows.
    pub fn in_named_account(user: &User, dialect: Dialect) -> Self {
        Self { fields: user.jwt.claims()["nats"].clone(), defaults: None, dialect }
    }

    /// A reply to a request that it has received may be allowed besides.
    pub fn may_publish(&self, subject: &str) -> bool {
        let permissions = self.defaults.as_ref().unwrap_or(&self.fields);
        let has = |rule| {
            let entries = &permissions["pub"][rule];
            let is_seen = |entry| !(self.dialect.has_wildcard_gaps && is_missed(entries, entry, subject));
            list(entries).iter().map(string).any(|entry| subject::contains(entry, subject) && is_seen(entry))
        };
        let is_open = list(&permissions["pub"]["allow"]).is_empty() && !permissions["resp"].is_object();
        (is_open || has("allow")) && !has("deny") && self.fields["payload"] != 0
    }

    /// `entry` is a subject, and after a space a queue group if there is one.
    pub fn may_subscribe(&self, entry: &str) -> bool {
        let rules = &self.defaults.as_ref().unwrap_or(&self.fields)["sub"];
        let (subject, queue) = split_queue(entry);
        // Whether an entry without a queue has the subject, and if any with a queue has it, whether that is ours.
        let find = |rule| {
            let entries = list(&rules[rule]).iter().map(|entry| split_queue(string(entry)));
            let groups: Vec<_> = entries.filter(|(own, _)| subject::contains(own, subject)).map(|it| it.1).collect();
            let queue = queue.filter(|_| groups.iter().any(Option::is_some));
            let by_queue = queue.map(|queue| groups.iter().flatten().any(|group| subject::covers(group, queue)));
            (groups.contains(&None), by_queue)
        };
        let ((is_allowed, allows_queue), (is_denied, denies_queue)) = (find("allow"), find("deny"));
        (list(&rules["allow"]).is_empty() || allows_queue.unwrap_or(is_allowed))
            && !is_denied
            && denies_queue != Some(true)
    }

    pub fn networks(&self) -> Vec<&str> {
        let written = self.fields["src"].as_str().into_iter().flat_map(|text| text.split(','));
        let all = written.chain(list(&self.fields["src"]).iter().map(string));
        all.map(str::trim).filter(|network| !network.is_empty()).collect()
    }

    pub fn has_connect_times(&self) -> bool {
        !list(&self.fields["times"]).is_empty()
    }
}

/// Refuses what no client could send as a subject to publish to, or with `may_have_queue` to subscribe to.
pub fn check_client_subject(entry: &str, may_have_queue: bool) -> Result<(), String> {
    let (subject, queue) = if may_have_queue { split_queue(entry) } else { (entry, None) };
    [subject].into_iter().chain(queue).try_for_each(subject::check_strictly)
}

fn split_queue(entry: &str) -> (&str, Option<&str>) {
    entry.split_once(' ').map_or((entry, None), |(subject, queue)| (subject, Some(queue.trim())))
}
