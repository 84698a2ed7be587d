//! The log in JetStream: a write is a compare-and-set there, and every replica applies the stream to its own store.

mod asking;
mod commit;
mod follow;
mod peers;
mod seed;
mod trail;
mod twins;

use std::time::Duration;

use bytes::Bytes;
use parking_lot::RwLock;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep, timeout_at},
};

pub use asking::{Answers, Inquiry};

use crate::{
    config::{ClusterConfig, Replication},
    model::{Code, Entry, Failure, Header, Mark, Place, Version},
    nats::{JetStreamError, Session, Stream},
    store::{Store, StoreError},
};

const STREAM: &str = "CLAIMWARD";

/// A replica that cannot read the log for this long says ready with what it has, since its server may be the one
/// that the quorum lacks.
const READY_ANYWAY_AFTER: Duration = Duration::from_secs(10);

/// While another replica follows the log there is a quorum, and what this one has may be outdated.
const READY_ANYWAY_BESIDE_OTHERS_AFTER: Duration = Duration::from_secs(120);

const SHORTEST_PATIENCE: Duration = Duration::from_millis(1500);
const RIVAL_LANDS: Duration = Duration::from_millis(20);
const BARRIER_EVERY: Duration = Duration::from_secs(2);

pub struct Replica {
    /// That of the server beside it.
    pub name: String,
    cluster: String,
    instance: String,
    store: Store,
    settings: RwLock<Settings>,
    state: watch::Sender<State>,
    barrier_wanted: Notify,
    outbox_filled: Notify,
    writers: commit::Writers,
    peers: peers::Peers,
}

#[derive(Clone, Copy)]
struct Settings {
    replicas: u8,
    max_bytes: u64,
    /// For how long one step may wait for a quorum.
    patience: Duration,
}

struct State {
    session: Option<Session>,
    tape: Result<Tape, Obstacle>,
    place: Place,
    /// The store has every entry up to here. Being past a version is not enough, as an entry that was replaced before
    /// it was read leaves a gap until its successor comes.
    complete: Version,
    /// Of the latest account or record that was applied.
    latest: Version,
    /// When the latest barrier that has been read back was sent.
    confirmed_at: Option<Instant>,
    /// Why it does not count as caught up, although it has read all of the log.
    objection: Option<Obstacle>,
    read_at: Instant,
    /// When it last stored or seeded something new.
    progress_at: Instant,
    has_caught_up: bool,
    has_given_up_waiting: bool,
    /// How often it has found, on catching up, that accounts had changed meanwhile.
    late_arrivals: u64,
    bytes: u64,
    /// The stream's own `max_bytes` and number of copies.
    limits: Option<(u64, u8)>,
}

/// The stream, as the log of one history.
#[derive(Clone)]
struct Tape {
    stream: Stream,
    header: Header,
}

/// Why the log is not being followed.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Obstacle {
    #[error("the log cannot be reached: {0}")]
    Unreachable(String),
    #[error("the log is being set up: {0}")]
    Unready(String),
    #[error(
        "the log's stream is gone; this replica keeps its data, and `claimward replication reseed` restores writes"
    )]
    Missing,
    #[error("the log {0}; this replica keeps its data, and `claimward replication reseed` restores writes")]
    Lacking(String),
    #[error(
        "replica {0} holds changes that the log lacks; run `claimward replication reseed`, or stop that replica and empty its data folder"
    )]
    Contested(String),
    #[error("the log was made by a newer release of claimward")]
    Newer,
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl From<JetStreamError> for Obstacle {
    fn from(error: JetStreamError) -> Self {
        Self::Unreachable(error.to_string())
    }
}

impl From<Obstacle> for Failure {
    fn from(obstacle: Obstacle) -> Self {
        match obstacle {
            Obstacle::Store(error) => error.into(),
            obstacle => Self::new(Code::NoQuorum, obstacle.to_string()),
        }
    }
}

impl Obstacle {
    /// Whether somebody has to act.
    fn is_lasting(&self) -> bool {
        matches!(self, Self::Missing | Self::Lacking(_) | Self::Contested(_) | Self::Newer)
    }
}

