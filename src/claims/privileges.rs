//! What a role, or a user without one, may do, and the fields of a JWT that say so.

use std::net::IpAddr;

use data_encoding::HEXLOWER;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use utoipa::ToSchema;

use super::{
    ClaimError, Permissions,
    access::Rights,
    grants::Grant,
    jwt::{entries, list, string},
    placeholders, subject,
    text::quote,
    values::is_blank,
    wildcard_gaps::close_gaps,
};

const PRIVATE_INBOXES: &str = "_INBOX_PRIVATE";

/// Every user of a role has this tag, from which a server makes its inbox.
pub(super) const INBOX_TAG: &str = "_inbox";

const MAX_GRANTS: usize = 256;

/// The default allows everything in the account.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Privileges {
    /// `pub`, `sub` and `resp`, as in a user JWT. Beside `grants` they add to those.
    #[schema(value_type = Option<Object>)]
    pub permissions: Value,
    /// With these, even if there are none, whatever is not named is denied.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grants: Option<Vec<Grant>>,
    /// Beside `grants`, allows `_INBOX.>` in place of a private inbox.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub shared_inbox: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limits: Option<Limits>,
    /// The JWT alone is enough to connect.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub bearer: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub connection_types: Option<Vec<ConnectionType>>,
    /// Addresses or CIDR blocks.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source_networks: Option<Vec<String>>,
}

/// For each connection. -1 is unlimited, and so is one that is left out.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Limits {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subs: Option<i32>,
    /// Bytes of one message.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub payload: Option<i32>,
    /// No server enforces it, so only -1 is taken.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub data: Option<i64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum ConnectionType {
    #[serde(alias = "standard")]
    Standard,
    #[serde(alias = "websocket")]
    Websocket,
    #[serde(alias = "mqtt")]
    Mqtt,
    #[serde(alias = "mqtt_ws")]
    MqttWs,
    #[serde(alias = "leafnode")]
    Leafnode,
    #[serde(alias = "leafnode_ws")]
    LeafnodeWs,
}

impl ConnectionType {
    /// From the `kind` and the `type` by which a server describes a client. It does not say whether MQTT or a leaf node
    /// comes over WebSocket.
    pub fn as_shown(kind: &str, client_type: &str) -> Option<Self> {
        match (kind, client_type) {
            ("Leafnode", _) => Some(Self::Leafnode),
            (_, "nats") => Some(Self::Standard),
            (_, "websocket") => Some(Self::Websocket),
            (_, "mqtt") => Some(Self::Mqtt),
            _ => None,
        }
    }

    /// What a client that is shown like this one may be.
    pub fn alike(self) -> &'static [Self] {
        match self {
            Self::Standard => &[Self::Standard],
            Self::Websocket => &[Self::Websocket],
            Self::Mqtt | Self::MqttWs => &[Self::Mqtt, Self::MqttWs],
            Self::Leafnode | Self::LeafnodeWs => &[Self::Leafnode, Self::LeafnodeWs],
        }
    }
}

/// One user's private inbox. It is made from who the user is, so that it stays when credentials change.
pub struct Inbox(String);

impl Inbox {
    pub fn of(identity: &str) -> Self {
        Self(HEXLOWER.encode(&Sha256::digest(identity)))
    }

    pub fn prefix(&self) -> String {
        format!("{PRIVATE_INBOXES}.{}", self.0)
    }

    pub(super) fn tag(&self) -> String {
        format!("{INBOX_TAG}:{}", self.0)
    }

    fn of_each_user() -> Self {
        Self(format!("{{{{tag({INBOX_TAG})}}}}"))
    }
}

impl Privileges {
    pub const FIELDS: [&str; 7] =
        ["permissions", "grants", "shared_inbox", "limits", "bearer", "connection_types", "source_networks"];

    pub fn check_as_role(&self) -> Result<(), ClaimError> {
        self.check().and_then(|()| placeholders::check_template(&self.template()?))
    }

    pub(super) fn check_without_role(&self) -> Result<(), ClaimError> {
        if json!(self.grants).to_string().contains("{{") {
            return Err(ClaimError::invalid("grants", "servers fill in placeholders only for a role"));
        }
        self.check().and_then(|()| self.fields(&Inbox::of("")).map(drop))
    }

