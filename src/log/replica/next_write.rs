//! Lets a request's write serve as a barrier. Under load, barriers of their own would be a quarter of the log.

use parking_lot::Mutex;
use tokio::{
    sync::oneshot,
    time::{Instant, timeout_at},
};

use crate::model::HistoryVersion;

#[derive(Default)]
pub(super) struct NextWrite(Mutex<Option<oneshot::Sender<HistoryVersion>>>);

impl NextWrite {
    /// Where a write was stored that is sent after this call, and by a time. `None` if there is none, or it is not
    /// acknowledged.
    pub async fn wait(&self, sent_by: Instant) -> Option<HistoryVersion> {
        if Instant::now() >= sent_by {
            return None;
        }
        let (sender, mut stored) = oneshot::channel();
        *self.0.lock() = Some(sender);
        if let Ok(stored) = timeout_at(sent_by, &mut stored).await {
            return stored.ok();
        }
        // Unless a write has claimed it, this ends the wait.
        self.claim();
        stored.await.ok()
    }

    /// To be called before a write is sent, never after: an earlier write proves nothing to whoever waits.
    pub fn claim(&self) -> Option<oneshot::Sender<HistoryVersion>> {
        self.0.lock().take()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn only_an_acknowledged_write_that_is_sent_after_the_wait_began_ends_it_well() {
        let (next, stored) = (NextWrite::default(), HistoryVersion { history: "one".into(), version: 7 });
        let later = Instant::now() + Duration::from_secs(600);
        assert!(next.claim().is_none());

        for is_acknowledged in [true, false] {
            let mut waiting = Box::pin(next.wait(later));
            assert_eq!((&mut waiting).now_or_never(), None);
            let first = next.claim().unwrap();
            assert!(next.claim().is_none());
            Some(first).filter(|_| is_acknowledged).into_iter().for_each(|first| first.send(stored.clone()).unwrap());
            assert_eq!(waiting.await, is_acknowledged.then(|| stored.clone()));
        }

        assert_eq!(next.wait(Instant::now() + Duration::from_millis(1)).await, None);
        assert!(next.claim().is_none());
    }
}
