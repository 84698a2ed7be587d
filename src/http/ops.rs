//! Health, readiness and metrics.

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::State,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
    routing::get,
};
use serde_json::{Map, json};
use tokio::runtime::Handle;
use tracing::error;

use crate::{
    log::Log,
    metrics::Metrics,
    model::{Code, Failure},
    reconcile::Reconciler,
    store::Store,
};

pub struct Ops {
    pub reconciler: Arc<Reconciler>,
    pub store: Store,
    pub log: Log,
    pub metrics: Arc<Metrics>,
    pub runtimes: Vec<Handle>,
}

pub fn router(ops: Ops) -> Router {
    Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .route("/readyz/writes", get(ready_for_writes))
        .route("/metrics", get(metrics))
        .with_state(Arc::new(ops))
}

/// Readiness does not depend on NATS: a server cannot start without lookups, so each would wait for the other.
/// A replica first tries to catch up with the log.
async fn ready(State(ops): State<Arc<Ops>>) -> (StatusCode, String) {
    match ops.store.position().map_err(Failure::from).and(ops.log.readiness()) {
        Ok(()) => (StatusCode::OK, "ok\n".into()),
        Err(error) => (StatusCode::SERVICE_UNAVAILABLE, format!("{error}\n")),
    }
}

async fn ready_for_writes(State(ops): State<Arc<Ops>>) -> Response {
    let (mut reasons, mut unwired) = (Map::new(), Map::new());
    for name in ops.reconciler.cluster_names() {
        let Err(failure) = ops.reconciler.writable(&name) else { continue };
        if matches!(failure.code, Code::ResolverNotWired | Code::CalloutNotWired) {
            unwired.extend(failure.server.map(|server| (name.clone(), server.into())));
        }
        reasons.insert(name, failure.detail.into());
    }
    let status = if reasons.is_empty() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    (status, Json(json!({"writable": reasons.is_empty(), "reasons": reasons, "unwired": unwired}))).into_response()
}

async fn metrics(State(ops): State<Arc<Ops>>) -> Response {
    let mut clusters = Vec::new();
    for name in ops.reconciler.cluster_names() {
        // The counters matter most when the store fails, and the cluster then shows as not writable.
        let levels = ops.reconciler.levels(&name).await.inspect_err(
            |error| error!(cluster = name, %error, "cannot read a cluster's status, so its gauges are missing"),
        );
        clusters.push((name, levels.unwrap_or_default()));
    }
    ops.metrics.tasks.set(ops.runtimes.iter().map(|runtime| runtime.metrics().num_alive_tasks() as i64).sum());
    match ops.metrics.render(&clusters) {
        Ok(text) => ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text).into_response(),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
    }
}
