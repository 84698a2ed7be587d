//! One attempt to have an account confirmed by every server.

use std::{collections::BTreeSet, time::Duration};

use futures_util::future::join_all;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::{
    Courier,
    read_back::is_expired,
    tally::{Parcel, Tally, Verdict},
};
use crate::{
    claims::AccountKey,
    lookup::Desk,
    model::{Account, Code, Failure, Outcome, Question, Receipt, State},
    nats::{Ack, LinkState, NatsError, Session},
};

/// A push is lost if a route drops, and a server may join just after it. The pause doubles while the servers stay the
/// same, or repeats would keep slow ones from ever answering.
const PUSH_AGAIN_AFTER: Duration = Duration::from_secs(1);

/// A server becomes absent by the passing of time alone, which no event announces.
const TICK: Duration = Duration::from_millis(25);

/// Each overlap that is suspected during an attempt calls for another signature.
const MAX_SUSPICIONS: usize = 3;

/// Who has to confirm.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Need {
    /// Any server may hold an older JWT, an absent one too.
    Everyone,
    /// The store has served no other JWT, but a directory may have one from before. The present servers have to
    /// confirm, and there has to be one.
    WhoIsThere,
    /// The same, for an account of which no server can hold another JWT. An acknowledgement is then enough.
    Acknowledgement,
}

impl Need {
    pub fn of(account: &Account) -> Self {
        match account.state() {
            _ if account.generation > 1 => Self::Everyone,
            State::Pending => Self::Acknowledgement,
            _ => Self::WhoIsThere,
        }
    }
}

/// Until when a lookup that served an older generation may still land.
///
/// Lookups from now on serve this generation, so only earlier ones count. But a server applies a JWT only after it has
/// fetched each account that it imports from, and those lookups may go on. Each counts once, or a client that keeps
/// asking for one of them would hold up every write.
pub(super) struct Race<'a> {
    desk: &'a Desk,
    until: Option<Instant>,
    imports: Vec<AccountKey>,
}

impl<'a> Race<'a> {
    pub fn of(desk: &'a Desk, account: &Account) -> Self {
        Self { desk, until: desk.settled_at([account.key]), imports: account.imports.iter().copied().collect() }
    }

    pub fn lasts_until(&mut self) -> Option<Instant> {
        self.imports.retain(|&import| {
            let settled_at = self.desk.settled_at([import]);
            self.until = self.until.max(settled_at);
            settled_at.is_none()
        });
        self.until.filter(|&time| time > Instant::now())
    }
}

