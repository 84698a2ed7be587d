//! Revoking, suspending and deleting.

use axum::{Json, response::Response};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::{
    call::{Call, JwtBody},
    problem::malformed,
    tagged::Tagged,
};
use crate::{
    accounts::RevocationView,
    claims::Target,
    model::{Action, Failure, Receipt, Scope, parse_time},
};

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewRevocation {
    /// A user key, or `*`.
    #[schema(value_type = String)]
    user: Target,
    /// RFC 3339 or Unix seconds: only JWTs issued until then. By default all of a key's, and for `*` those until now.
    before: Option<Value>,
}

/// Revoke a user, or all
///
/// Scope `revoke`. No later push lifts it.
#[utoipa::path(
    post, path = "/v1/accounts/{key}/revocations", operation_id = "revoke", tag = "revocations", request_body = NewRevocation,
    responses((status = 200, description = "Every server enforces it.", body = Receipt)),
)]
pub async fn revoke(call: Call) -> Response {
    call.write(Action::Revoke, Scope::Revoke, &["cluster"], |call, write| async move {
        let NewRevocation { user, before } = call.json().await?;
        let before =
            before.map(|time| parse_time(&time.as_str().map_or_else(|| time.to_string(), str::to_owned))).transpose();
        let before = before.map_err(|problem| malformed(format!("before: {problem}")))?;
        call.api.accounts.revocations.revoke(&write, call.account()?, user, before).await.map(Json)
    })
    .await
}

/// Revoke the user of a leaked JWT
///
/// Scope `revoke`. The JWT names its account.
#[utoipa::path(
    post, path = "/v1/revocations", operation_id = "revoke_jwt", tag = "revocations", request_body = JwtBody,
    responses((status = 200, description = "Every server enforces it.", body = Receipt)),
)]
pub async fn revoke_jwt(call: Call) -> Response {
    call.write(Action::Revoke, Scope::Revoke, &["cluster"], |call, write| async move {
        call.api.accounts.revocations.revoke_jwt(&write, &call.jwt().await?).await.map(Json)
    })
    .await
}

#[derive(Serialize, ToSchema)]
pub struct RevocationList {
    revocations: Vec<RevocationView>,
}

/// List an account's revocations
///
/// Scope `read`. A suspension is not among them.
#[utoipa::path(
    get, path = "/v1/accounts/{key}/revocations", operation_id = "list_revocations", tag = "revocations",
    responses((status = 200, description = "All of them.", body = RevocationList)),
)]
pub async fn list(call: Call) -> Result<Tagged<RevocationList>, Failure> {
    call.read(&["cluster"])?;
    Ok(Tagged(
        Some(call.account_etag()?),
        RevocationList {
            revocations: call.api.accounts.reads.revocations(
                &call.caller,
                call.account()?,
                call.parameter("cluster"),
            )?,
        },
    ))
}

/// Lift a revocation
///
/// Scope `admin`.
#[utoipa::path(
    delete, path = "/v1/accounts/{key}/revocations/{user}", operation_id = "lift_revocation", tag = "revocations",
    responses((status = 200, description = "Every server enforces it.", body = Receipt)),
)]
pub async fn lift(call: Call) -> Response {
    call.write(Action::Lift, Scope::Admin, &["cluster"], |call, write| async move {
        let user = call.segment("user").parse().map_err(|error| malformed(format!("the path: {error}")))?;
        call.api.accounts.revocations.lift(&write, call.account()?, user).await.map(Json)
    })
    .await
}

/// Suspend an account
///
/// Scope `revoke`. Its connections are dropped, new ones are refused, and its streams stay.
#[utoipa::path(
    post, path = "/v1/accounts/{key}/suspend", operation_id = "suspend", tag = "revocations",
    responses((status = 200, description = "Every server enforces it.", body = Receipt)),
)]
pub async fn suspend(call: Call) -> Response {
    call.write(Action::Suspend, Scope::Revoke, &["cluster"], |call, write| async move {
        call.api.accounts.lock_outs.suspend(&write, call.account()?).await.map(Json)
    })
    .await
}

/// Resume a suspended account
///
/// Scope `admin`. Revocations stay.
#[utoipa::path(
    post, path = "/v1/accounts/{key}/resume", operation_id = "resume", tag = "revocations",
    responses((status = 200, description = "Every server enforces it.", body = Receipt)),
)]
pub async fn resume(call: Call) -> Response {
    call.write(Action::Resume, Scope::Admin, &["cluster"], |call, write| async move {
        call.api.accounts.lock_outs.resume(&write, call.account()?).await.map(Json)
    })
    .await
}

/// Delete an account
///
/// Scope `revoke`. It is locked out, its seeds are erased, and a tombstone stays. Repeating it is a 200.
#[utoipa::path(
    delete, path = "/v1/accounts/{key}", operation_id = "delete_account", tag = "revocations",
    params(("purge" = Option<bool>, Query, description = "Also remove its streams. Scope `purge`, which is enough once the account is deleted.")),
    responses((status = 200, description = "Every server enforces it.", body = Receipt)),
)]
pub async fn delete(call: Call) -> Response {
    let purge = call.flag("purge");
    let (action, scope) =
        if matches!(purge, Ok(true)) { (Action::Purge, Scope::Purge) } else { (Action::Delete, Scope::Revoke) };
    call.write(action, scope, &["cluster", "purge"], |call, write| async move {
        call.api.accounts.lock_outs.delete(&write, call.account()?, purge?).await.map(Json)
    })
    .await
}
