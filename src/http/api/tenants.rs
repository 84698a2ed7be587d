//! Creating tenants, editing their claims, and issuing their users.

use axum::{Json, http::StatusCode, response::Response};
use data_encoding::HEXLOWER;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};
use utoipa::ToSchema;

use super::call::{Call, malformed, parse_json};
use crate::{
    accounts::{ClaimsEdit, Created, NewTenant, UserAnswer, UserRequest, UserView},
    claims::{Permissions, UserKey},
    model::{Action, Failure, Receipt, Scope, parse_duration},
};

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewAccount {
    name: String,
    cluster: Option<String>,
    /// The caller's own name for the tenant. If it is known, the answer is a 200 with that account and no credentials.
    external_id: Option<String>,
    /// A JSON merge patch on an account without limits and without JetStream.
    #[schema(value_type = Option<Object>)]
    claims: Option<Value>,
    user: Option<NewUser>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewUser {
    name: Option<String>,
    /// `pub`, `sub` and `resp`, as in a user JWT. Without them the user may do everything in its account.
    #[schema(value_type = Option<Object>)]
    permissions: Option<Value>,
    /// Such as `24h` or `30d`.
    expires_in: Option<String>,
    /// The caller's own user key. The answer then has no `creds`.
    #[schema(value_type = Option<String>)]
    public_key: Option<UserKey>,
}

impl NewUser {
    fn check(self) -> Result<UserRequest, Failure> {
        let expires_in = self.expires_in.as_deref().map(parse_duration).transpose();
        Ok(UserRequest {
            name: self.name.unwrap_or_default(),
            permissions: self.permissions.map(Permissions::check).transpose()?.unwrap_or_default(),
            expires_in: expires_in.map_err(|problem| malformed(format!("expires_in: {problem}")))?,
            public_key: self.public_key,
        })
    }
}

/// Create a tenant
///
/// Scope `issue`. Credentials come only after delivery; a 503 leaves nothing usable, and frees the idempotency key.
#[utoipa::path(
    post, path = "/v1/accounts", operation_id = "create_account", tag = "tenants", request_body = NewAccount,
    params(("Idempotency-Key" = Option<String>, Header, description = "For 24 h the same token gets the same answer.")),
    responses(
        (status = 201, description = "Every server admits its users.", body = Created),
        (status = 200, description = "The external id already has this account.", body = Created),
    ),
)]
pub async fn create(call: Call) -> Response {
    call.write(Action::Create, Scope::Issue, &[], |call, write| async move {
        let text = call.text().await?;
        let NewAccount { name, cluster, external_id, claims, user } = parse_json(text)?;
        // Neither spacing nor the order of fields makes it another request.
        let mut request: Value = parse_json(text)?;
        request.sort_all_objects();
        let idempotency = call
            .header("Idempotency-Key")?
            .map(|key| (key.to_owned(), HEXLOWER.encode(&Sha256::digest(request.to_string()))));
        let tenant =
            NewTenant { name, cluster, external_id, claims, user: user.map(NewUser::check).transpose()?, idempotency };
        let created = call.api.accounts.create(&write, tenant).await?;
        Ok((if created.created { StatusCode::CREATED } else { StatusCode::OK }, Json(created)))
    })
    .await
}

/// Patch an account's claims
///
/// Scope `issue`, or `admin` for `signing_keys`, `authorization` and `revocations`. A JSON merge patch on the source.
#[utoipa::path(
    patch, path = "/v1/accounts/{key}", operation_id = "patch_claims", tag = "tenants", request_body = Object,
    params(("If-Match" = Option<String>, Header, description = "The account's ETag.")),
    responses((status = 200, description = "Every server enforces it.", body = Receipt)),
)]
pub async fn patch(call: Call) -> Response {
    edit(call, Action::Patch, ClaimsEdit::Patch).await
}

/// Replace an account's claims
///
/// Scopes as for a patch. The body is like `claims` at creation; the name stays unless it gives one.
#[utoipa::path(
    put, path = "/v1/accounts/{key}/claims", operation_id = "replace_claims", tag = "tenants", request_body = Object,
    params(("If-Match" = Option<String>, Header, description = "The account's ETag.")),
    responses((status = 200, description = "Every server enforces it.", body = Receipt)),
)]
pub async fn replace_claims(call: Call) -> Response {
    edit(call, Action::ReplaceClaims, ClaimsEdit::Replace).await
}

async fn edit(call: Call, action: Action, kind: fn(Value) -> ClaimsEdit) -> Response {
    call.write(action, Scope::Issue, &["cluster"], move |call, write| async move {
        // A tag that is not one of ours matches nothing.
        let generations =
            |tags: &str| tags.split(',').filter_map(|tag| tag.trim().trim_matches('"').parse().ok()).collect();
        let expected = call.header("If-Match")?.filter(|tags| tags.trim() != "*").map(generations);
        let text = call.text().await?;
        if text.trim().is_empty() {
            // As `{}` it would replace the claims with unlimited ones.
            return Err(malformed("the body is empty"));
        }
        call.api.accounts.edit_claims(&write, call.account()?, kind(parse_json(text)?), expected).await.map(Json)
    })
    .await
}

/// Issue a user
///
/// Scope `issue`. In a pushed account claimward first delivers a signing key of its own.
#[utoipa::path(
    post, path = "/v1/accounts/{key}/users", operation_id = "issue_user", tag = "tenants", request_body = NewUser,
    responses((status = 201, description = "The servers admit this user.", body = UserAnswer)),
)]
pub async fn issue_user(call: Call) -> Response {
    call.write(Action::IssueUser, Scope::Issue, &["cluster"], |call, write| async move {
        let user =
            call.api.accounts.issue_user(&write, call.account()?, call.json::<NewUser>().await?.check()?).await?;
        Ok((StatusCode::CREATED, Json(user)))
    })
    .await
}

#[derive(Serialize, ToSchema)]
pub struct UserPage {
    users: Vec<UserView>,
    /// The `after` of the next page, or null on the last.
    next: Option<String>,
}

/// List the users that were issued here
///
/// Scope `read`. In order of key.
#[utoipa::path(
    get, path = "/v1/accounts/{key}/users", operation_id = "list_users", tag = "tenants",
    params(("after" = Option<String>, Query), ("limit" = Option<u32>, Query, description = "100 by default, 1000 at most.")),
    responses((status = 200, description = "A page.", body = UserPage)),
)]
pub async fn list_users(call: Call) -> Result<Json<UserPage>, Failure> {
    call.read(&["cluster", "after", "limit"])?;
    let (users, more) = call.api.accounts.users(
        &call.caller,
        call.account()?,
        call.parameter("cluster"),
        call.parsed("after")?,
        call.limit()?,
    )?;
    Ok(Json(UserPage { next: users.last().filter(|_| more).map(|last| last.key.to_string()), users }))
}
