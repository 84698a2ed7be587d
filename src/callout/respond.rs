//! One request: open it, have it decided, and answer. What cannot be verified is denied at once, never by silence.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use async_nats::Message;
use bytes::Bytes;
use hashlink::LruCache;
use parking_lot::Mutex;
use ratelimit::Ratelimiter;
use tokio::time::Instant;
use tracing::{info, warn};

use crate::{
    claims::{AuthRequest, CurveKey, CurveSeed, SharedKey},
    clock,
    config::Callout,
    delivery::{ConfigMode, Deliverer},
    logins::{Admission, Logins, method_of, per_second},
    model::{Denial, Method, Reason},
    nats::{PROBE_NAME, Session, sender_xkey},
};

/// A server makes a new xkey at each restart, so old shared keys have to be evicted.
const MAX_SHARED_KEYS: usize = 512;
const LOG_LINES_PER_SECOND: u64 = 50;

pub struct Responder {
    deliverer: Arc<Deliverer>,
    logins: Arc<Logins>,
    session: Session,
    /// By our key and the server's.
    shared_keys: Mutex<LruCache<(CurveKey, CurveKey), Arc<SharedKey>>>,
    admission_log: LogLimit,
    denial_log: LogLimit,
}

impl Responder {
    pub fn new(deliverer: Arc<Deliverer>, logins: Arc<Logins>, session: Session) -> Self {
        let shared_keys = Mutex::new(LruCache::new(MAX_SHARED_KEYS));
        Self {
            deliverer,
            logins,
            session,
            shared_keys,
            admission_log: LogLimit::default(),
            denial_log: LogLimit::default(),
        }
    }

    pub async fn answer(&self, message: Message, received: Instant) {
        let config = self.deliverer.cluster.settings().config.clone();
        let Some(callout) = &config.callout else { return };
        let (request, shared_key) = match self.open(&message, callout) {
            Ok(opened) => opened,
            Err(denial) => return self.refuse(&message, denial, received).await,
        };
        if request.client_name.starts_with(PROBE_NAME) {
            return self.send(&message, Bytes::new()).await;
        }
        // `exp` is in whole seconds, so the server may wait up to one more.
        let left = Duration::from_secs(request.expires_at.saturating_add(1).try_into().unwrap_or(0))
            .saturating_sub(clock::precise_now());
        if left.is_zero() {
            let denial = Reason::Late.because("its deadline had passed; if this is constant, compare the clocks");
            self.record(Some(&request), &Err(denial), received);
            // Refuse all the same: if our clock is ahead, the server is still waiting for an answer.
            return self.send(&message, Bytes::new()).await;
        }
        // A denial has to reach the server before it gives up, or clients take it for an outage.
        let deadline =
            (received + request.timeout).min(Instant::now() + left.min(request.timeout)) - request.timeout / 4;
        if let Err(denial) = self.check_sender(&message, &request, deadline).await {
            return self.refuse(&message, denial, received).await;
        }
        let verdict = self.logins.authenticator.admit(&self.deliverer.cluster, &request, deadline).await;

        let reason = verdict.as_ref().err().map(|denial| denial.reason.name()).unwrap_or_default();
        let outcome = verdict.as_ref().map(|admission| admission.jwt.as_str()).map_err(|_| reason.as_str());
        let answer = request.answer(outcome, callout.subject(), &callout.issuer, clock::now());
        self.record(Some(&request), &verdict, received);
        let answer = match shared_key {
            Some(shared_key) => shared_key.seal(&answer).into(),
            None => answer.into(),
        };
        self.send(&message, answer).await;
        if let Ok(admission) = &verdict
            && let Err(error) = self.logins.authenticator.follow_up(&self.deliverer.cluster, &request, admission).await
        {
            let (cluster, identity) = (&self.deliverer.cluster.name, &admission.identity);
            warn!(cluster, identity, %error, "a leaf node may have missed its account's new default permissions");
        }
    }

    pub async fn shed(&self, message: Message, received: Instant) {
        self.refuse(&message, Reason::Overloaded.because("too many logins are being decided"), received).await;
    }

