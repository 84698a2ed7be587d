//! One attempt to have an account confirmed by every server.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};
use tracing::warn;

use super::{
    Courier,
    tally::{Parcel, Tally, Verdict},
};
use crate::{
    claims::{AccountClaims, AccountKey},
    clock,
    model::{Account, Action, AuditEntry, Code, Failure, Outcome, Receipt},
    nats::{Ack, Loaded, NatsError, Replies, Session, Wiring},
};

/// A push is lost if a route drops, and a server may join just after it.
const PUSH_AGAIN_AFTER: Duration = Duration::from_secs(1);

/// A server becomes absent by the passing of time alone, which no event announces.
const TICK: Duration = Duration::from_millis(25);

/// Who has to confirm.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Need {
    /// Any server may hold an older JWT, an absent one too.
    Everyone,
    /// No server can hold an older JWT. The present ones have to confirm, and there has to be one.
    WhoIsThere,
}

impl Need {
    pub fn of(account: &Account) -> Self {
        if account.generation > 1 { Self::Everyone } else { Self::WhoIsThere }
    }
}

struct Attempt<'a> {
    courier: &'a Courier,
    account: &'a Account,
    need: Need,
    deadline: Instant,
    /// A caller would rather wait for an absent server than be told to try again.
    wait_for_absent: bool,
    /// What is confirmed in the end. A later generation's push confirms this one, and its writer sees to the rest.
    generation: i64,
    verdict: Verdict,
}

impl Courier {
    /// Delivers an account that was just committed or read. A failure has the receipt, and is retried.
    pub async fn deliver(&self, account: &Account, need: Need, deadline: Instant) -> Result<Receipt, Failure> {
        let timer = self.cluster.metrics.delivery_seconds.start_timer();
        let outcome = self.attempt(account, need, deadline, true).await;
        if outcome.is_err() {
            timer.stop_and_discard();
        }
        outcome
    }

    pub(super) async fn deliver_in_background(&self, account: &Account, need: Need) -> Result<Receipt, Failure> {
        self.attempt(account, need, self.cluster.deadline() + super::retry::EXTRA_TIME, false).await
    }

    async fn attempt(
        &self,
        account: &Account,
        need: Need,
        deadline: Instant,
        wait_for_absent: bool,
    ) -> Result<Receipt, Failure> {
        let _delivering = self.delivering.mark(account.key);
        let generation = account.generation;
        let mut attempt = Attempt {
            courier: self,
            account,
            need,
            deadline,
            wait_for_absent,
            generation,
            verdict: Verdict::default(),
        };
        let outcome = attempt.run().await;
        if need == Need::Everyone {
            self.rechecks.schedule(account.key);
        }
        let Attempt { generation, verdict: Verdict { servers, absent, .. }, .. } = attempt;
        let receipt = Receipt {
            generation: Some(generation),
            delivered: outcome.is_ok(),
            servers,
            absent,
            ..Receipt::stored(account)
        };
        match outcome {
            Ok(()) => {
                self.store.note_delivered(&self.cluster.name, account.key, generation);
                Ok(receipt)
            }
            Err(failure) => {
                self.store.note_undelivered(&self.cluster.name, account.key, failure.detail.clone());
                Err(failure.with_receipt(receipt))
            }
        }
    }

    pub(super) fn current(&self, key: AccountKey) -> Result<Account, Failure> {
        let found = self.store.account(&self.cluster.name, key)?;
        Ok(found.ok_or_else(|| Failure::new(Code::StoreUnavailable, format!("the record of {key} is gone")))?.value)
    }
}

