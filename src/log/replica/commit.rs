//! One compare-and-set in the stream.
//!
//! A write that got no acknowledgement may yet be stored. Sending the same entry again is safe, since only one can
//! have the expected sequence, and the log itself then shows whose that was.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::oneshot,
    time::{Instant, timeout, timeout_at},
};

use super::{audit::AuditQueue, next_write::NextWrite, progress::Progress, stream::LogStream};
use crate::{
    log::ids::rising_id,
    model::{AuditEntry, Change, Code, Entry, Failure, HistoryVersion, Version},
    nats::JetStreamError,
    store::Store,
};

const SEND_AGAIN_AFTER: Duration = Duration::from_millis(100);

/// New records stop at this share of the stream's limit, which leaves the rest to revocations.
const NEW_RECORDS_UP_TO: f64 = 0.9;

pub struct Writer {
    pub(super) pending: PendingWrites,
    pub(super) next_write: NextWrite,
    store: Store,
    progress: Arc<Progress>,
    audit: Arc<AuditQueue>,
}

/// By subject.
#[derive(Default)]
pub(super) struct PendingWrites(Mutex<HashMap<String, Vec<PendingWrite>>>);

struct PendingWrite {
    id: String,
    replaces: Option<Version>,
    told: oneshot::Sender<Successor>,
}

/// The first entry that was read after the one that a write expects.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Successor {
    Ours(Version),
    /// It has replaced the expected entry, so ours never can.
    Rival,
    /// The entry between was replaced before it was read.
    Later,
}

impl PendingWrites {
    /// Says whether the entry is of a write under way.
    pub fn tell(&self, version: Version, entry: &Entry) -> bool {
        let (mut writers, mut is_own) = (self.0.lock(), false);
        let Some(waiting) = (!writers.is_empty()).then(|| writers.get_mut(&entry.subject())).flatten() else {
            return false;
        };
        for writer in waiting.extract_if(.., |writer| writer.replaces < Some(version)) {
            is_own |= writer.id == entry.id;
            let successor = match () {
                () if writer.id == entry.id => Successor::Ours(version),
                () if writer.replaces == entry.replaces => Successor::Rival,
                () => Successor::Later,
            };
            // One who has given up needs no answer.
            writer.told.send(successor).ok();
        }
        is_own
    }

    fn join(&self, entry: &Entry) -> Waiting<'_> {
        let (told, successor) = oneshot::channel();
        let writer = PendingWrite { id: entry.id.clone(), replaces: entry.replaces, told };
        self.0.lock().entry(entry.subject()).or_default().push(writer);
        Waiting { writers: self, subject: entry.subject(), successor }
    }
}

struct Waiting<'a> {
    writers: &'a PendingWrites,
    subject: String,
    successor: oneshot::Receiver<Successor>,
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.successor.close();
        let mut writers = self.writers.0.lock();
        if let Some(waiting) = writers.get_mut(&self.subject) {
            waiting.retain(|writer| !writer.told.is_closed());
            if waiting.is_empty() {
                writers.remove(&self.subject);
            }
        }
    }
}

impl Writer {
    pub(super) fn new(store: Store, progress: Arc<Progress>, audit: Arc<AuditQueue>) -> Self {
        Self { pending: PendingWrites::default(), next_write: NextWrite::default(), store, progress, audit }
    }