impl Replica {
    pub fn new(store: Store, cluster: &str, config: &ClusterConfig, own: &Replication) -> Result<Self, StoreError> {
        let state = State {
            session: None,
            tape: Err(Obstacle::Unreachable("not connected to NATS yet".into())),
            place: store.place()?,
            complete: 0,
            latest: 0,
            confirmed_at: None,
            objection: None,
            read_at: Instant::now(),
            progress_at: Instant::now(),
            has_caught_up: false,
            has_given_up_waiting: false,
            late_arrivals: 0,
            bytes: 0,
            limits: None,
        };
        Ok(Self {
            name: own.server_name.clone(),
            cluster: cluster.to_owned(),
            instance: super::random_id(),
            store,
            settings: RwLock::new(Settings::of(config, own)),
            state: watch::Sender::new(state),
            barrier_wanted: Notify::new(),
            outbox_filled: Notify::new(),
            writers: commit::Writers::default(),
            peers: peers::Peers::default(),
        })
    }

    pub fn configure(&self, config: &ClusterConfig, own: &Replication) {
        *self.settings.write() = Settings::of(config, own);
    }

    /// Follows the log and keeps in touch with the other replicas, until the session ends. It may be dropped at any
    /// point, and has to be followed by [`Self::disconnected`].
    pub async fn run(&self, session: &Session) {
        self.state.send_modify(|state| state.session = Some(session.clone()));

        tokio::select! {
            () = session.closed() => {}
            () = self.keep_in_touch(session) => {}
            () = self.keep_following(session) => {}
        }
    }

    pub fn disconnected(&self, reason: String) {
        self.state.send_modify(|state| state.session = None);
        self.obstructed(Obstacle::Unreachable(reason));
    }

    pub fn session(&self) -> Option<Session> {
        self.state.borrow().session.clone()
    }

    /// Whether JetStream has a leader on the other end of a session.
    pub async fn has_leader_behind(&self, session: Session) -> bool {
        self.stream(session).info().await.is_ok()
    }

    fn stream(&self, session: Session) -> Stream {
        Stream { session, name: STREAM, patience: SHORTEST_PATIENCE.max(self.settings.read().patience / 2) }
    }

    pub fn is_cut_off(&self) -> bool {
        matches!(self.state.borrow().tape, Err(Obstacle::Unreachable(_)))
    }

    /// Why it cannot be said to have all of the log, if it cannot.
    pub fn standing(&self) -> Result<(), Obstacle> {
        self.state.borrow().current_since(None).map(drop)
    }

    /// Whether another replica was seen to hold what the log lacks. That one may not have found out yet.
    pub fn is_contested(&self) -> bool {
        matches!(self.standing(), Err(Obstacle::Contested(_)))
    }

    pub fn is_current(&self) -> bool {
        self.is_current_since(None)
    }

    /// Whether it has all that was written before a time.
    pub fn is_current_since(&self, since: Option<Instant>) -> bool {
        self.state.borrow().is_current_since(since)
    }

    pub fn has_caught_up(&self) -> bool {
        self.state.borrow().has_caught_up
    }

    pub fn late_arrivals(&self) -> u64 {
        self.state.borrow().late_arrivals
    }

    /// Whether its server may start. Once it may, that stays so.
    pub fn readiness(&self) -> Result<(), Obstacle> {
        let has_quorum = self.has_heard_current_peer_within(READY_ANYWAY_AFTER);
        self.state.send_if_modified(|state| {
            let may_yet_catch_up = has_quorum && !state.is_stuck();
            let patience = if may_yet_catch_up { READY_ANYWAY_BESIDE_OTHERS_AFTER } else { READY_ANYWAY_AFTER };
            state.has_given_up_waiting |= state.progress_at.elapsed() > patience;
            false
        });
        let state = self.state.borrow();
        if state.has_caught_up || state.has_given_up_waiting { Ok(()) } else { state.current_since(None).map(drop) }
    }

    /// Returns once the store has all that was written before now.
    pub async fn catch_up(&self) -> Result<(), Failure> {
        self.catch_up_since(Instant::now(), self.step_deadline()).await
    }

    pub async fn catch_up_since(&self, since: Instant, deadline: Instant) -> Result<(), Failure> {
        if !self.is_current_since(Some(since)) {
            self.barrier_wanted.notify_one();
        }
        Ok(self.tape_since(Some(since), deadline).await.map(drop)?)
    }

    /// The stream's size, and its limit.
    pub fn usage(&self) -> (u64, u64) {
        let state = self.state.borrow();
        (state.bytes, state.limits.map_or(self.settings.read().max_bytes, |(max_bytes, _)| max_bytes))
    }

