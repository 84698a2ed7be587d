//! One compare-and-set in the stream.
//!
//! A write that got no acknowledgement may yet be stored. Sending the same entry again is safe, since only one can
//! have the expected sequence, and the log itself then shows whose that was.

use std::{collections::HashMap, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::oneshot,
    time::{Instant, timeout, timeout_at},
};

use super::{Replica, Tape};
use crate::{
    log::random_id,
    model::{AuditEntry, Change, Code, Entry, Failure, Mark, Version},
    nats::JetStreamError,
};

const SEND_AGAIN_AFTER: Duration = Duration::from_millis(100);
const HEADER_BYTES: usize = 128;

/// New records stop at this share of the stream's limit, which leaves the rest to revocations.
const NEW_RECORDS_UP_TO: f64 = 0.9;

/// The writes under way, by subject.
#[derive(Default)]
pub(super) struct Writers(Mutex<HashMap<String, Vec<Writer>>>);

struct Writer {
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

impl Writers {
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
        let writer = Writer { id: entry.id.clone(), replaces: entry.replaces, told };
        self.0.lock().entry(entry.subject()).or_default().push(writer);
        Waiting { writers: self, subject: entry.subject(), successor }
    }
}

struct Waiting<'a> {
    writers: &'a Writers,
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

impl Replica {
    /// Says whether the record still had the expected version, and so was written. Either way the store then has the
    /// outcome.
    pub(in crate::log) async fn commit(
        &self,
        change: Change,
        expected: Option<Version>,
        audit: Option<AuditEntry>,
    ) -> Result<bool, Failure> {
        let deadline = self.step_deadline();
        let tape = self.tape_since(None, deadline).await?;
        let replaces = expected.filter(|&version| version > tape.header.base);
        let entry = Entry { id: random_id(), replaces, change, audit };
        let payload = Tape::encode(&entry);
        self.check_room(&tape, &entry, payload.len())?;

        let mut waiting = self.writers.join(&entry);
        let is_outdated = || Ok::<_, Failure>(self.store.version_of(&entry.change)? != expected);
        let mut sequence = replaces.map_or(0, |version| version - tape.header.base);
        let (mut is_in_doubt, mut cause) = (false, "JetStream has not answered".to_owned());
        let successor = loop {
            if !is_in_doubt && is_outdated()? {
                return Ok(false);
            }
            // The session may be a new one by now. The subject keeps the write in its history.
            let stream = self.session().map_or_else(|| tape.stream.clone(), |session| self.stream(session));
            let sent = stream.publish(Tape::subject(&tape.header, &entry.subject()), Some(sequence), payload.clone());
            match timeout_at(deadline, sent).await {
                Ok(Ok(sequence)) => break Successor::Ours(tape.header.base + sequence),
                // Another replica has removed an expired record that this one still has.
                Ok(Err(error)) if error.is_conflict_with_nothing() && !entry.change.is_lasting() => sequence = 0,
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
            self.barrier_wanted.notify_one();
        };

        let deadline = deadline.max(Instant::now() + SEND_AGAIN_AFTER * 5);
        match successor {
            Successor::Ours(version) => {
                let mark = Mark { history: tape.header.history, version };
                self.await_applied(&mark, deadline).await.map_err(|obstacle| no_quorum(&obstacle.to_string(), true))?;
                // Replaced before it was read back, its audit entry would wait for another replica's turn.
                if let (Ok(Successor::Later), Some(audit)) = (waiting.successor.try_recv(), entry.audit) {
                    self.note_as(entry.id, audit);
                }
                Ok(true)
            }
            Successor::Later if is_in_doubt => Err(no_quorum("the record was changed again meanwhile", true)),
            Successor::Rival | Successor::Later => {
                // Writers are told before the store is.
                self.wait(deadline, |_| is_outdated().unwrap_or(true)).await;
                Ok(false)
            }
        }
    }

    fn check_room(&self, tape: &Tape, entry: &Entry, bytes: usize) -> Result<(), Failure> {
        check_size(tape, entry, bytes).map_err(|problem| Failure::new(Code::TooLarge, problem))?;
        if entry.replaces.is_none() && self.is_filled_beyond(NEW_RECORDS_UP_TO) {
            let (used, limit) = self.usage();
            let detail = format!(
                "the log has {used} of its {limit} bytes, and takes no new records; raise replication.max_bytes"
            );
            return Err(Failure::new(Code::StoreUnavailable, detail));
        }
        Ok(())
    }
}

pub(super) fn check_size(tape: &Tape, entry: &Entry, bytes: usize) -> Result<(), String> {
    let limit = tape.stream.session.max_payload().saturating_sub(HEADER_BYTES);
    if bytes <= limit {
        return Ok(());
    }
    Err(format!(
        "{} would take {bytes} bytes in the log, and the servers' max_payload leaves room for {limit}; raise it",
        entry.subject()
    ))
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
            let writers = Writers::default();
            let mut waiting = writers.join(&entry("ours", Some(5)));
            assert_eq!(writers.tell(version, &read), read.id == "ours");
            assert_eq!(waiting.successor.try_recv().ok(), expected);
            drop(waiting);
            assert!(writers.0.lock().is_empty());
        }
    }
}
