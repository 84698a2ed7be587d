//! The audit trail's way into the log, and what leaves the log again.

use std::{convert::Infallible, time::Duration};

use futures_util::future::{join_all, try_join_all};
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::{Obstacle, Replica, Tape};
use crate::{
    claims::UnixTime,
    clock,
    log::random_id,
    model::{AuditEntry, Change, Entry, Failure},
};

const AT_ONCE: u32 = 128;
const LOOK_EVERY: Duration = Duration::from_secs(2);

/// Lets the entries of many requests share a commit.
const GATHER: Duration = Duration::from_millis(50);

/// Past this share of the stream's limit the oldest audit entries make room, down to `KEPT` of them.
const TRAIL_UP_TO: f64 = 0.75;
const NEW_ENTRIES_UP_TO: f64 = 0.95;
const KEPT: u32 = 1000;
const TRIM_AT_ONCE: u32 = 10_000;

impl Replica {
    /// The entry waits in the store until there is a quorum.
    pub(in crate::log) fn note(&self, entry: AuditEntry) {
        self.note_as(random_id(), entry);
    }

    /// However many replicas note an id, the trail has it once.
    pub(super) fn note_as(&self, id: String, entry: AuditEntry) {
        self.store.queue(id, entry);
        self.outbox_filled.notify_one();
    }

    pub(super) async fn keep_sending_trail(&self, tape: &Tape) -> Result<Infallible, Obstacle> {
        loop {
            timeout(LOOK_EVERY, self.outbox_filled.notified()).await.ok();
            sleep(GATHER).await;
            if self.is_current()
                && let Err(error) = self.send_trail(tape).await
            {
                warn!(%error, "audit entries are not in the log yet; will try again");
                sleep(LOOK_EVERY).await;
            }
        }
    }

    /// Returns once the store has every entry that this replica has noted, and all that is in the log.
    pub(in crate::log) async fn settle_trail(&self) -> Result<(), Failure> {
        let tape = self.state.borrow().current_since(None)?.clone();
        self.send_trail(&tape).await?;
        self.catch_up().await
    }

    async fn send_trail(&self, tape: &Tape) -> Result<(), Obstacle> {
        self.store.settle().await?;
        let mut after = 0;
        loop {
            let due = self.store.outbox(clock::now(), after, AT_ONCE)?;
            let Some((last, _)) = due.last() else { return Ok(()) };
            if self.is_filled_beyond(NEW_ENTRIES_UP_TO) {
                return Err(Obstacle::Unready("it is full; raise replication.max_bytes".into()));
            }
            after = *last;
            // They leave in this order, over one connection.
            for (sent, (_, entry)) in
                join_all(due.iter().map(|(_, entry)| tape.add_once(entry))).await.into_iter().zip(due.iter())
            {
                sent?;
                self.store.unqueue(entry.id.clone());
            }
        }
    }

    /// Every replica removes expired records, first from the log. One decides on the trail, and all follow it.
    pub(in crate::log) async fn tidy(&self, trail_from: Option<UnixTime>) -> Result<(), Obstacle> {
        let tape = &self.state.borrow().current_since(None)?.clone();
        loop {
            let expired = self.store.removable(clock::now(), AT_ONCE)?;
            if expired.is_empty() {
                break;
            }
            try_join_all(expired.iter().map(|(_, version)| tape.stream.remove(version - tape.header.base))).await?;
            expired.into_iter().for_each(|(id, version)| self.store.remove(id, version));
            self.store.flush().await?;
        }
        let mut trimmed = 0;
        while self.leads(|_| true) {
            let bytes = tape.stream.info().await?.ok_or(Obstacle::Missing)?.bytes;
            let is_crowded = bytes as f64 > self.usage().1 as f64 * TRAIL_UP_TO;
            let (before, kept) = if is_crowded { (Some(UnixTime::MAX), KEPT) } else { (trail_from, 0) };
            let Some(before) = before else { break };
            let Some(through) =
                self.store.oldest_logged(before, TRIM_AT_ONCE, kept).await?.filter(|&through| through > trimmed)
            else {
                break;
            };
            // The stream first: a replica that is new in between is told of the trim all the same.
            let filter = Tape::subject(&tape.header, &format!("{}.>", Entry::AUDIT));
            tape.stream.remove_through(&filter, through - tape.header.base).await?;
            tape.append(&Entry::new(random_id(), Change::Trim { through })).await?;
            self.catch_up().await.map_err(|failure| Obstacle::Unreachable(failure.detail))?;
            trimmed = through;
        }
        Ok(())
    }
}