    /// Without an operator, nothing that claimward can read keeps clients from publishing in the callout account.
    async fn check_sender(&self, message: &Message, request: &AuthRequest, deadline: Instant) -> Result<(), Denial> {
        let Some(servers) = ConfigMode::of(&self.deliverer.cluster) else { return Ok(()) };
        let is_to_a_server = message.reply.as_ref().is_some_and(|subject| subject.starts_with("$SYS._INBOX."));
        if is_to_a_server && servers.knows_server(&request.server, deadline).await {
            return Ok(());
        }
        Err(Reason::InvalidRequest.because("it is not from a server that answers on the system connection"))
    }

    fn open(&self, message: &Message, callout: &Callout) -> Result<(AuthRequest, Option<Arc<SharedKey>>), Denial> {
        let (sender, shared_key) = (sender_xkey(message), |ours: &_, theirs| self.shared_key(ours, theirs));
        AuthRequest::open(&message.payload, sender, callout.xkey.as_ref(), shared_key, callout.subject())
            .map_err(|fault| Reason::InvalidRequest.because(fault))
    }

    fn shared_key(&self, ours: &CurveSeed, theirs: CurveKey) -> Arc<SharedKey> {
        let (mut shared_keys, keys) = (self.shared_keys.lock(), (ours.public(), theirs));
        if let Some(shared_key) = shared_keys.get(&keys) {
            return shared_key.clone();
        }
        let shared_key = Arc::new(ours.shared_key(theirs));
        shared_keys.insert(keys, shared_key.clone());
        shared_key
    }

    /// A server takes an empty answer as a refusal, so this needs nothing from the request.
    async fn refuse(&self, message: &Message, denial: Denial, received: Instant) {
        self.record(None, &Err(denial), received);
        self.send(message, Bytes::new()).await;
    }

    async fn send(&self, request: &Message, answer: Bytes) {
        if let Err(error) = self.session.reply(request, answer).await {
            warn!(cluster = self.deliverer.cluster.name, %error, "a callout could not be answered");
        }
    }

    fn record(&self, request: Option<&AuthRequest>, verdict: &Result<Admission, Denial>, received: Instant) {
        let (cluster, metrics) = (&self.deliverer.cluster.name, &self.deliverer.cluster.metrics);
        let method = request.map_or(Method::None, method_of);
        metrics.count_callout(method, verdict.as_ref().err().map(|denial| denial.reason), received.elapsed());
        if let Err(denial) = verdict {
            self.logins.denials.note(cluster, request, denial);
        }
        if !self.may_log(verdict.is_err()) {
            return;
        }
        let (method, address, client) =
            (method.name(), request.map(|request| &request.address), request.map(|request| request.client));
        match verdict {
            // The server has the last word. If it refuses, a line says so.
            Ok(Admission { account, identity, .. }) => {
                info!(cluster, method, address, client, identity, %account, "approved a login")
            }
            Err(Denial { reason, detail, identity, .. }) => {
                warn!(cluster, method, address, client, identity, reason = reason.name(), detail, "denied a client")
            }
        }
    }

    /// Anybody who can reach a server can cause a log line, so they are limited. The metrics count every request.
    fn may_log(&self, denied: bool) -> bool {
        let LogLimit { lines, reports, left_out } = if denied { &self.denial_log } else { &self.admission_log };
        if lines.try_wait().is_err() {
            left_out.fetch_add(1, Ordering::Relaxed);
            return false;
        }
        if left_out.load(Ordering::Relaxed) > 0 && reports.try_wait().is_ok() {
            let lines = left_out.swap(0, Ordering::Relaxed);
            warn!(cluster = self.deliverer.cluster.name, denied, lines, "left out lines about logins");
        }
        true
    }
}

struct LogLimit {
    lines: Ratelimiter,
    /// For the line that says how many were left out.
    reports: Ratelimiter,
    left_out: AtomicU64,
}

impl Default for LogLimit {
    fn default() -> Self {
        Self { lines: per_second(LOG_LINES_PER_SECOND), reports: per_second(1), left_out: AtomicU64::new(0) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_log_limit_lets_a_seconds_lines_through_and_stops_a_flood() {
        let limit = LogLimit::default();
        assert!((0..LOG_LINES_PER_SECOND).all(|_| limit.lines.try_wait().is_ok()));
        assert!((0..10_000).any(|_| limit.lines.try_wait().is_err()));
    }
}
