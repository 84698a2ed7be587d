//! API tokens that are made through the API.

use std::collections::BTreeSet;

use axum::{Json, response::Response};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{call::Call, expiry::expiry, tagged::Tagged};
use crate::{
    accounts::TokenRequest,
    claims::AccountRef,
    clock,
    model::{Action, ApiToken, AuthRecord, Failure, Receipt, Scope, rfc3339},
};

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct TokenFields {
    scopes: Vec<Scope>,
    /// Limits it to the users, roles, logins, revocations and connections of these. Keys, or in config mode names.
    #[schema(value_type = Option<Vec<String>>)]
    accounts: Option<BTreeSet<AccountRef>>,
    /// Needed only if several clusters are in config mode.
    cluster: Option<String>,
    /// A duration. Without one the token lasts until it is deleted.
    expires_in: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct TokenAnswer {
    #[serde(flatten)]
    receipt: Receipt,
    name: String,
    /// Only its hash is kept.
    token: String,
    expires_at: Option<String>,
}

/// Create or replace a token
///
/// Scope `admin`. Each request makes a new one, and the earlier token of that name stops working.
#[utoipa::path(
    put, path = "/v1/tokens/{name}", operation_id = "put_token", tag = "tokens", request_body = TokenFields,
    responses((status = 200, description = "Every replica takes it, and no earlier one of its name.", body = TokenAnswer)),
)]
pub async fn put(call: Call) -> Response {
    call.write(Action::PutToken, Scope::Admin, &[], |call, write| async move {
        let TokenFields { scopes, accounts, cluster, expires_in } = call.json().await?;
        let (name, expires_at) = (call.segment("name").to_owned(), expiry(expires_in, None)?);
        let (request, config) = (TokenRequest { scopes, accounts, cluster, expires_at }, call.api.reconciler.config());
        let token = call.api.accounts.tokens.put(&write, &name, request, &config.tokens).await?.to_string();
        Ok(Json(TokenAnswer { receipt: in_force(), name, token, expires_at: expires_at.and_then(rfc3339) }))
    })
    .await
}

/// Delete a token
///
/// Scope `admin`. Repeating it within 24 h is a 200.
#[utoipa::path(
    delete, path = "/v1/tokens/{name}", operation_id = "delete_token", tag = "tokens",
    responses((status = 200, description = "No replica takes it any more.", body = Receipt)),
)]
pub async fn delete(call: Call) -> Response {
    call.write(Action::DeleteToken, Scope::Admin, &[], |call, write| async move {
        call.api.accounts.tokens.delete(&write, call.segment("name")).await.map(|()| Json(in_force()))
    })
    .await
}

/// No server has a part in it.
fn in_force() -> Receipt {
    Receipt { stored: true, delivered: true, ..Receipt::default() }
}

#[derive(Serialize, ToSchema)]
#[schema(as = Token)]
pub struct TokenView {
    name: String,
    /// `active` or `expired`.
    state: &'static str,
    scopes: Vec<Scope>,
    /// Null is every account.
    #[schema(value_type = Option<Vec<String>>)]
    accounts: Option<BTreeSet<AccountRef>>,
    /// Null is every cluster.
    clusters: Option<Vec<String>>,
    created_at: Option<String>,
    created_by: String,
    expires_at: Option<String>,
    /// To the minute.
    last_used_at: Option<String>,
    etag: Option<String>,
}

impl TokenView {
    fn of(call: &Call, name: String, record: AuthRecord<ApiToken>) -> Result<Option<Self>, Failure> {
        let (etag, last_used_at) =
            (record.etag(), call.api.accounts.tokens.last_use(&name, &record)?.and_then(rfc3339));
        Ok(record.policy.map(|ApiToken { scopes, clusters, accounts, expires_at, created_by, .. }| Self {
            name,
            state: if expires_at.is_some_and(|time| time <= clock::now()) { "expired" } else { "active" },
            scopes,
            accounts,
            clusters,
            created_at: rfc3339(record.changed_at),
            created_by,
            expires_at: expires_at.and_then(rfc3339),
            last_used_at,
            etag,
        }))
    }
}

/// Read a token
///
/// Scope `admin`. Neither it nor its hash is shown.
#[utoipa::path(
    get, path = "/v1/tokens/{name}", operation_id = "get_token", tag = "tokens",
    responses((status = 200, description = "What it may do.", body = TokenView)),
)]
pub async fn get(call: Call) -> Result<Tagged<Option<TokenView>>, Failure> {
    call.caller.require(Scope::Admin, "reading tokens").and(call.read(&[]))?;
    let name = call.segment("name");
    let record = call.api.logins.records.get(&call.caller, name)?;
    Ok(Tagged(record.etag(), TokenView::of(&call, name.to_owned(), record)?))
}

#[derive(Serialize, ToSchema)]
pub struct TokenPage {
    tokens: Vec<TokenView>,
    /// The `after` of the next page, or null on the last.
    next: Option<String>,
}

/// List tokens
///
/// Scope `admin`. In order of name. Those of the configuration are not among them.
#[utoipa::path(
    get, path = "/v1/tokens", operation_id = "list_tokens", tag = "tokens",
    params(("after" = Option<String>, Query), ("limit" = Option<u32>, Query, description = "100 by default, 1000 at most.")),
    responses((status = 200, description = "A page.", body = TokenPage)),
)]
pub async fn list(call: Call) -> Result<Json<TokenPage>, Failure> {
    call.caller.require(Scope::Admin, "reading tokens").and(call.read(&["after", "limit"]))?;
    let (page, next) = call.api.logins.records.list(&call.caller, None, &call.after_name(), call.limit()?)?;
    let tokens = page.into_iter().filter_map(|(name, record)| TokenView::of(&call, name, record).transpose());
    Ok(Json(TokenPage { tokens: tokens.collect::<Result<_, _>>()?, next }))
}