impl Attempt<'_> {
    async fn run(&mut self) -> Result<(), Failure> {
        let Courier { cluster, store, .. } = self.courier;
        let may_race = self.need == Need::Everyone && store.owed(&cluster.name, self.account.key)?.is_some();
        // Lookups from now on serve this generation, so only earlier ones count. But a server applies the JWT only
        // after it has fetched every account that it imports from, and those lookups may go on.
        let (own, imports) = (cluster.desk.settled_at([self.account.key]), &self.account.imports);
        let racing_until = || {
            own.filter(|&time| time > Instant::now())
                .max(cluster.desk.settled_at(imports.iter().copied()))
                .filter(|_| may_race)
        };

        let (mut racing, mut drifts) = (racing_until().is_some(), 0);
        loop {
            let session = cluster.session(self.deadline).await?;
            let Some((pushed, tally)) = self.push_and_collect(&session).await? else { continue };
            if let Some(failure) = self.verdict.failure(self.need) {
                return Err(failure);
            }
            if std::mem::take(&mut racing) {
                while let Some(time) = racing_until() {
                    self.pause_until(time, "a server has just looked the account up, and may yet apply the older JWT")
                        .await?;
                }
                continue;
            }
            if self.need == Need::WhoIsThere {
                return Ok(());
            }

            let skipped: Vec<&String> = tally.skipped().filter(|_| !is_expired(&pushed)).collect();
            if !skipped.is_empty() {
                // Only a loaded account has its file in the cache replaced.
                let loads = join_all(skipped.iter().map(|id| session.load(id, pushed.key)));
                let errors =
                    timeout_at(self.deadline, loads).await.unwrap_or_default().into_iter().filter_map(Result::err);
                let cause = errors
                    .last()
                    .map_or_else(|| "a cache resolver does not load the account".into(), |error| error.to_string());
                self.pause_until(Instant::now() + TICK, &cause).await?;
                continue;
            }
            self.read_back(&session, &pushed).await?;
            let Some(failure) = self.verdict.failure(self.need) else { return Ok(()) };
            drifts += 1;
            match drifts {
                1 => sleep(TICK).await,
                2 if !is_expired(&pushed) && !self.verdict.has(Outcome::Silent) && self.sign_again(&pushed).await => {}
                _ => return Err(failure),
            }
        }
    }

    /// Pushes the current JWT, and waits until more waiting cannot change the verdict. `None` if the session ends.
    async fn push_and_collect(&mut self, session: &Session) -> Result<Option<(Account, Tally)>, Failure> {
        let (cluster, mut replies, mut tally) = (&self.courier.cluster, session.inbox(), Tally::default());
        let mut changes = cluster.link.changes();
        let (mut first, mut push_at): (Option<Account>, _) = (None, Instant::now());
        loop {
            if Instant::now() >= push_at && (first.is_none() || Instant::now() < self.deadline) {
                match self.push(&replies).await? {
                    Ok(account) => first = first.or(Some(account)),
                    Err(NatsError::Closed) => return self.session_lost(),
                    Err(error) => return Err(error.into()),
                }
                push_at = Instant::now() + PUSH_AGAIN_AFTER;
            }
            let pushed = first.as_ref().unwrap_or(self.account);
            let parcel = Parcel { issuer: pushed.served.issuer, expired: is_expired(pushed) };
            self.verdict = tally.judge(&changes.borrow_and_update().roster, parcel, Instant::now());
            if self.verdict.strangers > 0 {
                self.courier.roll_call_now.notify_one();
            }
            let misses_absent = self.wait_for_absent && self.need == Need::Everyone && !self.verdict.absent.is_empty();
            let is_open = self.verdict.has(Outcome::Silent) || self.verdict.servers.is_empty() || misses_absent;
            if self.verdict.has(Outcome::Untrusted) || !is_open || Instant::now() >= self.deadline {
                if !self.verdict.has(Outcome::Untrusted) {
                    let silent = self.verdict.servers.iter().filter(|server| server.outcome == Outcome::Silent).count();
                    (0..silent + self.verdict.absent.len()).for_each(|_| cluster.metrics.count_ack(Outcome::Silent));
                }
                return Ok(first.map(|account| (account, tally)));
            }
            tokio::select! {
                biased;
                reply = replies.next() => match reply {
                    Ok(reply) => {
                        let ack = Ack::read(&reply, self.account.key);
                        cluster.metrics.count_ack(ack.outcome);
                        tally.add(ack);
                    }
                    Err(NatsError::Closed) => return self.session_lost(),
                    Err(error) => return Err(Failure::new(Code::Undelivered, format!("the push failed: {error}"))),
                },
                _ = changes.changed() => {}
                () = sleep_until(self.deadline.min(Instant::now() + TICK)) => {}
            }
        }
    }

    /// Sends nothing that a server distrusts: a `full` resolver would write it over its good file, and say 200.
    async fn push(&self, replies: &Replies) -> Result<Result<Account, NatsError>, Failure> {
        let _turn = self.courier.sending.take(self.account.key).await;
        let account = self.courier.current(self.account.key)?;
        if self.courier.cluster.is_distrusted(&account) {
            return Ok(Ok(account));
        }
        Ok(replies.push(account.key, &account.served.jwt).await.map(|()| account))
    }

    fn session_lost<T>(&mut self) -> Result<Option<T>, Failure> {
        self.verdict = Verdict::default();
        if Instant::now() < self.deadline {
            Ok(None)
        } else {
            Err(Failure::new(Code::ClusterUnavailable, NatsError::Closed.to_string()))
        }
    }

    /// A server with a directory says 200 when it has written the file, whether or not it applied the JWT.
    async fn read_back(&mut self, session: &Session, pushed: &Account) -> Result<(), Failure> {
        let servers = self.courier.cluster.link.read(|link| link.reachable());
        let doubted = servers.iter().filter(|server| server.wiring == Wiring::Directory || is_expired(pushed));
        let deadline = self.deadline;
        let read = doubted.map(|server| async move {
            (
                &server.id,
                timeout_at(deadline, session.read_back(&server.id, pushed.key))
                    .await
                    .unwrap_or(Err(NatsError::Timeout)),
            )
        });
        for (id, loaded) in join_all(read).await {
            match loaded {
                Ok(None) => {}
                Ok(Some(loaded)) if holds(&loaded, pushed) || self.is_later_generation(&loaded, pushed)? => {}
                Ok(Some(_)) => self.verdict.overrule(
                    id,
                    Outcome::Refused,
                    "it acknowledged the push, and holds another JWT".into(),
                ),
                Err(error) => self.verdict.overrule(id, Outcome::Silent, format!("the read-back failed: {error}")),
            }
        }
        Ok(())
    }

    fn is_later_generation(&self, loaded: &Loaded, pushed: &Account) -> Result<bool, Failure> {
        let later = pushed.served.issued_at.saturating_add(1)..=self.courier.current(pushed.key)?.served.issued_at;
        Ok(AccountClaims::of_stored(&loaded.jwt).is_ok_and(|claims| later.contains(&claims.issued_at())))
    }

    /// A `full` resolver ignores a push that equals its file, also if it has loaded something else. Only other bytes
    /// make it look again.
    async fn sign_again(&mut self, pushed: &Account) -> bool {
        let Courier { cluster, log, .. } = self.courier;
        let entry =
            AuditEntry::own(clock::now(), Action::Repair).on(&cluster.name, Some(pushed.key)).detail("signed again");
        let signed = log.update_account(cluster.id(pushed.key), Some(entry), |stored| {
            let mut account = stored.unwrap_or_else(|| pushed.clone());
            account.sign_again(&cluster.signing(&cluster.settings())).map(|()| account)
        });
        match signed.await {
            Ok(updated) => {
                cluster.metrics.resigned.inc();
                if updated.replaced == self.generation {
                    self.generation = updated.account.generation;
                }
                true
            }
            Err(error) => {
                warn!(cluster = cluster.name, account = %pushed.key, %error, "cannot sign an account again to repair it");
                false
            }
        }
    }

    /// Fails at once, with the cause, if the time is past the deadline.
    async fn pause_until(&self, time: Instant, cause: &str) -> Result<(), Failure> {
        if time >= self.deadline {
            return Err(Failure::new(Code::Undelivered, cause));
        }
        sleep_until(time).await;
        Ok(())
    }
}

fn is_expired(account: &Account) -> bool {
    account.served.expires_at.is_some_and(|time| time <= clock::now())
}

/// Whether a server that has loaded this enforces the account. Expired is expired, whatever else the JWTs say.
pub(super) fn holds(loaded: &Loaded, account: &Account) -> bool {
    loaded.jwt == account.served.jwt || (loaded.expired && is_expired(account))
}
