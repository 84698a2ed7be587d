//! Which other replicas there are, and how each is doing.

use std::{collections::BTreeMap, time::Duration};

use futures_util::StreamExt;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, MissedTickBehavior, interval};
use tracing::{debug, info, warn};

use super::{
    Obstacle, Replica,
    twins::{Speakers, Twins},
};
use crate::{
    claims::{AccountKey, text::scrub},
    model::{Hello, Report, Version},
    nats::Session,
};

const NEWS: &str = "claimward.replicas.news";
const HELLO_EVERY: Duration = Duration::from_millis(500);
const SHORTEST_PATIENCE: Duration = Duration::from_secs(2);
const MAX_PEERS: usize = 256;

#[derive(Debug, Clone)]
pub struct Peer {
    pub hello: Hello,
    /// False once it has left or gone quiet, and its connection has been handed over to be closed.
    pub is_in_touch: bool,
    heard_at: Instant,
    /// It has answered that it has the log up to here.
    pub(super) applied: Version,
    speakers: Speakers,
}

#[derive(Default)]
pub(super) struct Peers(Mutex<Known>);

#[derive(Default)]
struct Known {
    by_name: BTreeMap<String, Peer>,
    own_report: Report,
    listening_since: Option<Instant>,
    current_peer_heard_at: Option<Instant>,
    twins: Twins,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum News {
    Hello(Box<Hello>),
    /// Losing it only costs a push.
    Delivered {
        history: String,
        account: AccountKey,
        generation: i64,
    },
}

impl Replica {
    pub fn hello(&self) -> Hello {
        let (report, problem) = (self.peers.0.lock().own_report.clone(), self.standing().err());
        Hello {
            name: self.name.clone(),
            instance: self.instance.clone(),
            place: self.state.borrow().place.clone(),
            is_beyond_log: matches!(problem, Some(Obstacle::Lacking(_))),
            problem: problem.map(|obstacle| obstacle.to_string()),
            is_leaving: false,
            report,
        }
    }

    pub fn report(&self, report: Report) {
        self.peers.0.lock().own_report = report;
    }

    pub fn peers(&self) -> Vec<Peer> {
        self.peers.0.lock().by_name.values().cloned().collect()
    }

    pub fn peers_in_touch(&self) -> Vec<Peer> {
        let patience = self.peer_patience();
        self.peers().into_iter().filter(|peer| peer.is_in_touch && !peer.has_lapsed(patience)).collect()
    }

    /// The replicas that a write has to wait for, even if their servers are gone.
    pub fn names_in_touch(&self) -> Vec<String> {
        self.peers.0.lock().by_name.iter().filter(|(_, peer)| peer.is_in_touch).map(|(name, _)| name.clone()).collect()
    }

    /// Whether background work is up to this replica, among those that are `able`. It only saves effort: while
    /// they disagree, the work is done twice.
    pub fn leads(&self, able: impl Fn(&Report) -> bool) -> bool {
        let goes_first = |hello: &Hello| {
            hello.name < self.name && hello.is_current() && hello.report.reaches_servers && able(&hello.report)
        };
        self.is_current() && !self.peers_in_touch().iter().any(|peer| goes_first(&peer.hello))
    }

    /// Whether another replica is known to have, or may have, changes that this one lacks.
    pub fn is_outrun(&self) -> bool {
        let is_ahead = |other: &Hello| other.is_current() || !self.state.borrow().place.includes(&other.place);
        !self.is_current() && self.peers_in_touch().iter().any(|peer| is_ahead(&peer.hello))
    }

    /// One's answers would be taken for the other's.
    pub fn twin_problem(&self) -> Option<String> {
        let known = self.peers.0.lock();
        let name = scrub(known.twins.shared_name(Instant::now())?);
        Some(format!("two replicas are named {name}; give each the server_name of the server beside it"))
    }

    /// Stops waiting for the replicas that have left or gone quiet, after `fence` has seen each. Silence counts only
    /// if this replica has been through to the log since. Those that `is_expected` turns down are forgotten.
    pub fn drop_lapsed(&self, mut fence: impl FnMut(&Hello), is_expected: impl Fn(&str) -> bool) {
        let (patience, confirmed_at) = (self.peer_patience(), self.state.borrow().confirmed_at);
        let mut known = self.peers.0.lock();
        for peer in known.by_name.values_mut().filter(|peer| peer.is_in_touch && peer.has_lapsed(patience)) {
            if peer.hello.is_leaving || confirmed_at > Some(peer.heard_at + patience) {
                warn!(replica = peer.hello.name, has_left = peer.hello.is_leaving, "a replica is out of touch");
                fence(&peer.hello);
                peer.is_in_touch = false;
            } else {
                self.barrier_wanted.notify_one();
            }
        }
        known.by_name.retain(|name, peer| peer.is_in_touch || is_expected(name));
    }

