//! Issuers of OIDC tokens for the auth callout.

use std::{num::NonZeroU32, path::PathBuf};

use axum::{Json, response::Response};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::{
    call::{Call, parse_json},
    fields::AccessFields,
    problem::malformed,
    tagged::Tagged,
};
use crate::{
    accounts::{IssuerRequest, Managed, RuleRequest},
    claims::{AccountRef, UserAccess},
    model::{Action, AuthRecord, ExternalIdTemplate, Failure, Issuer, Provider, Receipt, Rule, RuleAccount, Scope},
};

#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct IssuerTerms {
    /// The tokens' `iss`. Without a `jwks_url` the keys are discovered from it.
    issuer: String,
    /// The tokens' `aud` must be or include this. A token without one must have it as `client_id`.
    audience: String,
    /// The claim that says who a token is, in `issuer/NAME/SUBJECT`. It is `sub` by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    subject_claim: Option<String>,
    jwks_url: Option<String>,
    /// Roots for the provider's certificate. It must be among the configuration's `issuer_files`.
    #[schema(value_type = Option<String>)]
    ca_file: Option<PathBuf>,
    /// A token to send to the provider. The configuration's `issuer_tokens` must pair it with the provider's host.
    #[schema(value_type = Option<String>)]
    bearer_token_file: Option<PathBuf>,
    /// The first match wins.
    rules: Vec<IssuerRule>,
    /// The `match` of each rule whose account was deleted, with its `when` as `$when`. It denies in its place until a request leaves it out.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schema(value_type = Vec<Object>, required = false)]
    erased_rules: Vec<Map<String, Value>>,
    // What a read shows is sent back to keep its erased rules, so these are passed over.
    #[serde(default, skip_serializing, rename = "etag")]
    #[schema(ignore)]
    _etag: Value,
    #[serde(default, skip_serializing, rename = "owner")]
    #[schema(ignore)]
    _owner: Value,
    #[serde(default, skip_serializing, rename = "enforced")]
    #[schema(ignore)]
    _enforced: Value,
}

#[derive(Serialize, Deserialize, ToSchema)]
struct IssuerRule {
    /// Claims, by name or dotted path, and the value that each must be or, if it is a list, include. A list of values
    /// asks for any of them. A rule has to ask for more than the issuer and the audience.
    #[serde(rename = "match", default)]
    #[schema(value_type = Object, required = false)]
    conditions: Map<String, Value>,
    /// A CEL expression over `claims` and `client`, which has to hold too.
    #[serde(skip_serializing_if = "Option::is_none")]
    when: Option<String>,
    /// Its public key or, in config mode, its name in nats.conf. A rule has this or `account_external_id`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    account: Option<AccountRef>,
    /// The account's `external_id`, in which one `{{claim}}` stands for a claim's value.
    #[serde(skip_serializing_if = "Option::is_none")]
    account_external_id: Option<String>,
    /// Where `account_external_id` or a name is looked for, if not in the default cluster.
    #[serde(skip_serializing_if = "Option::is_none")]
    cluster: Option<String>,
    /// How many connections each identity may have at once in the account, on all servers together.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<u32>, minimum = 1)]
    max_connections: Option<NonZeroU32>,
    /// In `permissions`, `grants` and `tags`, `{{claim}}` stands for a claim's value.
    #[serde(flatten)]
    #[schema(value_type = UserAccess)]
    access: AccessFields,
}

impl IssuerTerms {
    fn of(Issuer { provider, audience, subject_claim, rules }: Issuer) -> Self {
        let Provider { issuer, jwks_url, ca_file, bearer_token_file } = provider;
        let erased_rules = rules.iter().filter(|rule| rule.erased).map(Rule::as_erased).collect();
        let rules = rules.into_iter().filter(|rule| !rule.erased).map(IssuerRule::of).collect();
        Self {
            issuer,
            audience,
            subject_claim,
            jwks_url,
            ca_file,
            bearer_token_file,
            rules,
            erased_rules,
            ..Self::default()
        }
    }

    fn request(self) -> Result<IssuerRequest, Failure> {
        let Self { issuer, audience, subject_claim, jwks_url, ca_file, bearer_token_file, rules, erased_rules, .. } =
            self;
        let rules = rules.into_iter().map(IssuerRule::request).collect::<Result<_, _>>()?;
        let provider = Provider { issuer, jwks_url, ca_file, bearer_token_file };
        Ok(IssuerRequest { provider, audience, subject_claim, rules, erased_rules })
    }
}

/// Checks a body as far as that needs no store. Returns the issuer, and the body as a read would show it.
pub fn read_issuer(body: &Value) -> Result<(Issuer, Value), Failure> {
    let issuer = parse_json::<IssuerTerms>(&body.to_string())?.request()?.draft()?;
    Ok((issuer.clone(), serde_json::json!(IssuerTerms::of(issuer))))
}

