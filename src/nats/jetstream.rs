//! The JetStream requests that the log needs.
//!
//! The client's own JetStream layer replaces a broken consumer by itself, which would hide that the stream has changed.

use std::time::Duration;

use async_nats::{
    HeaderMap, Message, StatusCode, Subscriber,
    header::{NATS_EXPECTED_LAST_SUBJECT_SEQUENCE, NATS_MESSAGE_ID},
};
use bytes::Bytes;
use data_encoding::{BASE64, HEXLOWER};
use futures_util::{FutureExt, StreamExt};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio::time::{Instant, timeout, timeout_at};

use super::{NatsError, Session};
use crate::claims::text;

/// Creating or deleting a stream takes an election.
const SLOW_REQUESTS: u32 = 3;

const PULL_MESSAGES: usize = 512;
const PULL_BYTES: usize = 16 << 20;
const PULL_LASTS: Duration = Duration::from_secs(2);
const FIRST_PULLS: u64 = 25;
const ABANDONED_AFTER: Duration = Duration::from_secs(15);

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum JetStreamError {
    /// A write may or may not have been stored.
    #[error(transparent)]
    Nats(#[from] NatsError),
    #[error("JetStream answered: {description} ({code})")]
    Api { code: u64, description: String },
}

impl JetStreamError {
    /// The subject's last sequence is another, or is about to be.
    pub fn is_conflict(&self) -> bool {
        matches!(self, Self::Api { code: 10071 | 10158 | 10164, .. })
    }

    pub fn is_taken(&self) -> bool {
        matches!(self, Self::Api { code: 10071, .. })
    }

    pub fn is_conflict_with_nothing(&self) -> bool {
        matches!(self, Self::Api { code: 10071, description } if description.ends_with(": 0"))
    }

    pub fn is_full(&self) -> bool {
        matches!(self, Self::Api { code: 10077, description } if description.contains("maximum"))
            || matches!(self, Self::Api { code: 10002 | 10023 | 10047, .. })
    }

    fn is_not_found(&self) -> bool {
        matches!(self, Self::Api { code: 10037 | 10043 | 10059, .. })
            || matches!(self, Self::Api { code: 10057, description } if description.contains("no message found"))
    }
}

type Outcome<T> = Result<T, JetStreamError>;

pub struct StreamInfo {
    pub config: Value,
    pub first_sequence: i64,
    pub bytes: u64,
}

impl StreamInfo {
    /// Its `max_bytes` and its number of copies.
    pub fn limits(&self) -> Option<(u64, u8)> {
        Some((self.config["max_bytes"].as_u64()?, self.config["num_replicas"].as_u64()?.try_into().ok()?))
    }
}

pub struct Stored {
    pub sequence: i64,
    pub payload: Bytes,
}

pub struct Delivered {
    pub stored: Stored,
    /// Whether the stream had nothing after it.
    pub is_last: bool,
}

#[derive(Clone)]
pub struct Stream {
    pub session: Session,
    pub name: &'static str,
    /// For one request. JetStream stays silent while it has no leader.
    pub patience: Duration,
}

impl Stream {
    /// The stream's `duplicate_window`. A write that the leader took and then lost keeps its rivals out for this long.
    pub const RIVALS_REFUSED_FOR: Duration = Duration::from_secs(2);

    /// `None` if there is no such stream. Only a leader's answer counts.
    pub async fn info(&self) -> Outcome<Option<StreamInfo>> {
        let Some(mut info) = found(self.call("STREAM.INFO", Value::Null, self.patience).await)? else {
            return Ok(None);
        };
        let (state, is_leaderless) =
            (&info["state"], info["cluster"].is_object() && info["cluster"]["leader"].is_null());
        match (state["first_seq"].as_i64(), state["bytes"].as_u64()) {
            (Some(first_sequence), Some(bytes)) if !is_leaderless => {
                Ok(Some(StreamInfo { config: info["config"].take(), first_sequence, bytes }))
            }
            _ => Err(NatsError::Answered("the stream has no leader".into()).into()),
        }
    }

    /// Of several who create it with different settings, one succeeds.
    pub async fn create(&self, config: Value) -> Outcome<()> {
        self.call("STREAM.CREATE", config, self.patience * SLOW_REQUESTS).await.map(drop)
    }

    pub async fn update(&self, config: Value) -> Outcome<()> {
        self.call("STREAM.UPDATE", config, self.patience * SLOW_REQUESTS).await.map(drop)
    }

    pub async fn delete(&self) -> Outcome<()> {
        found(self.call("STREAM.DELETE", Value::Null, self.patience * SLOW_REQUESTS).await).map(drop)
    }

    /// Returns the message's sequence. `expected` is that of the subject's last message, or 0 for none.
    ///
    /// Rivals for one sequence share a message id, so the leader refuses all but the first before it replicates them.
    /// 2.10 would replicate them and let each copy refuse. A server that restarts can lose count of such refusals, and
    /// its copy then has other sequences than the rest.
    pub async fn publish(&self, subject: String, expected: Option<i64>, payload: Bytes) -> Outcome<i64> {
        let (mut headers, mut replies) = (HeaderMap::new(), self.session.inbox());
        if let Some(sequence) = expected {
            headers.insert(NATS_EXPECTED_LAST_SUBJECT_SEQUENCE, sequence.to_string());
            headers.insert(NATS_MESSAGE_ID, HEXLOWER.encode(&Sha256::digest(format!("{subject} {sequence}"))[..16]));
        }
        replies.ask_with(subject, headers, payload).await?;
        stored_at(&timeout(self.patience, replies.next()).await.map_err(|_| NatsError::Timeout)??)
    }

    pub async fn last_on(&self, subject: &str) -> Outcome<Option<Stored>> {
        let reply = found(self.call("STREAM.MSG.GET", json!({"last_by_subj": subject}), self.patience).await)?;
        let stored = |reply: Value| {
            let payload = BASE64.decode(reply["message"]["data"].as_str().unwrap_or_default().as_bytes()).ok()?.into();
            Some(Stored { sequence: reply["message"]["seq"].as_i64()?, payload })
        };
        reply.map(|reply| stored(reply).ok_or_else(|| unreadable("a message"))).transpose()
    }

    /// One that is gone already is no error.
    pub async fn remove(&self, sequence: i64) -> Outcome<()> {
        found(self.call("STREAM.MSG.DELETE", json!({"seq": sequence, "no_erase": true}), self.patience).await).map(drop)
    }

    pub async fn remove_through(&self, filter: &str, sequence: i64) -> Outcome<()> {
        self.call("STREAM.PURGE", json!({"filter": filter, "seq": sequence + 1}), self.patience * SLOW_REQUESTS)
            .await
            .map(drop)
    }

    /// Reads the messages after a sequence, through a consumer that goes away by itself.
    pub async fn read_after(&self, sequence: i64) -> Outcome<Reader> {
        let config = json!({
            "deliver_policy": "by_start_sequence", "opt_start_seq": sequence + 1, "ack_policy": "none",
            "num_replicas": 1, "mem_storage": true, "inactive_threshold": nanoseconds(ABANDONED_AFTER),
        });
        let created =
            self.call("CONSUMER.CREATE", json!({"stream_name": self.name, "config": config}), self.patience).await?;
        let consumer = created["name"].as_str().ok_or_else(|| unreadable("a consumer"))?;
        let (inbox, messages) = self.session.subscribe_to_new_inbox().await?;
        Ok(Reader {
            messages,
            session: self.session.clone(),
            next: format!("$JS.API.CONSUMER.MSG.NEXT.{}.{consumer}", self.name),
            inbox,
            pulls: 0,
            wanted: 0,
            pull_ends: Instant::now(),
            delivered: 0,
        })
    }

    async fn call(&self, verb: &str, body: Value, patience: Duration) -> Outcome<Value> {
        let body = if body.is_null() { String::new() } else { body.to_string() };
        read(&self.session.request(format!("$JS.API.{verb}.{}", self.name), body, patience).await?)
    }
}

pub struct Reader {
    session: Session,
    messages: Subscriber,
    next: String,
    inbox: String,
    pulls: u64,
    /// How many more messages the latest pull may bring.
    wanted: usize,
    pull_ends: Instant,
    delivered: i64,
}

impl Reader {
    /// Waits for a message, and returns it with those that have come after it. None is ever skipped.
    pub async fn next(&mut self) -> Outcome<Vec<Delivered>> {
        let mut batch = Vec::new();
        while batch.is_empty() {
            if self.wanted == 0 || Instant::now() >= self.pull_ends {
                self.pull().await?;
            }
            let Ok(first) = timeout_at(self.pull_ends, self.messages.next()).await else { continue };
            let mut next = Some(first.ok_or(NatsError::Closed)?);
            while let Some(message) = next {
                batch.extend(self.take(message)?);
                next = (batch.len() < PULL_MESSAGES).then(|| self.messages.next().now_or_never()).flatten().flatten();
            }
        }
        Ok(batch)
    }

    async fn pull(&mut self) -> Outcome<()> {
        (self.pulls, self.wanted, self.pull_ends) = (self.pulls + 1, PULL_MESSAGES, Instant::now() + PULL_LASTS * 2);
        let request = json!({"batch": PULL_MESSAGES, "max_bytes": PULL_BYTES, "expires": nanoseconds(PULL_LASTS)});
        Ok(self.session.publish_with_reply(self.next.clone(), self.pull_inbox(), request.to_string().into()).await?)
    }

    fn pull_inbox(&self) -> String {
        format!("{}.{}", self.inbox, self.pulls)
    }

    fn take(&mut self, message: Message) -> Outcome<Option<Delivered>> {
        if let Some(status) = message.status {
            // A new consumer on another server takes a moment to be known on ours.
            if status == StatusCode::NO_RESPONDERS && self.delivered == 0 && self.pulls < FIRST_PULLS {
                self.pull_ends = Instant::now() + PULL_LASTS / 100;
                return Ok(None);
            }
            let description = text::scrub(&message.description.unwrap_or_default());
            if status != StatusCode::TIMEOUT && !description.contains("MaxBytes") && !description.contains("Batch") {
                return Err(
                    NatsError::Answered(format!("the log's consumer has ended ({status} {description})")).into()
                );
            }
            if message.subject.as_str() == self.pull_inbox() {
                self.wanted = 0;
            }
            return Ok(None);
        }
        let (sequence, delivered, pending) =
            message.reply.and_then(|reply| counts(&reply)).ok_or_else(|| unreadable("a delivery"))?;
        if delivered != std::mem::replace(&mut self.delivered, delivered) + 1 {
            return Err(NatsError::Answered("messages of the log were lost on the way".into()).into());
        }
        self.wanted = self.wanted.saturating_sub(1);
        Ok(Some(Delivered { stored: Stored { sequence, payload: message.payload }, is_last: pending == 0 }))
    }
}

/// The stream's sequence, the consumer's, and how many messages are pending. The longer form of the subject has a
/// domain and an account before the stream's name.
fn counts(ack_subject: &str) -> Option<(i64, i64, i64)> {
    let tokens: Vec<&str> = ack_subject.split('.').collect();
    let number = |index: usize| tokens.get(index + if tokens.len() == 9 { 0 } else { 2 })?.parse().ok();
    Some((number(5)?, number(6)?, number(8)?))
}

/// A duplicate is acknowledged, though it was not stored. It gets the error that it would have got without its id.
fn stored_at(ack: &[u8]) -> Outcome<i64> {
    let ack = read(ack)?;
    let conflict = |code, description| Err(JetStreamError::Api { code, description });
    match (ack["seq"].as_i64().ok_or_else(|| unreadable("an acknowledgement"))?, ack["duplicate"] == true) {
        (0, true) => conflict(10164, "another write to the subject is under way".into()),
        (rival, true) => conflict(10071, format!("wrong last sequence: {rival}")),
        (sequence, false) => Ok(sequence),
    }
}

fn read(reply: &[u8]) -> Outcome<Value> {
    let reply: Value = serde_json::from_slice(reply).map_err(|_| unreadable("a reply"))?;
    let Some(error) = reply.get("error") else { return Ok(reply) };
    let description = text::scrub(error["description"].as_str().unwrap_or_default());
    Err(JetStreamError::Api { code: error["err_code"].as_u64().unwrap_or(0), description })
}

fn found(outcome: Outcome<Value>) -> Outcome<Option<Value>> {
    match outcome {
        Err(error) if error.is_not_found() => Ok(None),
        outcome => outcome.map(Some),
    }
}

fn unreadable(what: &str) -> JetStreamError {
    NatsError::Answered(format!("{what} that cannot be read")).into()
}

fn nanoseconds(duration: Duration) -> u64 {
    duration.as_nanos() as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_duplicate_is_a_conflict_and_never_a_stored_write() {
        assert_eq!(stored_at(br#"{"seq":7}"#), Ok(7));
        for (ack, is_taken) in [
            (r#"{"seq":7,"duplicate":true}"#, true),
            (r#"{"seq":0,"duplicate":true}"#, false),
            (r#"{"seq":0,"error":{"err_code":10158}}"#, false),
        ] {
            let error = stored_at(ack.as_bytes()).unwrap_err();
            assert!(error.is_conflict() && !error.is_conflict_with_nothing(), "{ack}");
            assert_eq!(error.is_taken(), is_taken, "{ack}");
        }
    }
}