    fn check(&self) -> Result<(), ClaimError> {
        Permissions::check(self.permissions.clone())?;
        let refuse = |at, problem| Err(ClaimError::invalid(at, problem));
        let Limits { subs, payload, data } = self.limits.clone().unwrap_or_default();
        if [subs, payload].into_iter().flatten().any(|limit| limit < 1 && limit != -1) {
            refuse("limits", "subs and payload must be at least 1, or -1 for unlimited")
        } else if data.is_some_and(|limit| limit != -1) {
            refuse("limits.data", "no server enforces this limit; leave it out, or write -1")
        } else if self.grants.as_ref().is_some_and(|grants| grants.len() > MAX_GRANTS) {
            refuse("grants", "there may be 256")
        } else if self.shared_inbox && self.grants.is_none() {
            refuse("shared_inbox", "is for use with grants; without any, allow _INBOX.> in permissions")
        } else if self.connection_types.as_ref().is_some_and(Vec::is_empty) {
            refuse("connection_types", "servers read an empty list as no restriction")
        } else if self.source_networks.as_ref().is_some_and(Vec::is_empty) {
            refuse("source_networks", "servers read an empty list as no restriction")
        } else {
            Ok(())
        }
    }

    /// What a role's scoped signing key holds.
    pub fn template(&self) -> Result<Value, ClaimError> {
        self.fields(&Inbox::of_each_user())
    }

    /// The privileges of a role that is known only by its template. Its grants come back as their subjects.
    pub(super) fn of_template(template: &Value) -> Option<Self> {
        let permissions = permissions_in(template);
        let limit = |name| serde_json::from_value(template[name].clone()).ok().filter(|limit| *limit != -1);
        let limits = Limits { subs: limit("subs"), payload: limit("payload"), data: None };
        Some(Self {
            permissions: if entries(&permissions).next().is_some() { permissions } else { Value::Null },
            limits: Some(limits).filter(|limits| *limits != Limits::default()),
            bearer: template["bearer_token"] == true,
            connection_types: serde_json::from_value(template["allowed_connection_types"].clone()).ok()?,
            source_networks: serde_json::from_value(template["src"].clone()).ok()?,
            ..Self::default()
        })
    }

    /// The fields of a user JWT or a template.
    pub(super) fn fields(&self, inbox: &Inbox) -> Result<Value, ClaimError> {
        let mut fields = if self.permissions.is_object() { self.permissions.clone() } else { json!({}) };
        if let Some(grants) = &self.grants {
            let replies = if self.shared_inbox { "_INBOX".into() } else { inbox.prefix() };
            add_grants(&mut fields, grants, format!("{replies}.>"))?;
        }
        close_gaps(&mut fields);
        let Limits { subs, payload, .. } = self.limits.clone().unwrap_or_default();
        (fields["subs"], fields["data"], fields["payload"]) =
            (subs.unwrap_or(-1).into(), (-1).into(), payload.unwrap_or(-1).into());
        let networks = self.networks()?.iter().map(IpNet::to_string).collect();
        let optional = [
            ("bearer_token", self.bearer.into()),
            ("allowed_connection_types", json!(self.connection_types)),
            ("src", networks),
        ];
        for (name, value) in optional.into_iter().filter(|(_, value)| !is_blank(value)) {
            fields[name] = value;
        }
        Ok(fields)
    }

    /// `pub`, `sub` and `resp` as servers get them. Without an inbox they are a role's.
    pub fn effective_permissions(&self, inbox: Option<&Inbox>) -> Result<Value, ClaimError> {
        inbox.map_or_else(|| self.template(), |inbox| self.fields(inbox)).map(|fields| permissions_in(&fields))
    }

    /// The prefix that a client has to set for its replies, if it has to set one.
    pub fn inbox_prefix(&self, inbox: &Inbox) -> Option<String> {
        let of_each_user = Inbox::of_each_user().prefix() + ".>";
        let is_named = list(&self.permissions["sub"]["allow"]).contains(&of_each_user.into());
        (is_named || (self.grants.is_some() && !self.shared_inbox)).then(|| inbox.prefix())
    }

    pub fn is_unrestricted(&self) -> bool {
        self.grants.is_none() && Rights::of(&self.permissions).is_unrestricted()
    }

