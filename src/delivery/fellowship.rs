//! A replica's background work: its connection to the log, its word to the others, and mending what it served stale.

use std::time::Duration;

use tokio::time::{Instant, sleep};
use tracing::{debug, error, info, warn};

use super::Courier;
use crate::{
    log::Replica,
    model::{ClusterUrl, Failure, Report, Version},
    nats::{Endpoint, NatsError, Role, Route, Session, connect_to_any},
};

const TICK: Duration = Duration::from_millis(250);
const LOOK_ELSEWHERE_EVERY: Duration = Duration::from_secs(2);
const REMINDER: Duration = Duration::from_secs(60);

/// Longer than a lookup can be in flight.
const LANDING: Duration = Duration::from_millis(2200);

impl Courier {
    /// Never returns for a replica, and at once for a single node.
    pub(super) async fn keep_replicating(&self) {
        let Some(replica) = &self.cluster.replica else { return };
        tokio::join!(
            self.stay_with_log(replica),
            self.keep_reporting(replica),
            self.keep_sharing(replica),
            self.keep_mending(replica)
        );
    }

    fn log_target(&self) -> Option<(ClusterUrl, Endpoint)> {
        let settings = self.cluster.settings();
        let credentials = settings.config.replication.as_ref()?.credentials.clone();
        Some((
            settings.record.url.clone(),
            Endpoint { credentials, tls: settings.config.tls.clone(), role: Role::Replica },
        ))
    }

    async fn stay_with_log(&self, replica: &Replica) {
        let (mut next, mut reported) = (None, None::<(String, Instant)>);
        while let Some(target) = self.log_target() {
            let connected = match next.take() {
                Some(session) => Ok(session),
                None => self.connect_to_log(&target).await,
            };
            let reason = match connected {
                Ok(session) => {
                    info!(server = session.server().server_name, "connected to the log's account");
                    tokio::select! {
                        () = replica.run(&session) => {}
                        better = self.better_session(replica, &session, &target) => next = better,
                    }
                    session.close();
                    session.denial().map_or("the connection to NATS was lost".into(), |denial| {
                        format!("the replication credentials lack a permission: {denial}")
                    })
                }
                Err(error) => error.to_string(),
            };
            replica.disconnected(reason.clone());
            if next.is_none() {
                if reported.as_ref().is_none_or(|(earlier, at)| *earlier != reason || at.elapsed() > REMINDER) {
                    error!(reason, "no connection to the log: writes fail, lookups go on");
                    reported = Some((reason, Instant::now()));
                }
                sleep(TICK).await;
            }
        }
    }

    /// A move is confirmed through the log, so if the old address is dead the log is looked for at the new one. A stream
    /// there is followed only if it is ours.
    async fn connect_to_log(&self, (url, endpoint): &(ClusterUrl, Endpoint)) -> Result<Session, NatsError> {
        let configured = self.cluster.settings().config.url.clone();
        match self.cluster.connect(url, endpoint, self.cluster.advertised_servers()).await {
            Err(error) if configured != *url => {
                self.cluster.connect(&configured, endpoint, Vec::new()).await.or(Err(error))
            }
            outcome => outcome,
        }
    }

    /// Our server may be the one that is cut off or frozen. `None` if the target has changed.
    async fn better_session(
        &self,
        replica: &Replica,
        own: &Session,
        target: &(ClusterUrl, Endpoint),
    ) -> Option<Session> {
        let (mut reached_at, server) = (Instant::now(), &own.server().server_id);
        let is_detour = target.0.servers().all(|server| server != own.route().server);
        while self.log_target().as_ref() == Some(target) {
            sleep(TICK).await;
            if !replica.is_cut_off() && (!is_detour || replica.is_current()) {
                reached_at = Instant::now();
            } else if reached_at.elapsed() > LOOK_ELSEWHERE_EVERY / 2 {
                let is_better = |other: Session| async move {
                    other.server().server_id != *server && replica.has_leader_behind(other).await
                };
                let routes = Route::all(target.0.servers().map(str::to_owned)).await;
                if let Ok(better) = connect_to_any(routes, &target.1, is_better).await
                    // It may only have been an election.
                    && !replica.is_current()
                    && (is_detour || !replica.has_leader_behind(own.clone()).await)
                {
                    return Some(better);
                }
                reached_at = Instant::now();
            }
        }
        None
    }