impl IssuerRule {
    fn of(Rule { conditions, when, cluster, account, access, max_connections, .. }: Rule) -> Self {
        let (account_external_id, cluster) = match &account {
            RuleAccount::Named(account) => (None, account.key().is_none().then_some(cluster)),
            RuleAccount::ExternalId(template) => (Some(template.as_str().to_owned()), Some(cluster)),
        };
        Self {
            conditions,
            when,
            account: account.named(),
            account_external_id,
            cluster,
            max_connections,
            access: AccessFields::of(&access),
        }
    }

    fn request(self) -> Result<RuleRequest, Failure> {
        let Self { conditions, when, account, account_external_id, cluster, max_connections, access } = self;
        let access =
            access.access(&["match", "when", "account", "account_external_id", "cluster", "max_connections"])?;
        let account = match (account, account_external_id) {
            (Some(key), None) => RuleAccount::Named(key),
            (None, Some(id)) => RuleAccount::ExternalId(ExternalIdTemplate::new(id)?),
            _ => return Err(malformed("a rule needs exactly one of account and account_external_id")),
        };
        Ok(RuleRequest { conditions, when, account, cluster, access, max_connections })
    }
}

/// Create or replace an issuer
///
/// Scope `admin`. A change ends the connections whose outcome it changes.
#[utoipa::path(
    put, path = "/v1/issuers/{name}", operation_id = "put_issuer", tag = "issuers", request_body = IssuerTerms,
    responses((status = 200, description = "Its rules are in force. A warning says if no usable key could be fetched.", body = Receipt)),
)]
pub async fn put(call: Call) -> Response {
    call.write(Action::PutIssuer, Scope::Admin, &["owner"], |call, write| async move {
        let request = call.json::<IssuerTerms>().await?.request()?;
        call.api.accounts.login_edits.put_issuer(&write, call.segment("name"), request).await.map(Json)
    })
    .await
}

/// Delete an issuer
///
/// Scope `admin`. Repeating it within 24 h is a 200.
#[utoipa::path(
    delete, path = "/v1/issuers/{name}", operation_id = "delete_issuer", tag = "issuers",
    responses((status = 200, description = "Its connections are gone from every server.", body = Receipt)),
)]
pub async fn delete(call: Call) -> Response {
    call.write(Action::DeleteIssuer, Scope::Admin, &[], |call, write| async move {
        call.api.accounts.login_edits.delete_issuer(&write, call.segment("name")).await.map(Json)
    })
    .await
}

#[derive(Serialize, ToSchema)]
#[schema(as = Issuer)]
pub struct IssuerView {
    name: String,
    /// `active`, or `deleting` while a deleted issuer may have connections. Then it has no other fields.
    state: &'static str,
    #[serde(flatten)]
    policy: Option<IssuerTerms>,
    /// Why it denies tokens until it or the configuration is corrected.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(required = false)]
    problems: Vec<String>,
    #[serde(flatten)]
    managed: Managed,
}

impl IssuerView {
    fn of(call: &Call, name: String, record: AuthRecord<Issuer>) -> Self {
        let problems = record.policy.iter().flat_map(|issuer| call.api.logins.oidc.problems_of(issuer)).collect();
        let managed = Managed::of(&record);
        let policy = record.policy.map(IssuerTerms::of);
        Self { name, state: if policy.is_some() { "active" } else { "deleting" }, policy, problems, managed }
    }
}

/// Read an issuer
///
/// Scope `admin`.
#[utoipa::path(
    get, path = "/v1/issuers/{name}", operation_id = "get_issuer", tag = "issuers",
    responses((status = 200, description = "The issuer.", body = IssuerView)),
)]
pub async fn get(call: Call) -> Result<Tagged<IssuerView>, Failure> {
    call.caller.require(Scope::Admin, "reading issuers").and(call.read(&[]))?;
    let name = call.segment("name");
    let record = call.api.logins.records.get(&call.caller, name)?;
    Ok(Tagged(record.etag(), IssuerView::of(&call, name.to_owned(), record)))
}

#[derive(Serialize, ToSchema)]
pub struct IssuerPage {
    issuers: Vec<IssuerView>,
    /// The `after` of the next page, or null on the last.
    next: Option<String>,
}

/// List issuers
///
/// Scope `admin`. In order of name.
#[utoipa::path(
    get, path = "/v1/issuers", operation_id = "list_issuers", tag = "issuers",
    params(("after" = Option<String>, Query), ("limit" = Option<u32>, Query, description = "100 by default, 1000 at most.")),
    responses((status = 200, description = "A page.", body = IssuerPage)),
)]
pub async fn list(call: Call) -> Result<Json<IssuerPage>, Failure> {
    call.caller.require(Scope::Admin, "reading issuers").and(call.read(&["after", "limit"]))?;
    let (issuers, next) = call.api.logins.records.list(&call.caller, None, &call.after_name(), call.limit()?)?;
    Ok(Json(IssuerPage {
        issuers: issuers.into_iter().map(|(name, record)| IssuerView::of(&call, name, record)).collect(),
        next,
    }))
}
