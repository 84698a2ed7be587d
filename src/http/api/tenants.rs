//! Creating tenants, and editing their claims.

use axum::{Json, http::StatusCode, response::Response};
use data_encoding::HEXLOWER;
use serde::Deserialize;
use serde_json::Value;
use sha2::{Digest, Sha256};
use utoipa::ToSchema;

use super::{
    call::{Call, parse_json},
    problem::malformed,
    users::NewUser,
};
use crate::{
    accounts::{Created, NewTenant},
    model::{Action, ClaimsEdit, Receipt, Scope},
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
    call.write(Action::Create, Scope::Issue, &["owner"], |call, write| async move {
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
        let created = call.api.accounts.tenants.create(&write, tenant).await?;
        Ok((if created.created { StatusCode::CREATED } else { StatusCode::OK }, Json(created)))
    })
    .await
}

/// Patch an account's claims
///
/// Scope `issue`, or `admin` for `signing_keys`, `authorization` and `revocations`. A JSON merge patch on the source.
/// Exports keep their revocations. A `signing_keys` without claimward's own key withdraws that key.
#[utoipa::path(
    patch, path = "/v1/accounts/{key}", operation_id = "patch_claims", tag = "tenants", request_body = Object,
    responses((status = 200, description = "Every server enforces it.", body = Receipt)),
)]
pub async fn patch(call: Call) -> Response {
    edit(call, Action::Patch, &["cluster", "owner"]).await
}

/// Replace an account's claims
///
/// Scopes as for a patch. The body is like `claims` at creation. The name, the revocations and the JetStream limits
/// stay unless it names them.
#[utoipa::path(
    put, path = "/v1/accounts/{key}/claims", operation_id = "replace_claims", tag = "tenants", request_body = Object,
    params(("reset" = Option<bool>, Query, description = "True also takes away the JetStream limits that the body leaves out. It lifts no revocation, and withdraws no key of claimward's.")),
    responses((status = 200, description = "Every server enforces it.", body = Receipt)),
)]
pub async fn replace_claims(call: Call) -> Response {
    edit(call, Action::ReplaceClaims, &["cluster", "owner", "reset"]).await
}

async fn edit(call: Call, action: Action, parameters: &'static [&str]) -> Response {
    call.write(action, Scope::Issue, parameters, move |call, write| async move {
        let text = call.text().await?;
        if text.trim().is_empty() {
            // Read as `{}`, an empty body would replace the claims with unlimited ones.
            return Err(malformed("the body is empty"));
        }
        let edit = match (action, call.flag("reset")?) {
            (Action::Patch, _) => ClaimsEdit::Patch,
            (_, false) => ClaimsEdit::Replace,
            (_, true) => ClaimsEdit::Reset,
        };
        call.api.accounts.claims.edit_claims(&write, call.account()?, edit(parse_json(text)?)).await.map(Json)
    })
    .await
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Rollback {
    generation: i64,
}

/// Roll an account back
///
/// Scopes as for a patch. The claims and roles of that generation become a new one. Revocations, a suspension, signing
/// keys, shares and deleted roles stay as they are.
#[utoipa::path(
    post, path = "/v1/accounts/{key}/rollback", operation_id = "roll_back", tag = "tenants", request_body = Rollback,
    responses((status = 200, description = "Every server enforces it.", body = Receipt)),
)]
pub async fn roll_back(call: Call) -> Response {
    call.write(Action::Rollback, Scope::Issue, &["cluster"], |call, write| async move {
        let Rollback { generation } = call.json().await?;
        call.api.accounts.claims.roll_back(&write, call.account()?, generation).await.map(Json)
    })
    .await
}
