//! An account's signing keys.

use axum::{Json, response::Response};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{call::Call, problem::malformed, tagged::Tagged};
use crate::{
    accounts::{KeyView, Rotated},
    model::{Action, Failure, Scope, check_role_name, parse_grace},
};

#[derive(Serialize, ToSchema)]
pub struct KeyList {
    signing_keys: Vec<KeyView>,
}

/// List an account's signing keys
///
/// Scope `read`. Retired ones are left out.
#[utoipa::path(
    get, path = "/v1/accounts/{key}/signing-keys", operation_id = "list_signing_keys", tag = "tenants",
    responses((status = 200, description = "All of them.", body = KeyList)),
)]
pub async fn list(call: Call) -> Result<Tagged<KeyList>, Failure> {
    call.read(&["cluster"])?;
    let keys = call.api.accounts.signing_keys.list(&call.caller, call.account()?, call.parameter("cluster"));
    Ok(Tagged(Some(call.account_etag()?), KeyList { signing_keys: keys.await? }))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct KeyRotation {
    /// For how long the earlier key's users still work: `24h` by default, `0s` after a leak.
    grace: Option<String>,
    /// Without it, the key of the users that have no role.
    role: Option<String>,
}

/// Rotate a signing key
///
/// Scope `revoke`. A new key signs from now on, and the earlier ones are retired when the grace ends.
#[utoipa::path(
    post, path = "/v1/accounts/{key}/signing-keys/rotate", operation_id = "rotate_signing_key", tag = "tenants",
    request_body = KeyRotation,
    responses((status = 200, description = "Every server has the new key. Without a grace, none has an earlier one of claimward's.", body = Rotated)),
)]
pub async fn rotate(call: Call) -> Response {
    call.write(Action::RotateKey, Scope::Revoke, &["cluster"], |call, write| async move {
        let KeyRotation { grace, role } = call.json().await?;
        let grace =
            parse_grace(grace.as_deref().unwrap_or("24h")).map_err(|problem| malformed(format!("grace: {problem}")))?;
        role.as_deref().map(check_role_name).transpose()?;
        call.api.accounts.signing_keys.rotate(&write, call.account()?, role, grace).await.map(Json)
    })
    .await
}
