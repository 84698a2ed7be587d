//! Answers the servers' auth-callout requests. It translates, and decides nothing.

mod respond;

use std::{sync::Arc, time::Duration};

use futures_util::StreamExt;
use tokio::{
    sync::Semaphore,
    time::{Instant, interval, sleep},
};
use tracing::info;

use crate::{
    delivery::{ConfigMode, Deliverer, Ended, Replicas, stay_connected},
    logins::Logins,
    nats::{NatsError, Role, Session},
};
use respond::Responder;

const POLL: Duration = Duration::from_millis(100);

const BEHIND: &str = "this replica has not caught up, and leaves logins to the others";

/// Requests of one cluster that are being decided. More are denied at once.
const MAX_IN_FLIGHT: usize = 8192;

/// Never returns. The responder has a connection of its own, since requests come in the callout account.
pub async fn serve(deliverer: Arc<Deliverer>, logins: Arc<Logins>) {
    let (deliverer, logins, cluster) = (&deliverer, &logins, &deliverer.cluster);
    let serve = |session, _| async move { Ended::Because(respond(deliverer, logins, &session).await) };
    let on_loss = |reason: &str| cluster.responder.send_modify(|responder| responder.state = Err(reason.to_owned()));
    stay_connected(cluster, Role::Callout, serve, on_loss).await;
}

/// Returns why it has stopped.
async fn respond(deliverer: &Arc<Deliverer>, logins: &Arc<Logins>, session: &Session) -> String {
    let cluster = &deliverer.cluster;
    cluster.responder.send_modify(|responder| responder.connection = Some(session.connection()));
    while !Replicas::of(cluster).may_answer_callouts(session.opened_at()) {
        if session.is_closed() {
            return NatsError::Closed.to_string();
        }
        cluster.responder.send_modify(|responder| responder.state = Err(BEHIND.into()));
        sleep(POLL).await;
    }
    if let Some(servers) = ConfigMode::of(cluster)
        && let Err(failure) = servers.learn_own_accounts(session.connection()).await
    {
        return format!("the accounts of claimward's own users are not known: {failure}");
    }
    let Ok(mut requests) = session.auth_requests().await else { return NatsError::Closed.to_string() };
    let responder = Arc::new(Responder::new(deliverer.clone(), logins.clone(), session.clone()));
    let (permits, mut checks, server) =
        (Arc::new(Semaphore::new(MAX_IN_FLIGHT)), interval(POLL), session.server().server_id);
    // Skip the immediate tick. By the next one the subscription has reached the other servers or been denied, so the
    // responder is not reported as ready too early.
    checks.reset();
    let mut announced = false;
    loop {
        tokio::select! {
            biased;
            () = session.closed() => break NatsError::Closed.to_string(),
            _ = checks.tick() => {
                if let Some(denial) = session.permission_violation() {
                    break format!("the callout credentials lack a permission: {denial}");
                }
                if !Replicas::of(cluster).may_answer_callouts(session.opened_at()) {
                    break BEHIND.into();
                }
                // The roster notices a frozen server long before async-nats's pings do.
                if cluster.link.read(|link| link.usable().is_ok() && link.roster.members().any(|member| member.id == server && link.roster.is_absent(member, Instant::now()))) {
                    break "the server that it was connected to is absent".into();
                }
                if !std::mem::replace(&mut announced, true) {
                    info!(cluster = cluster.name, "answering auth callouts");
                    cluster.responder.send_modify(|responder| responder.state = Ok(()));
                }
            }
            request = requests.next() => {
                let Some(request) = request else { break NatsError::Closed.to_string() };
                let (responder, received) = (responder.clone(), Instant::now());
                match permits.clone().try_acquire_owned() {
                    Ok(permit) => drop(tokio::spawn(async move { (responder.answer(request, received).await, drop(permit)) })),
                    Err(_) => responder.shed(request, received).await,
                }
            }
        }
    }
}
