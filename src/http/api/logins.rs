//! Logins for the auth callout.

use std::{num::NonZeroU32, time::Duration};

use axum::{Json, response::Response};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::{call::Call, fields::AccessFields, problem::malformed, tagged::Tagged};
use crate::{
    accounts::{LoginRequest, Managed, SetLogin, Write},
    claims::{AccountRef, UserAccess, UserKey},
    logins::{AccessChange, NewCredential},
    model::{Action, AuthRecord, Credential, Failure, Login, Method, Receipt, Scope, parse_duration, sha256_hex},
};

const ONE_CREDENTIAL: &str =
    "a login needs exactly one of the strings password, password_hash, nkey and certificate, or \"token\": true";

/// A new login needs `account`, and exactly one of `password`, `password_hash`, `token`, `nkey` and `certificate`.
#[derive(Deserialize, ToSchema)]
struct LoginFields {
    /// Its public key or, in config mode, its name in nats.conf.
    #[schema(value_type = Option<String>)]
    account: Option<AccountRef>,
    /// Needed only if several clusters are in config mode.
    cluster: Option<String>,
    /// A duration after which a connection ends.
    #[serde(default, deserialize_with = "present")]
    #[schema(value_type = Option<String>)]
    session: Option<Option<String>>,
    /// How many connections it may have at once, on all servers together.
    #[serde(default, deserialize_with = "present")]
    #[schema(value_type = Option<u32>, minimum = 1)]
    max_connections: Option<Option<NonZeroU32>>,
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
    #[serde(flatten)]
    #[schema(value_type = UserAccess)]
    access: AccessFields,
}

/// Tells a null from a field that is left out.
fn present<'de, T: Deserialize<'de>, D: Deserializer<'de>>(field: D) -> Result<Option<T>, D::Error> {
    T::deserialize(field).map(Some)
}

impl LoginFields {
    fn replacement(self) -> Result<LoginRequest, Failure> {
        let mut request = self.patch(true)?;
        request.account.ok_or_else(|| malformed("a login needs an account"))?;
        request.credential.as_ref().ok_or_else(|| malformed(ONE_CREDENTIAL))?;
        request.access.replaces = true;
        request.max_connections.get_or_insert(None);
        Ok(request)
    }

    fn patch(mut self, may_create: bool) -> Result<LoginRequest, Failure> {
        let (credential, session) = (self.take_credential()?, self.session()?);
        let own = [
            "account",
            "cluster",
            "session",
            "max_connections",
            "password",
            "password_hash",
            "token",
            "nkey",
            "certificate",
        ];
        let access = AccessChange { replaces: false, access: self.access.checked(&own)?, session };
        Ok(LoginRequest {
            account: self.account,
            cluster: self.cluster,
            credential,
            access,
            max_connections: self.max_connections,
            may_create,
        })
    }

    fn take_credential(&mut self) -> Result<Option<NewCredential>, Failure> {
        let token = self.token.take().filter(|token| *token != false);
        Ok(Some(match (self.password.take(), self.password_hash.take(), token, self.nkey, self.certificate.take()) {
            (None, None, None, None, None) => return Ok(None),
            (Some(Value::String(password)), None, None, None, None) => NewCredential::Password(password.into()),
            (None, Some(Value::String(hash)), None, None, None) => NewCredential::PasswordHash(hash),
            (None, None, Some(Value::Bool(true)), None, None) => NewCredential::Token,
            (None, None, None, Some(key), None) => NewCredential::Nkey(key),
            (None, None, None, None, Some(name)) => NewCredential::Certificate(name),
            _ => return Err(malformed(ONE_CREDENTIAL)),
        }))
    }

    fn session(&self) -> Result<Option<Option<Duration>>, Failure> {
        let parsed = self.session.as_ref().map(|session| session.as_deref().map(parse_duration).transpose());
        parsed.transpose().map_err(|problem| malformed(format!("session: {problem}")))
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
    /// With grants, clients have to use this as their inbox prefix.
    #[serde(skip_serializing_if = "Option::is_none")]
    inbox_prefix: Option<String>,
}

/// Create or replace a login
///
/// Scope `issue`. What is left out is removed. A change ends the login's connections; the same request again ends none.
#[utoipa::path(
    put, path = "/v1/logins/{name}", operation_id = "put_login", tag = "logins", request_body = LoginFields,
    responses((status = 200, description = "Clients can log in with it, and with no earlier credential.", body = LoginAnswer)),
)]
pub async fn put(call: Call) -> Response {
    call.write(Action::PutLogin, Scope::Issue, &["owner"], |call, write| async move {
        set(&call, &write, call.json::<LoginFields>().await?.replacement()?).await
    })
    .await
}

