//! Puts refused requests into the audit trail: the first at once, and the count of the rest when a period ends.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tokio_util::task::TaskTracker;

use crate::{
    log::Log,
    model::{AuditEntry, Refusals},
};

const PERIOD: Duration = Duration::from_secs(15 * 60);

/// `TaskTracker::wait` would wait for this task too, so shutdown is noticed by polling.
const SHUTDOWN_POLL: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub struct RefusalLog {
    refusals: Arc<Mutex<Refusals>>,
    log: Log,
    /// Shutdown closes it, waits for its tasks, and then flushes the store.
    writes: TaskTracker,
}

impl RefusalLog {
    pub fn new(log: Log, writes: TaskTracker) -> Self {
        Self { refusals: Arc::default(), log, writes }
    }

    pub fn note(&self, entry: AuditEntry) {
        let mut refusals = self.refusals.lock();
        if refusals.is_empty() {
            self.writes.spawn(self.clone().end_period());
        }
        refusals.add(entry).into_iter().for_each(|entry| self.log.note(entry));
        // Shutdown may have finished waiting for the tasks, and then `end_period` would never write these counts.
        if self.writes.is_closed() {
            self.note_counts(&mut refusals);
        }
    }

    async fn end_period(self) {
        let end = Instant::now() + PERIOD;
        while Instant::now() < end && !self.writes.is_closed() {
            sleep(SHUTDOWN_POLL).await;
        }
        self.note_counts(&mut self.refusals.lock());
    }

    fn note_counts(&self, refusals: &mut Refusals) {
        std::mem::take(refusals).into_counts().for_each(|entry| self.log.note(entry));
    }
}
