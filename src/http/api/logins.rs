//! Logins for the auth callout.

use axum::{Json, response::Response};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::{
    body::check_permissions_size,
    call::{Call, malformed},
};
use crate::{
    accounts::LoginRequest,
    claims::{AccountKey, Permissions, UserKey},
    logins::NewCredential,
    model::{Action, Credential, Failure, Gate, Login, Method, Receipt, Scope, parse_duration},
};

/// It needs exactly one of `password`, `password_hash`, `token`, `nkey` and `certificate`.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewLogin {
    #[schema(value_type = String)]
    account: AccountKey,
    /// `pub`, `sub` and `resp`, as in a user JWT.
    #[schema(value_type = Option<Object>)]
    permissions: Option<Value>,
    /// A duration after which a connection ends.
    session: Option<String>,
    // These three are JSON of any type, since the parser's error for a wrong one would quote the secret.
    #[schema(value_type = Option<String>)]
    password: Option<Value>,
    /// Argon2 or bcrypt.
    #[schema(value_type = Option<String>)]
    password_hash: Option<Value>,
    /// True to have a token made. It is returned once.
    #[schema(value_type = Option<bool>)]
    token: Option<Value>,
    #[schema(value_type = Option<String>)]
    nkey: Option<UserKey>,
    /// The leaf's subject, or one of its alternative names.
    certificate: Option<String>,
}

impl NewLogin {
    fn check(self) -> Result<(LoginRequest, Method), Failure> {
        let (credential, method) = match (
            self.password,
            self.password_hash,
            self.token.filter(|token| *token != false),
            self.nkey,
            self.certificate,
        ) {
            (Some(Value::String(password)), None, None, None, None) => {
                (NewCredential::Password(password.into()), Method::Password)
            }
            (None, Some(Value::String(hash)), None, None, None) => {
                (NewCredential::PasswordHash(hash), Method::Password)
            }
            (None, None, Some(Value::Bool(true)), None, None) => (NewCredential::Token, Method::Token),
            (None, None, None, Some(key), None) => (NewCredential::Nkey(key), Method::Nkey),
            (None, None, None, None, Some(name)) => (NewCredential::Certificate(name), Method::Certificate),
            _ => {
                return Err(malformed(
                    "a login needs exactly one of the strings password, password_hash, nkey and certificate, or \"token\": true",
                ));
            }
        };
        let session = self
            .session
            .as_deref()
            .map(parse_duration)
            .transpose()
            .map_err(|problem| malformed(format!("session: {problem}")))?;
        self.permissions.iter().try_for_each(check_permissions_size)?;
        let permissions = self.permissions.map(Permissions::check).transpose()?.unwrap_or_default();
        Ok((LoginRequest { account: self.account, credential, permissions, session }, method))
    }
}

#[derive(Serialize, ToSchema)]
struct LoginAnswer {
    #[serde(flatten)]
    receipt: Receipt,
    name: String,
    method: Method,
    /// A generated token. Only its hash is kept.
    #[serde(skip_serializing_if = "Option::is_none")]
    token: Option<String>,
}

/// Create or replace a login
///
/// Scope `issue`. A change ends the login's connections; the same request again ends none.
#[utoipa::path(
    put, path = "/v1/logins/{name}", operation_id = "put_login", tag = "logins", request_body = NewLogin,
    responses((status = 200, description = "Clients can log in with it, and with no earlier credential.", body = LoginAnswer)),
)]
pub async fn put(call: Call) -> Response {
    call.write(Action::PutLogin, Scope::Issue, &[], |call, write| async move {
        let ((request, method), name) = (call.json::<NewLogin>().await?.check()?, call.segment("name").to_owned());
        let (receipt, token) = call.api.accounts.put_login(&write, &name, request).await?;
        Ok(Json(LoginAnswer { receipt, name, method, token: token.map(|token| token.to_string()) }))
    })
    .await
}

/// Delete a login
///
/// Scope `revoke`. Repeating it within 24 h is a 200.
#[utoipa::path(
    delete, path = "/v1/logins/{name}", operation_id = "delete_login", tag = "logins",
    responses((status = 200, description = "Its connections are gone from every server.", body = Receipt)),
)]
pub async fn delete(call: Call) -> Response {
    call.write(Action::DeleteLogin, Scope::Revoke, &[], |call, write| async move {
        call.api.accounts.delete_login(&write, call.segment("name")).await.map(Json)
    })
    .await
}

#[derive(Default, Serialize, ToSchema)]
#[schema(as = Login)]
pub struct LoginView {
    name: String,
    /// `active`, or `deleting` while a deleted login may have connections. Then the other fields are null.
    state: &'static str,
    #[schema(value_type = Option<String>)]
    account: Option<AccountKey>,
    cluster: Option<String>,
    method: Option<Method>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    nkey: Option<UserKey>,
    #[serde(skip_serializing_if = "Option::is_none")]
    certificate: Option<String>,
    #[schema(value_type = Option<Object>)]
    permissions: Permissions,
    session: Option<String>,
}

impl LoginView {
    fn of((name, gate): (String, Gate<Login>)) -> Self {
        let Some(Login { cluster, account, credential, permissions, session }) = gate.terms else {
            return Self { name, state: "deleting", ..Self::default() };
        };
        let (method, session) = (Some(credential.method()), session.map(|seconds| format!("{seconds}s")));
        let view = Self {
            name,
            state: "active",
            account: Some(account),
            cluster: Some(cluster),
            method,
            permissions,
            session,
            ..Self::default()
        };
        match credential {
            Credential::Nkey(key) => Self { nkey: Some(key), ..view },
            Credential::Certificate(name) => Self { certificate: Some(name), ..view },
            Credential::Password(_) | Credential::Token(_) => view,
        }
    }
}

/// Read a login
///
/// Scope `read`. No secret or hash is shown.
#[utoipa::path(
    get, path = "/v1/logins/{name}", operation_id = "get_login", tag = "logins",
    responses((status = 200, description = "The login.", body = LoginView)),
)]
pub async fn get(call: Call) -> Result<Json<LoginView>, Failure> {
    call.read(&[])?;
    let name = call.segment("name");
    Ok(Json(LoginView::of((name.to_owned(), call.api.logins.get(&call.caller, name)?))))
}

#[derive(Serialize, ToSchema)]
pub struct LoginPage {
    logins: Vec<LoginView>,
    /// The `after` of the next page, or null on the last.
    next: Option<String>,
}

/// List logins
///
/// Scope `read`. In order of name. A page may be short, or empty, and still have a `next`.
#[utoipa::path(
    get, path = "/v1/logins", operation_id = "list_logins", tag = "logins",
    params(
        ("account" = Option<String>, Query),
        ("after" = Option<String>, Query),
        ("limit" = Option<u32>, Query, description = "100 by default, 1000 at most."),
    ),
    responses((status = 200, description = "A page.", body = LoginPage)),
)]
pub async fn list(call: Call) -> Result<Json<LoginPage>, Failure> {
    call.read(&["account", "after", "limit"])?;
    // No name has a space, and a `+` reads as one unless it was escaped.
    let after = call.parameter("after").unwrap_or_default().replace(' ', "+");
    let (logins, next) = call.api.logins.list(&call.caller, call.parsed("account")?, &after, call.limit()?)?;
    Ok(Json(LoginPage { logins: logins.into_iter().map(LoginView::of).collect(), next }))
}
