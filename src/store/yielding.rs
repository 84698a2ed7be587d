//! Lets lookups go first during work on many rows.
//!
//! A thread that wakes on a busy core can wait for the rest of the running one's time slice, which is milliseconds.

use std::{
    thread,
    time::{Duration, Instant},
};

/// On a busy machine each yield costs a time slice, and revocations may be waiting behind the work.
const MAX_YIELDING: Duration = Duration::from_millis(10);

/// These take some 50 µs together.
const ROWS_IN_A_TURN: u32 = 4;

pub(super) struct Yielding {
    started: Instant,
    rows: u32,
}

impl Yielding {
    pub fn start() -> Self {
        Self { started: Instant::now(), rows: 0 }
    }

    pub fn between_rows(&mut self) {
        self.rows += 1;
        if self.rows.is_multiple_of(ROWS_IN_A_TURN) && self.started.elapsed() < MAX_YIELDING {
            thread::yield_now();
        }
    }
}
