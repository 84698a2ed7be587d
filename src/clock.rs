//! The one place that reads the wall clock. Decisions take the time as an argument.

use crate::claims::UnixTime;

#[expect(clippy::disallowed_methods)]
pub fn precise_now() -> std::time::Duration {
    std::time::SystemTime::now().duration_since(std::time::UNIX_EPOCH).unwrap_or_default()
}

pub fn now() -> UnixTime {
    UnixTime::try_from(precise_now().as_secs()).unwrap_or(UnixTime::MAX)
}

/// Waits until [`now`] has moved on.
pub async fn next_second() {
    let elapsed = std::time::Duration::from_nanos(precise_now().subsec_nanos().into());
    tokio::time::sleep(std::time::Duration::from_secs(1) - elapsed).await;
}
