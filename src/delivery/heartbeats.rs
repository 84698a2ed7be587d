//! Twice a second, the lease holder tells the other replicas of the servers and of each other, and they report to it.

use std::{collections::BTreeSet, time::Duration};

use futures_util::{StreamExt, stream::select};
use tokio::time::{Instant, MissedTickBehavior, interval, sleep_until};
use tracing::{debug, error, info, warn};

use super::{
    deliverer::Deliverer,
    news::{News, TO_ALL, subject_of},
    replicas::Replicas,
};
use crate::{
    log::Replica,
    model::{Failure, Hello, Report, Version},
    nats::{LOOKUP_WINDOW, Session},
    protocol::{Event, HEARTBEAT_EVERY, Heard, Heartbeat, Relayed, Snapshot},
};

/// The servers' clocks travel only with a whole roster.
const WHOLE_ROSTER_EVERY: Duration = Duration::from_secs(10);

/// Changes of the roster that come together share a heartbeat.
const SHORTEST_PAUSE: Duration = Duration::from_millis(20);

pub(super) struct Heartbeats<'a> {
    deliverer: &'a Deliverer,
    replica: &'a Replica,
    session: &'a Session,
    /// As the holder: what was last sent, each with its revision.
    roster: Option<(u64, Snapshot)>,
    replicas: (u64, Vec<Relayed>),
    sent_version: Option<Version>,
    whole_at: Instant,
    /// As another replica: the holder's name, and when its last heartbeat came.
    holder: Option<(String, Instant)>,
    lacks: bool,
    /// The replicas that followed the log at the last look, and when to check for drift because of a new one.
    following: BTreeSet<String>,
    check_drift_at: Option<Instant>,
    /// Up to here, the store has been told that every change is delivered.
    noted_through: Version,
}

impl<'a> Heartbeats<'a> {
    pub fn new(deliverer: &'a Deliverer, replica: &'a Replica, session: &'a Session) -> Self {
        Self {
            deliverer,
            replica,
            session,
            roster: None,
            replicas: (0, Vec::new()),
            sent_version: None,
            whole_at: Instant::now(),
            holder: None,
            lacks: true,
            following: BTreeSet::new(),
            check_drift_at: None,
            noted_through: 0,
        }
    }

    /// Returns if the session ends.
    pub async fn run(mut self) {
        let (session, peers) = (self.session, &self.replica.peers);
        let (Ok(to_all), Ok(to_us)) = (session.listen(TO_ALL).await, session.listen(subject_of(&peers.name)).await)
        else {
            return;
        };
        peers.table.send_modify(|table| table.start_listening(Instant::now()));
        let (mut news, mut ticks, mut link) =
            (select(to_all, to_us), interval(HEARTBEAT_EVERY), self.deliverer.cluster.link.changes());
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut spoke_at = Instant::now();
        loop {
            let link_changes = async {
                sleep_until(spoke_at + SHORTEST_PAUSE).await;
                link.changed().await
            };
            let is_due = tokio::select! {
                biased;
                message = news.next() => match message.map(|message| serde_json::from_slice(&message.payload)) {
                    Some(Ok(news)) => self.hear(news),
                    Some(Err(error)) => (debug!(%error, "news from a replica could not be read"), false).1,
                    None => return,
                },
                _ = ticks.tick() => true,
                _ = link_changes => self.has_new_roster(),
            };
            if is_due {
                self.speak().await;
                spoke_at = Instant::now();
            }
        }
    }

