//! Checks that the stream continues what the store holds, and that this replica keeps up with it.

use std::{convert::Infallible, time::Duration};

use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout_at},
};
use tracing::{error, info};

use super::{
    apply::Applier,
    audit::AuditQueue,
    commit::Writer,
    peers::Peers,
    progress::{BARRIER_EVERY, Progress},
    seed::Seeder,
    stream::{LogError, LogStream, header_of, limits_of},
};
use crate::{
    claims::UnixTime,
    claims::text::scrub,
    log::ids::random_id,
    model::{Change, Entry, Header, Hello, HistoryVersion, LastEntry, LogPosition, Version},
    nats::{LogThrottle, Session, Stream},
    store::Store,
};

/// Servers that have just started elect a leader first, and replicas then race to create the stream.
const JETSTREAM_STARTS_WITHIN: Duration = Duration::from_secs(30);
const RETRY_AFTER: Duration = Duration::from_millis(200);

const INSPECT_EVERY: Duration = Duration::from_secs(2);

/// The other replicas wait this much longer for a barrier than the lease holder, so that one serves them all.
const HOLDERS_HEAD_START: Duration = Duration::from_secs(1);

/// The requests that have waited for a barrier mostly write within this, and such a write serves as the next barrier.
const WRITES_FOLLOW_WITHIN: Duration = Duration::from_millis(5);

pub(super) struct Follower<'a> {
    pub store: &'a Store,
    pub progress: &'a Progress,
    pub peers: &'a Peers,
    pub seeder: &'a Seeder,
    pub writer: &'a Writer,
    pub audit: &'a AuditQueue,
    pub changes: &'a watch::Sender<()>,
    pub leads: &'a (dyn Fn() -> bool + Sync),
}

