//! One request: open it, have it decided, and answer. What cannot be verified is denied at once, never by silence.

use std::{collections::HashMap, sync::Arc, time::Duration};

use async_nats::Message;
use bytes::Bytes;
use parking_lot::Mutex;
use tokio::time::Instant;
use tracing::{info, warn};

use crate::{
    claims::{AuthRequest, CurveKey, Envelope, text::Secret},
    clock,
    config::Callout,
    delivery::Courier,
    logins::{Admission, Logins, method_of},
    model::{Denial, Method, Reason},
    nats::Session,
};

/// A server has a new key after each restart.
const MAX_ENVELOPES: usize = 512;
const LOG_LINES_PER_SECOND: u32 = 50;

pub struct Responder {
    courier: Arc<Courier>,
    logins: Arc<Logins>,
    session: Session,
    /// By our key and the server's.
    envelopes: Mutex<HashMap<(CurveKey, CurveKey), Arc<Envelope>>>,
    /// A second, and how many lines were wanted in it: for admissions, and for denials.
    logged: Mutex<[(i64, u32); 2]>,
}

impl Responder {
    pub fn new(courier: Arc<Courier>, logins: Arc<Logins>, session: Session) -> Self {
        Self { courier, logins, session, envelopes: Mutex::default(), logged: Mutex::default() }
    }

    pub async fn answer(&self, message: Message, received: Instant) {
        let config = self.courier.cluster.settings().config.clone();
        let Some(callout) = &config.callout else { return };
        let (request, envelope) = match self.open(&message, callout) {
            Ok(opened) => opened,
            Err(denial) => return self.refuse(&message, denial, received).await,
        };
        // `exp` is in whole seconds, so the server may wait up to one more.
        let left = Duration::from_secs(request.expires_at.saturating_add(1).try_into().unwrap_or(0))
            .saturating_sub(clock::precise_now());
        if left.is_zero() {
            let denial = Reason::Late.because("its deadline had passed; if this is constant, compare the clocks");
            self.record(Some(&request), &Err(denial), received);
            // If our clock is ahead, the server is still waiting.
            return self.send(&message, Bytes::new()).await;
        }
        // A denial has to reach the server before it gives up, or clients take it for an outage.
        let deadline =
            (received + request.timeout).min(Instant::now() + left.min(request.timeout)) - request.timeout / 4;
        let verdict = self.logins.admit(&self.courier.cluster, &request, deadline).await;

        let reason = verdict.as_ref().err().map(|denial| denial.reason.name()).unwrap_or_default();
        let outcome = verdict.as_ref().map(|admission| admission.jwt.as_str()).map_err(|_| reason.as_str());
        let answer = request.answer(outcome, callout.account(), &callout.issuer, clock::now());
        self.record(Some(&request), &verdict, received);
        let answer = match envelope {
            Some(envelope) => envelope.seal(&answer).into(),
            None => answer.into(),
        };
        self.send(&message, answer).await;
    }

    pub async fn shed(&self, message: Message, received: Instant) {
        self.refuse(&message, Reason::Overloaded.because("too many logins are being decided"), received).await;
    }

    fn open(&self, message: &Message, callout: &Callout) -> Result<(AuthRequest, Option<Arc<Envelope>>), Denial> {
        let invalid = |problem| Reason::InvalidRequest.because(problem);
        let sender = message.headers.as_ref().and_then(|headers| headers.get("Nats-Server-Xkey"));
        let opened: Secret;
        let (token, envelope) = match (&callout.xkey, sender) {
            (None, None) => (str::from_utf8(&message.payload).map_err(|_| invalid("it is not text"))?, None),
            (None, Some(_)) => return Err(invalid("it is sealed, and there is no xkey_seed_file")),
            (Some(_), None) => return Err(invalid("it is not sealed, although an xkey is configured")),
            (Some(ours), Some(sender)) => {
                let theirs: CurveKey = sender.as_str().parse().map_err(|_| invalid("its sender's xkey is not one"))?;
                let envelope = {
                    let mut envelopes = self.envelopes.lock();
                    if envelopes.len() >= MAX_ENVELOPES {
                        envelopes.clear();
                    }
                    envelopes.entry((ours.public(), theirs)).or_insert_with(|| Arc::new(ours.envelope(theirs))).clone()
                };
                opened = envelope.open(&message.payload).ok_or_else(|| invalid("it is sealed for another xkey"))?;
                (opened.as_str(), Some(envelope))
            }
        };
        let request =
            AuthRequest::read(token, callout.account()).map_err(|error| Reason::InvalidRequest.because(error))?;
        Ok((request, envelope))
    }

    /// A server takes an empty answer as a refusal, so this needs nothing from the request.
    async fn refuse(&self, message: &Message, denial: Denial, received: Instant) {
        self.record(None, &Err(denial), received);
        self.send(message, Bytes::new()).await;
    }

    async fn send(&self, request: &Message, answer: Bytes) {
        if let Err(error) = self.session.reply(request, answer).await {
            warn!(cluster = self.courier.cluster.name, %error, "a callout could not be answered");
        }
    }

    fn record(&self, request: Option<&AuthRequest>, verdict: &Result<Admission, Denial>, received: Instant) {
        let (cluster, metrics) = (&self.courier.cluster.name, &self.courier.cluster.metrics);
        let method = request.map_or(Method::None, |request| method_of(&request.presented));
        metrics.count_callout(method, verdict.as_ref().err().map(|denial| denial.reason), received.elapsed());
        if !self.may_log(verdict.is_err()) {
            return;
        }
        let (method, address, client) =
            (method.name(), request.map(|request| &request.address), request.map(|request| request.client));
        match verdict {
            Ok(Admission { account, connection_name, subject, .. }) => {
                info!(cluster, method, address, client, login = connection_name, subject, %account, "admitted a client")
            }
            Err(Denial { reason, detail }) => {
                warn!(cluster, method, address, client, reason = reason.name(), detail, "denied a client")
            }
        }
    }

    /// Anybody who reaches a server can cause a line. The metrics count every request.
    fn may_log(&self, denied: bool) -> bool {
        let (mut logged, now) = (self.logged.lock(), clock::now());
        let (second, lines) = &mut logged[usize::from(denied)];
        if *second != now {
            if *lines > LOG_LINES_PER_SECOND {
                warn!(
                    cluster = self.courier.cluster.name,
                    denied,
                    lines = *lines - LOG_LINES_PER_SECOND,
                    "left out lines about logins"
                );
            }
            (*second, *lines) = (now, 0);
        }
        *lines += 1;
        *lines <= LOG_LINES_PER_SECOND
    }
}
