//! Keeps a system connection for ever, with a new session each time.

use std::time::Duration;

use tokio::time::{Instant, sleep};
use tracing::{error, info};

use super::{Cluster, Courier, cluster::Target};
use crate::{
    lookup::answer_lookups,
    model::ClusterUrl,
    nats::{Endpoint, Listening, NatsError, Route, Session, connect_to_any},
};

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
                () = self.strays_from_log() => "connecting again, as its server is cut off from the log".into(),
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
                (link.session, link.surveyed, link.listening) = (Ok(session.clone()), false, Listening::default());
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
        let is_ours = |session: Session| {
            let is_configured = url.servers().any(|own| own == session.route().server);
            std::future::ready(is_configured || self.link.read(|link| link.roster.knows(&session.server().server_id)))
        };
        let mut routes = Route::all(url.servers().map(str::to_owned).chain(advertised)).await;
        // In a divided cluster, that is the side that has the log.
        let to_log = self.replica.as_ref().filter(|replica| replica.is_current()).and_then(|replica| replica.session());
        routes.sort_by_key(|route| to_log.as_ref().is_none_or(|session| session.route() != *route));
        connect_to_any(routes, endpoint, is_ours).await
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
