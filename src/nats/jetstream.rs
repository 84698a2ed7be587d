//! The JetStream requests that the log needs.
//!
//! The types are async-nats's, and the requests are ours. Its JetStream layer replaces a broken consumer by itself,
//! which would hide that the stream has changed, and it never frees a request that gets no answer.

use std::time::Duration;

pub use async_nats::jetstream::stream::Info as StreamInfo;
use async_nats::{
    HeaderMap, Message, StatusCode, Subscriber,
    header::{NATS_EXPECTED_LAST_SUBJECT_SEQUENCE, NATS_MESSAGE_ID},
    jetstream::{
        ErrorCode,
        consumer::{self, AckPolicy, DeliverPolicy, pull::BatchConfig},
        publish::PublishAck,
        stream::{Config, PurgeRequest, RawMessage},
    },
};
use bytes::Bytes;
use data_encoding::{BASE64, HEXLOWER};
use futures_util::{FutureExt, StreamExt};
use serde::{
    Deserialize, Serialize,
    de::{DeserializeOwned, IgnoredAny},
};
use serde_json::json;
use sha2::{Digest, Sha256};
use tokio::time::{Instant, timeout, timeout_at};

use super::{NatsError, Session};
use crate::claims::text;

/// Creating or deleting a stream takes an election, so such a request gets this many times the usual timeout.
const SLOW_REQUEST_FACTOR: u32 = 3;

