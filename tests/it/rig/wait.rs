//! Waiting for conditions, and the clock.

use std::time::{Duration, Instant, SystemTime};

/// Generous, because many tests share few cores. Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(45);

pub async fn eventually(what: &str, condition: impl AsyncFnMut() -> bool) {
    within(PATIENCE, what, condition).await;
}

pub async fn within(limit: Duration, what: &str, condition: impl AsyncFnMut() -> bool) {
    assert!(happens(limit, condition).await, "gave up waiting until {what}");
}

pub async fn happens(limit: Duration, mut condition: impl AsyncFnMut() -> bool) -> bool {
    let started = Instant::now();
    while !condition().await {
        if started.elapsed() > limit {
            return false;
        }
        tokio::time::sleep(Duration::from_millis(10) + started.elapsed() / 50).await;
    }
    true
}

/// For promises that something does not happen, which no event can mark.
pub async fn throughout(period: Duration, what: &str, mut condition: impl AsyncFnMut() -> bool) {
    assert!(!happens(period, async || !condition().await).await, "it did not hold that {what}");
}

/// Longer than claimward's polling of files and servers, and than the window of a late lookup.
pub const A_FEW_POLLS: Duration = Duration::from_secs(3);

#[expect(clippy::disallowed_methods)]
pub fn now() -> i64 {
    let since = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH);
    since.unwrap().as_secs().try_into().unwrap()
}