/// Change a login
///
/// Scope `issue`. A JSON merge patch: what is left out stays, and null removes a field or a part of `permissions`.
/// A credential takes the place of the present one. A change ends the login's connections.
#[utoipa::path(
    patch, path = "/v1/logins/{name}", operation_id = "patch_login", tag = "logins", request_body = LoginFields,
    params(("create" = Option<bool>, Query, description = "True makes the login if there is none.")),
    responses((status = 200, description = "Clients can log in with it, and on no earlier terms.", body = LoginAnswer)),
)]
pub async fn patch(call: Call) -> Response {
    call.write(Action::PutLogin, Scope::Issue, &["create", "owner"], |call, write| async move {
        set(&call, &write, call.json::<LoginFields>().await?.patch(call.flag("create")?)?).await
    })
    .await
}

async fn set(call: &Call, write: &Write, request: LoginRequest) -> Result<Json<LoginAnswer>, Failure> {
    let name = call.segment("name").to_owned();
    let SetLogin { receipt, method, token, inbox_prefix } =
        call.api.accounts.login_edits.set_login(write, &name, request).await?;
    Ok(Json(LoginAnswer { receipt, name, method, token: token.map(|token| token.to_string()), inbox_prefix }))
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
        call.api.accounts.login_edits.delete_login(&write, call.segment("name")).await.map(Json)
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
    account: Option<AccountRef>,
    cluster: Option<String>,
    method: Option<Method>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    nkey: Option<UserKey>,
    #[serde(skip_serializing_if = "Option::is_none")]
    certificate: Option<String>,
    /// Of the salted hash that is stored. It tells whether that is a given one, and is of no use for guessing.
    #[serde(skip_serializing_if = "Option::is_none")]
    password_hash_sha256: Option<String>,
    #[serde(flatten)]
    managed: Managed,
    #[serde(flatten)]
    access: UserAccess,
    #[serde(skip_serializing_if = "Option::is_none")]
    inbox_prefix: Option<String>,
    session: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<u32>)]
    max_connections: Option<NonZeroU32>,
}

impl LoginView {
    fn of(call: &Call, name: String, record: AuthRecord<Login>) -> Result<Self, Failure> {
        let managed = Managed::of(&record);
        let Some(login) = record.policy else {
            return Ok(Self { name, state: "deleting", managed, ..Self::default() });
        };
        let inbox_prefix = call.api.accounts.reads.inbox_prefix(&login, &name)?;
        let Login { cluster, account, credential, access, session, max_connections } = login;
        let (method, session) = (Some(credential.method()), session.map(|seconds| format!("{seconds}s")));
        let view = Self {
            name,
            state: "active",
            account: Some(account),
            cluster: Some(cluster),
            method,
            managed,
            access,
            inbox_prefix,
            session,
            max_connections,
            ..Self::default()
        };
        Ok(match credential {
            Credential::Nkey(key) => Self { nkey: Some(key), ..view },
            Credential::Certificate(name) => Self { certificate: Some(name), ..view },
            Credential::Password(hash) => Self { password_hash_sha256: Some(sha256_hex(&hash)), ..view },
            Credential::Token(_) => view,
        })
    }
}

/// Read a login
///
/// Scope `read`. No secret or hash is shown.
#[utoipa::path(
    get, path = "/v1/logins/{name}", operation_id = "get_login", tag = "logins",
    responses((status = 200, description = "The login.", body = LoginView)),
)]
pub async fn get(call: Call) -> Result<Tagged<LoginView>, Failure> {
    call.read(&[])?;
    let name = call.segment("name");
    let record = call.api.logins.records.get(&call.caller, name)?;
    Ok(Tagged(record.etag(), LoginView::of(&call, name.to_owned(), record)?))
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
    let (logins, next) =
        call.api.logins.records.list(&call.caller, call.account_filter()?, &call.after_name(), call.limit()?)?;
    let logins =
        logins.into_iter().map(|(name, record)| LoginView::of(&call, name, record)).collect::<Result<_, _>>()?;
    Ok(Json(LoginPage { logins, next }))
}
