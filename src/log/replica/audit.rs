//! The audit trail's way into the log, and what leaves the log again.

use std::{convert::Infallible, sync::Arc, time::Duration};

use futures_util::future::{join_all, try_join_all};
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};
use tracing::warn;

use super::{
    progress::Progress,
    stream::{LogError, LogStream},
};
use crate::{
    claims::UnixTime,
    clock,
    log::ids::{random_id, rising_id},
    model::{AuditEntry, Change, Entry},
    store::Store,
};

const AT_ONCE: u32 = 128;
const LOOK_EVERY: Duration = Duration::from_secs(2);

/// Lets the entries of many requests share a commit.
const GATHER: Duration = Duration::from_millis(50);

/// After sending this many at once it pauses, since each round costs a commit on every replica and server.
const BUSY_FROM: usize = 8;
const BUSY_PAUSE: Duration = Duration::from_millis(200);

/// Past this share of the stream's limit the oldest audit entries make room, down to `KEPT` of them.
const AUDIT_UP_TO: f64 = 0.75;
const NEW_ENTRIES_UP_TO: f64 = 0.95;
const KEPT: u32 = 1000;
const TRIM_AT_ONCE: u32 = 10_000;

pub struct AuditQueue {
    pub(super) filled: Notify,
    /// The configuration's `audit_retention`.
    pub retention: Mutex<Option<Duration>>,
    store: Store,
    progress: Arc<Progress>,
}

impl AuditQueue {
    pub(super) fn new(store: Store, progress: Arc<Progress>) -> Self {
        Self { filled: Notify::new(), retention: Mutex::default(), store, progress }
    }

    /// The entry waits in the store until there is a quorum.
    pub fn note(&self, entry: AuditEntry) {
        self.note_as(rising_id(), entry);
    }

    /// However many replicas note an id, the trail has it once.
    pub(super) fn note_as(&self, id: String, entry: AuditEntry) {
        self.store.add_to_outbox(id, entry);
        self.filled.notify_one();
    }

    pub(super) async fn keep_sending(&self, log: &LogStream) -> Result<Infallible, LogError> {
        loop {
            timeout(LOOK_EVERY, self.filled.notified()).await.ok();
            sleep(GATHER).await;
            if !self.progress.is_current_since(None) {
                continue;
            }
            match self.send(log).await {
                Ok(BUSY_FROM..) => sleep(BUSY_PAUSE).await,
                Ok(_) => {}
                Err(error) => {
                    warn!(%error, "audit entries are not in the log yet; will try again");
                    sleep(LOOK_EVERY).await;
                }
            }
        }
    }

    /// Returns once the store has every entry that this replica has noted, and all that is in the log.
    pub async fn flush(&self) -> Result<(), LogError> {
        let log = self.progress.state.borrow().current_since(None)?.clone();
        self.send(&log).await?;
        self.progress.catch_up().await
    }

    /// It needs the log only if an entry is due.
    pub(super) async fn send_waiting(&self) -> Result<(), LogError> {
        self.store.flush_lazy_writes().await?;
        if !self.store.outbox(clock::now(), 0, 1)?.is_empty() {
            let log = self.progress.state.borrow().current_since(None)?.clone();
            self.send(&log).await?;
        }
        Ok(())
    }

    /// Says how many entries were due.
    async fn send(&self, log: &LogStream) -> Result<usize, LogError> {
        self.store.flush_lazy_writes().await?;
        let (mut after, mut count) = (0, 0);
        loop {
            let (rows, due): (Vec<_>, Vec<_>) = self.store.outbox(clock::now(), after, AT_ONCE)?.into_iter().unzip();
            let Some(last) = rows.last() else { return Ok(count) };
            if self.progress.is_filled_beyond(NEW_ENTRIES_UP_TO) {
                return Err(LogError::Unready("it is full; raise replication.max_bytes".into()));
            }
            (after, count) = (*last, count + due.len());
            // They leave in this order, over one connection.
            let sent = join_all(log.pack(&due).iter().map(|entry| log.add_once(entry))).await;
            sent.into_iter().collect::<Result<(), _>>()?;
            self.store.remove_from_outbox(due);
        }
    }

    /// Audit entries from before, and users that expired before, are removed.
    pub fn kept_from(&self) -> Option<UnixTime> {
        self.retention.lock().map(|retention| clock::now() - retention.as_secs() as i64)
    }

    /// Every replica removes the records of a kind that expired by a time, first from the log.
    pub async fn remove_expired(&self, kind: &'static str, by: UnixTime) -> Result<(), LogError> {
        let log = &self.progress.state.borrow().current_since(None)?.clone();
        loop {
            let expired = self.store.expired(kind, by, AT_ONCE)?;
            if expired.is_empty() {
                return Ok(());
            }
            try_join_all(expired.iter().map(|(_, version)| log.stream.delete_message(version - log.header.base)))
                .await?;
            expired.into_iter().for_each(|(id, version)| self.store.remove(kind, id, version));
            self.store.flush().await?;
        }
    }

    /// One replica trims the audit trail for all.
    pub async fn trim(&self) -> Result<(), LogError> {
        let log = &self.progress.state.borrow().current_since(None)?.clone();
        let (audit_from, mut trimmed) = (self.kept_from(), 0);
        loop {
            let bytes = log.stream.info().await?.ok_or(LogError::Missing)?.state.bytes;
            let is_crowded = bytes as f64 > self.progress.usage().1 as f64 * AUDIT_UP_TO;
            let (before, kept) = if is_crowded { (Some(UnixTime::MAX), KEPT) } else { (audit_from, 0) };
            let Some(before) = before else { break };
            let Some(through) =
                self.store.oldest_logged(before, TRIM_AT_ONCE, kept).await?.filter(|&through| through > trimmed)
            else {
                break;
            };
            // The stream first: a replica that is new in between is told of the trim all the same.
            let filter = LogStream::subject(&log.header, &format!("{}.>", Entry::AUDIT));
            log.stream.purge_through(&filter, through - log.header.base).await?;
            log.append(&Entry::new(random_id(), Change::Trim { through })).await?;
            self.progress.catch_up().await?;
            trimmed = through;
        }
        Ok(())
    }
}
