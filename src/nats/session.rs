//! One connection to a server, and requests that may have many replies.
//!
//! A session never reconnects. The client would send queued commands after a reconnect, and a late push of an old
//! JWT undoes a newer one.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::Duration,
};

use async_nats::{
    Auth, AuthError, Client, ConnectErrorKind, ConnectOptions, Event, HeaderMap, Message, ServerInfo, StatusCode,
    Subscriber,
};
use bytes::Bytes;
use futures_util::StreamExt;
use parking_lot::Mutex;
use tokio::{
    sync::mpsc,
    time::{Instant, timeout},
};
use tokio_util::sync::{CancellationToken, DropGuard};
use tracing::warn;

use super::Route;
use crate::{
    claims::{Credentials, text},
    config::NatsTls,
    model::{Code, Failure},
};

const INBOX: &str = "_INBOX.claimward";

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const SEND_TIMEOUT: Duration = Duration::from_secs(1);

/// Replies that one request may have waiting. More are dropped, and count as silence.
const REPLY_QUEUE: usize = 1024;

/// Messages that one subscription may have waiting. More are dropped, and logged.
const SUBSCRIPTION_QUEUE: usize = 16_384;

/// How to log in to a cluster's servers.
#[derive(Debug, Clone)]
pub struct Endpoint {
    pub credentials: Credentials,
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

impl PartialEq for Endpoint {
    fn eq(&self, other: &Self) -> bool {
        self.credentials.user.jwt.token() == other.credentials.user.jwt.token() && self.tls == other.tls
    }
}

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum NatsError {
    #[error("{0} refused the credentials; check that it trusts the operator and can load their account")]
    Refused(String),
    #[error("cannot connect to {0}: {1}")]
    Unreachable(String, String),
    #[error("the connection to NATS was lost")]
    Closed,
    #[error("the request could not be sent: {0}")]
    NotSent(String),
    #[error("no server listens for the request")]
    NoResponders,
    #[error("no reply came in time")]
    Timeout,
    #[error("the server answered: {0}")]
    Answered(String),
}

impl From<NatsError> for Failure {
    fn from(error: NatsError) -> Self {
        Self::new(Code::Undelivered, error.to_string())
    }
}

#[derive(Clone)]
pub struct Session(Arc<Shared>);

struct Shared {
    client: Client,
    route: Route,
    opened_at: Instant,
    inbox: String,
    next_request: AtomicU64,
    waiting: Waiting,
    denial: Arc<Mutex<Option<String>>>,
    closed: CancellationToken,
    _close_on_drop: DropGuard,
}

type Waiting = Arc<Mutex<HashMap<u64, mpsc::Sender<Message>>>>;

impl Session {
    pub async fn connect(server: &str, endpoint: &Endpoint) -> Result<Self, NatsError> {
        Self::connect_by(Route::to(server), endpoint).await
    }

    pub(super) async fn connect_by(route: Route, endpoint: &Endpoint) -> Result<Self, NatsError> {
        let (closed, denial, server) = (CancellationToken::new(), Arc::default(), &route.server);
        let (mut options, (url, name)) = (options(endpoint, closed.clone(), Arc::clone(&denial)), route.target());
        if let Some(name) = name.filter(|_| endpoint.tls.server_name.is_none()) {
            options = options.tls_server_name(name);
        }
        let connecting = timeout(2 * CONNECT_TIMEOUT, options.connect(url));
        let unreachable =
            |cause: &dyn ToString| NatsError::Unreachable(server.to_owned(), text::scrub(&cause.to_string()));
        let client = connecting.await.map_err(|error| unreachable(&error))?.map_err(|error| match error.kind() {
            ConnectErrorKind::AuthorizationViolation | ConnectErrorKind::Authentication => {
                NatsError::Refused(server.to_owned())
            }
            _ => unreachable(&error),
        })?;

        let (inbox, waiting) = (client.new_inbox(), Waiting::default());
        if endpoint.role != Role::Callout {
            let replies = client.subscribe(format!("{inbox}.*")).await.map_err(|_| NatsError::Closed)?;
            tokio::spawn(dispatch(replies, waiting.clone(), closed.clone()));
        }
        let guard = closed.clone().drop_guard();
        Ok(Self(Arc::new(Shared {
            client,
            route,
            opened_at: Instant::now(),
            inbox,
            next_request: 0.into(),
            waiting,
            denial,
            closed,
            _close_on_drop: guard,
        })))
    }

    pub fn server(&self) -> ServerInfo {
        self.0.client.server_info()
    }

    /// The server's id, and ours there.
    pub fn connection(&self) -> (String, u64) {
        let server = self.server();
        (server.server_id, server.client_id)
    }

    pub fn route(&self) -> Route {
        self.0.route.clone()
    }

    pub fn opened_at(&self) -> Instant {
        self.0.opened_at
    }

