//! Pushes that did not come through the API.

use std::{sync::Arc, time::Duration};

use async_nats::Message;
use futures_util::{Stream, StreamExt};
use serde_json::json;
use tokio::{sync::Semaphore, task::JoinSet, time::sleep};
use tracing::warn;

use super::Direct;
use crate::{
    accounts::Write,
    claims::{AccountClaims, AccountKey, text},
    clock,
    delivery::{Deliverer, DriftCheck},
    model::{Action, AuditEntry, Caller, Code, Failure, PushOptions, Scope, State, TokenDigest, rfc3339},
    nats::{NSC_PUSHES, Session, is_from_claimward},
};

const AT_ONCE: usize = 64;
const MAX_WAITING: usize = 16_384;

/// Lets the other push reach every server before ours does.
const HEAD_START: Duration = Duration::from_millis(10);

impl Direct {
    pub(super) async fn take_pushes(&self, deliverer: &Arc<Deliverer>, session: &Session) {
        let Ok(pushes) = session.direct_pushes().await else { return };
        let noted = async {
            let is_known = deliverer.cluster.link.flush(session).await.is_ok();
            deliverer.cluster.listening.send_modify(|listening| listening.for_pushes = is_known);
        };
        tokio::join!(noted, self.take_each(deliverer, session, pushes));
    }

    async fn take_each(
        &self,
        deliverer: &Arc<Deliverer>,
        session: &Session,
        mut pushes: impl Stream<Item = Message> + Unpin,
    ) {
        let (slots, mut waiting) = (Arc::new(Semaphore::new(AT_ONCE)), JoinSet::new());
        while let Some(message) = pushes.next().await {
            // A slot is held for a whole delivery, and this must not wait for one.
            if let Err(error) = self.shut_again(deliverer, session, &message).await {
                warn!(cluster = deliverer.cluster.name, %error, "a direct push could not be undone at once");
            }
            while waiting.try_join_next().is_some() {}
            if waiting.len() >= MAX_WAITING {
                warn!(cluster = deliverer.cluster.name, "dropped a direct push, as too many are waiting");
                continue;
            }
            waiting.spawn(self.clone().handle(deliverer.clone(), session.clone(), message, slots.clone()));
        }
    }

    async fn handle(self, deliverer: Arc<Deliverer>, session: Session, message: Message, slots: Arc<Semaphore>) {
        sleep(HEAD_START).await;
        let _slot = slots.acquire().await;
        // It was stuck in an earlier connection, of this process or of an earlier lease holder.
        let outcome = match is_from_claimward(&message) {
            true => self.undo(&deliverer, &session, &message).await,
            false => self.take(&deliverer, &session, &message).await,
        };
        if let Err(error) = outcome {
            warn!(cluster = deliverer.cluster.name, %error, "a push over NATS could not be checked; the next drift check will repair it");
        }
    }

    /// Servers are applying the push by now, and it may lack the overlay.
    async fn shut_again(&self, deliverer: &Deliverer, session: &Session, message: &Message) -> Result<(), Failure> {
        let Some(key) = account_of(message).filter(|_| reaches_servers(deliverer, message)) else { return Ok(()) };
        let Some(account) = self.store.account(&deliverer.cluster.name, key)?.map(|found| found.value) else {
            return Ok(());
        };
        if account.served.jwt.as_bytes() == message.payload {
            return Ok(());
        }
        if deliverer.cluster.link.read(|link| link.has_directories()) {
            deliverer.pusher.note_direct_push(key, &message.payload)?;
        }
        let has_overlay = account.state() != State::Active || !account.overlay.revocations.is_empty();
        if has_overlay {
            deliverer.pusher.push(&session.inbox(), key).await?;
        }
        Ok(())
    }

    /// Checks and stores it like an administrator's push. Whatever comes of that, the servers get the served JWT.
    async fn take(&self, deliverer: &Arc<Deliverer>, session: &Session, message: &Message) -> Result<(), Failure> {
        let (cluster, key) = (&deliverer.cluster, account_of(message));
        // Only the system account's users can publish here.
        let caller = Caller {
            accounts: None,
            name: AuditEntry::NATS_ACTOR.into(),
            digest: TokenDigest::of(b""),
            scopes: vec![Scope::Admin],
            clusters: None,
        };
        let write = Write::new(caller, Action::Push, Some(cluster.name.clone()));
        let pushed = async {
            let key = key.ok_or_else(|| Failure::new(Code::Malformed, "the message is not an account JWT"))?;
            // The servers may have taken it already, so a failure from here on has to be retried.
            self.store.mark_undelivered(&cluster.name, key, clock::now()).await?;
            self.clusters
                .write(self.accounts.pushes.push(&write, key, &text::decode(&message.payload)?, PushOptions::default()))
                .await
        };
        let outcome = write.finish(&self.log, pushed.await);
        // One that was stored has been pushed, and is retried in its turn.
        if outcome.as_ref().is_err_and(|failure| failure.receipt.as_ref().is_none_or(|receipt| !receipt.stored)) {
            deliverer.retry_soon();
            if reaches_servers(deliverer, message) {
                self.undo(deliverer, session, message).await?;
            }
        }
        // The servers answer for themselves, and a second answer would be counted as another server's.
        if reaches_servers(deliverer, message) {
            return Ok(());
        }
        let server = json!({"name": "claimward", "host": "", "id": "claimward", "ver": env!("CARGO_PKG_VERSION"), "time": rfc3339(clock::now())});
        let reply = match outcome {
            Ok(_) => json!({"server": server, "data": {"account": key, "code": 200, "message": "jwt updated"}}),
            Err(failure) => {
                let (code, account) = (
                    if failure.code.is_temporary() { 503 } else { 500 },
                    key.map_or("n/a".into(), |key| key.to_string()),
                );
                let description = format!("jwt update resulted in error - {}: {failure}", failure.code.name());
                json!({"server": server, "error": {"account": account, "code": code, "description": description}})
            }
        };
        Ok(session.reply(message, reply.to_string().into()).await?)
    }

    /// For a push that does not become the source. The servers enforce its revocations, so those are kept.
    async fn undo(&self, deliverer: &Deliverer, session: &Session, message: &Message) -> Result<(), Failure> {
        let Some(key) = account_of(message) else { return Ok(()) };
        self.log.catch_up().await?;
        match self.store.served_jwt(&deliverer.cluster.name, key)? {
            Some(served) if served.as_bytes() != message.payload => {
                deliverer.adopter.adopt_pushed(key, &text::decode(&message.payload)?).await?;
                DriftCheck::of(deliverer).repair(session, key, "a direct push").await
            }
            Some(_) => deliverer.cluster.current(key).map(|account| deliverer.pusher.note_confirmed(&account, false)),
            None => Ok(()),
        }
    }
}

/// Under a URL resolver no server listens on nsc's subject.
fn reaches_servers(deliverer: &Deliverer, message: &Message) -> bool {
    message.subject.as_str() != NSC_PUSHES || deliverer.cluster.link.read(|link| link.has_directories())
}

/// The account that a message is about, unless its subject names another. Nothing is verified yet.
fn account_of(message: &Message) -> Option<AccountKey> {
    let token = text::piece(&text::decode(&message.payload).ok()?, |_| true);
    let key: AccountKey = AccountClaims::of_stored(&token).ok()?.json()["sub"].as_str()?.parse().ok()?;
    (message.subject.as_str() == NSC_PUSHES || message.subject.contains(key.as_str())).then_some(key)
}
