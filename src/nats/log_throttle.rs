//! Keeps a failure that repeats from filling the log.

use std::time::{Duration, Instant};

const EVERY: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct LogThrottle(Option<(String, Instant)>);

impl LogThrottle {
    /// Whether the reason is new, or was last logged a minute ago.
    pub fn is_due(&mut self, reason: &str) -> bool {
        let is_due = self.0.as_ref().is_none_or(|(earlier, at)| earlier != reason || at.elapsed() > EVERY);
        if is_due {
            self.0 = Some((reason.to_owned(), Instant::now()));
        }
        is_due
    }
}
