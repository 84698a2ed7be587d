//! The one place that reads the wall clock. Decisions take the time as an argument.

use crate::claims::UnixTime;

#[expect(clippy::disallowed_methods)]
pub fn precise_now() -> std::time::Duration {
    std::time::SystemTime::now().duration_since(std::time::UNIX_EPOCH).unwrap_or_default()
}

pub fn now() -> UnixTime {
    UnixTime::try_from(precise_now().as_secs()).unwrap_or(UnixTime::MAX)
}
