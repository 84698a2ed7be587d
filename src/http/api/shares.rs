//! Streams and services that one account shares with another.

use axum::{Json, response::Response};
use serde::Serialize;
use utoipa::ToSchema;

use super::{call::Call, tagged::Tagged};
use crate::{
    accounts::ShareView,
    claims::ShareTerms,
    model::{Action, Failure, Receipt, Scope},
};

/// Create or replace a share
///
/// Scope `issue`. Nobody but `to` can import the subject.
#[utoipa::path(
    put, path = "/v1/shares/{name}", operation_id = "put_share", tag = "shares", request_body = ShareTerms,
    responses((status = 200, description = "Every server has both accounts, and reports the import valid.", body = Receipt)),
)]
pub async fn put(call: Call) -> Response {
    call.write(Action::PutShare, Scope::Issue, &["owner"], |call, write| async move {
        call.api.accounts.shares.put(&write, call.segment("name"), call.json().await?).await.map(Json)
    })
    .await
}

/// Withdraw a share
///
/// Scope `revoke`. Repeating it within 24 h is a 200.
#[utoipa::path(
    delete, path = "/v1/shares/{name}", operation_id = "delete_share", tag = "shares",
    responses((status = 200, description = "Nothing flows on any server.", body = Receipt)),
)]
pub async fn delete(call: Call) -> Response {
    call.write(Action::DeleteShare, Scope::Revoke, &[], |call, write| async move {
        call.api.accounts.shares.delete(&write, call.segment("name")).await.map(Json)
    })
    .await
}

/// Read a share
///
/// Scope `read`.
#[utoipa::path(
    get, path = "/v1/shares/{name}", operation_id = "get_share", tag = "shares",
    responses((status = 200, description = "The share.", body = ShareView)),
)]
pub async fn get(call: Call) -> Result<Tagged<ShareView>, Failure> {
    call.read(&[])?;
    call.api
        .accounts
        .shares
        .get(&call.caller, call.segment("name"))
        .map(|share| Tagged(share.managed.etag.clone(), share))
}

#[derive(Serialize, ToSchema)]
pub struct SharePage {
    shares: Vec<ShareView>,
    /// The `after` of the next page, or null on the last.
    next: Option<String>,
}

/// List shares
///
/// Scope `read`. In order of name. A page may be short, or empty, and still have a `next`.
#[utoipa::path(
    get, path = "/v1/shares", operation_id = "list_shares", tag = "shares",
    params(
        ("account" = Option<String>, Query, description = "Only those from or to this account."),
        ("after" = Option<String>, Query),
        ("limit" = Option<u32>, Query, description = "100 by default, 1000 at most."),
    ),
    responses((status = 200, description = "A page.", body = SharePage)),
)]
pub async fn list(call: Call) -> Result<Json<SharePage>, Failure> {
    call.read(&["account", "after", "limit"])?;
    let (shares, next) =
        call.api.accounts.shares.list(&call.caller, call.parsed("account")?, &call.after_name(), call.limit()?)?;
    Ok(Json(SharePage { shares, next }))
}
