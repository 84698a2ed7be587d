//! Checks that the stream continues what the store holds, and applies it in order.

use std::{convert::Infallible, time::Duration};

use tokio::time::{Instant, sleep, timeout};
use tracing::{error, info};

use super::{BARRIER_EVERY, Obstacle, Replica, Tape};
use crate::{
    clock,
    log::random_id,
    model::{Change, Entry, Following, Header, LastEntry, Mark, Place, Version},
    nats::{Session, Stored, Stream, StreamInfo},
    store::{Arrival, StoreError},
};

const RETRY_AFTER: Duration = Duration::from_millis(200);

const INSPECT_EVERY: Duration = Duration::from_secs(2);
const REMINDER: Duration = Duration::from_secs(60);

impl Replica {
    pub(super) async fn keep_following(&self, session: &Session) {
        let mut reported: Option<(Obstacle, Instant)> = None;
        loop {
            let Err(obstacle) = self.follow(&self.stream(session.clone())).await;
            let was_current = self.state.borrow().confirmed_at.is_some();
            if was_current
                || reported.as_ref().is_none_or(|(earlier, at)| *earlier != obstacle || at.elapsed() > REMINDER)
            {
                error!(reason = %obstacle, "not following the log: writes fail, lookups go on");
                reported = Some((obstacle.clone(), Instant::now()));
            }
            self.obstructed(obstacle);
            if !was_current {
                sleep(RETRY_AFTER).await;
            }
        }
    }

    async fn follow(&self, stream: &Stream) -> Result<Infallible, Obstacle> {
        // A commit of the last round may still be under way.
        self.store.flush().await?;
        let place = self.store.place()?;
        self.state.send_modify(|state| state.place = place.clone());
        let (tape, opened) = self.open(stream, &place).await?;

        // Only an acknowledged write shows that the leader who answers is not one that has been cut off.
        tape.append(&self.barrier()).await?;
        let last = place.following.clone().filter(|_| place.follows(&tape.header)).and_then(|following| following.last);
        if let Some(last) = &last {
            check_still_there(&tape, last).await?;
        }
        self.state.send_modify(|state| (state.tape, state.complete) = (Ok(tape.clone()), 0));
        tokio::select! {
            stopped = self.keep_applying(&tape, place, last, opened) => stopped,
            stopped = self.keep_confirming(&tape) => stopped,
            stopped = self.keep_inspecting(&tape) => stopped,
            stopped = self.keep_sending_trail(&tape) => stopped,
        }
    }

    /// Creates and seeds the stream if that is up to this replica. Also returns the version at which the seed ends.
    async fn open(&self, stream: &Stream, place: &Place) -> Result<(Tape, Version), Obstacle> {
        let info = match stream.info().await? {
            Some(info) => info,
            None => self.create_first(stream, place).await?,
        };
        let tape = Tape { stream: stream.clone(), header: header_of(&info)? };
        if !place.may_follow(&tape.header) {
            return Err(Obstacle::Lacking("was seeded without changes that this replica holds".into()));
        }
        let subject = Tape::subject(&tape.header, Entry::OPEN);
        let mut opening = stream.last_on(&subject).await?;
        if opening.is_none() && place.is_seed_of(&tape.header) {
            self.seed(&tape).await?;
            opening = stream.last_on(&subject).await?;
        }
        match opening {
            Some(opening) => Ok((tape.clone(), tape.header.base + opening.sequence)),
            None if place.follows(&tape.header) => Err(lost_writes()),
            None => Err(Obstacle::Unready("another replica is seeding it".into())),
        }
    }

