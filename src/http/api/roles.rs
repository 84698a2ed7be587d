//! An account's roles.

use axum::{Json, response::Response};
use serde::Serialize;
use utoipa::ToSchema;

use super::{call::Call, fields::AccessFields, problem::malformed};
use crate::{
    accounts::RoleView,
    claims::Privileges,
    model::{Action, Failure, Receipt, Scope},
};

/// Create or replace a role
///
/// Scope `issue`. Its subjects may have `{{name()}}` and `{{tag(KEY)}}`. A change closes its users' connections, and
/// they come back under the new role; the same request again closes none.
#[utoipa::path(
    put, path = "/v1/accounts/{key}/roles/{role}", operation_id = "put_role", tag = "roles", request_body = Privileges,
    responses((status = 200, description = "Every server enforces it, for existing credentials too.", body = Receipt)),
)]
pub async fn put(call: Call) -> Response {
    call.write(Action::PutRole, Scope::Issue, &["cluster"], |call, write| async move {
        if call.text().await?.trim().is_empty() {
            // Read as `{}`, an empty body would let the role's users do everything.
            return Err(malformed("the body is empty"));
        }
        let role = call.json::<AccessFields>().await?.privileges()?;
        let (accounts, name) = (&call.api.accounts, call.segment("role"));
        Ok(Json(match call.named_account()? {
            Some((found, account)) => {
                accounts.named_roles.put(&write, &found.cluster.name, account, name, role).await?
            }
            None => accounts.roles.put(&write, call.account()?, name, role).await?,
        }))
    })
    .await
}

/// Delete a role
///
/// Scope `revoke`. It is refused while the role has live users, logins or rules.
#[utoipa::path(
    delete, path = "/v1/accounts/{key}/roles/{role}", operation_id = "delete_role", tag = "roles",
    params(("force" = Option<bool>, Query, description = "True shuts those out.")),
    responses((status = 200, description = "No server admits its users.", body = Receipt)),
)]
pub async fn delete(call: Call) -> Response {
    call.write(Action::DeleteRole, Scope::Revoke, &["cluster", "force"], |call, write| async move {
        let (accounts, name, force) = (&call.api.accounts, call.segment("role"), call.flag("force")?);
        Ok(Json(match call.named_account()? {
            Some((found, account)) => accounts.named_roles.delete(&write, &found, account, name, force).await?,
            None => accounts.roles.delete(&write, call.account()?, name, force).await?,
        }))
    })
    .await
}

/// Read a role
///
/// Scope `read`.
#[utoipa::path(
    get, path = "/v1/accounts/{key}/roles/{role}", operation_id = "get_role", tag = "roles",
    responses((status = 200, description = "The role.", body = RoleView)),
)]
pub async fn get(call: Call) -> Result<Json<RoleView>, Failure> {
    call.read(&["cluster"])?;
    let (accounts, name) = (&call.api.accounts, call.segment("role"));
    Ok(Json(match call.named_account()? {
        Some((found, account)) => accounts.named_roles.get(&found.cluster.name, account, name)?,
        None => accounts.roles.get(&call.caller, call.account()?, call.parameter("cluster"), name)?,
    }))
}

#[derive(Serialize, ToSchema)]
pub struct RoleList {
    roles: Vec<RoleView>,
}

/// List an account's roles
///
/// Scope `read`. In order of name.
#[utoipa::path(
    get, path = "/v1/accounts/{key}/roles", operation_id = "list_roles", tag = "roles",
    responses((status = 200, description = "All of them.", body = RoleList)),
)]
pub async fn list(call: Call) -> Result<Json<RoleList>, Failure> {
    call.read(&["cluster"])?;
    let roles = match call.named_account()? {
        Some((found, account)) => call.api.accounts.named_roles.list(&found.cluster.name, account)?,
        None => call.api.accounts.roles.list(&call.caller, call.account()?, call.parameter("cluster"))?,
    };
    Ok(Json(RoleList { roles }))
}
