//! What nsc sends to an account server.

use std::sync::Arc;

use axum::{
    Json,
    extract::{Request, State},
    http::header,
    response::{IntoResponse, Response},
};

use super::{Api, call::Call};
use crate::model::{Action, Failure, PushOptions, Receipt, Scope};

/// Push an account JWT, as nsc does
///
/// Scope `push`. To an HTTP URL, `nsc push -R` and `--diff` send nothing: use `claimward accounts delete` and
/// `claimward accounts list`.
#[utoipa::path(
    post, path = "/jwt/v1/accounts/{key}", operation_id = "nsc_push", tag = "account server",
    request_body(content = String, content_type = "application/jwt"),
    responses((status = 200, description = "Every server enforces it.", body = Receipt)),
)]
pub async fn push(call: Call) -> Response {
    call.write(Action::Push, Scope::Push, &["cluster"], |call, write| async move {
        call.api
            .accounts
            .pushes
            .push(&write, call.account()?, &call.jwt().await?, PushOptions::default())
            .await
            .map(Json)
    })
    .await
}

/// Pull an account's served JWT
///
/// Scope `read`, or none with `anonymous_pull`. It is refused if nsc would store it over another account, or take its
/// name for a path. `GET /v1/accounts/{key}` has every account's JWT.
#[utoipa::path(
    get, path = "/jwt/v1/accounts/{key}", operation_id = "nsc_pull", tag = "account server",
    responses((status = 200, description = "The JWT.", body = String, content_type = "application/jwt")),
)]
pub async fn pull(State(api): State<Arc<Api>>, request: Request) -> Result<Response, Failure> {
    let call = Call::pull(request, &api).await?;
    call.read(&["cluster"])?;
    api.accounts.reads.pull(&call.caller, call.account()?, call.parameter("cluster"), &api.names).await.map(jwt)
}

/// Pull the operator JWT
///
/// Scope `read`, or none with `anonymous_pull`.
#[utoipa::path(
    get, path = "/jwt/v1/operator", operation_id = "nsc_pull_operator", tag = "account server",
    params(("cluster" = Option<String>, Query, description = "By default the default cluster.")),
    responses((status = 200, description = "The JWT.", body = String, content_type = "application/jwt")),
)]
pub async fn pull_operator(State(api): State<Arc<Api>>, request: Request) -> Result<Response, Failure> {
    let call = Call::pull(request, &api).await?;
    call.read(&["cluster"])?;
    api.accounts.reads.operator_jwt(&call.caller, call.parameter("cluster")).map(jwt)
}

fn jwt(token: String) -> Response {
    ([(header::CONTENT_TYPE, "application/jwt")], token).into_response()
}
