//! Who is connected, and who was refused.

use std::sync::Arc;

use axum::Json;
use serde::Serialize;
use utoipa::ToSchema;

use super::call::Call;
use crate::{
    claims::AccountRef,
    delivery::{Cluster, Deliverer},
    logins::{ConnectionPage, ConnectionQuery, Gathered},
    model::{Code, DenialFilter, Failure, Reason, RefusedBy, RefusedLogin, rfc3339},
};

/// List open connections
///
/// Scope `read`. From every server. Those that did not answer are under `unanswered`.
#[utoipa::path(
    get, path = "/v1/connections", operation_id = "list_connections", tag = "connections",
    params(
        ("account" = Option<String>, Query),
        ("identity" = Option<String>, Query, description = "An identity, or the key of a user with credentials."),
        ("cluster" = Option<String>, Query),
        ("after" = Option<String>, Query),
        ("limit" = Option<u32>, Query, description = "100 by default, 1000 at most."),
    ),
    responses((status = 200, description = "A page.", body = ConnectionPage)),
)]
pub async fn list(call: Call) -> Result<Json<ConnectionPage>, Failure> {
    call.read(&["account", "identity", "cluster", "after", "limit"])?;
    let (account, identity) = (call.one_account_or_all()?, call.parsed("identity")?);
    let query = ConnectionQuery { account, identity, after: call.parsed("after")?, limit: call.limit()? as usize };
    let mut deliverers = deliverers(&call)?;
    if let Some(key) = query.account {
        let bound = key.key().map(|key| call.api.store.clusters_of(key)).transpose()?.unwrap_or_default();
        let may_have_it =
            |cluster: &Cluster| bound.contains(&cluster.name) || (bound.is_empty() && !cluster.has_operator());
        deliverers.retain(|deliverer| may_have_it(&deliverer.cluster));
        if deliverers.is_empty() {
            return Err(Failure::new(Code::NotFound, format!("there is no account {key}")));
        }
    }
    let (clusters, _permit) = (Vec::from_iter(deliverers.iter().map(|it| &*it.cluster)), call.api.search_permit()?);
    call.api.logins.connections.list(&clusters, &query).await.map(Json)
}

#[derive(Serialize, ToSchema)]
pub struct DenialList {
    /// Newest first.
    denials: Vec<DenialView>,
    /// The replicas whose denials are missing.
    unanswered: Vec<String>,
    warnings: Vec<String>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Denial)]
struct DenialView {
    time: Option<String>,
    /// Null unless the client has shown who it is, or has named a login.
    identity: Option<String>,
    #[schema(value_type = Option<String>)]
    account: Option<AccountRef>,
    address: Option<String>,
    cluster: String,
    server: Option<String>,
    reason: Reason,
    detail: String,
    remedy: &'static str,
    refused_by: RefusedBy,
}

/// List the latest refused logins
///
/// Scope `read`. From every replica. Each keeps 1,000 of its own and 1,000 of the servers', until it stops.
#[utoipa::path(
    get, path = "/v1/denials", operation_id = "list_denials", tag = "connections",
    params(
        ("account" = Option<String>, Query),
        ("identity" = Option<String>, Query),
        ("cluster" = Option<String>, Query),
        ("limit" = Option<u32>, Query, description = "100 by default, 1000 at most."),
    ),
    responses((status = 200, description = "The latest.", body = DenialList)),
)]
pub async fn denials(call: Call) -> Result<Json<DenialList>, Failure> {
    call.read(&["account", "identity", "cluster", "limit"])?;
    let filter = DenialFilter {
        account: call.one_account_or_all()?,
        identity: call.parsed("identity")?,
        limit: call.limit()? as usize,
    };
    let deliverers = deliverers(&call)?;
    let (clusters, _permit) = (Vec::from_iter(deliverers.iter().map(|it| &*it.cluster)), call.api.search_permit()?);
    let Gathered { denials, unanswered, warnings } = call.api.logins.denials.gather(&clusters, &filter).await;
    let view = |refused| {
        let RefusedLogin {
            time,
            cluster,
            server_name: server,
            address,
            identity,
            account,
            reason,
            detail,
            refused_by,
            ..
        } = refused;
        let (time, remedy) = (rfc3339(time.unix_timestamp()), reason.remedy());
        let detail = call.caller.redact(&detail);
        DenialView { time, identity, account, address, cluster, server, reason, detail, remedy, refused_by }
    };
    Ok(Json(DenialList { denials: denials.into_iter().map(view).collect(), unanswered, warnings }))
}

/// Of the named cluster, or else of all that the caller reaches.
fn deliverers(call: &Call) -> Result<Vec<Arc<Deliverer>>, Failure> {
    let names = match call.parameter("cluster") {
        Some(name) => call.caller.require_cluster(name).map(|()| vec![name.to_owned()])?,
        None => call.api.clusters.names().into_iter().filter(|name| call.caller.reaches(name)).collect(),
    };
    names.iter().map(|name| call.api.clusters.get(Some(name))).collect()
}