pub(super) struct Attempt<'a> {
    pub courier: &'a Courier,
    account: &'a Account,
    need: Need,
    pub deadline: Instant,
    /// A caller would rather wait for an absent server than be told to try again.
    wait_for_absent: bool,
    /// Whether it has made a cache load the account before. Doing so again is paced.
    has_loaded: bool,
    /// Whether it has looked for a newer JWT in the directories.
    has_looked: bool,
    /// The replicas that have answered for this generation, once they have been asked.
    pub settled: Option<BTreeSet<String>>,
    /// What is confirmed in the end. A later generation's push confirms this one, and its writer sees to the rest.
    pub generation: i64,
    pub verdict: Verdict,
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
            has_loaded: false,
            has_looked: false,
            settled: None,
            generation,
            verdict: Verdict::default(),
        };
        let outcome = attempt.run().await.map_err(|failure| self.cluster.blame_twins(failure));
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
                self.note_delivered(account.key, generation).await;
                Ok(receipt)
            }
            Err(failure) => {
                self.store.note_undelivered(&self.cluster.name, account.key, failure.detail.clone());
                Err(failure.with_receipt(receipt))
            }
        }
    }

    pub(super) async fn note_delivered(&self, key: AccountKey, generation: i64) {
        self.store.note_delivered(&self.cluster.name, key, generation);
        if let Some(replica) = &self.cluster.replica {
            replica.announce_delivered(key, generation).await;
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
        let mut race = Race { desk: &cluster.desk, until: None, imports: Vec::new() };
        if self.need == Need::Everyone && store.owed(&cluster.name, self.account.key)?.is_some() {
            race = Race::of(&cluster.desk, self.account);
        }
        loop {
            self.deliver_to_present(&mut race).await?;
            let Some(failure) = self.verdict.failure(self.need) else { return Ok(()) };
            // Only absent servers are missing, and the rest enforce it.
            let absent = &self.verdict.absent;
            let has_changed =
                |link: &LinkState| (link.roster.absent(Instant::now()).len() < absent.len()).then_some(());
            if !self.wait_for_absent || cluster.link.wait(self.deadline, has_changed).await.is_none() {
                return Err(failure);
            }
        }
    }

    async fn deliver_to_present(&mut self, race: &mut Race<'_>) -> Result<(), Failure> {
        let (courier, account, deadline) = (self.courier, self.account, self.deadline);
        let (mut racing, mut drifts, mut first_loaded) = (race.lasts_until().is_some(), 0, None);
        let mut suspicions = 0;
        loop {
            let session = courier.cluster.session(deadline).await?;
            courier.cluster.await_log(&session, deadline).await?;
            courier.cluster.adopt_muster()?;
            if !std::mem::replace(&mut self.has_looked, true) {
                courier.adopt_before_pushing(&session, account.key, deadline).await;
            }
            let unfenced = self.need == Need::Everyone
                && courier.cluster.link.read(|link| link.roster.has_unfenced(Instant::now()));
            // Servers take requests in order, so the question is answered as of before the push.
            let before = courier.loaded_before(&session, account, deadline);
            let (loaded_before, round) = tokio::join!(biased; before, self.push_and_collect(&session));
            let Some((pushed, tally)) = round? else { continue };
            // Pushing the same bytes again changes nothing in a directory, so the first answer is the one that counts.
            let loaded_before = first_loaded.get_or_insert(loaded_before);
            self.verdict.failure_among_present(self.need).map_or(Ok(()), Err)?;
            let has_asked = self.await_replicas().await?;
            if std::mem::take(&mut racing) || (has_asked && self.need == Need::Everyone) {
                while let Some(time) = race.lasts_until() {
                    self.pause_until(time, "a server has just looked the account up, and may yet apply the older JWT")
                        .await?;
                }
                continue;
            }
            if unfenced {
                // A single node would hear that push as a direct one. Replicas pass over each other's.
                if courier.cluster.replica.is_some() && courier.cluster.link.read(LinkState::has_directories) {
                    courier.overlaps.suspect(account.key, None);
                }
                self.pause_until(Instant::now() + TICK, "an earlier connection of ours may yet deliver an older JWT")
                    .await?;
                continue;
            }
            if self.need == Need::Acknowledgement {
                return Ok(());
            }
            if !is_expired(&pushed) && self.load_where_skipped(&session, &tally).await? {
                first_loaded = None;
                continue;
            }

            let is_suspected = courier.overlaps.suspects(&pushed);
            let in_doubt = self.read_back(&session, &pushed, loaded_before, is_suspected).await?;
            let Some(failure) = self.verdict.failure_among_present(self.need) else {
                courier.overlaps.note_confirmed(&pushed, is_suspected);
                return Ok(());
            };
            if is_suspected && suspicions < MAX_SUSPICIONS {
                (suspicions, drifts) = (suspicions + 1, 0);
            }
            drifts = (drifts + 1).max(if in_doubt { 2 } else { 0 });
            let may_sign = !is_expired(&pushed) && !self.verdict.has(Outcome::Silent);
            match drifts {
                1 => sleep(TICK).await,
                2 if may_sign && self.sign_again(&pushed).await => first_loaded = None,
                // It cannot be signed, so what the servers show is all that there is to go by.
                2 if is_suspected && !courier.overlaps.suspects(&pushed) => drifts = 0,
                _ => return Err(failure),
            }
        }
    }

    /// Says whether there were replicas to wait for. If older JWTs are about, the last push has to follow their answers.
    async fn await_replicas(&mut self) -> Result<bool, Failure> {
        let (cluster, account) = (&self.courier.cluster, self.account.key);
        let Some(awaited) = cluster.replica.as_ref().map(|replica| cluster.awaited_replicas(replica)) else {
            return Ok(false);
        };
        if self.settled.as_ref().is_some_and(|settled| settled.is_superset(&awaited)) {
            return Ok(false);
        }
        let question = |servers| match self.need {
            Need::Everyone => Question::Settle { account, servers },
            Need::WhoIsThere | Need::Acknowledgement => Question::Applied,
        };
        self.settled = Some(cluster.ask_replicas(self.deadline, question).await?.into_keys().collect());
        Ok(true)
    }

    /// A `cache` resolver replaces its file only for an account that it has loaded. Says whether any had not.
    async fn load_where_skipped(&mut self, session: &Session, tally: &Tally) -> Result<bool, Failure> {
        let skipped: Vec<&String> = tally.skipped().collect();
        if skipped.is_empty() {
            return Ok(false);
        }
        const CAUSE: &str = "its cache resolver has not loaded the account, and may have an older JWT on disk";
        skipped.iter().for_each(|id| self.verdict.overrule(id, Outcome::Silent, CAUSE.into()));
        let loads = join_all(skipped.iter().map(|id| session.load(id, self.account.key)));
        let error = timeout_at(self.deadline, loads).await.unwrap_or_default().into_iter().find_map(Result::err);
        let pause = if std::mem::replace(&mut self.has_loaded, true) { 4 * TICK } else { Duration::ZERO };
        self.pause_until(Instant::now() + pause, &error.map_or_else(|| CAUSE.into(), |error| error.to_string()))
            .await
            .map(|()| true)
    }

    /// Pushes the current JWT, and waits until more waiting cannot change the verdict. `None` if the session ends.
    async fn push_and_collect(&mut self, session: &Session) -> Result<Option<(Account, Tally)>, Failure> {
        let (cluster, mut replies, mut tally) = (&self.courier.cluster, session.inbox(), Tally::default());
        let mut changes = cluster.link.changes();
        let (mut first, mut push_at): (Option<Account>, _) = (None, Instant::now());
        let (mut pause, mut awaited) = (PUSH_AGAIN_AFTER, Vec::new());
        loop {
            if Instant::now() >= push_at && (first.is_none() || Instant::now() < self.deadline) {
                match self.courier.push(&replies, self.account.key, self.deadline).await? {
                    Ok(account) => first = first.or(Some(account)),
                    Err(NatsError::Closed) => return self.session_lost(),
                    Err(error) => return Err(error.into()),
                }
                (push_at, pause) = (Instant::now() + pause, pause * 2);
            }
            let pushed = first.as_ref().unwrap_or(self.account);
            let parcel = Parcel { issuer: pushed.served.issuer, expired: is_expired(pushed) };
            self.verdict = tally.judge(&changes.borrow_and_update().roster, parcel, Instant::now());
            if !self.verdict.servers.iter().map(|server| &server.id).eq(&awaited) {
                awaited = self.verdict.servers.iter().map(|server| server.id.clone()).collect();
                push_at = push_at.min(Instant::now() + PUSH_AGAIN_AFTER);
            }
            if self.verdict.strangers > 0 {
                self.courier.roll_call_now.notify_one();
            }

            let is_open = self.verdict.has(Outcome::Silent) || self.verdict.servers.is_empty();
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

    fn session_lost<T>(&mut self) -> Result<Option<T>, Failure> {
        self.verdict = Verdict::default();
        if Instant::now() < self.deadline {
            Ok(None)
        } else {
            Err(Failure::new(Code::ClusterUnavailable, NatsError::Closed.to_string()))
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
