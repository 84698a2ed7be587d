//! Reading the audit trail.

use axum::Json;
use serde::Serialize;
use utoipa::ToSchema;

use super::{call::Call, problem::malformed};
use crate::{
    claims::AccountRef,
    model::{AuditEntry, Failure, parse_time, rfc3339},
    store::{AuditFilter, AuditTenant},
};

#[derive(Serialize, ToSchema)]
pub struct AuditPage {
    entries: Vec<Entry>,
    /// The `after` of the next page, or null on the last.
    next: Option<String>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = AuditEntry)]
struct Entry {
    id: i64,
    time: Option<String>,
    /// A token's name, or `claimward`.
    actor: String,
    action: String,
    #[schema(value_type = Option<String>)]
    account: Option<AccountRef>,
    cluster: Option<String>,
    /// `stored` when a change is committed; then `delivered` or the failure's code when its request ends.
    outcome: String,
    detail: String,
}

/// Read the audit trail
///
/// Scope `read`. Oldest first.
#[utoipa::path(
    get, path = "/v1/audit", operation_id = "read_audit_trail", tag = "audit",
    params(
        ("account" = Option<String>, Query),
        ("actor" = Option<String>, Query),
        ("since" = Option<String>, Query, description = "RFC 3339 or Unix seconds."),
        ("after" = Option<String>, Query, description = "The last page's `next`, or an entry's id."),
        ("limit" = Option<u32>, Query, description = "100 by default, 1000 at most."),
    ),
    responses((status = 200, description = "A page.", body = AuditPage)),
)]
pub async fn list(call: Call) -> Result<Json<AuditPage>, Failure> {
    call.read(&["account", "actor", "since", "after", "limit"])?;
    // An offset's `+` reads as a space unless it was escaped.
    let since = call
        .parameter("since")
        .map(|time| parse_time(time).or_else(|_| parse_time(&time.replace(' ', "+"))))
        .transpose();
    let limit = call.limit()?;
    let filter = AuditFilter {
        account: call.account_filter()?,
        actor: call.parameter("actor").map(str::to_owned),
        clusters: call.caller.clusters.clone(),
        tenant: call.caller.accounts.as_ref().map(|accounts| AuditTenant {
            actor: call.caller.name.clone(),
            accounts: accounts.iter().copied().collect(),
        }),
        since: since.map_err(|problem| malformed(format!("?since: {problem}")))?.unwrap_or(0),
        after: call.parsed("after")?.unwrap_or(0),
        limit: limit + 1,
    };
    call.api.log.flush_audit().await?;
    let found = call.api.store.audit_log(filter).await?;
    let more = found.len() > limit as usize;
    let entry = |(id, AuditEntry { time, actor, action, account, cluster, outcome, detail }): (i64, AuditEntry)| {
        Entry { id, time: rfc3339(time), actor, action, account, cluster, outcome, detail: call.caller.redact(&detail) }
    };
    let entries: Vec<Entry> = found.into_iter().take(limit as usize).map(entry).collect();
    Ok(Json(AuditPage { next: entries.last().filter(|_| more).map(|last| last.id.to_string()), entries }))
}
