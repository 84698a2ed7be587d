//! Checks that the stream continues what the store holds, and applies it in order.

use std::{convert::Infallible, time::Duration};

use tokio::time::{Instant, sleep, timeout};
use tracing::{error, info};

use super::{BARRIER_EVERY, Obstacle, Replica, Tape};
use crate::{
    claims::text::scrub,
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
            let pause = if obstacle.is_lasting() { RETRY_AFTER * 3 } else { RETRY_AFTER };
            self.obstructed(obstacle);
            if !was_current {
                sleep(pause).await;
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
        if let Some(last) = &last
            && !is_still_there(&tape, last).await?
        {
            return Err(self.fork(&tape.header).await);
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
            let is_another = !place.follows(&tape.header);
            return Err(if is_another {
                Obstacle::Lacking("was seeded without changes that this replica holds".into())
            } else {
                lost_writes()
            });
        }
        let subject = Tape::subject(&tape.header, Entry::OPEN);
        let mut opening = stream.last_on(&subject).await?;
        if opening.is_none() && place.is_seed_of(&tape.header) && !place.follows(&tape.header) {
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
        let (mut is_whole, mut complete, mut latest, stored_before) = (false, 0, previous, self.store.position()?);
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
            self.state.send_modify(|state| state.read_at = Instant::now());
            let newest = arrivals.last().map_or(0, |arrival| arrival.version);
            if !arrivals.is_empty() || place != before {
                let has_trail = arrivals.iter().any(|arrival| arrival.is_own && arrival.entry.audit.is_some());
                match self.store.apply(arrivals, &tape.header, place.clone(), clock::now()).await {
                    Err(StoreError::Conflict) => return Err(self.fork(&tape.header).await),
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
                state.read_at = Instant::now();
                if newest > stored_before {
                    state.progress_at = Instant::now();
                }
            });
        }
    }

    /// No read proves that a replica has caught up. Reading its own write does.
    async fn keep_confirming(&self, tape: &Tape) -> Result<Infallible, Obstacle> {
        loop {
            let (sent_at, before) = (Instant::now(), self.state.borrow().complete);
            let others = self.peers_in_touch();
            let version = tape.append(&self.barrier()).await?;
            if version <= before {
                return Err(Obstacle::Unreachable("the stream has gone back".into()));
            }
            // A consumer lives on one server, and nothing announces that server's death.
            let patience = tape.stream.patience;
            while !self.wait(Instant::now() + patience, |state| state.complete >= version).await {
                if self.state.borrow().read_at.elapsed() >= patience {
                    // A slow disk is not the consumer's fault.
                    self.store.flush().await?;
                    tokio::task::yield_now().await;
                    if self.state.borrow().read_at.elapsed() >= patience {
                        return Err(Obstacle::Unreachable("its consumer has stalled".into()));
                    }
                }
            }
            // What another replica held before the barrier, a whole log has given us too. If it has not, our pushes
            // could undo changes that were answered with 200.
            let head = self.state.borrow().place.holds.clone();
            let beyond = others.into_iter().find(|other| other.hello.place.is_beyond(&tape.header, &head));
            let objection = beyond.map(|other| Obstacle::Contested(scrub(&other.hello.name)));
            self.state.send_modify(|state| {
                match &objection {
                    Some(reason) if state.objection != objection => error!(%reason, "writes fail, lookups go on"),
                    None if state.confirmed_at.is_none() => info!(version, "caught up with the log"),
                    _ => {}
                }
                state.confirmed_at = objection.is_none().then_some(sent_at);
                state.has_caught_up |= objection.is_none();
                state.objection = objection;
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

    /// Remembers that the log has lost writes.
    async fn fork(&self, header: &Header) -> Obstacle {
        let forked = async {
            let place = self.store.place()?;
            if place.holds.history == header.history { self.store.set_place(&place.forked()).await } else { Ok(()) }
        };
        forked.await.map_or_else(Obstacle::from, |()| lost_writes())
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
async fn is_still_there(tape: &Tape, last: &LastEntry) -> Result<bool, Obstacle> {
    let Some(found) = tape.stream.last_on(&Tape::subject(&tape.header, &last.subject)).await? else { return Ok(false) };
    let version = tape.header.base + found.sequence;
    Ok(version > last.version || (version == last.version && decode(&found)?.id == last.id))
}

fn decode(stored: &Stored) -> Result<Entry, Obstacle> {
    serde_json::from_slice(&stored.payload)
        .map_err(|_| Obstacle::Lacking(format!("has a message that cannot be read, at sequence {}", stored.sequence)))
}

fn lost_writes() -> Obstacle {
    Obstacle::Lacking("has lost writes that this replica holds".into())
}
