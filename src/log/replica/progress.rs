//! How far this replica has followed the log. The follower writes it, and everything else reads or waits for it.

use std::time::Duration;

use parking_lot::RwLock;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, timeout_at},
};

use super::stream::{LogError, LogStream, STREAM};
use crate::{
    config::{ClusterConfig, Replication},
    model::{HistoryVersion, LogPosition, Version},
    nats::{Session, Stream},
};

/// In a quiet log, the lease holder writes a barrier this often.
pub(super) const BARRIER_EVERY: Duration = Duration::from_secs(2);

const SHORTEST_TIMEOUT: Duration = Duration::from_millis(1500);

/// Entries mostly arrive within this. After it a barrier finds out whether the consumer is alive.
const USUAL_DELAY: Duration = Duration::from_millis(100);

pub struct Progress {
    pub(super) state: watch::Sender<State>,
    pub(super) barrier_wanted: Notify,
    pub(super) settings: RwLock<Settings>,
}

#[derive(Clone, Copy)]
pub(super) struct Settings {
    pub replicas: u8,
    pub max_bytes: u64,
    /// For how long one step may wait for a quorum.
    pub timeout: Duration,
}

pub(super) struct State {
    pub session: Option<Session>,
    pub log: Result<LogStream, LogError>,
    pub place: LogPosition,
    /// The store has every entry up to here. Being past a version is not enough, as an entry that was replaced before
    /// it was read leaves a gap until its successor comes.
    pub complete: Version,
    /// Of the latest account or record that is applied, or being applied.
    pub latest: Version,
    /// When our latest barrier that has been read back was sent.
    pub confirmed_at: Option<Instant>,
    /// The same, or when we have since reached the log's end by anybody's entry.
    pub alive_at: Instant,
    /// Why it does not count as caught up, although it has read all of the log.
    pub objection: Option<LogError>,
    pub read_at: Instant,
    /// When it last stored or seeded something new.
    pub advanced_at: Instant,
    pub has_caught_up: bool,
    pub bytes: u64,
    /// The stream's own `max_bytes` and number of copies.
    pub limits: Option<(u64, u8)>,
}

impl Progress {
    pub(super) fn new(place: LogPosition, settings: Settings) -> Self {
        let now = Instant::now();
        let state = State {
            session: None,
            log: Err(LogError::Unreachable("not connected to NATS yet".into())),
            place,
            complete: 0,
            latest: 0,
            confirmed_at: None,
            alive_at: now,
            objection: None,
            read_at: now,
            advanced_at: now,
            has_caught_up: false,
            bytes: 0,
            limits: None,
        };
        Self { state: watch::Sender::new(state), barrier_wanted: Notify::new(), settings: RwLock::new(settings) }
    }

    pub fn session(&self) -> Option<Session> {
        self.state.borrow().session.clone()
    }

    pub fn place(&self) -> LogPosition {
        self.state.borrow().place.clone()
    }

    /// Why it cannot be said to have all of the log, if it cannot.
    pub fn standing(&self) -> Result<(), LogError> {
        self.state.borrow().current_since(None).map(drop)
    }

    pub fn is_cut_off(&self) -> bool {
        matches!(self.state.borrow().log, Err(LogError::Unreachable(_)))
    }

    pub fn has_caught_up(&self) -> bool {
        self.state.borrow().has_caught_up
    }

    /// Whether it has all that was written before a time. If not, it starts to find out.
    pub fn is_current_since(&self, since: Option<Instant>) -> bool {
        let is_current = self.state.borrow().is_current_since(since);
        if !is_current && since.is_some() {
            self.barrier_wanted.notify_one();
        }
        is_current
    }

    /// Returns once the store has all that was written before now.
    pub async fn catch_up(&self) -> Result<(), LogError> {
        self.current_log(Some(Instant::now()), self.step_deadline()).await.map(drop)
    }

    /// The stream's size, and its limit.
    pub fn usage(&self) -> (u64, u64) {
        let state = self.state.borrow();
        (state.bytes, state.limits.map_or(self.settings.read().max_bytes, |(max_bytes, _)| max_bytes))
    }

    /// Whether JetStream has a leader on the other end of a session.
    pub async fn has_leader_behind(&self, session: Session) -> bool {
        self.stream(session).info().await.is_ok()
    }

    pub fn step_deadline(&self) -> Instant {
        Instant::now() + self.settings.read().timeout
    }

    pub(super) fn is_filled_beyond(&self, share: f64) -> bool {
        let (used, limit) = self.usage();
        used as f64 > limit as f64 * share
    }

    pub(super) fn stream(&self, session: Session) -> Stream {
        Stream { session, name: STREAM, request_timeout: SHORTEST_TIMEOUT.max(self.settings.read().timeout / 2) }
    }

    pub(super) async fn current_log(&self, since: Option<Instant>, deadline: Instant) -> Result<LogStream, LogError> {
        if !self.is_current_since(since) {
            self.wait(deadline, |state| state.is_current_since(since) || state.is_stuck()).await;
        }
        self.state.borrow().current_since(since).cloned()
    }

    pub(super) async fn await_applied(&self, mark: &HistoryVersion, deadline: Instant) -> Result<(), LogError> {
        let is_decided = |state: &State| state.has_applied(mark) || state.is_stuck();
        if !self.wait(deadline.min(Instant::now() + USUAL_DELAY), is_decided).await {
            self.barrier_wanted.notify_one();
            self.wait(deadline, is_decided).await;
        }
        let state = self.state.borrow();
        match state.objection.as_ref().map_or(state.log.as_ref(), Err) {
            Err(error) if error.is_lasting() || !state.has_applied(mark) => Err(error.clone()),
            _ if state.has_applied(mark) => Ok(()),
            _ => Err(LogError::Unready("it has not applied the change yet".into())),
        }
    }

    /// Says whether the condition came to hold.
    pub(super) async fn wait(&self, deadline: Instant, condition: impl FnMut(&State) -> bool) -> bool {
        timeout_at(deadline, self.state.subscribe().wait_for(condition)).await.is_ok()
    }

    pub(super) fn stop(&self, error: LogError) {
        self.state.send_modify(|state| (state.log, state.confirmed_at, state.objection) = (Err(error), None, None));
    }
}

impl Settings {
    pub fn of(config: &ClusterConfig, own: &Replication) -> Self {
        Self { replicas: own.replicas, max_bytes: own.max_bytes, timeout: config.deadline / 2 }
    }
}

impl State {
    pub fn is_current_since(&self, since: Option<Instant>) -> bool {
        // If nothing has been read for longer than the next barrier can take, the process may have been frozen.
        let lasts = self.log.as_ref().map_or(Duration::ZERO, |log| BARRIER_EVERY + log.stream.request_timeout * 3);
        self.confirmed_at.is_some_and(|time| Some(time) >= since && self.alive_at.elapsed() < lasts)
    }

    pub fn current_since(&self, since: Option<Instant>) -> Result<&LogStream, LogError> {
        match &self.log {
            Ok(log) if self.is_current_since(since) => Ok(log),
            Ok(_) if self.confirmed_at.is_some() => Err(LogError::Unreachable("JetStream has not answered".into())),
            Ok(_) => Err(self.objection.clone().unwrap_or(LogError::Unready("this replica is catching up".into()))),
            Err(error) => Err(error.clone()),
        }
    }

    pub fn is_stuck(&self) -> bool {
        self.objection.is_some() || self.log.as_ref().is_err_and(LogError::is_lasting)
    }

    fn has_applied(&self, mark: &HistoryVersion) -> bool {
        self.place.holds.history == mark.history && self.complete >= mark.version
    }
}
