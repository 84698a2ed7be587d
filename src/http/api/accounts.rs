//! Pushing and reading accounts.

use axum::{Json, response::Response};
use serde::Serialize;
use utoipa::ToSchema;

use super::{
    call::{Call, JwtBody},
    problem::malformed,
    tagged::Tagged,
};
use crate::{
    accounts::{AccountView, History},
    claims::AccountKey,
    model::{Action, Failure, PushOptions, Receipt, Scope, State},
    store::AccountFilter,
};

/// Push an account JWT
///
/// Scope `push`. The same JWT again is a 200 with the same generation.
#[utoipa::path(
    put, path = "/v1/accounts/{key}", operation_id = "push_account", tag = "accounts",
    request_body(content((String = "application/jwt"), (JwtBody = "application/json"))),
    params(
        ("force" = Option<bool>, Query, description = "Take a JWT that is older than the stored one. Scope `admin`."),
        ("restore" = Option<bool>, Query, description = "Lift a tombstone. Scope `admin`."),
    ),
    responses((status = 200, description = "Every server enforces it.", body = Receipt)),
)]
pub async fn push(call: Call) -> Response {
    call.write(Action::Push, Scope::Push, &["cluster", "force", "restore"], |call, write| async move {
        let options = PushOptions { force: call.flag("force")?, restore: call.flag("restore")? };
        call.api.accounts.pushes.push(&write, call.account()?, &call.jwt().await?, options).await.map(Json)
    })
    .await
}

/// Read an account
///
/// Scope `read`. The ETag is its generation.
#[utoipa::path(
    get, path = "/v1/accounts/{key}", operation_id = "get_account", tag = "accounts",
    responses((status = 200, description = "The account.", body = AccountView)),
)]
pub async fn get(call: Call) -> Result<Tagged<AccountView>, Failure> {
    call.read(&["cluster"])?;
    let account = call.api.accounts.reads.get(&call.caller, call.account()?, call.parameter("cluster")).await?;
    Ok(Tagged(account.managed.etag.clone(), account))
}

/// Read an account's history
///
/// Scope `read`. It has the last 25 generations that edited claims or roles, and the last 25 others, within 64 KiB.
#[utoipa::path(
    get, path = "/v1/accounts/{key}/history", operation_id = "get_history", tag = "accounts",
    responses((status = 200, description = "Its latest generations.", body = History)),
)]
pub async fn history(call: Call) -> Result<Tagged<History>, Failure> {
    call.read(&["cluster"])?;
    let etag = call.account_etag()?;
    Ok(Tagged(Some(etag), call.api.accounts.reads.history(&call.caller, call.account()?, call.parameter("cluster"))?))
}

#[derive(Serialize, ToSchema)]
pub struct AccountPage {
    accounts: Vec<AccountView>,
    /// The `after` of the next page, or null on the last.
    next: Option<String>,
}

/// List accounts
///
/// Scope `read`. In order of key.
#[utoipa::path(
    get, path = "/v1/accounts", operation_id = "list_accounts", tag = "accounts",
    params(
        ("cluster" = Option<String>, Query),
        ("state" = Option<State>, Query),
        ("name" = Option<String>, Query, description = "The exact name."),
        ("external_id" = Option<String>, Query),
        ("owner" = Option<String>, Query, description = "Of the account, or of one of its roles."),
        ("after" = Option<String>, Query, description = "The last page's `next`."),
        ("limit" = Option<u32>, Query, description = "100 by default, 1000 at most. A page of large accounts is shorter."),
    ),
    responses((status = 200, description = "A page.", body = AccountPage)),
)]
pub async fn list(call: Call) -> Result<Json<AccountPage>, Failure> {
    call.read(&["cluster", "state", "name", "external_id", "owner", "after", "limit"])?;
    let state = |name| {
        State::ALL
            .into_iter()
            .find(|state| state.name() == name)
            .ok_or_else(|| malformed("?state must be pending, active, suspended or deleted"))
    };
    // A key alone means "after all of its records", and `~` sorts after every cluster's name.
    let after = call.parameter("after").map(|after| after.split_once('.').unwrap_or((after, "~")));
    after
        .map(|(key, _)| key.parse::<AccountKey>().map_err(|error| malformed(format!("?after: {error}"))))
        .transpose()?;
    let filter = AccountFilter {
        clusters: call.parameter("cluster").map(|name| vec![name.to_owned()]),
        state: call.parameter("state").map(state).transpose()?,
        name: call.parameter("name").map(str::to_owned),
        after: after.map(|(key, cluster)| (key.to_owned(), cluster.to_owned())).unwrap_or_default(),
        limit: call.limit()? as usize,
        owner: call.parameter("owner").map(str::to_owned),
        ..AccountFilter::default()
    };
    let (accounts, more) = call.api.accounts.reads.list(&call.caller, filter, call.parameter("external_id")).await?;
    let next = accounts.last().filter(|_| more).map(|last| format!("{}.{}", last.account, last.cluster));
    Ok(Json(AccountPage { accounts, next }))
}
