//! One connection to a server, and requests that may have many replies.
//!
//! A session never reconnects. The client would send queued commands after a reconnect, and a late push of an old
//! JWT undoes a newer one.

mod dial;
mod handshake;
mod pending;

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use async_nats::{Client, HeaderMap, Message, ServerInfo, StatusCode, Subscriber, subject::ToSubject};
use bytes::Bytes;
use futures_util::StreamExt;
use hashlink::LruCache;
use parking_lot::Mutex;
use tokio::{
    sync::mpsc,
    time::{Instant, timeout},
};
use tokio_util::sync::{CancellationToken, DropGuard};
use tracing::warn;

use self::dial::Dialled;
pub use self::dial::log_in;
use super::{DialTarget, NatsError};
use crate::config::{NatsTls, OwnUser};

/// Whoever shares claimward's credentials has to use `_INBOX.claimward` too. The last token tells our requests from theirs.
const INBOX: &str = "_INBOX.claimward.sent-by-claimward";

const SEND_TIMEOUT: Duration = Duration::from_secs(1);

/// Replies that one request may have waiting. More are dropped, and count as silence.
const REPLY_QUEUE: usize = 1024;

/// How to log in to a cluster's servers.
#[derive(Debug, Clone, PartialEq)]
pub struct Endpoint {
    pub user: OwnUser,
    pub tls: NatsTls,
    pub role: Role,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    System,
    /// It only answers, and so has no inbox.
    Callout,
    Replica,
}

#[derive(Clone)]
pub struct Session(Arc<Shared>);

struct Shared {
    client: Client,
    target: DialTarget,
    has_operator: bool,
    has_nonce: bool,
    opened_at: Instant,
    inbox: String,
    next_request: AtomicU64,
    waiting: PendingRequests,
    violation: Violations,
    closed: CancellationToken,
    _close_on_drop: DropGuard,
}

/// The permissions that the server has denied, the latest last.
type Violations = Arc<Mutex<LruCache<String, ()>>>;

type PendingRequests = Arc<Mutex<HashMap<u64, mpsc::Sender<Message>>>>;

impl Session {
    pub async fn connect(server: &str, endpoint: &Endpoint) -> Result<Self, NatsError> {
        Self::connect_by(DialTarget::to(server), endpoint).await
    }

    pub(in crate::nats) async fn connect_by(target: DialTarget, endpoint: &Endpoint) -> Result<Self, NatsError> {
        let Dialled { client, closed, violation, has_nonce } =
            dial::connect(&target, &endpoint.tls, Some(&endpoint.user), "claimward").await?;
        let (inbox, waiting) = (client.new_inbox(), PendingRequests::default());
        if endpoint.role != Role::Callout {
            let replies = client.subscribe(format!("{inbox}.*")).await.map_err(|_| NatsError::Closed)?;
            tokio::spawn(dispatch_replies(replies, waiting.clone(), closed.clone()));
        }
        let guard = closed.clone().drop_guard();
        Ok(Self(Arc::new(Shared {
            client,
            target,
            has_operator: endpoint.user.jwt().is_some(),
            has_nonce,
            opened_at: Instant::now(),
            inbox,
            next_request: 0.into(),
            waiting,
            violation,
            closed,
            _close_on_drop: guard,
        })))
    }

    /// Whether a client with this name gets in without any credential.
    pub(super) async fn admits_anybody(target: DialTarget, tls: &NatsTls, name: &str) -> Result<bool, NatsError> {
        match dial::connect(&target, tls, None, name).await {
            Err(error) if error.is_refusal() => Ok(false),
            outcome => outcome.map(|_| true),
        }
    }

    /// Whether the server gives its clients a nonce to sign.
    pub(super) fn has_nonce(&self) -> bool {
        self.0.has_nonce
    }

    pub fn server(&self) -> ServerInfo {
        self.0.client.server_info()
    }

    /// The server's id, and ours there.
    pub fn connection(&self) -> (String, u64) {
        let server = self.server();
        (server.server_id, server.client_id)
    }

    pub fn dial_target(&self) -> DialTarget {
        self.0.target.clone()
    }

    pub fn has_operator(&self) -> bool {
        self.0.has_operator
    }

    pub fn opened_at(&self) -> Instant {
        self.0.opened_at
    }

    pub fn max_payload(&self) -> usize {
        self.0.client.max_payload()
    }

    /// The latest permission that the server has denied.
    pub fn permission_violation(&self) -> Option<String> {
        self.0.violation.lock().iter().next_back().map(|(violation, ())| violation.clone())
    }

    pub fn was_denied(&self, subject: &str) -> bool {
        self.0.violation.lock().iter().any(|(violation, ())| violation.contains(subject))
    }

    pub fn no_reply_reason(&self) -> String {
        match self.permission_violation() {
            Some(violation) => format!("the system credentials lack a permission: {violation}"),
            None => "connected to NATS, but its servers have not answered".into(),
        }
    }

    pub fn close(&self) {
        self.0.closed.cancel();
    }

    pub fn is_closed(&self) -> bool {
        self.0.closed.is_cancelled()
    }

    pub async fn closed(&self) {
        self.0.closed.cancelled().await;
    }

