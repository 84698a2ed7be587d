//! What would become of a login.

use std::net::IpAddr;

use axum::Json;
use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;

use super::{call::Call, problem::malformed};
use crate::{
    claims::{ConnectionType, Presented, User, check_client_subject, text::Secret},
    clock,
    logins::{ClientFacts, Explanation, Inquiry},
    model::{Action, AuditEntry, Failure, Reason, Scope},
};

const MAX_SUBJECTS: usize = 256;

/// It needs `jwt`, `token`, `name` and `password`, or `certificate`.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct ExplainFields {
    // These are JSON of any type, since the parser's error for a wrong one would quote the secret.
    /// A user's JWT, without its seed. A sentinel's may stand beside another credential.
    #[schema(value_type = Option<String>)]
    jwt: Option<Value>,
    /// A login's token, or an OIDC token.
    #[schema(value_type = Option<String>)]
    token: Option<Value>,
    #[schema(value_type = Option<String>)]
    name: Option<Value>,
    #[schema(value_type = Option<String>)]
    password: Option<Value>,
    /// A client certificate as PEM, alone or beside another credential. Servers are taken to trust it.
    certificate: Option<String>,
    /// The client's IP address, for source networks and a rule's `when`.
    #[schema(value_type = Option<String>)]
    address: Option<IpAddr>,
    /// `STANDARD` by default.
    connection_type: Option<ConnectionType>,
    #[serde(default)]
    publish: Vec<String>,
    /// A subject may have a queue group after a space.
    #[serde(default)]
    subscribe: Vec<String>,
}

/// Explain whether a client would be admitted
///
/// Scope `issue`. It changes nothing. Wrong passwords count against the caller's address, as a client's do.
#[utoipa::path(
    post, path = "/v1/explain", operation_id = "explain", tag = "connections", request_body = ExplainFields,
    params(("cluster" = Option<String>, Query, description = "By default that of the JWT's account, or else the default cluster.")),
    responses((status = 200, description = "The verdict, also if the client would be refused.", body = Explanation)),
)]
pub async fn explain(call: Call) -> Result<Json<Explanation>, Failure> {
    call.caller.require(Scope::Issue, "explaining a login").and(call.read_with(Scope::Issue, &["cluster"]))?;
    let inquiry = call.json::<ExplainFields>().await?.inquiry(call.peer.to_string())?;
    let user = inquiry.jwt.as_ref().and_then(|jwt| User::read(jwt).ok());
    let bound = user.map(|user| call.api.store.clusters_of(user.account)).transpose()?.unwrap_or_default();
    let of_account = bound.iter().find(|cluster| call.caller.reaches(cluster)).map(String::as_str);
    let cluster = &call.api.clusters.get(call.parameter("cluster").or(of_account))?.cluster;
    call.caller.require_cluster(&cluster.name)?;

    let _permit = call.api.search_permit()?;
    let explanation = call.api.logins.explainer.explain(cluster, &inquiry).await;
    // A password can be guessed, so each test of one leaves a trace.
    if matches!(inquiry.presented, Presented::Password { .. }) {
        let entry =
            AuditEntry::new(clock::now(), &call.caller.name, Action::Explain).on(&cluster.name, explanation.account);
        let entry = entry.detail(explanation.identity.clone().unwrap_or_default());
        match explanation.reason {
            None => call.api.log.note(entry.outcome("admitted")),
            Some(reason) => call.api.refusals.note(entry.outcome(reason.name())),
        }
    }
    if call.caller.is_tenant() && !explanation.account.is_some_and(|account| call.caller.reaches_account(account)) {
        let (reason, detail) = (Reason::UnknownLogin, "it leads into none of this token's accounts".into());
        let (remedy, cluster) = (Some(reason.remedy()), explanation.cluster);
        return Ok(Json(Explanation { reason: Some(reason), remedy, detail, cluster, ..Explanation::default() }));
    }
    Ok(Json(Explanation { detail: call.caller.redact(&explanation.detail), ..explanation }))
}

impl ExplainFields {
    fn inquiry(self, sender: String) -> Result<Inquiry, Failure> {
        let Self { jwt, token, name, password, certificate, address, connection_type, publish, subscribe } = self;
        let text = |field: &str, value: Option<Value>| match value {
            None => Ok(None),
            Some(Value::String(text)) => Ok(Some(Secret::new(text))),
            Some(_) => Err(malformed(format!("{field} must be a string"))),
        };
        let presented = match (text("token", token)?, text("name", name)?, text("password", password)?) {
            (Some(token), None, None) => Presented::Token(token.trim().to_owned().into()),
            (None, Some(name), Some(password)) => Presented::Password { name: name.to_string(), password },
            (None, None, None) if jwt.is_some() || certificate.is_some() => Presented::Nothing,
            _ => return Err(malformed("give what the client presents: jwt, token, name and password, or certificate")),
        };
        for (field, subjects) in [("publish", &publish), ("subscribe", &subscribe)] {
            if subjects.len() > MAX_SUBJECTS {
                return Err(malformed(format!("{field} may have {MAX_SUBJECTS} subjects")));
            }
            let checked = subjects.iter().try_for_each(|subject| check_client_subject(subject, field == "subscribe"));
            checked.map_err(|problem| malformed(format!("{field}: {problem}")))?;
        }
        let connection_type = connection_type.or(Some(ConnectionType::Standard));
        let client = ClientFacts { address: address.map(|address| address.to_string()), connection_type };
        Ok(Inquiry { jwt: text("jwt", jwt)?, presented, certificate, client, sender, publish, subscribe })
    }
}
