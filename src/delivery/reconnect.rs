//! Keeps each of a cluster's connections for ever, with a new session each time.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use tokio::time::{Instant, sleep};
use tracing::{error, info};

use super::cluster::Cluster;
use crate::{
    model::ClusterUrl,
    nats::{DialTarget, Endpoint, LogThrottle, NatsError, Role, Session, advertised_by, connect_to_any},
};

const FIRST_PAUSE: Duration = Duration::from_millis(25);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// Servers start after claimward, so for this long it is no error that none has answered yet.
const SERVERS_START_WITHIN: Duration = Duration::from_secs(60);

/// Why a session is no longer used.
pub enum Ended {
    Because(String),
    ReplacedBy(Session),
}

/// Never returns. `serve` gets each session and its URL, and `on_loss` each reason why there is none.
pub async fn stay_connected<F: Future<Output = Ended>>(
    cluster: &Cluster,
    role: Role,
    serve: impl Fn(Session, ClusterUrl) -> F,
    on_loss: impl Fn(&str),
) {
    let backoff =
        ExponentialBuilder::new().with_min_delay(FIRST_PAUSE).with_max_delay(LONGEST_PAUSE).without_max_times();
    let (mut pauses, mut throttle, mut settings) =
        (backoff.build(), LogThrottle::default(), cluster.settings_changes());
    let (mut advertised, mut next) = (Vec::new(), None);
    let (started, mut has_had_answer) = (Instant::now(), false);
    loop {
        let (target, mut session) = (cluster.settings().target(role), None);
        let has_target = matches!(target, Some(Ok(_)));
        let hold = async {
            let (url, endpoint) = match &target {
                None => return std::future::pending().await,
                Some(Err(reason)) => return Ended::Because(reason.clone()),
                Some(Ok(target)) => target,
            };
            let connected = match next.take() {
                Some(session) => Ok(session),
                None => connect(cluster, url, endpoint, &advertised).await,
            };
            has_had_answer |= !matches!(connected, Err(NatsError::Unreachable(..)));
            match connected {
                Ok(connected) => serve(session.insert(connected).clone(), url.clone()).await,
                Err(error) => Ended::Because(error.to_string()),
            }
        };
        let reconfigured = async { settings.wait_for(|settings| settings.target(role) != target).await.is_ok() };
        let ended = tokio::select! {
            biased;
            true = reconfigured => Ended::Because("connecting again, as the configuration has changed".into()),
            ended = hold => ended,
        };
        if let Some(session) = session {
            session.close();
            let url = target.as_ref().and_then(|target| target.as_ref().ok()).map(|(url, _)| url);
            let has_moved = cluster.settings().target(role) != target;
            advertised = url.filter(|_| !has_moved).map(|url| advertised_by(&session, url)).unwrap_or_default();
            // A session that ends at once, as for a missing permission, is a failure like any other.
            if Instant::now() > session.opened_at() + LONGEST_PAUSE {
                (pauses, throttle) = (backoff.build(), LogThrottle::default());
            }
        }
        match ended {
            Ended::ReplacedBy(session) => {
                on_loss(&NatsError::Closed.to_string());
                next = Some(session);
            }
            Ended::Because(reason) => {
                on_loss(&reason);
                if target.is_some() && !cluster.stopping.is_cancelled() && throttle.is_due(&reason) {
                    let consequence = match role {
                        Role::System => "no system connection: writes fail, lookups go on",
                        Role::Callout => "no callout connection: nobody can log in through it",
                        Role::Replica => "no connection to the log: writes fail, lookups go on",
                    };
                    if has_target && !has_had_answer && started.elapsed() < SERVERS_START_WITHIN {
                        info!(cluster = cluster.name, reason, "waiting for nats-server to start; {consequence}");
                    } else {
                        error!(cluster = cluster.name, reason, "{consequence}; will try again");
                    }
                }
                sleep(pauses.next().unwrap_or(LONGEST_PAUSE)).await;
            }
        }
    }
}

/// Tries the URL's servers, and then those that a server has told of.
async fn connect(
    cluster: &Cluster,
    url: &ClusterUrl,
    endpoint: &Endpoint,
    advertised: &[String],
) -> Result<Session, NatsError> {
    // An advertised address may belong to another cluster by now, so only a server that we know is taken there.
    let is_ours = |session: Session| {
        let is_configured = url.servers().any(|own| own == session.dial_target().server);
        std::future::ready(is_configured || cluster.link.read(|link| link.roster.knows(&session.server().server_id)))
    };
    let latest = cluster.link.read(|link| link.usable().map(|session| advertised_by(session, url)));
    let mut routes =
        DialTarget::all(url.servers().map(str::to_owned).chain(latest.unwrap_or_else(|_| advertised.to_vec()))).await;
    // In a divided cluster, that is the side that has the log.
    let to_log = cluster.log.session().map(|session| session.dial_target());
    routes.sort_by_key(|route| to_log.as_ref() != Some(route));
    let configured = cluster.settings().config.url.clone();
    match connect_to_any(routes, endpoint, is_ours).await {
        // A move is confirmed through the log, so if the old address is dead the log is looked for at the new one. A
        // stream there is followed only if it is ours.
        Err(error) if endpoint.role == Role::Replica && configured != *url => {
            let routes = DialTarget::all(configured.servers().map(str::to_owned)).await;
            connect_to_any(routes, endpoint, |_| async { true }).await.or(Err(error))
        }
        outcome => outcome,
    }
}