    /// Says whether to speak at once.
    fn hear(&mut self, news: News) -> bool {
        let (cluster, now) = (&self.deliverer.cluster, Instant::now());
        match news {
            News::Delivered { history, account, generation, more } => {
                if self.replica.progress.place().holds.history == history {
                    for (account, generation) in more.into_iter().chain([(account, generation)]) {
                        cluster.store.note_change_delivered(&cluster.name, account, generation);
                    }
                }
                false
            }
            News::Hello(hello) => self.note(*hello),
            News::Status { hello, lacks } => {
                if lacks {
                    self.whole_at = now;
                }
                self.note(*hello) || (lacks && self.is_holder())
            }
            News::Heartbeat { hello, heartbeat, revision, replicas } => {
                let (name, sent) = (hello.name.clone(), (heartbeat.epoch, heartbeat.revision));
                // The roster first: it has the connections of a replica that the list no longer waits for.
                self.deliverer.coordinator.handle(Event::Heartbeat(heartbeat));
                let (lacked, is_mirrored) = (self.lacks, cluster.link.read(|link| link.mirrored()) == Some(sent));
                if let Some(replicas) = replicas.filter(|_| is_mirrored) {
                    self.replicas = (revision, replicas);
                }
                self.lacks = !is_mirrored || self.replicas.0 != revision;
                if !self.lacks {
                    self.replica.peers.table.send_modify(|table| table.mirror(&self.replicas.1, now));
                }
                if cluster.link.read(|link| link.lease().epoch) <= sent.0 {
                    self.holder = Some((name, now));
                }
                self.note(*hello) || (self.lacks && !lacked)
            }
        }
    }

    /// A newcomer should not have to wait to hear of the holder, or of us if there is none.
    fn note(&mut self, hello: Hello) -> bool {
        let (name, mut heard) = (hello.name.clone(), Heard::Known);
        self.replica.peers.table.send_modify(|table| heard = table.hear(hello, Instant::now()));
        match heard {
            Heard::Newcomer => {
                info!(replica = name, "a replica is in touch");
                self.whole_at = Instant::now();
            }
            Heard::TooMany => warn!(replica = name, "there are too many replicas, so one is ignored"),
            Heard::Known | Heard::Duplicate => {}
        }
        heard == Heard::Duplicate || (heard == Heard::Newcomer && self.heard_holder().is_none())
    }

    async fn speak(&mut self) {
        if let Err(error) = self.report() {
            error!(%error, "cannot send a heartbeat to the other replicas");
        }
        let (hello, peers) = (Box::new(self.replica.peers.hello()), &self.replica.peers);
        if self.is_holder() {
            self.drop_silent_replicas();
            self.check_drift_for_returning_replicas();
            if let Some(news) = self.heartbeat(hello.clone()) {
                return news.send(self.session, None).await;
            }
        }
        self.roster = None;
        let holder = self.heard_holder();
        if holder.is_none() || !hello.is_current() || peers.check_names().is_err() {
            News::Hello(hello.clone()).send(self.session, None).await;
        }
        if holder.is_some() {
            News::Status { hello, lacks: self.lacks }.send(self.session, holder).await;
        }
    }

    fn report(&mut self) -> Result<(), Failure> {
        let (Deliverer { cluster, adopter, .. }, peers) = (self.deliverer, self.replica.peers.in_touch());
        // In this order: up to `holds`, every change that is still undelivered has its row.
        let (holds, settings) = (self.replica.progress.place().holds, cluster.settings());
        let delivered_through = cluster.store.delivered_through(&cluster.name)?.min(holds.version);
        let system = cluster.link.read(|link| link.session.as_ref().ok().map(Session::connection));
        let can_write = cluster.link.read(|link| link.is_holder() && link.writable().is_ok());
        if peers.iter().any(|peer| peer.report.has_compared && peer.place.holds.history == holds.history) {
            adopter.note_compared_elsewhere();
        }
        *self.replica.peers.report.lock() = Report {
            reaches_servers: can_write && Replicas::of(cluster).has_pusher().is_ok(),
            uses_lease: true,
            is_restored: cluster.lookup.freshness.state().is_restored,
            has_compared: adopter.has_compared(),
            delivered_through,
            signing_key: settings.config.seed.as_ref().map(|seed| seed.public()),
            configuration: settings.configuration(),
            connections: system.into_iter().chain(cluster.responder.borrow().connection.clone()).collect(),
        };
        let through = self.replica.peers.delivered_through(&holds.history).min(holds.version);
        if through > delivered_through.max(self.noted_through) {
            self.noted_through = through;
            cluster.store.note_delivered_through(&cluster.name, through);
        }
        Ok(())
    }