    async fn keep_applying(
        &self,
        tape: &Tape,
        mut place: Place,
        mut last: Option<LastEntry>,
        opened: Version,
    ) -> Result<Infallible, Obstacle> {
        let Header { history, base, ancestors, .. } = &tape.header;
        // From the last lasting entry on, since only that one has been checked.
        let mut previous = last.as_ref().map_or(*base, |last| last.version);
        let mut reader = tape.stream.read_after(previous - base).await?;
        let (mut is_whole, mut complete, mut latest) = (false, 0, previous);
        loop {
            let (mut arrivals, before, mut has_accounts, mut growth) = (Vec::new(), place.clone(), false, 0);
            for delivered in reader.next().await? {
                let (version, entry) = (base + delivered.stored.sequence, decode(&delivered.stored)?);
                if version <= previous {
                    return Err(Obstacle::Unreachable("its consumer has gone back".into()));
                }
                is_whole = delivered.is_last || (is_whole && version == previous + 1);
                previous = version;
                if entry.change.is_lasting() {
                    last = Some(LastEntry { subject: entry.subject(), version, id: entry.id.clone() });
                }
                if is_whole && version >= opened {
                    complete = version;
                    place.holds =
                        Mark { history: history.clone(), version: last.as_ref().map_or(opened, |last| last.version) };
                    place.ancestors.clone_from(ancestors);
                }
                if entry.change.is_record() {
                    latest = version;
                }
                has_accounts |= matches!(entry.change, Change::Account(_));
                if !matches!(entry.change, Change::Barrier { .. }) {
                    growth += if entry.replaces.is_none() { delivered.stored.payload.len() as u64 } else { 0 };
                    arrivals.push(Arrival { is_own: self.writers.tell(version, &entry), version, entry });
                }
            }
            place.following = Some(Following { history: history.clone(), last: last.clone() });
            self.state.send_modify(|state| state.progress_at = Instant::now());
            if !arrivals.is_empty() || place != before {
                let has_trail = arrivals.iter().any(|arrival| arrival.is_own && arrival.entry.audit.is_some());
                match self.store.apply(arrivals, &tape.header, place.clone(), clock::now()).await {
                    Err(StoreError::Conflict) => return Err(lost_writes()),
                    applied => applied?,
                }
                if has_trail {
                    self.outbox_filled.notify_one();
                }
            }
            self.state.send_modify(|state| {
                match state.is_current_since(None) {
                    // A burst could fill the stream between two inspections.
                    true => state.bytes += growth,
                    false => state.late_arrivals += u64::from(has_accounts),
                }
                (state.place, state.complete, state.latest) = (place.clone(), complete, latest);
                state.progress_at = Instant::now();
            });
        }
    }

    /// No read proves that a replica has caught up. Reading its own write does.
    async fn keep_confirming(&self, tape: &Tape) -> Result<Infallible, Obstacle> {
        loop {
            let (sent_at, before) = (Instant::now(), self.state.borrow().complete);
            let version = tape.append(&self.barrier()).await?;
            if version <= before {
                return Err(Obstacle::Unreachable("the stream has gone back".into()));
            }
            // A consumer lives on one server, and nothing announces that server's death.
            let patience = tape.stream.patience;
            while !self.wait(Instant::now() + patience, |state| state.complete >= version).await {
                if self.state.borrow().progress_at.elapsed() >= patience {
                    // A slow disk is not the consumer's fault.
                    self.store.flush().await?;
                    tokio::task::yield_now().await;
                    if self.state.borrow().progress_at.elapsed() >= patience {
                        return Err(Obstacle::Unreachable("its consumer has stalled".into()));
                    }
                }
            }
            self.state.send_modify(|state| {
                if state.confirmed_at.replace(sent_at).is_none() {
                    info!(version, "caught up with the log");
                }
                state.has_caught_up = true;
            });
            timeout(BARRIER_EVERY, self.barrier_wanted.notified()).await.ok();
        }
    }

    /// A purge does not disturb a consumer.
    async fn keep_inspecting(&self, tape: &Tape) -> Result<Infallible, Obstacle> {
        loop {
            // The barriers notice a stream that does not answer.
            if let Ok(Some(info)) = tape.stream.info().await {
                header_of(&info)?;
                self.state.send_modify(|state| (state.bytes, state.limits) = (info.bytes, info.limits()));
            }
            sleep(INSPECT_EVERY).await;
        }
    }

    fn barrier(&self) -> Entry {
        Entry::new(random_id(), Change::Barrier { replica: self.name.clone() })
    }
}

/// Fails for a stream that cannot be the whole log.
pub(super) fn header_of(info: &StreamInfo) -> Result<Header, Obstacle> {
    let text = info.config["metadata"][super::seed::HEADER].as_str().unwrap_or_default();
    let header: serde_json::Value = serde_json::from_str(text).unwrap_or_default();
    if header["format"].as_u64() > Some(Header::FORMAT.into()) {
        return Err(Obstacle::Newer);
    }
    match serde_json::from_value(header) {
        Ok(_) if info.first_sequence > 1 => Err(Obstacle::Lacking("has been purged".into())),
        Ok(header) => Ok(header),
        Err(_) => Err(Obstacle::Lacking("is in a stream that claimward did not make".into())),
    }
}

/// An entry that replaced it is checked when it is applied.
async fn check_still_there(tape: &Tape, last: &LastEntry) -> Result<(), Obstacle> {
    let found = tape.stream.last_on(&Tape::subject(&tape.header, &last.subject)).await?.ok_or_else(lost_writes)?;
    let version = tape.header.base + found.sequence;
    if version > last.version || (version == last.version && decode(&found)?.id == last.id) {
        return Ok(());
    }
    Err(lost_writes())
}

fn decode(stored: &Stored) -> Result<Entry, Obstacle> {
    serde_json::from_slice(&stored.payload)
        .map_err(|_| Obstacle::Lacking(format!("has a message that cannot be read, at sequence {}", stored.sequence)))
}

fn lost_writes() -> Obstacle {
    Obstacle::Lacking("has lost writes that this replica holds".into())
}