    /// Returns when the log is reached through a server that the system connection does not reach.
    pub(super) async fn strays_from_log(&self) {
        let Some(replica) = &self.cluster.replica else { return std::future::pending().await };
        let mut together_at = Instant::now();
        while together_at.elapsed() < LOOK_ELSEWHERE_EVERY {
            sleep(TICK).await;
            let server = replica.session().filter(|_| replica.is_current()).map(|session| session.server().server_id);
            let is_apart = server.is_some_and(|id| {
                self.cluster.link.read(|link| {
                    link.usable().is_ok() && link.roster.present(Instant::now()).all(|member| member.id != id)
                })
            });
            if !is_apart {
                together_at = Instant::now();
            }
        }
    }

    async fn keep_reporting(&self, replica: &Replica) {
        let mut excused = 0;
        loop {
            if let Err(error) = self.report(replica, &mut excused) {
                error!(%error, "the other replicas cannot be told how this one is doing");
            }
            let (link, mut connections) = (&self.cluster.link, Vec::new());
            let expected: Vec<String> =
                link.read(|link| link.roster.members().map(|member| member.replica().into()).collect());
            // A push or an approval may be stuck in its connections. The roster has that before any write stops waiting for it.
            let fence = |hello: &crate::model::Hello| {
                for (server, client) in &hello.report.connections {
                    link.update(|link| {
                        link.roster.get_mut(server).into_iter().for_each(|member| member.abandoned.push(*client))
                    });
                    connections.push(*client);
                }
            };
            replica.drop_lapsed(fence, |name| expected.iter().any(|expected| expected == name));
            if !connections.is_empty() {
                self.roll_call_now.notify_one();
            }
            sleep(TICK).await;
        }
    }

    fn report(&self, replica: &Replica, excused: &mut Version) -> Result<(), Failure> {
        let (cluster, settings) = (&self.cluster, self.cluster.settings());
        // In this order: up to `holds`, every change that is still owed has its row.
        let holds = replica.hello().place.holds;
        let delivered_through = self.store.delivered_through(&cluster.name)?.min(holds.version);
        let connections = cluster.link.read(|link| {
            link.session.iter().map(Session::connection).chain(link.responder_connection.clone()).collect()
        });
        replica.report(Report {
            reaches_servers: cluster.link.read(|link| link.writable().is_ok()),
            delivered_through,
            signing_key: settings.config.seed.as_ref().map(|seed| seed.public()),
            configuration: settings.configuration(),
            connections,
        });
        let peers = replica.peers_in_touch().into_iter().filter(|peer| peer.hello.place.holds.history == holds.history);
        let through = peers.map(|peer| peer.hello.report.delivered_through.min(holds.version)).max().unwrap_or(0);
        if through > delivered_through.max(*excused) {
            *excused = through;
            self.store.note_delivered_through(&cluster.name, through);
        }
        Ok(())
    }

    async fn keep_sharing(&self, replica: &Replica) {
        loop {
            sleep(TICK).await;
            if replica.is_current()
                && let Err(error) = self.share_roster().await
            {
                debug!(%error, "the roster is not in the log yet; will try again");
            }
        }
    }

    /// Changes that came late may have been served or pushed in their older form meanwhile.
    async fn keep_mending(&self, replica: &Replica) {
        let mut mended = 0;
        loop {
            sleep(TICK).await;
            self.cluster.connected().await;
            if let Err(error) = self.check_boot(replica) {
                warn!(%error, "cannot tell whether the server needs a restart");
            }
            if std::mem::replace(&mut mended, replica.late_arrivals()) != mended {
                self.audit_returned_server();
                sleep(LANDING).await;
                self.audit_returned_server();
            }
        }
    }

    /// A lookup that fails while a server boots leaves its copy of the account's streams dead.
    fn check_boot(&self, replica: &Replica) -> Result<(), Failure> {
        let link = &self.cluster.link;
        let own = |link: &crate::nats::LinkState| {
            link.reachable().into_iter().find(|member| member.replica() == replica.name)
        };
        let Some(server) = link.read(own) else { return Ok(()) };
        let mut accounts = Vec::new();
        for key in self.cluster.desk.take_unanswered() {
            if let Some(account) = self.store.account(&self.cluster.name, key)?
                && account.value.served_claims()?.uses_jetstream()
            {
                accounts.push(key);
            }
        }
        if !accounts.is_empty() {
            error!(
                server = server.name,
                ?accounts,
                "the server started before this replica had these accounts; restart it, or its copy of their streams stays dead"
            );
            link.update(|link| {
                link.roster.get_mut(&server.id).into_iter().for_each(|member| member.needs_restart = true)
            });
        }
        Ok(())
    }
}
