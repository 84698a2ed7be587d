//! Issuing and reading an account's users.

use std::time::Duration;

use axum::{Json, http::StatusCode, response::Response};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{call::Call, fields::AccessFields, problem::malformed, tagged::Tagged};
use crate::{
    accounts::{UserAnswer, UserDetails, UserRequest, UserView},
    claims::{UserAccess, UserKey},
    model::{Action, Failure, Scope, etag_of, parse_duration},
};

/// Without a role, permissions or grants the user may do everything in its account.
#[derive(Deserialize, ToSchema)]
pub struct NewUser {
    name: Option<String>,
    /// Such as `24h` or `30d`.
    expires_in: Option<String>,
    /// The caller's own user key. The answer then has no `creds`.
    #[schema(value_type = Option<String>)]
    public_key: Option<UserKey>,
    #[serde(flatten)]
    #[schema(value_type = UserAccess)]
    access: AccessFields,
}

impl NewUser {
    pub fn check(self) -> Result<UserRequest, Failure> {
        Ok(UserRequest {
            name: self.name.unwrap_or_default(),
            access: self.access.access(&["name", "expires_in", "public_key"])?,
            expires_in: lifetime(self.expires_in)?,
            public_key: self.public_key,
        })
    }
}

fn lifetime(expires_in: Option<String>) -> Result<Option<Duration>, Failure> {
    expires_in.as_deref().map(parse_duration).transpose().map_err(|problem| malformed(format!("expires_in: {problem}")))
}

fn user_in_path(call: &Call) -> Result<UserKey, Failure> {
    call.segment("user").parse().map_err(|error| malformed(format!("the path: {error}")))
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
            call.api.accounts.users.issue_user(&write, call.account()?, call.json::<NewUser>().await?.check()?).await?;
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
    let (users, more) = call.api.accounts.reads.users(
        &call.caller,
        call.account()?,
        call.parameter("cluster"),
        call.parsed("after")?,
        call.limit()?,
    )?;
    Ok(Json(UserPage { next: users.last().filter(|_| more).map(|last| last.key.to_string()), users }))
}

/// Read a user
///
/// Scope `read`. Its JWT is not kept.
#[utoipa::path(
    get, path = "/v1/accounts/{key}/users/{user}", operation_id = "get_user", tag = "tenants",
    responses((status = 200, description = "The user, and what it was given.", body = UserDetails)),
)]
pub async fn get_user(call: Call) -> Result<Tagged<UserDetails>, Failure> {
    call.read(&["cluster"])?;
    details(&call).map(|user| Tagged(Some(etag_of(&user)), user))
}

fn details(call: &Call) -> Result<UserDetails, Failure> {
    call.api.accounts.reads.user(&call.caller, call.account()?, call.parameter("cluster"), user_in_path(call)?)
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Reissue {
    /// Without it the user expires when it did.
    expires_in: Option<String>,
}

/// Reissue a user
///
/// Scope `issue`. A new JWT for the same key, by the present signing key. Earlier ones stay valid. A revoked user is
/// refused.
#[utoipa::path(
    post, path = "/v1/accounts/{key}/users/{user}/reissue", operation_id = "reissue_user", tag = "tenants",
    request_body = Reissue,
    responses((status = 200, description = "The servers admit this JWT.", body = UserAnswer)),
)]
pub async fn reissue_user(call: Call) -> Response {
    call.write(Action::ReissueUser, Scope::Issue, &["cluster"], |call, write| async move {
        let expires_in = lifetime(call.json::<Reissue>().await?.expires_in)?;
        if !write.precondition.is_none() {
            write.precondition.check(Some(&etag_of(&details(&call)?)))?;
        }
        call.api.accounts.users.reissue_user(&write, call.account()?, user_in_path(&call)?, expires_in).await.map(Json)
    })
    .await
}
