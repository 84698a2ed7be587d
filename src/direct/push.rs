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
    delivery::Courier,
    model::{Action, AuditEntry, Caller, Code, Failure, PushOptions, Scope, State, TokenDigest, rfc3339},
    nats::{NSC_PUSHES, Session, is_from_claimward},
};

const AT_ONCE: usize = 64;
const MAX_WAITING: usize = 16_384;

/// Lets the other push reach every server before ours does.
const HEAD_START: Duration = Duration::from_millis(10);

impl Direct {
    pub(super) async fn take_pushes(&self, courier: &Arc<Courier>, session: &Session) {
        let Ok(pushes) = session.direct_pushes().await else { return };
        let noted = courier.cluster.link.note_subscription(session, |listening| listening.for_pushes = true);
        tokio::join!(noted, self.take_each(courier, session, pushes));
    }

    async fn take_each(
        &self,
        courier: &Arc<Courier>,
        session: &Session,
        mut pushes: impl Stream<Item = Message> + Unpin,
    ) {
        let (slots, mut waiting) = (Arc::new(Semaphore::new(AT_ONCE)), JoinSet::new());
        while let Some(message) = pushes.next().await {
            if courier.cluster.replica.is_some() && is_from_claimward(&message) {
                continue;
            }
            // A slot is held for a whole delivery, and this must not wait for one.
            if let Err(error) = self.shut_again(courier, session, &message).await {
                warn!(cluster = courier.cluster.name, %error, "a direct push could not be undone at once");
            }
            while waiting.try_join_next().is_some() {}
            if waiting.len() >= MAX_WAITING {
                warn!(cluster = courier.cluster.name, "dropped a direct push, as too many are waiting");
                continue;
            }
            waiting.spawn(self.clone().handle(courier.clone(), session.clone(), message, slots.clone()));
        }
    }

    async fn handle(self, courier: Arc<Courier>, session: Session, message: Message, slots: Arc<Semaphore>) {
        sleep(HEAD_START).await;
        let _slot = slots.acquire().await;
        let outcome = match message.subject.as_str() {
            NSC_PUSHES => self.take(&courier, &session, &message).await,
            _ => self.undo(&courier, &session, &message).await,
        };
        if let Err(error) = outcome {
            warn!(cluster = courier.cluster.name, %error, "a direct push could not be dealt with; the audit will");
        }
    }

    /// Servers with a directory are applying the push by now, and nsc's may lack the overlay.
    async fn shut_again(&self, courier: &Courier, session: &Session, message: &Message) -> Result<(), Failure> {
        let applied = courier.cluster.link.read(|link| link.has_directories());
        let Some(key) = account_of(message).filter(|_| applied) else { return Ok(()) };
        let Some(account) = self.store.account(&courier.cluster.name, key)?.map(|found| found.value) else {
            return Ok(());
        };
        if account.served.jwt.as_bytes() != message.payload {
            courier.note_direct_push(key, &message.payload)?;
        }
        let has_overlay = account.state() != State::Active || !account.overlay.revocations.is_empty();
        if has_overlay && message.subject.as_str() == NSC_PUSHES {
            courier.push(&session.inbox(), key, courier.cluster.deadline()).await??;
        }
        Ok(())
    }

    /// Checks and stores it like an administrator's push. Whatever comes of that, the servers get the served JWT.
    async fn take(&self, courier: &Arc<Courier>, session: &Session, message: &Message) -> Result<(), Failure> {
        let (cluster, key) = (&courier.cluster, account_of(message));
        // Only the system account's users can publish here.
        let caller = Caller {
            name: AuditEntry::NATS_ACTOR.into(),
            digest: TokenDigest::of(b""),
            scopes: vec![Scope::Admin],
            clusters: None,
        };
        let write = Write::new(caller, Action::Push, Some(cluster.name.clone()));
        let pushed = async {
            let key = key.ok_or_else(|| Failure::new(Code::Malformed, "the message is not an account JWT"))?;
            // The servers may have taken it already, so a failure from here on has to be retried.
            self.store.owe(&cluster.name, key, clock::now()).await?;
            self.clusters
                .write(self.accounts.push(&write, key, &text::decode(&message.payload)?, PushOptions::default()))
                .await
        };
        let outcome = write.finish(&self.log, pushed.await);
        // One that was stored has been pushed, and is retried in its turn.
        if outcome.as_ref().is_err_and(|failure| failure.receipt.as_ref().is_none_or(|receipt| !receipt.stored)) {
            courier.retry_soon();
        }
        // Servers with a directory answer for themselves, and a second answer would be counted as another server's.
        if cluster.link.read(|link| link.has_directories()) {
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

    /// Every server acts on the subjects that name an account. What differs from the store there is drift.
    async fn undo(&self, courier: &Courier, session: &Session, message: &Message) -> Result<(), Failure> {
        let Some(key) = account_of(message) else { return Ok(()) };
        self.log.catch_up().await?;
        match self.store.served_jwt(&courier.cluster.name, key)? {
            Some(served) if served.as_bytes() != message.payload => courier.repair(session, key, "a direct push").await,
            Some(_) => courier.note_served_as_pushed(key),
            None => Ok(()),
        }
    }
}

/// The account that a message claims to be about. Nothing is verified yet.
fn account_of(message: &Message) -> Option<AccountKey> {
    let token = text::piece(&text::decode(&message.payload).ok()?, |_| true);
    AccountClaims::of_stored(&token).ok()?.json()["sub"].as_str()?.parse().ok()
}
