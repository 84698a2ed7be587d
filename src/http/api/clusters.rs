//! Cluster status, moves, and forgetting a server.

use axum::{Json, response::Response};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::call::Call;
use crate::{
    model::{Action, Failure, Scope},
    reconcile::{ClusterStatus, OldCluster},
};

#[derive(Serialize, ToSchema)]
pub struct ClusterList {
    clusters: Vec<ClusterStatus>,
}

/// List the clusters
///
/// Scope `read`.
#[utoipa::path(
    get, path = "/v1/clusters", operation_id = "list_clusters", tag = "clusters",
    responses((status = 200, description = "Those that the token may see.", body = ClusterList)),
)]
pub async fn list(call: Call) -> Result<Json<ClusterList>, Failure> {
    call.read(&[])?;
    let mut clusters = Vec::new();
    for name in call.api.reconciler.cluster_names().iter().filter(|name| call.caller.reaches(name)) {
        clusters.push(call.api.reconciler.status(name).await?);
    }
    Ok(Json(ClusterList { clusters }))
}

/// Read a cluster's status
///
/// Scope `read`.
#[utoipa::path(
    get, path = "/v1/clusters/{name}", operation_id = "get_cluster", tag = "clusters",
    responses((status = 200, description = "The status.", body = ClusterStatus)),
)]
pub async fn get(call: Call) -> Result<Json<ClusterStatus>, Failure> {
    call.read(&[])?;
    call.caller.require_cluster(call.segment("name"))?;
    call.api.reconciler.status(call.segment("name")).await.map(Json)
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct MoveConfirmation {
    /// From `move` in the cluster's status.
    code: String,
    old_cluster: OldCluster,
}

/// Confirm a move to the configured URL
///
/// Scope `admin`. After a 503 with `stored` the move goes on, and the same request waits for it again.
#[utoipa::path(
    post, path = "/v1/clusters/{name}/move", operation_id = "confirm_move", tag = "clusters", request_body = MoveConfirmation,
    responses((status = 200, description = "Every account is delivered, and locked out on the old cluster if asked.", body = ClusterStatus)),
)]
pub async fn confirm_move(call: Call) -> Response {
    call.write(Action::Move, Scope::Admin, &[], |call, write| async move {
        let MoveConfirmation { code, old_cluster } = call.json().await?;
        call.api.reconciler.confirm_move(&write, call.segment("name"), code.trim(), old_cluster).await.map(Json)
    })
    .await
}

/// Forget an absent server
///
/// Scope `admin`. Writes stop waiting for it, so be sure that it no longer serves clients.
#[utoipa::path(
    delete, path = "/v1/clusters/{name}/servers/{server}", operation_id = "forget_server", tag = "clusters",
    responses((status = 200, description = "The cluster's status.", body = ClusterStatus)),
)]
pub async fn forget_server(call: Call) -> Response {
    call.write(Action::ForgetServer, Scope::Admin, &[], |call, write| async move {
        call.api.reconciler.forget_server(&write, call.segment("name"), call.segment("server")).await.map(Json)
    })
    .await
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Reseeding {
    /// Seed from the replica that is asked, although another is silent or holds changes that it lacks.
    #[serde(default)]
    force: bool,
}

/// Refill the replicas' log
///
/// Scope `admin`. The seed is the replica that is furthest ahead. A log that is whole is left alone.
#[utoipa::path(
    post, path = "/v1/replication/reseed", operation_id = "reseed", tag = "clusters", request_body = Reseeding,
    responses((status = 200, description = "The replicas follow the log.", body = ClusterStatus)),
)]
pub async fn reseed(call: Call) -> Response {
    call.write(Action::Reseed, Scope::Admin, &[], |call, write| async move {
        let Reseeding { force } = call.json().await?;
        call.api.reconciler.reseed(&write, force).await.map(Json)
    })
    .await
}
