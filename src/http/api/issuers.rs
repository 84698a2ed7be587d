//! Issuers of OIDC tokens for the auth callout.

use std::path::PathBuf;

use axum::{Json, response::Response};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::{call::Call, fields::AccessFields};
use crate::{
    accounts::RuleRequest,
    claims::{AccountKey, UserAccess},
    model::{Action, AuthRecord, Failure, Issuer, Provider, Receipt, Scope},
};

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct IssuerTerms {
    /// The tokens' `iss`. Without a `jwks_url` the keys are discovered from it.
    issuer: String,
    /// The tokens' `aud` must be or include this. A token without one must have it as `client_id`.
    audience: String,
    jwks_url: Option<String>,
    /// Roots for the provider's certificate. It must be among the configuration's `issuer_files`.
    #[schema(value_type = Option<String>)]
    ca_file: Option<PathBuf>,
    /// A token to send to the provider. The configuration's `issuer_tokens` must pair it with the provider's host.
    #[schema(value_type = Option<String>)]
    bearer_token_file: Option<PathBuf>,
    /// The first match wins.
    rules: Vec<IssuerRule>,
    /// The `match` of each rule whose account was deleted. It denies in its place until a request leaves it out.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schema(value_type = Vec<Object>, required = false)]
    erased_rules: Vec<Map<String, Value>>,
}

#[derive(Serialize, Deserialize, ToSchema)]
struct IssuerRule {
    /// Claims, by name or dotted path, and the value that each must be or, if it is a list, include. The issuer
    /// and the audience alone are not enough.
    #[serde(rename = "match")]
    #[schema(value_type = Object)]
    conditions: Map<String, Value>,
    #[schema(value_type = String)]
    account: AccountKey,
    /// In `permissions`, `grants` and `tags`, `{{claim}}` stands for a claim's value.
    #[serde(flatten)]
    #[schema(value_type = UserAccess)]
    access: AccessFields,
}

/// Create or replace an issuer
///
/// Scope `admin`. A change ends the issuer's connections; the same request again ends none.
#[utoipa::path(
    put, path = "/v1/issuers/{name}", operation_id = "put_issuer", tag = "issuers", request_body = IssuerTerms,
    responses((status = 200, description = "Its rules are in force. A warning says if no usable key could be fetched.", body = Receipt)),
)]
pub async fn put(call: Call) -> Response {
    call.write(Action::PutIssuer, Scope::Admin, &[], |call, write| async move {
        let IssuerTerms { issuer, audience, jwks_url, ca_file, bearer_token_file, rules, erased_rules } =
            call.json().await?;
        let rule = |IssuerRule { conditions, account, access }| {
            Ok(RuleRequest { conditions, account, access: access.access(&["match", "account"])? })
        };
        let rules = rules.into_iter().map(rule).collect::<Result<_, Failure>>()?;
        let provider = Provider { issuer, jwks_url, ca_file, bearer_token_file };
        call.api
            .accounts
            .login_edits
            .put_issuer(&write, call.segment("name"), provider, audience, rules, &erased_rules)
            .await
            .map(Json)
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
}

impl IssuerView {
    fn of(call: &Call, name: String, record: AuthRecord<Issuer>) -> Self {
        let problems = record.policy.iter().flat_map(|issuer| call.api.logins.oidc.problems_of(issuer)).collect();
        let policy = record.policy.map(
            |Issuer { provider: Provider { issuer, jwks_url, ca_file, bearer_token_file }, audience, rules }| {
                let erased_rules =
                    rules.iter().filter(|rule| rule.erased).map(|rule| rule.conditions.clone()).collect();
                let rules = rules.into_iter().filter(|rule| !rule.erased).map(|rule| IssuerRule {
                    conditions: rule.conditions,
                    account: rule.account,
                    access: AccessFields::of(&rule.access),
                });
                IssuerTerms {
                    issuer,
                    audience,
                    jwks_url,
                    ca_file,
                    bearer_token_file,
                    rules: rules.collect(),
                    erased_rules,
                }
            },
        );
        Self { name, state: if policy.is_some() { "active" } else { "deleting" }, policy, problems }
    }
}

/// Read an issuer
///
/// Scope `admin`.
#[utoipa::path(
    get, path = "/v1/issuers/{name}", operation_id = "get_issuer", tag = "issuers",
    responses((status = 200, description = "The issuer.", body = IssuerView)),
)]
pub async fn get(call: Call) -> Result<Json<IssuerView>, Failure> {
    call.caller.require(Scope::Admin, "reading issuers").and(call.read(&[]))?;
    let name = call.segment("name");
    Ok(Json(IssuerView::of(&call, name.to_owned(), call.api.logins.records.get(&call.caller, name)?)))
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
