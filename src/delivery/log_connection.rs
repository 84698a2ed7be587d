//! A replica's connection in the log's account: it follows the log, and hears and answers the other replicas.

use std::time::Duration;

use tokio::time::{Instant, sleep};
use tracing::info;

use super::{
    deliverer::Deliverer,
    heartbeats::Heartbeats,
    reconnect::{Ended, stay_connected},
};
use crate::{
    log::{Replica, Reply},
    model::{ClusterUrl, Failure, Question},
    nats::{DialTarget, Endpoint, NatsError, Role, Session, connect_to_any},
};

const CHECK_EVERY: Duration = Duration::from_millis(250);
const LOOK_ELSEWHERE_AFTER: Duration = Duration::from_secs(1);

/// Never returns for a replica, and at once for a single node.
pub(super) async fn run<F>(
    deliverer: &Deliverer,
    answer: impl Fn(Question, Instant) -> F + Clone + Send + Sync + 'static,
) where
    F: Future<Output = Result<Reply, Failure>> + Send,
{
    let (cluster, answer) = (&*deliverer.cluster, &answer);
    let Some(replica) = cluster.log.replica() else { return };
    let serve = |session: Session, url: ClusterUrl| async move {
        info!(server = session.server().server_name, "connected to the log's account");
        let Some(Ok((_, endpoint))) = cluster.settings().target(Role::Replica) else {
            return Ended::Because(NatsError::Closed.to_string());
        };
        tokio::select! {
            biased;
            () = cluster.log.follow(&session) => {}
            () = replica.rpc.serve(&session, answer.clone()) => {}
            () = Heartbeats::new(deliverer, replica, &session).run() => {}
            better = better_session(replica, &session, &url, &endpoint) => return Ended::ReplacedBy(better),
        }
        Ended::Because(session.permission_violation().map_or(NatsError::Closed.to_string(), |denial| {
            format!("the replication credentials lack a permission: {denial}")
        }))
    };
    let connection = stay_connected(cluster, Role::Replica, serve, |reason| cluster.log.disconnected(reason));
    tokio::join!(connection, replica.repairer().run());
}

/// Our server may be the one that is cut off or frozen.
async fn better_session(replica: &Replica, own: &Session, url: &ClusterUrl, endpoint: &Endpoint) -> Session {
    let (progress, server) = (&replica.progress, &own.server().server_id);
    let (mut reached_at, is_detour) = (Instant::now(), url.servers().all(|server| server != own.dial_target().server));
    loop {
        sleep(CHECK_EVERY).await;
        if !progress.is_cut_off() && (!is_detour || progress.is_current_since(None)) {
            reached_at = Instant::now();
        } else if reached_at.elapsed() > LOOK_ELSEWHERE_AFTER {
            let is_better = |other: Session| async move {
                other.server().server_id != *server && progress.has_leader_behind(other).await
            };
            let routes = DialTarget::all(url.servers().map(str::to_owned)).await;
            if let Ok(better) = connect_to_any(routes, endpoint, is_better).await
                // It may only have been an election.
                && !progress.is_current_since(None)
                && (is_detour || !progress.has_leader_behind(own.clone()).await)
            {
                return better;
            }
            reached_at = Instant::now();
        }
    }
}
