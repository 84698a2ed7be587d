//! Lets lookups go first during work on many rows.
//!
//! A thread that wakes on a busy core can wait for the rest of the running one's time slice, which is milliseconds.

use std::{
    thread,
    time::{Duration, Instant},
};

/// On a busy machine each yield costs a time slice, and revocations may be waiting behind the work.
const MAX_YIELDING: Duration = Duration::from_millis(10);

pub(super) struct Yielding(Instant);

impl Yielding {
    pub fn start() -> Self {
        Self(Instant::now())
    }

    pub fn between_rows(&self) {
        if self.0.elapsed() < MAX_YIELDING {
            thread::yield_now();
        }
    }
}
