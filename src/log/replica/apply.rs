//! Applies the stream's entries to the store, in order and in batches.

use std::convert::Infallible;

use tokio::time::Instant;

use super::{
    follow::Follower,
    stream::{LogError, LogStream, decode},
};
use crate::{
    clock,
    model::{Change, Entry, Following, Header, HistoryVersion, LastEntry, LogPosition, Version},
    nats::{Delivered, PullConsumer},
    store::{ReceivedEntry, StoreError},
};

type Batch = Vec<(Delivered, Entry)>;

pub(super) struct Applier<'a> {
    follower: &'a Follower<'a>,
    log: &'a LogStream,
    place: LogPosition,
    /// The last entry that is lasting.
    last: Option<LastEntry>,
    /// Of the last one that is not the lease's.
    last_change: Version,
    /// Where the seed ends.
    opened: Version,
    /// Of the entry that was read last.
    previous: Version,
    /// Whether the store has every entry up to that one.
    is_whole: bool,
    /// As in the state of the progress.
    complete: Version,
    latest: Version,
    stored_before: Version,
}

impl<'a> Applier<'a> {
    /// It goes on from `last`, since only that entry has been checked.
    pub fn new(
        follower: &'a Follower<'a>,
        log: &'a LogStream,
        place: LogPosition,
        last: Option<LastEntry>,
        opened: Version,
    ) -> Result<Self, LogError> {
        let previous = last.as_ref().map_or(log.header.base, |last| last.version);
        let noted = place.following.as_ref().and_then(|following| following.last_change);
        Ok(Self {
            last_change: last.as_ref().map_or(0, |last| noted.unwrap_or(last.version)),
            is_whole: false,
            complete: 0,
            latest: previous,
            stored_before: follower.store.position()?,
            follower,
            log,
            place,
            last,
            opened,
            previous,
        })
    }

    pub async fn run(mut self) -> Result<Infallible, LogError> {
        let mut consumer = self.log.stream.read_after(self.previous - self.log.header.base).await?;
        let mut batch = read(&mut consumer).await?;
        loop {
            // Otherwise a batch that was read ahead would be a small one, and take a commit of its own.
            batch = if consumer.is_far_behind() {
                tokio::try_join!(biased; self.apply(batch), read(&mut consumer))?.1
            } else {
                self.apply(batch).await?;
                read(&mut consumer).await?
            };
        }
    }

    async fn apply(&mut self, batch: Batch) -> Result<(), LogError> {
        let (Follower { store, progress, peers, writer, audit, changes, .. }, header) =
            (self.follower, &self.log.header);
        let (mut arrivals, before, mut growth) = (Vec::with_capacity(batch.len()), self.place.clone(), 0);
        let delivered_through = peers.delivered_through(&header.history);
        for (Delivered { stored, is_last }, entry) in batch {
            let version = header.base + stored.sequence;
            self.advance(version, &entry, is_last)?;
            if !matches!(entry.change, Change::Barrier { .. }) {
                growth += if entry.replaces.is_none() { stored.payload.len() as u64 } else { 0 };
                let is_own = writer.pending.tell(version, &entry);
                arrivals.push(ReceivedEntry { is_own, is_delivered: version <= delivered_through, version, entry });
            }
        }
        let (history, last, last_change) = (header.history.clone(), self.last.clone(), Some(self.last_change));
        self.place.following = Some(Following { history, last, last_change });
        // Before the store shows them, so that no question names an earlier version than its asker has read.
        progress.state.send_if_modified(|state| {
            (state.latest, state.read_at) = (self.latest, Instant::now());
            false
        });
        let has_records = arrivals.iter().any(|arrival| arrival.entry.change.is_record());
        let newest = arrivals.last().map_or(0, |arrival| arrival.version);
        if !arrivals.is_empty() || self.place != before {
            let has_audit = arrivals.iter().any(|arrival| arrival.is_own && arrival.entry.audit.is_some());
            match store.apply(arrivals, header, self.place.clone(), clock::now()).await {
                Err(StoreError::Conflict) => return Err(self.follower.fork(header).await),
                applied => applied?,
            }
            if has_audit {
                audit.filled.notify_one();
            }
        }
        progress.state.send_modify(|state| {
            if state.is_current_since(None) {
                // A burst could fill the stream between two inspections.
                state.bytes += growth;
                if self.complete > state.complete {
                    state.alive_at = Instant::now();
                }
            }
            (state.place, state.complete) = (self.place.clone(), self.complete);
            state.read_at = Instant::now();
            if newest > self.stored_before {
                state.advanced_at = Instant::now();
            }
        });
        if has_records {
            changes.send_replace(());
        }
        Ok(())
    }

    /// Works out what the store will hold once it has this entry. `is_last` if the stream had nothing after it.
    fn advance(&mut self, version: Version, entry: &Entry, is_last: bool) -> Result<(), LogError> {
        let Header { history, ancestors, .. } = &self.log.header;
        if version <= self.previous {
            return Err(LogError::Unreachable("its consumer has gone back".into()));
        }
        self.is_whole = is_last || (self.is_whole && version == self.previous + 1);
        self.previous = version;
        if entry.change.is_lasting() {
            let (subject, user_expiry) = (entry.subject(), entry.change.user_expiry());
            self.last = Some(LastEntry { subject, version, id: entry.id.clone(), user_expiry });
            self.last_change = if entry.change.is_lease() { self.last_change } else { version };
        }
        if self.is_whole && version >= self.opened {
            self.complete = version;
            self.place.holds = HistoryVersion { history: history.clone(), version: self.last_change.max(self.opened) };
            self.place.ancestors.clone_from(ancestors);
        }
        if entry.change.is_record() {
            self.latest = version;
        }
        Ok(())
    }
}

async fn read(consumer: &mut PullConsumer) -> Result<Batch, LogError> {
    let decoded = |delivered: Delivered| decode(&delivered.stored).map(|entry| (delivered, entry));
    consumer.next().await?.into_iter().map(decoded).collect()
}
