//! Keeps a system connection for ever, with a new session each time.

use std::time::Duration;

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::time::{Instant, sleep};
use tracing::{error, info};

use super::{Cluster, Courier, cluster::Target};
use crate::{
    lookup::answer_lookups,
    model::ClusterUrl,
    nats::{Endpoint, NatsError, Session},
};

/// The next server is tried after this long, beside the earlier ones, so that a frozen one costs little.
const STAGGER: Duration = Duration::from_millis(200);
const FIRST_PAUSE: Duration = Duration::from_millis(25);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
const REMINDER: Duration = Duration::from_secs(60);
const MAX_ADVERTISED: usize = 16;

impl Courier {
    pub(super) async fn stay_connected(&self) {
        let (mut advertised, mut pause, mut lost_at) = (Vec::new(), FIRST_PAUSE, None);
        let mut reported: Option<(String, Instant)> = None;
        loop {
            let target = self.cluster.settings().target();
            let reason = tokio::select! {
                reason = self.hold_session(&target, &mut advertised, lost_at) => reason,
                () = self.cluster.target_changes_from(&target) => {
                    advertised.clear();
                    "connecting again, as the configuration has changed".into()
                }
            };
            if let Ok(session) =
                self.cluster.link.update(|link| std::mem::replace(&mut link.session, Err(reason.clone())))
            {
                session.close();
                (pause, lost_at, reported) = (FIRST_PAUSE, Some(Instant::now()), None);
                self.save_roster().await;
            }
            if reported.as_ref().is_none_or(|(earlier, at)| *earlier != reason || at.elapsed() > REMINDER) {
                error!(cluster = self.cluster.name, reason, "no system connection: writes fail, lookups go on");
                reported = Some((reason, Instant::now()));
            }
            sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    /// Returns why there is no session, or no longer one.
    async fn hold_session(&self, target: &Target, advertised: &mut Vec<String>, lost_at: Option<Instant>) -> String {
        let (url, endpoint) = match target {
            Ok(target) => target,
            Err(reason) => return reason.clone(),
        };
        let session = match self.cluster.connect(url, endpoint, advertised.clone()).await {
            Ok(session) => session,
            Err(error) => return error.to_string(),
        };
        let Ok(lookups) = session.lookups().await else { return NatsError::Closed.to_string() };
        let adopt = || {
            let outage = lost_at.map_or(Duration::MAX, |time| time.elapsed());
            self.directories_read.store(false, std::sync::atomic::Ordering::Relaxed);
            let server = session.server();
            info!(cluster = self.cluster.name, server = server.server_name, "connected to NATS");
            self.cluster.link.update(|link| {
                if self.cluster.settings().target() != *target {
                    session.close();
                }
                link.roster.connected(url, &server.server_id, outage, Instant::now());
                (link.session, link.surveyed) = (Ok(session.clone()), false);
            });
        };
        let (reason, _) = tokio::join!(
            async {
                let reason = self.survey(&session, adopt).await;
                session.close();
                reason
            },
            answer_lookups(&self.cluster.desk, &session, lookups),
        );
        *advertised = advertised_by(&session, url);
        reason
    }
}

impl Cluster {
    /// Tries the URL's servers, and then those that a server has told of.
    pub async fn connect(
        &self,
        url: &ClusterUrl,
        endpoint: &Endpoint,
        advertised: Vec<String>,
    ) -> Result<Session, NatsError> {
        // An advertised address may belong to another cluster by now, so only a server that we know is taken there.
        let is_ours = |server: &str, session: &Session| {
            url.servers().any(|own| own == server)
                || self.link.read(|link| link.roster.knows(&session.server().server_id))
        };
        connect_to_any(url.servers().map(str::to_owned).chain(advertised).collect(), endpoint, is_ours).await
    }

    pub fn advertised_servers(&self) -> Vec<String> {
        let url = self.settings().record.url.clone();
        self.link.read(|link| link.usable().map(|session| advertised_by(session, &url)).unwrap_or_default())
    }
}

fn advertised_by(session: &Session, url: &ClusterUrl) -> Vec<String> {
    let scheme = if url.servers().any(|server| server.starts_with("tls:")) { "tls" } else { "nats" };
    let addresses = session.server().connect_urls.into_iter().map(|address| format!("{scheme}://{address}"));
    addresses.filter(|address| url.servers().all(|own| own != address)).take(MAX_ADVERTISED).collect()
}

/// The first session that `accept` takes. Of the errors a refusal is the most telling, and then the first server's.
pub async fn connect_to_any(
    servers: Vec<String>,
    endpoint: &Endpoint,
    accept: impl Fn(&str, &Session) -> bool,
) -> Result<Session, NatsError> {
    let attempt = |(index, server): (u32, String)| async move {
        sleep(STAGGER * index).await;
        (index, Session::connect(&server, endpoint).await, server)
    };
    let mut attempts: FuturesUnordered<_> = (0..).zip(servers).map(attempt).collect();
    let mut errors = Vec::new();
    while let Some((index, outcome, server)) = attempts.next().await {
        match outcome {
            Ok(session) if accept(&server, &session) => return Ok(session),
            Ok(_) => {}
            Err(error) => errors.push((index, error)),
        }
    }
    let most_telling =
        errors.into_iter().min_by_key(|(index, error)| (!matches!(error, NatsError::Refused(_)), *index));
    Err(most_telling.map_or(NatsError::Closed, |(_, error)| error))
}