    fn heartbeat(&mut self, hello: Box<Hello>) -> Option<News> {
        // In this order, so that the roster has the connections of every replica that is no longer awaited.
        let (now, replicas) = (Instant::now(), self.replica.peers.table.borrow().relayed(Instant::now()));
        let (epoch, version, roster) = self
            .deliverer
            .cluster
            .link
            .read(|link| Some((link.epoch()?, link.lease_version(), link.roster.snapshot(now))))?;
        let is_whole = now >= self.whole_at || self.roster.is_none();
        if is_whole {
            self.whole_at = now + WHOLE_ROSTER_EVERY;
        }
        // Random, so that no revision of an earlier holder or session passes for this one.
        let revision =
            |last: u64, is_new: bool| if is_new { getrandom::u64().unwrap_or(last.wrapping_add(1)) } else { last };
        let (last, is_new) = self.roster.as_ref().map_or((0, true), |(last, sent)| (*last, roster.differs_from(sent)));
        let heartbeat = Heartbeat {
            epoch,
            version,
            revision: revision(last, is_new),
            roster: (is_new || is_whole).then(|| roster.clone()),
        };
        let has_new_replicas = replicas != self.replicas.1 || self.roster.is_none();
        (self.roster, self.sent_version) = (Some((heartbeat.revision, roster)), version);
        self.replicas = (revision(self.replicas.0, has_new_replicas), replicas);
        let replicas = (has_new_replicas || is_whole).then(|| self.replicas.1.clone());
        Some(News::Heartbeat { hello, heartbeat, revision: self.replicas.0, replicas })
    }

    /// A stale approval or answer to a lookup may be stuck in a silent replica's connections, so those are closed.
    fn drop_silent_replicas(&self) {
        let (Replica { peers, progress, .. }, link) = (self.replica, &self.deliverer.cluster.link);
        let lapsed = Vec::from_iter(peers.table.borrow().lapsed(Instant::now()).map(|(hello, at)| (hello.clone(), at)));
        for (hello, _) in lapsed.into_iter().filter(|(_, certain_at)| progress.is_current_since(*certain_at)) {
            warn!(
                replica = hello.name,
                has_left = hello.is_leaving,
                "a replica is out of touch; writes fail while its server runs"
            );
            self.deliverer.coordinator.handle(Event::Fence(hello.report.connections));
            peers.table.send_modify(|table| table.stop_awaiting(&hello.name));
        }
        let expected: BTreeSet<String> =
            link.read(|link| link.roster.members().map(|it| it.replica().into()).collect());
        peers.table.send_modify(|table| table.forget_unless(|name| expected.contains(name)));
    }

    /// A replica that was behind may have served older JWTs, which servers can apply for a moment yet.
    fn check_drift_for_returning_replicas(&mut self) {
        let following = self.replica.peers.in_touch().into_iter().filter(Hello::is_current).map(|peer| peer.instance);
        let before = std::mem::replace(&mut self.following, following.collect());
        if !self.following.is_subset(&before) {
            self.check_drift_at = Some(Instant::now() + LOOKUP_WINDOW);
            self.deliverer.retry_soon();
        } else if self.check_drift_at.take_if(|time| Instant::now() >= *time).is_some() {
            self.deliverer.cluster.wakeups.check_drift(true);
        }
    }

    /// One that has lost the servers falls silent, so that another takes over.
    fn is_holder(&self) -> bool {
        self.deliverer.cluster.link.read(|link| link.epoch().is_some() && link.is_connected())
    }

    fn has_new_roster(&self) -> bool {
        let differs = |link: &crate::link::LinkState, (_, sent): &(u64, Snapshot)| {
            link.lease_version() != self.sent_version || link.roster.snapshot(Instant::now()).differs_from(sent)
        };
        self.is_holder()
            && self.deliverer.cluster.link.read(|link| self.roster.as_ref().is_none_or(|sent| differs(link, sent)))
    }

    fn heard_holder(&self) -> Option<&str> {
        self.holder.as_ref().filter(|(_, at)| at.elapsed() < 2 * HEARTBEAT_EVERY).map(|(name, _)| name.as_str())
    }
}