    /// Says whether the record still had the expected version, and so was written. Either way the store then has the
    /// outcome.
    pub async fn commit(
        &self,
        change: Change,
        expected: Option<Version>,
        audit: Vec<AuditEntry>,
    ) -> Result<bool, Failure> {
        let deadline = self.progress.step_deadline();
        let log = self.progress.current_log(None, deadline).await?;
        let replaces = expected.filter(|&version| version > log.header.base);
        let mut audit = audit.into_iter();
        let entry = Entry { id: rising_id(), replaces, change, audit: audit.next(), more_audit: audit.collect() };
        let payload = log.encode(&entry);
        self.check_room(&log, &entry, payload.len())?;

        let mut waiting = self.pending.join(&entry);
        let is_outdated = || Ok::<_, Failure>(self.store.version_of(&entry.change)? != expected);
        let mut sequence = replaces.map_or(0, |version| version - log.header.base);
        let (mut is_in_doubt, mut cause) = (false, "JetStream has not answered".to_owned());
        let successor = loop {
            if !is_in_doubt && is_outdated()? {
                return Ok(false);
            }
            // The session may be a new one by now. The subject keeps the write in its history.
            let stream =
                self.progress.session().map_or_else(|| log.stream.clone(), |session| self.progress.stream(session));
            let sent =
                stream.publish(LogStream::subject(&log.header, &entry.subject()), Some(sequence), payload.clone());
            let watcher = self.next_write.claim();
            let outcome = timeout_at(deadline, sent).await;
            if let (Some(watcher), Ok(Ok(sequence))) = (watcher, &outcome) {
                let (history, version) = (log.header.history.clone(), log.header.base + sequence);
                // One who has given up needs no answer.
                watcher.send(HistoryVersion { history, version }).ok();
            }
            match outcome {
                Ok(Ok(sequence)) => break Successor::Ours(log.header.base + sequence),
                // Another replica has removed an expired record that this one still has.
                Ok(Err(error)) if error.is_subject_empty() && entry.change.may_be_pruned() => sequence = 0,
                Ok(Err(error)) if error.is_conflict() => cause = error.to_string(),
                Ok(Err(error)) if error.is_full() && !is_in_doubt => return Err(full(&error)),
                Ok(Err(error)) => (is_in_doubt, cause) = (true, error.to_string()),
                Err(_) => is_in_doubt = true,
            }
            if let Ok(Ok(successor)) = timeout(SEND_AGAIN_AFTER, &mut waiting.successor).await {
                break successor;
            }
            if Instant::now() >= deadline {
                return Err(no_quorum(&cause, is_in_doubt));
            }
            self.progress.barrier_wanted.notify_one();
        };

        let deadline = deadline.max(Instant::now() + SEND_AGAIN_AFTER * 5);
        match successor {
            Successor::Ours(version) => {
                let mark = HistoryVersion { history: log.header.history, version };
                self.progress
                    .await_applied(&mark, deadline)
                    .await
                    .map_err(|error| no_quorum(&error.to_string(), true))?;
                // Replaced before it was read back, its audit entry would wait for another replica's turn.
                if waiting.successor.try_recv() == Ok(Successor::Later) {
                    entry.audit_entries().for_each(|(id, audit)| self.audit.note_as(id, audit.clone()));
                }
                Ok(true)
            }
            Successor::Later if is_in_doubt => Err(no_quorum("the record was changed again meanwhile", true)),
            Successor::Rival | Successor::Later => {
                // Pending writes are told before the store is.
                self.progress.wait(deadline, |_| is_outdated().unwrap_or(true)).await;
                Ok(false)
            }
        }
    }

    fn check_room(&self, log: &LogStream, entry: &Entry, bytes: usize) -> Result<(), Failure> {
        log.check_size(entry, bytes).map_err(|problem| Failure::new(Code::TooLarge, problem))?;
        // Without a lease, no revocation could be delivered.
        if entry.replaces.is_none() && !entry.change.is_lease() && self.progress.is_filled_beyond(NEW_RECORDS_UP_TO) {
            let (used, limit) = self.progress.usage();
            let detail = format!(
                "the log has {used} of its {limit} bytes, and takes no new records; raise replication.max_bytes"
            );
            return Err(Failure::new(Code::StoreUnavailable, detail));
        }
        Ok(())
    }
}

fn full(error: &JetStreamError) -> Failure {
    Failure::new(Code::StoreUnavailable, format!("the log is full; raise replication.max_bytes ({error})"))
}

fn no_quorum(cause: &str, is_in_doubt: bool) -> Failure {
    let outcome = if is_in_doubt { "it may yet take effect" } else { "nothing was stored" };
    Failure::new(Code::NoQuorum, format!("the log has not confirmed the write, and {outcome}; repeat it ({cause})"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_writer_learns_from_the_next_entry_whether_its_own_was_stored() {
        let entry = |id: &str, replaces| Entry { replaces, ..Entry::new(id.into(), Change::Trim { through: 0 }) };
        let cases = [
            (7, entry("ours", Some(5)), Some(Successor::Ours(7))),
            (7, entry("theirs", Some(5)), Some(Successor::Rival)),
            (9, entry("theirs", Some(7)), Some(Successor::Later)),
            // The expected entry itself, read again after a reconnect.
            (5, entry("earlier", Some(2)), None),
        ];
        for (version, read, expected) in cases {
            let writers = PendingWrites::default();
            let mut waiting = writers.join(&entry("ours", Some(5)));
            assert_eq!(writers.tell(version, &read), read.id == "ours");
            assert_eq!(waiting.successor.try_recv().ok(), expected);
            drop(waiting);
            assert!(writers.0.lock().is_empty());
        }
    }
}