    /// Gets every message, in a queue group of its own.
    ///
    /// nats-server counts the subscribers of each subject and queue group, and subtracts one twice if an UNSUB arrives
    /// while the connection is closing. At zero, other servers stop routing the subject to it. If we shared a count with
    /// the server's own subscription, our disconnect could cut that server off from pushes until it restarts.
    pub async fn listen(&self, subject: impl ToSubject) -> Result<Subscriber, NatsError> {
        self.queue_subscribe(subject, &self.0.client.new_inbox()).await
    }

    /// Returns the prefix of its subjects too.
    pub(super) async fn subscribe_to_new_inbox(&self) -> Result<(String, Subscriber), NatsError> {
        let inbox = self.0.client.new_inbox();
        let messages = self.0.client.subscribe(format!("{inbox}.*")).await.map_err(|_| NatsError::Closed)?;
        Ok((inbox, messages))
    }

    pub(super) async fn queue_subscribe(&self, subject: impl ToSubject, group: &str) -> Result<Subscriber, NatsError> {
        self.0.client.queue_subscribe(subject, group.into()).await.map_err(|_| NatsError::Closed)
    }

    pub async fn reply(&self, to: &Message, body: Bytes) -> Result<(), NatsError> {
        let Some(subject) = to.reply.clone() else { return Ok(()) };
        self.send(self.0.client.publish(subject, body)).await
    }

    pub async fn publish(&self, subject: String, body: Bytes) -> Result<(), NatsError> {
        self.send(self.0.client.publish(subject, body)).await
    }

    pub(super) async fn publish_with_reply(
        &self,
        subject: String,
        reply: String,
        body: Bytes,
    ) -> Result<(), NatsError> {
        self.send(self.0.client.publish_with_reply(subject, reply, body)).await
    }

    /// Hands what is queued to the socket.
    pub async fn flush(&self) -> Result<(), NatsError> {
        self.send(self.0.client.flush()).await
    }

    /// A new inbox, for one request or for repeats of it.
    pub fn inbox(&self) -> Replies {
        let (sender, receiver) = mpsc::channel(REPLY_QUEUE);
        let id = self.0.next_request.fetch_add(1, Ordering::Relaxed);
        self.0.waiting.lock().insert(id, sender);
        Replies { session: self.clone(), id, receiver }
    }

    pub(super) async fn request(&self, subject: String, body: String, limit: Duration) -> Result<Bytes, NatsError> {
        let mut replies = self.inbox();
        replies.request(subject, body).await?;
        timeout(limit, replies.next()).await.map_err(|_| NatsError::Timeout)?
    }

    async fn send<E: ToString>(&self, publish: impl Future<Output = Result<(), E>>) -> Result<(), NatsError> {
        match self.0.closed.run_until_cancelled(timeout(SEND_TIMEOUT, publish)).await {
            None => Err(NatsError::Closed),
            Some(Err(_)) => Err(NatsError::NotSent("the server is not reading".into())),
            Some(Ok(sent)) => sent.map_err(|error| NatsError::NotSent(error.to_string())),
        }
    }
}

pub struct Replies {
    session: Session,
    id: u64,
    receiver: mpsc::Receiver<Message>,
}

impl Replies {
    pub fn session(&self) -> &Session {
        &self.session
    }

    pub async fn request(&self, subject: String, body: String) -> Result<(), NatsError> {
        self.session.publish_with_reply(subject, self.subject(), body.into()).await
    }

    pub(super) async fn request_with_headers(
        &self,
        subject: String,
        headers: HeaderMap,
        body: Bytes,
    ) -> Result<(), NatsError> {
        self.session
            .send(self.session.0.client.publish_with_reply_and_headers(subject, self.subject(), headers, body))
            .await
    }

    fn subject(&self) -> String {
        format!("{}.{}", self.session.0.inbox, self.id)
    }

    /// Waits for as long as the session lasts, so callers bring their own deadline.
    pub async fn next(&mut self) -> Result<Bytes, NatsError> {
        match self.session.0.closed.run_until_cancelled(self.receiver.recv()).await.flatten() {
            None => Err(NatsError::Closed),
            Some(message) if message.status == Some(StatusCode::NO_RESPONDERS) => Err(NatsError::NoResponders),
            Some(message) => Ok(message.payload),
        }
    }
}

impl Drop for Replies {
    fn drop(&mut self) {
        self.session.0.waiting.lock().remove(&self.id);
    }
}

async fn dispatch_replies(mut replies: Subscriber, waiting: PendingRequests, closed: CancellationToken) {
    while let Some(Some(message)) = closed.run_until_cancelled(replies.next()).await {
        let id = message.subject.rsplit('.').next().and_then(|id| id.parse().ok());
        let waiting = waiting.lock();
        if id.and_then(|id| waiting.get(&id)).is_some_and(|request| request.try_send(message).is_err()) {
            warn!("a reply was dropped, because its request has too many");
        }
    }
    closed.cancel();
}

/// Whether a request comes from a claimward process.
pub fn is_from_claimward(request: &Message) -> bool {
    request.reply.as_ref().and_then(|reply| reply.strip_prefix(INBOX)).is_some_and(|rest| rest.starts_with('.'))
}
