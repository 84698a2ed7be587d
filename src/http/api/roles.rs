//! An account's roles.

use axum::{Json, response::Response};
use serde::Serialize;
use utoipa::ToSchema;

use super::{call::Call, fields::AccessFields, problem::malformed, tagged::Tagged};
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
    call.write(Action::PutRole, Scope::Issue, &["cluster", "owner"], |call, write| async move {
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
pub async fn get(call: Call) -> Result<Tagged<RoleView>, Failure> {
    call.read(&["cluster"])?;
    let (accounts, name) = (&call.api.accounts, call.segment("role"));
    let role = match call.named_account()? {
        Some((found, account)) => accounts.named_roles.get(&found.cluster.name, account, name)?,
        None => accounts.roles.get(&call.caller, call.account()?, call.parameter("cluster"), name).await?,
    };
    Ok(Tagged(role.managed.etag.clone(), role))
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
        Some((found, account)) => call.api.accounts.named_roles.list_checked(&found.cluster, account).await?,
        None => call.api.accounts.roles.list(&call.caller, call.account()?, call.parameter("cluster")).await?,
    };
    Ok(Json(RoleList { roles }))
}

#[derive(Serialize, ToSchema)]
pub struct RolePage {
    roles: Vec<RoleView>,
    /// The `after` of the next page, or null on the last.
    next: Option<String>,
}

/// List the roles of all accounts
///
/// Scope `read`. A page may be short, or empty, and still have a `next`.
#[utoipa::path(
    get, path = "/v1/roles", operation_id = "list_all_roles", tag = "roles",
    params(("after" = Option<String>, Query), ("limit" = Option<u32>, Query, description = "Of accounts, or in config mode of roles. 100 by default, 1000 at most.")),
    responses((status = 200, description = "A page.", body = RolePage)),
)]
pub async fn list_all(call: Call) -> Result<Json<RolePage>, Failure> {
    // The roles of config mode come last.
    const NAMED: &str = "config:";
    call.read(&["after", "limit"])?;
    let (accounts, after) = (&call.api.accounts, call.parameter("after").unwrap_or_default());
    if let Some(after) = after.strip_prefix(NAMED) {
        let (roles, next) = accounts.named_roles.page(&call.caller, after, call.limit()?)?;
        return Ok(Json(RolePage { roles, next: next.map(|id| format!("{NAMED}{id}")) }));
    }
    let (roles, next) = accounts.roles.page(&call.caller, after, call.limit()?).await?;
    Ok(Json(RolePage { roles, next: next.or(Some(NAMED.into())) }))
}
