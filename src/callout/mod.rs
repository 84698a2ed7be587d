//! Answers the servers' auth-callout requests. It translates, and decides nothing.

mod respond;

use std::{sync::Arc, time::Duration};

use futures_util::StreamExt;
use tokio::{
    sync::Semaphore,
    time::{Instant, interval, sleep},
};
use tracing::{error, info};

use crate::{
    delivery::{Cluster, Courier},
    logins::Logins,
    model::ClusterUrl,
    nats::{Endpoint, NatsError, Session},
};
use respond::Responder;

const POLL: Duration = Duration::from_millis(100);
const REMINDER: Duration = Duration::from_secs(60);

const BEHIND: &str = "this replica has not caught up, and leaves logins to the others";

/// Requests of one cluster that are being decided. More are denied at once.
const MAX_UNDER_WAY: usize = 8192;

/// Never returns. The responder has a connection of its own, since requests come in the callout account.
pub async fn serve(courier: Arc<Courier>, logins: Arc<Logins>) {
    let (cluster, mut reported) = (&courier.cluster, None::<(String, Instant)>);
    loop {
        if let Some(target) = target(cluster) {
            let reason = match cluster.connect(&target.0, &target.1, cluster.advertised_servers()).await {
                Ok(session) => respond(&courier, &logins, &session, &target).await,
                Err(error) => error.to_string(),
            };
            cluster.link.update(|link| link.responder = Err(reason.clone()));
            if reported.as_ref().is_none_or(|(earlier, at)| *earlier != reason || at.elapsed() > REMINDER) {
                error!(cluster = cluster.name, reason, "no callout connection: nobody can log in through it");
                reported = Some((reason, Instant::now()));
            }
        }
        sleep(POLL * 2).await;
    }
}

/// Returns why it has stopped.
async fn respond(
    courier: &Arc<Courier>,
    logins: &Arc<Logins>,
    session: &Session,
    connected_to: &(ClusterUrl, Endpoint),
) -> String {
    let cluster = &courier.cluster;
    cluster.link.update(|link| link.responder_connection = Some(session.connection()));
    while !cluster.may_answer_callouts(session.opened_at()) {
        if session.is_closed() || target(cluster).as_ref() != Some(connected_to) {
            return NatsError::Closed.to_string();
        }
        cluster.link.update(|link| link.responder = Err(BEHIND.into()));
        sleep(POLL).await;
    }
    let Ok(mut requests) = session.auth_requests().await else { return NatsError::Closed.to_string() };
    let responder = Arc::new(Responder::new(courier.clone(), logins.clone(), session.clone()));
    let (places, mut looks, server) =
        (Arc::new(Semaphore::new(MAX_UNDER_WAY)), interval(POLL), session.server().server_id);
    // The first look comes a moment later. By then the subscription has reached the other servers, or been denied.
    looks.reset();
    let mut announced = false;
    let reason = loop {
        tokio::select! {
            biased;
            () = session.closed() => break NatsError::Closed.to_string(),
            _ = looks.tick() => {
                if let Some(denial) = session.denial() {
                    break format!("the callout credentials lack a permission: {denial}");
                }
                if target(cluster).as_ref() != Some(connected_to) {
                    break "connecting again, as the configuration has changed".into();
                }
                if !cluster.may_answer_callouts(session.opened_at()) {
                    break BEHIND.into();
                }
                // The client's own pings would take much longer to notice.
                if cluster.link.read(|link| link.usable().is_ok() && link.roster.members().any(|member| member.id == server && link.roster.is_absent(member, Instant::now()))) {
                    break "the server that it was connected to is absent".into();
                }
                if !std::mem::replace(&mut announced, true) {
                    info!(cluster = cluster.name, "answering auth callouts");
                    cluster.link.update(|link| link.responder = Ok(()));
                }
            }
            request = requests.next() => {
                let Some(request) = request else { break NatsError::Closed.to_string() };
                let (responder, received) = (responder.clone(), Instant::now());
                match places.clone().try_acquire_owned() {
                    Ok(place) => drop(tokio::spawn(async move { (responder.answer(request, received).await, drop(place)) })),
                    Err(_) => responder.shed(request, received).await,
                }
            }
        }
    };
    session.close();
    reason
}

fn target(cluster: &Cluster) -> Option<(ClusterUrl, Endpoint)> {
    let settings = cluster.settings();
    let credentials = settings.config.callout.as_ref()?.credentials.clone();
    Some((
        settings.record.url.clone(),
        Endpoint { credentials, tls: settings.config.tls.clone(), role: crate::nats::Role::Callout },
    ))
}