    fn is_filled_beyond(&self, share: f64) -> bool {
        let (used, limit) = self.usage();
        used as f64 > limit as f64 * share
    }

    /// How many entries a replica at this place lacks, of those that any replica is known to have.
    pub fn lag_of(&self, place: &Place) -> i64 {
        let peers = self.peers();
        let state = self.state.borrow();
        let Ok(Tape { header, .. }) = &state.tape else { return place.lag(&state.place.holds, 0) };
        let marks = peers.iter().map(|peer| &peer.hello.place.holds).chain([&state.place.holds]);
        let version = marks.filter(|mark| mark.history == header.history).map(|mark| mark.version).max();
        place.lag(&Mark { history: header.history.clone(), version: version.unwrap_or(0) }, header.base)
    }

    pub(super) fn step_deadline(&self) -> Instant {
        Instant::now() + self.settings.read().patience
    }

    async fn tape_since(&self, since: Option<Instant>, deadline: Instant) -> Result<Tape, Obstacle> {
        self.wait(deadline, |state| state.is_current_since(since) || state.is_stuck()).await;
        self.state.borrow().current_since(since).cloned()
    }

    /// Says whether the condition came to hold.
    async fn wait(&self, deadline: Instant, condition: impl FnMut(&State) -> bool) -> bool {
        timeout_at(deadline, self.state.subscribe().wait_for(condition)).await.is_ok()
    }

    fn obstructed(&self, obstacle: Obstacle) {
        self.state.send_modify(|state| (state.tape, state.confirmed_at, state.objection) = (Err(obstacle), None, None));
    }
}

impl Settings {
    fn of(config: &ClusterConfig, own: &Replication) -> Self {
        Self { replicas: own.replicas, max_bytes: own.max_bytes, patience: config.deadline / 2 }
    }
}

impl State {
    fn is_current_since(&self, since: Option<Instant>) -> bool {
        // An older barrier than the next one can be proves nothing: the process may have been frozen.
        let lasts = self.tape.as_ref().map_or(Duration::ZERO, |tape| BARRIER_EVERY + tape.stream.patience * 3);
        self.confirmed_at.is_some_and(|time| Some(time) >= since && time.elapsed() < lasts)
    }

    fn current_since(&self, since: Option<Instant>) -> Result<&Tape, Obstacle> {
        match &self.tape {
            Ok(tape) if self.is_current_since(since) => Ok(tape),
            Ok(_) if self.confirmed_at.is_some() => Err(Obstacle::Unreachable("JetStream has not answered".into())),
            Ok(_) => {
                Err(self.objection.clone().unwrap_or_else(|| Obstacle::Unready("this replica is catching up".into())))
            }
            Err(obstacle) => Err(obstacle.clone()),
        }
    }

    fn is_stuck(&self) -> bool {
        self.objection.is_some() || self.tape.as_ref().is_err_and(Obstacle::is_lasting)
    }

    fn has_applied(&self, mark: &Mark) -> bool {
        self.place.holds.history == mark.history && self.complete >= mark.version
    }
}

impl Tape {
    /// The history is part of every subject, so that a write which is meant for one stream cannot land in the next.
    fn subject(header: &Header, rest: &str) -> String {
        format!("claimward.log.{}.{rest}", header.history)
    }

    fn encode(entry: &Entry) -> Bytes {
        serde_json::to_vec(entry).expect("entries have only text as keys").into()
    }

    /// Adds an entry that needs no compare-and-set, and returns its version.
    async fn append(&self, entry: &Entry) -> Result<Version, JetStreamError> {
        let subject = Self::subject(&self.header, &entry.subject());
        Ok(self.header.base + self.stream.publish(subject, None, Self::encode(entry)).await?)
    }

    /// Adds an entry unless its subject has one, so that doing it twice is harmless.
    async fn add_once(&self, entry: &Entry) -> Result<(), JetStreamError> {
        let (subject, payload) = (Self::subject(&self.header, &entry.subject()), Self::encode(entry));
        let give_up = Instant::now() + self.stream.patience;
        loop {
            match self.stream.publish(subject.clone(), Some(0), payload.clone()).await {
                Err(error) if error.is_taken() => return Ok(()),
                // Somebody else's is on its way, and may yet fail.
                Err(error) if error.is_conflict() && Instant::now() < give_up => sleep(RIVAL_LANDS).await,
                outcome => return outcome.map(drop),
            }
        }
    }
}
