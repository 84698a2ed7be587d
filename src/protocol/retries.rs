//! When to go through the undelivered accounts again.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use tokio::time::Instant;

const LONGEST_PAUSE: Duration = Duration::from_secs(15);

/// Whoever has made a change gets the first try.
const FIRST_TRY: Duration = Duration::from_secs(1);

/// Even good news does not start a pass sooner than this after one that failed.
const SHORTEST_PAUSE: Duration = Duration::from_millis(250);

#[derive(Debug)]
pub struct Retries {
    pauses: ExponentialBackoff,
    due_at: Option<Instant>,
    not_before: Instant,
    is_failing: bool,
}

impl Retries {
    pub fn new(now: Instant) -> Self {
        Self { pauses: pauses(), due_at: Some(now), not_before: now, is_failing: false }
    }

    /// `None` while there is nothing to do.
    pub fn due_at(&self) -> Option<Instant> {
        self.due_at.map(|time| time.max(self.not_before))
    }

    /// Something has happened that may let a delivery succeed, or a change was made that nobody waits for.
    pub fn hurry(&mut self, now: Instant) {
        self.due_at = Some(now);
    }

    /// The store has changed, or a request's own delivery has failed.
    pub fn note_change(&mut self, now: Instant) {
        if !self.is_failing {
            self.due_at.get_or_insert(now + FIRST_TRY);
        }
    }

    /// A pass has ended. `has_left_some` says that it passed over accounts that somebody else is delivering.
    pub fn note_pass(&mut self, has_failed: bool, has_left_some: bool, began_at: Instant, now: Instant) {
        self.is_failing = has_failed;
        if has_failed {
            // A large backlog must not keep the servers busy all the time.
            let pause = self.pauses.next().unwrap_or(LONGEST_PAUSE).max(now - began_at);
            (self.due_at, self.not_before) = (Some(now + pause), now + SHORTEST_PAUSE);
        } else {
            (self.pauses, self.due_at) = (pauses(), has_left_some.then_some(now + FIRST_TRY));
        }
    }
}

fn pauses() -> ExponentialBackoff {
    ExponentialBuilder::new().with_min_delay(2 * FIRST_TRY).with_max_delay(LONGEST_PAUSE).without_max_times().build()
}