    pub fn max_payload(&self) -> usize {
        self.0.client.max_payload()
    }

    /// The latest permission that the server has denied.
    pub fn denial(&self) -> Option<String> {
        self.0.denial.lock().clone()
    }

    pub fn explain_silence(&self) -> String {
        match self.denial() {
            Some(denial) => format!("the system credentials lack a permission: {denial}"),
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
    /// A server counts the subscribers of each subject and group, and takes one off twice if its UNSUB comes while
    /// the connection is being closed. At zero, other servers stop sending it the subject. Sharing the count of a
    /// server's own subscription could so cut it off from pushes until it restarts.
    pub async fn listen(&self, subject: &'static str) -> Result<Subscriber, NatsError> {
        self.queue_subscribe(subject, &self.0.client.new_inbox()).await
    }

    /// Returns the prefix of its subjects too.
    pub(super) async fn subscribe_to_new_inbox(&self) -> Result<(String, Subscriber), NatsError> {
        let inbox = self.0.client.new_inbox();
        let messages = self.0.client.subscribe(format!("{inbox}.*")).await.map_err(|_| NatsError::Closed)?;
        Ok((inbox, messages))
    }

    pub(super) async fn queue_subscribe(&self, subject: &'static str, group: &str) -> Result<Subscriber, NatsError> {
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

    pub(super) async fn request(&self, subject: String, body: String, patience: Duration) -> Result<Bytes, NatsError> {
        let mut replies = self.inbox();
        replies.ask(subject, body).await?;
        timeout(patience, replies.next()).await.map_err(|_| NatsError::Timeout)?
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

    pub async fn ask(&self, subject: String, body: String) -> Result<(), NatsError> {
        self.session.publish_with_reply(subject, self.subject(), body.into()).await
    }

    pub(super) async fn ask_with(&self, subject: String, headers: HeaderMap, body: Bytes) -> Result<(), NatsError> {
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

async fn dispatch(mut replies: Subscriber, waiting: Waiting, closed: CancellationToken) {
    while let Some(Some(message)) = closed.run_until_cancelled(replies.next()).await {
        let id = message.subject.rsplit('.').next().and_then(|id| id.parse().ok());
        let waiting = waiting.lock();
        if id.and_then(|id| waiting.get(&id)).is_some_and(|request| request.try_send(message).is_err()) {
            warn!("a reply was dropped, because its request has too many");
        }
    }
    closed.cancel();
}

/// Whether a request comes from another claimward process.
pub fn is_from_claimward(request: &Message) -> bool {
    request.reply.as_ref().and_then(|reply| reply.strip_prefix(INBOX)).is_some_and(|rest| rest.starts_with('.'))
}

/// Only `jwt` and `sig`: on a reload, 2.10 closes clients that also sent `nkey`.
pub fn log_in(credentials: &Credentials, nonce: &[u8]) -> Auth {
    let mut auth = Auth::new();
    auth.jwt = Some(credentials.user.jwt.token().to_owned());
    auth.signature = Some(credentials.seed.sign(nonce));
    auth
}

fn options(endpoint: &Endpoint, closed: CancellationToken, denial: Arc<Mutex<Option<String>>>) -> ConnectOptions {
    let (credentials, used, lost) = (endpoint.credentials.clone(), AtomicBool::new(false), closed.clone());
    let log_in_once = move |nonce: Vec<u8>| {
        let again = used.swap(true, Ordering::SeqCst);
        if again {
            lost.cancel();
        }
        std::future::ready(if again {
            Err(AuthError::new("a session does not reconnect"))
        } else {
            Ok(log_in(&credentials, &nonce))
        })
    };
    let on_event = move |event| {
        match event {
            Event::Disconnected | Event::Closed => closed.cancel(),
            Event::ServerError(error) => {
                let error = text::scrub(&error.to_string());
                if error.to_lowercase().contains("permissions violation")
                    && denial.lock().replace(error.clone()).as_ref() == Some(&error)
                {
                    return std::future::ready(());
                }
                warn!(error, "nats-server reported an error");
            }
            Event::SlowConsumer(_) => {
                warn!("messages from NATS were dropped, because they came faster than they were read")
            }
            _ => {}
        }
        std::future::ready(())
    };
    let mut options = ConnectOptions::with_auth_callback(log_in_once)
        .name("claimward")
        .custom_inbox_prefix(INBOX)
        .connection_timeout(CONNECT_TIMEOUT)
        .ping_interval(Duration::from_secs(5))
        .subscription_capacity(SUBSCRIPTION_QUEUE)
        .max_reconnects(1)
        .ignore_discovered_servers()
        .no_echo()
        .event_callback(on_event);
    if let Some(client) = &endpoint.tls.client {
        options = options.tls_client_config(client.clone()).require_tls(true);
    }
    if let Some(name) = &endpoint.tls.server_name {
        options = options.tls_server_name(name).require_tls(true);
    }
    options
}