    /// Saves the others from waiting for this replica.
    pub async fn say_goodbye(&self) {
        if let Some(session) = self.session() {
            self.tell(&session, News::Hello(Hello { is_leaving: true, ..self.hello() }.into())).await;
            if let Err(error) = session.flush().await {
                debug!(%error, "the other replicas will notice by themselves that this one has left");
            }
        }
    }

    pub async fn announce_delivered(&self, account: AccountKey, generation: i64) {
        if let Some(session) = self.session() {
            let history = self.state.borrow().place.holds.history.clone();
            self.tell(&session, News::Delivered { history, account, generation }).await;
        }
    }

    /// Whether every replica that is connected has had the time to be heard.
    pub(super) fn has_listened(&self) -> bool {
        self.peers.0.lock().listening_since.is_some_and(|time| time.elapsed() > HELLO_EVERY * 2)
    }

    pub(super) fn has_heard_current_peer_within(&self, period: Duration) -> bool {
        self.peers.0.lock().current_peer_heard_at.is_some_and(|time| time.elapsed() < period)
    }

    pub(super) fn note_applied(&self, name: &str, version: Version) {
        self.peers.0.lock().by_name.get_mut(name).into_iter().for_each(|peer| peer.applied = peer.applied.max(version));
    }

    pub(super) fn has_applied(&self, name: &str, version: Version) -> bool {
        self.peers.0.lock().by_name.get(name).is_some_and(|peer| peer.is_in_touch && peer.applied >= version)
    }

    pub(super) async fn keep_in_touch(&self, session: &Session) {
        let Ok(mut news) = session.listen(NEWS).await else { return };
        {
            // Nobody was listening, so their silence meant nothing.
            let mut known = self.peers.0.lock();
            known.listening_since = Some(Instant::now());
            known.by_name.values_mut().for_each(|peer| peer.heard_at = Instant::now());
        }
        let mut ticks = interval(HELLO_EVERY);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let has_to_speak = tokio::select! {
                biased;
                _ = ticks.tick() => true,
                message = news.next() => match message {
                    Some(message) => self.hear(&message.payload),
                    None => return,
                },
            };
            if has_to_speak {
                self.tell(session, News::Hello(self.hello().into())).await;
            }
        }
    }

    /// Says whether it came from a newcomer, who should not have to wait to hear of us.
    fn hear(&self, payload: &[u8]) -> bool {
        let hello = match serde_json::from_slice(payload) {
            Ok(News::Hello(hello)) => *hello,
            Ok(News::Delivered { history, account, generation }) => {
                if self.state.borrow().place.holds.history == history {
                    self.store.note_delivered_by_peer(&self.cluster, account, generation);
                }
                return false;
            }
            Err(error) => {
                debug!(%error, "news from a replica could not be read");
                return false;
            }
        };
        let mut known = self.peers.0.lock();
        if hello.name == self.name {
            // Until a twin has heard of us, it answers in our name.
            return hello.instance != self.instance
                && !hello.is_leaving
                && known.twins.note(&hello.name, Instant::now());
        }
        if hello.is_current() {
            known.current_peer_heard_at = Some(Instant::now());
        }
        let Known { by_name, twins, .. } = &mut *known;
        let earlier = by_name.get(&hello.name);
        if earlier.is_none() && by_name.len() >= MAX_PEERS {
            warn!(replica = hello.name, "there are too many replicas");
            return false;
        }
        let applied =
            earlier.filter(|peer| peer.is_in_touch && peer.hello.instance == hello.instance).map(|peer| peer.applied);
        let is_new = applied.is_none() && !hello.is_leaving;
        if is_new {
            info!(replica = hello.name, "a replica is in touch");
        }
        let mut speakers = earlier.map(|peer| peer.speakers.clone()).unwrap_or_default();
        if speakers.take_turns(&hello.instance, hello.is_leaving) {
            twins.note(&hello.name, Instant::now());
        }
        let peer = Peer { hello, is_in_touch: true, heard_at: Instant::now(), applied: applied.unwrap_or(0), speakers };
        by_name.insert(peer.hello.name.clone(), peer);
        is_new
    }

    async fn tell(&self, session: &Session, news: News) {
        let payload = serde_json::to_vec(&news).expect("news has only text as keys");
        if let Err(error) = session.publish(NEWS.to_owned(), payload.into()).await {
            debug!(%error, "news did not reach the other replicas");
        }
    }

    fn peer_patience(&self) -> Duration {
        self.settings.read().patience.max(SHORTEST_PATIENCE)
    }
}

impl Peer {
    fn has_lapsed(&self, patience: Duration) -> bool {
        self.hello.is_leaving || self.heard_at.elapsed() > patience
    }
}