    /// What could not be enforced for a client that comes through the callout, if anything.
    pub fn callout_problem(&self) -> Option<&'static str> {
        use ConnectionType::*;
        let mut limits = self.limits.iter().flat_map(|limits| [limits.subs, limits.payload]).flatten();
        let is_one_of_two = |&[one, other]: &[ConnectionType; 2]| self.allows_any(&[one]) != self.allows_any(&[other]);
        if limits.any(|limit| limit != -1) {
            Some("limits: servers put none on a client that comes through the callout; use the account's")
        } else if [[Mqtt, MqttWs], [Leafnode, LeafnodeWs]].iter().any(is_one_of_two) {
            Some(
                "connection_types: servers do not tell the callout whether MQTT or a leaf node comes over WebSocket; list both ways",
            )
        } else {
            None
        }
    }

    pub fn limits_payload_of_leaf_nodes(&self) -> bool {
        self.limits.as_ref().is_some_and(|limits| limits.payload > Some(0))
            && self.allows_any(&[ConnectionType::Leafnode, ConnectionType::LeafnodeWs])
    }

    pub fn callout_warning(&self) -> Option<String> {
        self.bearer.then(|| "bearer has no effect here, as the client is never given a JWT".into())
    }

    pub fn allows_any(&self, types: &[ConnectionType]) -> bool {
        self.connection_types.as_ref().is_none_or(|allowed| allowed.iter().any(|one| types.contains(one)))
    }

    pub fn allows_address(&self, address: &str) -> bool {
        self.source_networks.as_ref().is_none_or(|networks| networks.iter().any(|one| is_in_network(address, one)))
    }

    fn networks(&self) -> Result<Vec<IpNet>, ClaimError> {
        let network = |text: &String| {
            parse_network(text).ok_or_else(|| {
                ClaimError::invalid(
                    "source_networks",
                    format!("{} is no address or block like 10.0.0.0/8", quote(text)),
                )
            })
        };
        self.source_networks.iter().flatten().map(network).collect()
    }
}

fn parse_network(text: &str) -> Option<IpNet> {
    text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)).ok()
}

/// An address that cannot be read is in no network.
pub(super) fn is_in_network(address: &str, network: &str) -> bool {
    let address = address.parse::<IpAddr>().ok();
    parse_network(network).zip(address).is_some_and(|(network, address)| network.contains(&address.to_canonical()))
}

fn permissions_in(fields: &Value) -> Value {
    let is_permission = |(name, _): &(&String, &Value)| matches!(name.as_str(), "pub" | "sub" | "resp");
    entries(fields).filter(is_permission).map(|(name, value)| (name.clone(), value.clone())).collect()
}

fn add_grants(fields: &mut Value, grants: &[Grant], replies: String) -> Result<(), ClaimError> {
    let mut served = Vec::new();
    for (index, grant) in grants.iter().enumerate() {
        let subjects = grant.subjects().map_err(|problem| ClaimError::invalid(&format!("grants[{index}]"), problem))?;
        subjects.publish.into_iter().for_each(|subject| add(&mut fields["pub"]["allow"], subject));
        served.extend(subjects.served);
    }
    served.iter().cloned().chain([replies]).for_each(|subject| add(&mut fields["sub"]["allow"], subject));

    // A permission's last `*` also matches a subscription that has `>` in its place.
    for below in served.iter().filter(|subject| subject.ends_with(".*")).map(|subject| format!("{subject}.>")) {
        let allowed: Vec<&str> = list(&fields["sub"]["allow"]).iter().map(string).collect();
        if allowed.iter().any(|subject| subject::covers(subject, &below)) {
            continue;
        }
        if let Some(other) = allowed.iter().find(|subject| subject::intersect(subject, &below)) {
            let problem = format!(
                "servers cannot allow {} and deny the rest of {}; serve all of it",
                quote(other),
                quote(&below)
            );
            return Err(ClaimError::invalid("grants", problem));
        }
        add(&mut fields["sub"]["deny"], below);
    }
    // `resp` allows whatever reply subject a request names. A user that can call itself could so publish anywhere.
    let may_call_itself = list(&fields["pub"]["allow"])
        .iter()
        .map(|allowed| placeholders::widest(string(allowed)))
        .any(|allowed| served.iter().any(|served| subject::intersect(&allowed, &placeholders::widest(served))));
    if may_call_itself {
        ["_INBOX", PRIVATE_INBOXES, "_R_"]
            .iter()
            .for_each(|first| add(&mut fields["pub"]["allow"], format!("{first}.>")));
    } else if !served.is_empty() && fields["resp"].is_null() {
        fields["resp"] = json!({"max": 1, "ttl": 0});
    }
    // With `resp` a server allows only what is named. Without it, an empty list allows everything.
    if list(&fields["pub"]["allow"]).is_empty() && fields["resp"].is_null() {
        add(&mut fields["pub"]["deny"], ">".into());
    }
    Ok(())
}

fn add(subjects: &mut Value, subject: String) {
    match subjects {
        Value::Array(subjects) if subjects.iter().any(|known| *known == subject) => {}
        Value::Array(subjects) => subjects.push(subject.into()),
        none => *none = json!([subject]),
    }
}
