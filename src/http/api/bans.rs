//! Bans of one person or one device.

use axum::{Json, response::Response};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{call::Call, expiry::expiry, problem::malformed, tagged::Tagged};
use crate::{
    accounts::{BanRequest, Banned, Managed},
    clock,
    model::{Action, AuthRecord, Ban, BanTarget, Failure, Receipt, Record, Scope, rfc3339},
};

/// It needs `issuer` and `subject`, or else `certificate_sha256`.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct BanFields {
    /// An issuer's name.
    issuer: Option<String>,
    /// As in the identity `issuer/NAME/SUBJECT`.
    subject: Option<String>,
    /// A client certificate's fingerprint, in hex, with or without colons.
    certificate_sha256: Option<String>,
    reason: Option<String>,
    /// A duration. Without one the ban lasts until it is deleted.
    expires_in: Option<String>,
    /// A time, in place of `expires_in`.
    expires_at: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct BanAnswer {
    #[serde(flatten)]
    receipt: Receipt,
    name: String,
    expires_at: Option<String>,
}

/// Create or replace a ban
///
/// Scope `revoke`.
#[utoipa::path(
    put, path = "/v1/bans/{name}", operation_id = "put_ban", tag = "bans", request_body = BanFields,
    responses((status = 200, description = "Its connections are gone from every server, and no replica admits it.", body = BanAnswer)),
)]
pub async fn put(call: Call) -> Response {
    call.write(Action::PutBan, Scope::Revoke, &["owner"], |call, write| async move {
        let BanFields { issuer, subject, certificate_sha256, reason, expires_in, expires_at } = call.json().await?;
        let whom = match (issuer, subject, certificate_sha256) {
            (Some(issuer), Some(subject), None) => Banned::Subject { issuer, subject },
            (None, None, Some(fingerprint)) => Banned::Certificate(fingerprint),
            _ => return Err(malformed("a ban needs issuer and subject, or else certificate_sha256")),
        };
        let expires_at = expiry(expires_in, expires_at)?;
        let name = call.segment("name").to_owned();
        let (ban, receipt) = call.api.accounts.bans.put(&write, &name, BanRequest { whom, reason, expires_at }).await?;
        Ok(Json(BanAnswer { receipt, name, expires_at: ban.expires_at.and_then(rfc3339) }))
    })
    .await
}

/// Lift a ban
///
/// Scope `revoke`. Repeating it within 24 h is a 200.
#[utoipa::path(
    delete, path = "/v1/bans/{name}", operation_id = "delete_ban", tag = "bans",
    responses((status = 200, description = "No replica denies by it any more.", body = Receipt)),
)]
pub async fn delete(call: Call) -> Response {
    call.write(Action::DeleteBan, Scope::Revoke, &[], |call, write| async move {
        call.api.accounts.bans.delete(&write, call.segment("name")).await.map(Json)
    })
    .await
}

#[derive(Default, Serialize, ToSchema)]
#[schema(as = Ban)]
pub struct BanView {
    name: String,
    /// `active`, `closing` while a server may still have its connections, `expired`, or `deleting`.
    state: &'static str,
    issuer: Option<String>,
    subject: Option<String>,
    certificate_sha256: Option<String>,
    reason: Option<String>,
    since: Option<String>,
    expires_at: Option<String>,
    #[serde(flatten)]
    managed: Managed,
}

impl BanView {
    fn of(name: String, record: AuthRecord<Ban>) -> Self {
        let state = match &record.policy {
            None => "deleting",
            Some(ban) if !ban.is_in_force(clock::now()) => "expired",
            Some(_) if record.is_unfinished() => "closing",
            Some(_) => "active",
        };
        let view =
            Self { name, state, since: rfc3339(record.changed_at), managed: Managed::of(&record), ..Self::default() };
        let Some(Ban { target, reason, expires_at, .. }) = record.policy else { return view };
        let view = Self { reason, expires_at: expires_at.and_then(rfc3339), ..view };
        match target {
            BanTarget::Subject { issuer, subject, .. } => Self { issuer: Some(issuer), subject: Some(subject), ..view },
            BanTarget::Certificate(sha256) => Self { certificate_sha256: Some(sha256), ..view },
        }
    }
}

/// Read a ban
///
/// Scope `read` or `revoke`.
#[utoipa::path(
    get, path = "/v1/bans/{name}", operation_id = "get_ban", tag = "bans",
    responses((status = 200, description = "The ban.", body = BanView)),
)]
pub async fn get(call: Call) -> Result<Tagged<BanView>, Failure> {
    call.read_with(Scope::Revoke, &[])?;
    let name = call.segment("name");
    let record = call.api.logins.records.get(&call.caller, name)?;
    Ok(Tagged(record.etag(), BanView::of(name.to_owned(), record)))
}

#[derive(Serialize, ToSchema)]
pub struct BanPage {
    bans: Vec<BanView>,
    /// The `after` of the next page, or null on the last.
    next: Option<String>,
}

/// List bans
///
/// Scope `read` or `revoke`. In order of name.
#[utoipa::path(
    get, path = "/v1/bans", operation_id = "list_bans", tag = "bans",
    params(("after" = Option<String>, Query), ("limit" = Option<u32>, Query, description = "100 by default, 1000 at most.")),
    responses((status = 200, description = "A page.", body = BanPage)),
)]
pub async fn list(call: Call) -> Result<Json<BanPage>, Failure> {
    call.read_with(Scope::Revoke, &["after", "limit"])?;
    let (bans, next) = call.api.logins.records.list(&call.caller, None, &call.after_name(), call.limit()?)?;
    Ok(Json(BanPage { bans: bans.into_iter().map(|(name, record)| BanView::of(name, record)).collect(), next }))
}