impl Follower<'_> {
    pub async fn run(&self, session: &Session) {
        let (mut throttle, mut has_followed) = (LogThrottle::default(), false);
        loop {
            let Err(error) = self.follow(&self.progress.stream(session.clone())).await;
            let was_current = self.progress.state.borrow().confirmed_at.is_some();
            has_followed |= was_current;
            if throttle.is_due(&error.to_string()) || was_current {
                if has_followed || error.is_lasting() || session.opened_at().elapsed() > JETSTREAM_STARTS_WITHIN {
                    error!(reason = %error, "not following the log: writes fail, lookups go on");
                } else {
                    info!(reason = %error, "waiting for JetStream; not following the log: writes fail, lookups go on");
                }
            }
            let pause = if error.is_lasting() { RETRY_AFTER * 3 } else { RETRY_AFTER };
            self.progress.stop(error);
            self.changes.send_replace(());
            if !was_current {
                sleep(pause).await;
            }
        }
    }

    async fn follow(&self, stream: &Stream) -> Result<Infallible, LogError> {
        // A commit of the last round may still be under way.
        self.store.flush().await?;
        let place = self.store.log_position()?;
        self.progress.state.send_modify(|state| state.place = place.clone());
        let (log, opened) = self.open(stream, &place).await?;

        // Only an acknowledged write shows that the leader who answers is not one that has been cut off.
        log.append(&self.barrier()).await?;
        let last = place.following.clone().filter(|_| place.follows(&log.header)).and_then(|following| following.last);
        if let Some(last) = &last
            && !is_still_there(&log, last, self.audit.kept_from()).await?
        {
            return Err(self.fork(&log.header).await);
        }
        self.progress.state.send_modify(|state| (state.log, state.complete) = (Ok(log.clone()), 0));
        tokio::select! {
            stopped = Applier::new(self, &log, place, last, opened)?.run() => stopped,
            stopped = self.keep_confirming(&log) => stopped,
            stopped = self.keep_inspecting(&log) => stopped,
            stopped = self.audit.keep_sending(&log) => stopped,
        }
    }

    /// Creates and seeds the stream if that is up to this replica. Also returns the version at which the seed ends.
    async fn open(&self, stream: &Stream, place: &LogPosition) -> Result<(LogStream, Version), LogError> {
        let info = match stream.info().await? {
            Some(info) => info,
            None => self.seeder.create_first(stream, place).await?,
        };
        let log = LogStream { stream: stream.clone(), header: header_of(&info)? };
        if !place.may_follow(&log.header) {
            let is_another = !place.follows(&log.header);
            return Err(if is_another {
                LogError::Lacking("was seeded without changes that this replica holds".into())
            } else {
                lost_writes()
            });
        }
        let mut opening = log.last_message(Entry::OPEN).await?;
        if opening.is_none() && place.is_source_of(&log.header) && !place.follows(&log.header) {
            self.seeder.seed(&log).await?;
            opening = log.last_message(Entry::OPEN).await?;
        }
        match opening {
            Some((version, _)) => Ok((log, version)),
            None if place.follows(&log.header) => Err(lost_writes()),
            None => Err(LogError::Unready("another replica is seeding it".into())),
        }
    }

    /// No read proves that a replica has caught up. Reading its own write does.
    async fn keep_confirming(&self, log: &LogStream) -> Result<Infallible, LogError> {
        let mut writes_due_by = Instant::now();
        loop {
            let (sent_at, before) = (Instant::now(), self.progress.state.borrow().complete);
            let others = self.peers.in_touch();
            let version = match self.writer.next_write.wait(writes_due_by).await {
                Some(written) if written.history == log.header.history => written.version,
                _ => log.append(&self.barrier()).await?,
            };
            if version <= before {
                return Err(LogError::Unreachable("the stream has gone back".into()));
            }
            // A consumer lives on one server, and nothing announces that server's death.
            let timeout = log.stream.request_timeout;
            while !self.progress.wait(Instant::now() + timeout, |state| state.complete >= version).await {
                if self.progress.state.borrow().read_at.elapsed() >= timeout {
                    // A slow disk is not the consumer's fault.
                    self.store.flush().await?;
                    tokio::task::yield_now().await;
                    if self.progress.state.borrow().read_at.elapsed() >= timeout {
                        return Err(LogError::Unreachable("its consumer has stalled".into()));
                    }
                }
            }
            // What another replica held before the barrier, a whole log has given us too. If it has not, our pushes
            // could undo changes that were answered with 200.
            let head = self.head();
            let beyond = others.into_iter().find(|other| other.place.is_beyond(&log.header, &head));
            let objection = beyond.map(|other| LogError::Contested(scrub(&other.name)));
            let was_current = self.progress.is_current_since(None);
            self.progress.state.send_modify(|state| {
                match &objection {
                    Some(reason) if state.objection != objection => error!(%reason, "writes fail, lookups go on"),
                    None if state.confirmed_at.is_none() => info!(version, "caught up with the log"),
                    _ => {}
                }
                (state.confirmed_at, state.alive_at) =
                    (objection.is_none().then_some(sent_at), state.alive_at.max(sent_at));
                state.has_caught_up |= objection.is_none();
                state.objection = objection;
            });
            if was_current != self.progress.is_current_since(None) {
                self.changes.send_replace(());
            }
            writes_due_by = Instant::now() + WRITES_FOLLOW_WITHIN;
            self.next_barrier_due(&log.header).await;
        }
    }

    /// Once caught up, a replica knows from anybody's entries that it still follows the log.
    async fn next_barrier_due(&self, header: &Header) {
        let quiet_for = BARRIER_EVERY + if (self.leads)() { Duration::ZERO } else { HOLDERS_HEAD_START };
        loop {
            let alive_at = self.progress.state.borrow().alive_at;
            let is_wanted = timeout_at(alive_at + quiet_for, self.progress.barrier_wanted.notified()).await.is_ok();
            let head = self.head();
            let is_ahead = |other: &Hello| other.place.is_beyond(header, &head);
            if is_wanted
                || self.progress.state.borrow().alive_at == alive_at
                || self.peers.in_touch().iter().any(is_ahead)
            {
                return;
            }
        }
    }

    /// A purge does not disturb a consumer.
    async fn keep_inspecting(&self, log: &LogStream) -> Result<Infallible, LogError> {
        loop {
            // The barriers notice a stream that does not answer.
            if let Ok(Some(info)) = log.stream.info().await {
                header_of(&info)?;
                self.progress
                    .state
                    .send_modify(|state| (state.bytes, state.limits) = (info.state.bytes, limits_of(&info)));
            }
            sleep(INSPECT_EVERY).await;
        }
    }

    /// Remembers that the log has lost writes.
    pub(super) async fn fork(&self, header: &Header) -> LogError {
        let forked = async {
            let place = self.store.log_position()?;
            if place.holds.history == header.history {
                self.store.set_log_position(&place.forked()).await
            } else {
                Ok(())
            }
        };
        forked.await.map_or_else(LogError::from, |()| lost_writes())
    }

    /// The lease counts here, as it does for replicas of a release that does not know it.
    fn head(&self) -> HistoryVersion {
        let LogPosition { holds, following, .. } = self.progress.place();
        let last = following.filter(|it| it.history == holds.history).and_then(|it| it.last);
        HistoryVersion { version: last.map_or(0, |last| last.version).max(holds.version), ..holds }
    }

    fn barrier(&self) -> Entry {
        Entry::new(random_id(), Change::Barrier { replica: self.peers.name.clone() })
    }
}

/// An entry that replaced it is checked when it is applied. A user that expired before `kept_from` may be pruned.
async fn is_still_there(log: &LogStream, last: &LastEntry, kept_from: Option<UnixTime>) -> Result<bool, LogError> {
    Ok(match log.last_message(&last.subject).await? {
        Some((version, entry)) => version > last.version || (version == last.version && entry.id == last.id),
        None => last.user_expiry.is_some() && last.user_expiry <= kept_from,
    })
}

fn lost_writes() -> LogError {
    LogError::Lacking("has lost writes that this replica holds".into())
}
