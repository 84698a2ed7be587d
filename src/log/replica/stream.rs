//! The JetStream stream as the log of one history, and why it may not be usable.

use std::time::Duration;

use bytes::Bytes;
use tokio::time::{Instant, sleep};

use crate::{
    model::{Code, Entry, Failure, Header, NotedAudit, Version},
    nats::{JetStreamError, StoredMessage, Stream, StreamInfo},
    store::StoreError,
};

pub(super) const STREAM: &str = "CLAIMWARD";

/// The key of the header in the stream's metadata.
pub(super) const HEADER: &str = "claimward";

const HEADER_BYTES: usize = 128;
const RIVAL_ARRIVES: Duration = Duration::from_millis(20);

#[derive(Clone)]
pub(super) struct LogStream {
    pub stream: Stream,
    pub header: Header,
}

/// Why the log is not being followed.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum LogError {
    #[error("the log cannot be reached: {0}")]
    Unreachable(String),
    #[error("the log is being set up: {0}")]
    Unready(String),
    #[error(
        "the log's stream is gone; this replica keeps its data, and `claimward replication reseed` restores writes"
    )]
    Missing,
    #[error("the log {0}; this replica keeps its data, and `claimward replication reseed` restores writes")]
    Lacking(String),
    #[error(
        "replica {0} holds changes that the log lacks; run `claimward replication reseed`, or stop that replica and empty its data folder"
    )]
    Contested(String),
    #[error("the log was made by a newer release of claimward")]
    Newer,
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl From<JetStreamError> for LogError {
    fn from(error: JetStreamError) -> Self {
        Self::Unreachable(error.to_string())
    }
}

impl From<LogError> for Failure {
    fn from(error: LogError) -> Self {
        match error {
            LogError::Store(error) => error.into(),
            error => Self::new(Code::NoQuorum, error.to_string()),
        }
    }
}

impl LogError {
    /// Whether somebody has to act.
    pub(super) fn is_lasting(&self) -> bool {
        matches!(self, Self::Missing | Self::Lacking(_) | Self::Contested(_) | Self::Newer)
    }
}

impl LogStream {
    /// The history is part of every subject, so that a write which is meant for one stream cannot get into the next.
    pub fn subject(header: &Header, rest: &str) -> String {
        format!("claimward.log.{}.{rest}", header.history)
    }

    pub fn encode(&self, entry: &Entry) -> Bytes {
        entry.encode(self.header.format).expect("entries have only text as keys").into()
    }

    /// The version of the subject's entry, and the entry.
    pub async fn last_message(&self, subject: &str) -> Result<Option<(Version, Entry)>, LogError> {
        let stored = self.stream.last_message(&Self::subject(&self.header, subject)).await?;
        stored.map(|stored| Ok((self.header.base + stored.sequence, decode(&stored)?))).transpose()
    }

    /// Adds an entry that needs no compare-and-set, and returns its version.
    pub async fn append(&self, entry: &Entry) -> Result<Version, JetStreamError> {
        let subject = Self::subject(&self.header, &entry.subject());
        Ok(self.header.base + self.stream.publish(subject, None, self.encode(entry)).await?)
    }

    /// Adds an entry unless its subject has one, so that doing it twice is harmless.
    pub async fn add_once(&self, entry: &Entry) -> Result<(), JetStreamError> {
        let (subject, payload) = (Self::subject(&self.header, &entry.subject()), self.encode(entry));
        let give_up = Instant::now() + self.stream.request_timeout;
        loop {
            match self.stream.publish(subject.clone(), Some(0), payload.clone()).await {
                Err(error) if error.is_wrong_last_sequence() => return Ok(()),
                // Another replica's is on its way, and may yet fail.
                Err(error) if error.is_conflict() && Instant::now() < give_up => sleep(RIVAL_ARRIVES).await,
                outcome => return outcome.map(drop),
            }
        }
    }

    /// In order, and in as few entries as the log and `max_payload` allow.
    pub fn pack(&self, noted: &[NotedAudit]) -> Vec<Entry> {
        Entry::of_audits(noted, &self.header, |entry| self.check_size(entry, self.encode(entry).len()).is_ok())
    }

    pub fn check_size(&self, entry: &Entry, bytes: usize) -> Result<(), String> {
        let limit = self.stream.session.max_payload().saturating_sub(HEADER_BYTES);
        if bytes <= limit {
            return Ok(());
        }
        Err(format!(
            "{} would take {bytes} bytes in the log, and the servers' max_payload leaves room for {limit}; raise it",
            entry.subject()
        ))
    }
}

/// Fails for a stream that cannot be the whole log.
pub(super) fn header_of(info: &StreamInfo) -> Result<Header, LogError> {
    let text = info.config.metadata.get(HEADER).map_or("", String::as_str);
    let header: serde_json::Value = serde_json::from_str(text).unwrap_or_default();
    if header["format"].as_u64() > Some(Header::FORMAT.into()) {
        return Err(LogError::Newer);
    }
    match serde_json::from_value(header) {
        Ok(_) if info.state.first_sequence > 1 => Err(LogError::Lacking("has been purged".into())),
        Ok(header) => Ok(header),
        Err(_) => Err(LogError::Lacking("is in a stream that claimward did not make".into())),
    }
}

/// The stream's `max_bytes` and its number of copies.
pub(super) fn limits_of(info: &StreamInfo) -> Option<(u64, u8)> {
    Some((info.config.max_bytes.try_into().ok()?, info.config.num_replicas.try_into().ok()?))
}

pub(super) fn decode(stored: &StoredMessage) -> Result<Entry, LogError> {
    serde_json::from_slice(&stored.payload)
        .map_err(|_| LogError::Lacking(format!("has a message that cannot be read, at sequence {}", stored.sequence)))
}
