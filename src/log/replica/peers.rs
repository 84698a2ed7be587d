//! What this replica says of itself, and what follows from the others' word.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{sync::watch, time::Instant};

use super::{progress::Progress, stream::LogError};
use crate::{
    claims::text::scrub,
    model::{Hello, HistoryVersion, LogPosition, Report, Version},
    protocol::PeerTable,
};

const SHORTEST_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Peers {
    /// That of the server beside this replica.
    pub name: String,
    pub instance: String,
    /// Only the task that sends heartbeats changes it, but for who has applied what.
    pub table: watch::Sender<PeerTable>,
    pub report: Mutex<Report>,
    pub is_leaving: AtomicBool,
    progress: Arc<Progress>,
}

impl Peers {
    pub(super) fn new(name: String, instance: String, progress: Arc<Progress>) -> Self {
        let table = watch::Sender::new(PeerTable::new(name.clone(), instance.clone(), SHORTEST_TIMEOUT));
        let report = Mutex::new(Report { uses_lease: true, ..Report::default() });
        let peers = Self { name, instance, table, report, is_leaving: false.into(), progress };
        peers.follow_settings();
        peers
    }

    pub(super) fn follow_settings(&self) {
        self.table.send_modify(|table| table.timeout = SHORTEST_TIMEOUT.max(self.progress.settings.read().timeout));
    }

    pub fn hello(&self) -> Hello {
        let problem = self.progress.standing().err();
        Hello {
            name: self.name.clone(),
            instance: self.instance.clone(),
            place: self.progress.place(),
            is_beyond_log: matches!(problem, Some(LogError::Lacking(_))),
            problem: problem.map(|error| error.to_string()),
            is_leaving: self.is_leaving.load(Ordering::Relaxed),
            report: self.report.lock().clone(),
        }
    }

    pub fn in_touch(&self) -> Vec<Hello> {
        self.table.borrow().in_touch(Instant::now()).map(|peer| peer.hello.clone()).collect()
    }

    /// The version of a history up to which some other replica has seen every change delivered.
    pub fn delivered_through(&self, history: &str) -> Version {
        let table = self.table.borrow();
        let alike = table.in_touch(Instant::now()).filter(|peer| peer.hello.place.holds.history == history);
        alike.map(|peer| peer.hello.report.delivered_through).max().unwrap_or(0)
    }

    /// Whether another replica is known to have, or may have, changes that this one lacks.
    pub fn is_behind_another(&self) -> bool {
        let is_ahead = |other: &Hello| other.is_current() || !self.progress.place().includes(&other.place);
        !self.progress.is_current_since(None) && self.in_touch().iter().any(is_ahead)
    }

    /// Whether nobody follows the log, and this replica has all that was confirmed through it. A confirmed change is on
    /// the replicas of a quorum of the stream's servers, so fewer than that may be unheard, of the `pods` there are.
    pub fn has_all_of_a_majority(&self, since: Instant, pods: usize) -> bool {
        let (copies, now) = (usize::from(self.progress.settings.read().replicas), Instant::now());
        let (heard, has_listened) = {
            let table = self.table.borrow();
            let with_data =
                table.in_touch(now).filter(|peer| peer.spoke_at > Some(since) && !peer.hello.place.is_empty());
            (with_data.count() + 1, table.has_listened(now))
        };
        let has_data = !self.progress.place().is_empty();
        has_data && has_listened && !self.is_behind_another() && pods.max(copies).saturating_sub(heard) <= copies / 2
    }

    /// One's answers would be taken for the other's.
    pub fn check_names(&self) -> Result<(), String> {
        self.table.borrow().duplicate_name(Instant::now()).map_or(Ok(()), |name| {
            Err(format!("two replicas are named {}; give each the server_name of the server beside it", scrub(name)))
        })
    }

    /// How many entries a replica at this place lacks, of those that any replica is known to have.
    pub fn lag_of(&self, place: &LogPosition) -> i64 {
        let own = self.progress.place().holds;
        let Ok(header) = self.progress.state.borrow().log.clone().map(|log| log.header) else {
            return place.lag(&own, 0);
        };
        let table = self.table.borrow();
        let marks = table.all().map(|peer| &peer.hello.place.holds).chain([&own]);
        let version = marks.filter(|mark| mark.history == header.history).map(|mark| mark.version).max();
        place.lag(&HistoryVersion { history: header.history, version: version.unwrap_or(0) }, header.base)
    }
}