const PULL_MESSAGES: usize = 8192;
/// With this many messages pending, a batch waits up to `GATHER_FOR` to fill.
const FAR_BEHIND: i64 = 512;
const GATHER_FOR: Duration = Duration::from_millis(250);
/// After a batch of several messages the next one waits this long for more, as they share a commit.
const BUSY_GATHER_FOR: Duration = Duration::from_millis(2);
const PULL_BYTES: usize = 16 << 20;
const PULL_EXPIRY: Duration = Duration::from_secs(2);
const MAX_PULLS_WITHOUT_RESPONDER: u64 = 25;
const CONSUMER_INACTIVE_THRESHOLD: Duration = Duration::from_secs(15);

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum JetStreamError {
    /// A write may or may not have been stored.
    #[error(transparent)]
    Nats(#[from] NatsError),
    #[error("JetStream answered: {description} ({})", code.0)]
    Api { kind: ApiErrorKind, code: ErrorCode, description: String },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ApiErrorKind {
    /// The subject's last sequence is not the expected one.
    WrongLastSequence,
    /// A sequence was expected, and the subject has no message.
    SubjectEmpty,
    /// Another write to the subject is being replicated.
    WriteInFlight,
    /// The stream, the account or the server has no room.
    Full,
    /// The stream or the message does not exist.
    NotFound,
    Other,
}

impl JetStreamError {
    /// Some codes cover several causes, which only the description tells apart.
    fn api(code: ErrorCode, description: &str) -> Self {
        let kind = match code {
            ErrorCode::STREAM_WRONG_LAST_SEQUENCE if description.ends_with(": 0") => ApiErrorKind::SubjectEmpty,
            ErrorCode::STREAM_WRONG_LAST_SEQUENCE => ApiErrorKind::WrongLastSequence,
            ErrorCode::STREAM_DUPLICATE_MESSAGE_CONFLICT | ErrorCode::STREAM_WRONG_LAST_SEQUENCE_CONSTANT => {
                ApiErrorKind::WriteInFlight
            }
            ErrorCode::STREAM_STORE_FAILED if description.contains("maximum") => ApiErrorKind::Full,
            ErrorCode::ACCOUNT_RESOURCES_EXCEEDED
            | ErrorCode::INSUFFICIENT_RESOURCES
            | ErrorCode::STORAGE_RESOURCES_EXCEEDED => ApiErrorKind::Full,
            ErrorCode::STREAM_MESSAGE_DELETE_FAILED if description.contains("no message found") => {
                ApiErrorKind::NotFound
            }
            ErrorCode::NO_MESSAGE_FOUND | ErrorCode::SEQUENCE_NOT_FOUND | ErrorCode::STREAM_NOT_FOUND => {
                ApiErrorKind::NotFound
            }
            _ => ApiErrorKind::Other,
        };
        Self::Api { kind, code, description: text::scrub(description) }
    }

    /// The subject's last sequence is another, or is about to be.
    pub fn is_conflict(&self) -> bool {
        self.is_wrong_last_sequence() || matches!(self, Self::Api { kind: ApiErrorKind::WriteInFlight, .. })
    }

    pub fn is_wrong_last_sequence(&self) -> bool {
        matches!(self, Self::Api { kind: ApiErrorKind::WrongLastSequence | ApiErrorKind::SubjectEmpty, .. })
    }

    pub fn is_subject_empty(&self) -> bool {
        matches!(self, Self::Api { kind: ApiErrorKind::SubjectEmpty, .. })
    }

    pub fn is_full(&self) -> bool {
        matches!(self, Self::Api { kind: ApiErrorKind::Full, .. })
    }
}

type Outcome<T> = Result<T, JetStreamError>;

pub struct StoredMessage {
    pub sequence: i64,
    pub payload: Bytes,
}

pub struct Delivered {
    pub stored: StoredMessage,
    /// Whether the stream had nothing after it.
    pub is_last: bool,
}

#[derive(Clone)]
pub struct Stream {
    pub session: Session,
    pub name: &'static str,
    /// For one request. JetStream stays silent while it has no leader.
    pub request_timeout: Duration,
}

impl Stream {
    /// The stream's `duplicate_window`. If the leader takes a write and then loses it, it refuses other writes that
    /// expect the same sequence for this long.
    pub const DUPLICATE_WINDOW: Duration = Duration::from_secs(2);

    /// `None` if there is no such stream. Only a leader's answer counts.
    pub async fn info(&self) -> Outcome<Option<StreamInfo>> {
        match found(self.request("STREAM.INFO", String::new(), self.request_timeout).await)? {
            Some(StreamInfo { cluster: Some(cluster), .. }) if cluster.leader.is_none() => {
                Err(NatsError::BadReply("the stream has no leader".into()).into())
            }
            info => Ok(info),
        }
    }

    pub async fn create(&self, config: Config) -> Outcome<()> {
        self.slow_request("STREAM.CREATE", encode(&config)?).await
    }

    pub async fn update(&self, config: Config) -> Outcome<()> {
        self.slow_request("STREAM.UPDATE", encode(&config)?).await
    }

    pub async fn delete(&self) -> Outcome<()> {
        found(self.slow_request("STREAM.DELETE", String::new()).await).map(drop)
    }

    /// Returns the message's sequence. `expected` is that of the subject's last message, or 0 for none.
    ///
    /// Writes that expect the same sequence share a message id, so the leader refuses all but the first before it
    /// replicates them. 2.10 would replicate them and let each copy refuse. A server that restarts can lose count of
    /// such refusals, and its copy then has other sequences than the rest.
    pub async fn publish(&self, subject: String, expected: Option<i64>, payload: Bytes) -> Outcome<i64> {
        let (mut headers, mut replies) = (HeaderMap::new(), self.session.inbox());
        if let Some(sequence) = expected {
            headers.insert(NATS_EXPECTED_LAST_SUBJECT_SEQUENCE, sequence.to_string());
            headers.insert(NATS_MESSAGE_ID, HEXLOWER.encode(&Sha256::digest(format!("{subject} {sequence}"))[..16]));
        }
        replies.request_with_headers(subject, headers, payload).await?;
        stored_at(&timeout(self.request_timeout, replies.next()).await.map_err(|_| NatsError::Timeout)??)
    }

    pub async fn last_message(&self, subject: &str) -> Outcome<Option<StoredMessage>> {
        #[derive(Deserialize)]
        struct Reply {
            message: RawMessage,
        }
        let request = json!({"last_by_subj": subject}).to_string();
        let Some(Reply { message }) = found(self.request("STREAM.MSG.GET", request, self.request_timeout).await)?
        else {
            return Ok(None);
        };
        let payload = BASE64.decode(message.payload.as_bytes()).map_err(|_| unreadable("a message"))?.into();
        Ok(Some(StoredMessage { sequence: signed(message.sequence)?, payload }))
    }

    /// One that is gone already is no error.
    pub async fn delete_message(&self, sequence: i64) -> Outcome<()> {
        let request = json!({"seq": sequence, "no_erase": true}).to_string();
        found::<IgnoredAny>(self.request("STREAM.MSG.DELETE", request, self.request_timeout).await).map(drop)
    }

    pub async fn purge_through(&self, filter: &str, sequence: i64) -> Outcome<()> {
        let request = PurgeRequest { filter: Some(filter.into()), sequence: Some(after(sequence)?), keep: None };
        self.slow_request("STREAM.PURGE", encode(&request)?).await
    }

    /// Reads the messages after a sequence, through an ephemeral consumer.
    pub async fn read_after(&self, sequence: i64) -> Outcome<PullConsumer> {
        let config = consumer::Config {
            deliver_policy: DeliverPolicy::ByStartSequence { start_sequence: after(sequence)? },
            ack_policy: AckPolicy::None,
            num_replicas: 1,
            memory_storage: true,
            inactive_threshold: CONSUMER_INACTIVE_THRESHOLD,
            ..Default::default()
        };
        let request = json!({"stream_name": self.name, "config": config}).to_string();
        let consumer: consumer::Info = self.request("CONSUMER.CREATE", request, self.request_timeout).await?;
        let (inbox, messages) = self.session.subscribe_to_new_inbox().await?;
        // A server's `max_request_batch` becomes the consumer's limit.
        let limit = usize::try_from(consumer.config.max_batch).ok().filter(|&limit| limit > 0);
        Ok(PullConsumer {
            batch: limit.map_or(PULL_MESSAGES, |limit| PULL_MESSAGES.min(limit)),
            messages,
            session: self.session.clone(),
            pull_subject: format!("$JS.API.CONSUMER.MSG.NEXT.{}.{}", self.name, consumer.name),
            inbox,
            pulls: 0,
            wanted: 0,
            pull_deadline: Instant::now(),
            delivered: 0,
            pending: 0,
            is_busy: false,
        })
    }

    async fn slow_request(&self, verb: &str, body: String) -> Outcome<()> {
        self.request::<IgnoredAny>(verb, body, self.request_timeout * SLOW_REQUEST_FACTOR).await.map(drop)
    }

    async fn request<T: DeserializeOwned>(&self, verb: &str, body: String, timeout: Duration) -> Outcome<T> {
        decode(&self.session.request(format!("$JS.API.{verb}.{}", self.name), body, timeout).await?)
    }
}

pub struct PullConsumer {
    session: Session,
    messages: Subscriber,
    pull_subject: String,
    inbox: String,
    /// How many messages a pull asks for.
    batch: usize,
    pulls: u64,
    /// How many more messages the latest pull may bring.
    wanted: usize,
    pull_deadline: Instant,
    delivered: i64,
    /// How many messages the stream had after the latest one.
    pending: i64,
    is_busy: bool,
}

impl PullConsumer {
    /// Waits for a message, and returns it with those that have come after it. None is ever skipped.
    pub async fn next(&mut self) -> Outcome<Vec<Delivered>> {
        let (mut batch, mut bytes, mut began_at) = (Vec::new(), 0, None);
        while batch.len() < PULL_MESSAGES && bytes < PULL_BYTES {
            if self.wanted == 0 || Instant::now() >= self.pull_deadline {
                self.pull().await?;
            }
            // Far behind, it is worth waiting for more: they share the pages of the store that a commit writes.
            let until = match began_at {
                None => Some(self.pull_deadline),
                Some(time) if self.is_far_behind() => Some(time + GATHER_FOR),
                Some(time) => self.is_busy.then_some(time + BUSY_GATHER_FOR),
            };
            let next = match until {
                Some(until) => timeout_at(until, self.messages.next()).await.ok(),
                None => self.messages.next().now_or_never(),
            };
            match next.map(|message| self.take(message.ok_or(NatsError::Closed)?)).transpose()? {
                Some(Some(delivered)) => {
                    bytes += delivered.stored.payload.len();
                    batch.push(delivered);
                    began_at.get_or_insert_with(Instant::now);
                }
                None if !batch.is_empty() => break,
                _ => {}
            }
        }
        self.is_busy = batch.len() > 1;
        Ok(batch)
    }

    /// Whether the next batch is there to be had.
    pub fn is_far_behind(&self) -> bool {
        self.pending >= FAR_BEHIND
    }

    async fn pull(&mut self) -> Outcome<()> {
        (self.pulls, self.wanted, self.pull_deadline) = (self.pulls + 1, self.batch, Instant::now() + PULL_EXPIRY * 2);
        let request =
            BatchConfig { batch: self.batch, max_bytes: PULL_BYTES, expires: Some(PULL_EXPIRY), ..Default::default() };
        Ok(self
            .session
            .publish_with_reply(self.pull_subject.clone(), self.pull_inbox(), encode(&request)?.into())
            .await?)
    }

    fn pull_inbox(&self) -> String {
        format!("{}.{}", self.inbox, self.pulls)
    }

    fn take(&mut self, message: Message) -> Outcome<Option<Delivered>> {
        if let Some(status) = message.status {
            // A new consumer on another server takes a moment to be known on ours.
            if status == StatusCode::NO_RESPONDERS && self.delivered == 0 && self.pulls < MAX_PULLS_WITHOUT_RESPONDER {
                self.pull_deadline = Instant::now() + PULL_EXPIRY / 100;
                return Ok(None);
            }
            let description = text::scrub(&message.description.unwrap_or_default());
            // Only these mean that the pull is used up. One that is refused for a limit would be refused again.
            let is_used_up = ["Message Size Exceeds MaxBytes", "Batch Completed"].contains(&description.as_str());
            if status != StatusCode::TIMEOUT && !is_used_up {
                return Err(
                    NatsError::BadReply(format!("the log's consumer has ended ({status} {description})")).into()
                );
            }
            if message.subject.as_str() == self.pull_inbox() {
                self.wanted = 0;
            }
            return Ok(None);
        }
        let (sequence, delivered, pending) =
            message.reply.and_then(|reply| parse_ack_subject(&reply)).ok_or_else(|| unreadable("a delivery"))?;
        if delivered != std::mem::replace(&mut self.delivered, delivered) + 1 {
            return Err(NatsError::BadReply("messages of the log were lost on the way".into()).into());
        }
        (self.wanted, self.pending) = (self.wanted.saturating_sub(1), pending);
        Ok(Some(Delivered { stored: StoredMessage { sequence, payload: message.payload }, is_last: pending == 0 }))
    }
}

/// The stream's sequence, the consumer's, and how many messages are pending. The longer form of the subject has a
/// domain and an account before the stream's name. async-nats reads this only from its own consumers' messages.
fn parse_ack_subject(ack_subject: &str) -> Option<(i64, i64, i64)> {
    let tokens: Vec<&str> = ack_subject.split('.').collect();
    let number = |index: usize| tokens.get(index + if tokens.len() == 9 { 0 } else { 2 })?.parse().ok();
    Some((number(5)?, number(6)?, number(8)?))
}

/// JetStream acknowledges a duplicate without storing it. It gets the error that it would have got without its id.
fn stored_at(ack: &[u8]) -> Outcome<i64> {
    match decode(ack)? {
        PublishAck { duplicate: false, sequence, .. } => signed(sequence),
        PublishAck { sequence: 0, .. } => Err(JetStreamError::api(
            ErrorCode::STREAM_WRONG_LAST_SEQUENCE_CONSTANT,
            "another write to the subject is under way",
        )),
        PublishAck { sequence, .. } => {
            Err(JetStreamError::api(ErrorCode::STREAM_WRONG_LAST_SEQUENCE, &format!("wrong last sequence: {sequence}")))
        }
    }
}

fn encode(request: &impl Serialize) -> Outcome<String> {
    serde_json::to_string(request).map_err(|error| NatsError::NotSent(error.to_string()).into())
}

/// async-nats's `Response` hides an error's description, and can take an error that it cannot read for a success.
fn decode<T: DeserializeOwned>(reply: &[u8]) -> Outcome<T> {
    #[derive(Deserialize)]
    struct Reply {
        error: Option<ApiError>,
    }
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct ApiError {
        err_code: ErrorCode,
        description: String,
    }
    match serde_json::from_slice(reply).map_err(|_| unreadable("a reply"))? {
        Reply { error: Some(error) } => Err(JetStreamError::api(error.err_code, &error.description)),
        Reply { error: None } => serde_json::from_slice(reply).map_err(|_| unreadable("a reply")),
    }
}

fn found<T>(outcome: Outcome<T>) -> Outcome<Option<T>> {
    match outcome {
        Err(JetStreamError::Api { kind: ApiErrorKind::NotFound, .. }) => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// The store keeps sequences in SQLite's signed integers.
fn signed(sequence: u64) -> Outcome<i64> {
    sequence.try_into().map_err(|_| unreadable("a sequence"))
}

fn after(sequence: i64) -> Outcome<u64> {
    let negative = |_| NatsError::NotSent(format!("{sequence} is no sequence"));
    Ok(u64::try_from(sequence).map_err(negative)? + 1)
}

fn unreadable(what: &str) -> JetStreamError {
    NatsError::BadReply(format!("{what} that cannot be read")).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_duplicate_is_a_conflict_and_never_a_stored_write() {
        assert_eq!(stored_at(br#"{"stream":"S","seq":7}"#), Ok(7));
        for (ack, is_wrong_last_sequence) in [
            (r#"{"stream":"S","seq":7,"duplicate":true}"#, true),
            (r#"{"stream":"S","seq":0,"duplicate":true}"#, false),
            (r#"{"stream":"S","seq":0,"error":{"err_code":10158}}"#, false),
        ] {
            let error = stored_at(ack.as_bytes()).unwrap_err();
            assert!(error.is_conflict() && !error.is_subject_empty(), "{ack}");
            assert_eq!(error.is_wrong_last_sequence(), is_wrong_last_sequence, "{ack}");
        }
    }

    #[test]
    fn an_error_gets_its_kind_from_its_code_and_description() {
        for (code, description, expected) in [
            (10071, "wrong last sequence: 0", ApiErrorKind::SubjectEmpty),
            (10071, "wrong last sequence: 10", ApiErrorKind::WrongLastSequence),
            (10077, "maximum bytes exceeded", ApiErrorKind::Full),
            (10077, "input/output error", ApiErrorKind::Other),
            (10057, "no message found", ApiErrorKind::NotFound),
            (10057, "message delete not permitted", ApiErrorKind::Other),
        ] {
            let reply = json!({"error": {"err_code": code, "description": description}}).to_string();
            let error = decode::<IgnoredAny>(reply.as_bytes()).unwrap_err();
            assert!(matches!(error, JetStreamError::Api { kind, .. } if kind == expected), "{error:?}");
        }
        decode::<IgnoredAny>(br#"{"error":"of an unknown shape"}"#).unwrap_err();
    }
}
