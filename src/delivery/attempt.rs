//! Drives an [`Attempt`] against the servers. It decides nothing.

use std::collections::BTreeSet;

use futures_util::{
    FutureExt,
    future::{Fuse, join_all},
};
use tokio::time::{Instant, sleep_until, timeout_at};

use super::{adoption::Adopter, cluster::Cluster, pusher::Pusher, replicas::Replicas};
use crate::{
    claims::AccountKey,
    clock,
    model::{Account, Failure, Need, Order, Outcome, Question, Receipt, State},
    nats::{Ack, Loaded, NatsError, Replies, Session},
    protocol::{Attempt, Holding, LookupRace, Pushed, Step, View, Wiring},
};

pub(super) struct Driver<'a> {
    pub cluster: &'a Cluster,
    pub pusher: &'a Pusher,
    pub adopter: &'a Adopter,
    pub session: Session,
    pub deadline: Instant,
}

impl Driver<'_> {
    /// `None` if the session or the lease is lost. If the account is signed again, `order` goes on to that generation.
    pub async fn run(&self, order: &mut Order, epoch: u64) -> Option<Result<Receipt, Failure>> {
        let mut attempt = Attempt::new(order, epoch, self.deadline, Instant::now());
        let outcome = self.take_steps(&mut attempt, order).await.unwrap_or_else(|failure| Some(Err(failure)))?;
        if outcome.is_err()
            && (self.session.is_closed() || self.cluster.link.read(|link| link.pushing_epoch()) != Some(epoch))
        {
            return None;
        }
        let (servers, absent) = attempt.into_outcomes();
        let silent = servers.iter().filter(|server| server.outcome == Outcome::Silent).count() + absent.len();
        if servers.iter().all(|server| server.outcome != Outcome::Untrusted) {
            (0..silent).for_each(|_| self.cluster.metrics.count_ack(Outcome::Silent));
        }
        let receipt = Receipt { delivered: outcome.is_ok(), servers, absent, ..order.receipt(&self.cluster.name) };
        Some(outcome.map(|()| receipt.clone()).map_err(|failure| failure.with_receipt(receipt)))
    }

    async fn take_steps(
        &self,
        attempt: &mut Attempt,
        order: &mut Order,
    ) -> Result<Option<Result<(), Failure>>, Failure> {
        let (Self { cluster, pusher, session, deadline, .. }, key) = (self, order.account);
        let (mut account, replicas) = (cluster.current(key)?, Replicas::of(cluster));
        let is_pending = order.need == Need::Everyone && cluster.store.pending_delivery(&cluster.name, key)?.is_some();
        let mut race = if is_pending { cluster.lookup.race(&account) } else { LookupRace::default() };
        let (mut acks, mut link) = (session.inbox(), cluster.link.changes());
        let mut asking = std::pin::pin!(Fuse::terminated());
        loop {
            let (awaited, lookups_until) = (replicas.awaited(), cluster.lookup.race_lasts_until(&mut race));
            let (name, is_suspected) = (&cluster.name, pusher.suspects(&account));
            let step = {
                let link = link.borrow_and_update();
                let (epoch, roster) = (link.pushing_epoch(), &link.roster);
                attempt.poll(
                    &View { cluster: name, epoch, roster, replicas: &awaited, lookups_until, is_suspected },
                    Instant::now(),
                )
            };
            match step {
                Step::Deposed => return Ok(None),
                Step::AskReplicas { settle } => {
                    asking.set(self.ask_replicas(key, settle).map(move |answered| (settle, answered)).fuse());
                }
                Step::Push { after_load } => {
                    if account.state() != State::Pending {
                        self.adopter.before_pushing(session, key, after_load, *deadline).await?;
                    }
                    acks = session.inbox();
                    // Servers take requests in order, so the question is answered as of before the push.
                    let before = self.loaded_before(&account, attempt.wants_loaded_before());
                    let (loaded, pushed) = tokio::join!(biased; before, pusher.push(&acks, key));
                    account = pushed?;
                    attempt.pushed(Pushed::of(&account, clock::now()), loaded);
                }
                Step::PushAgain => drop(pusher.push(&acks, key).await?),
                Step::Load(servers) => attempt.loaded(load(session, &servers, key, *deadline).await, Instant::now()),
                Step::ReadBack(servers) => {
                    let answers = read_back(session, servers, key, *deadline).await;
                    let (latest, pending) =
                        (cluster.current(key)?.served.issued_at, cluster.store.pending_delivery(name, key)?);
                    let confirmed = pending.map_or(i64::MAX, |pending| pending.observed);
                    attempt.read_back(name, holdings(answers, &account, latest, confirmed), Instant::now());
                }
                Step::Suspect => {
                    pusher.suspect(key);
                    cluster.store.mark_undelivered(name, key, clock::now()).await?;
                }
                Step::SignAgain => {
                    let signed = pusher.sign_again(&account).await;
                    if let Some(signed) = signed.as_ref().filter(|signed| signed.replaced == order.generation) {
                        order.generation = signed.account.generation;
                    }
                    // Answers about the earlier generation do not count for this one.
                    asking.set(Fuse::terminated());
                    attempt.signed(name, signed.is_some(), pusher.suspects(&account));
                }
                Step::Wait(until) => tokio::select! {
                    biased;
                    ack = next_ack(&mut acks, key) => {
                        let ack = ack?;
                        cluster.metrics.count_ack(ack.outcome);
                        attempt.acknowledged(ack);
                    }
                    (settled, answered) = &mut asking => attempt.replicas_answered(settled, answered),
                    _ = link.changed() => {}
                    () = sleep_until(until) => {}
                },
                Step::Done(outcome) => {
                    if attempt.has_present_confirmed() {
                        pusher.note_confirmed(&account, attempt.has_checked_overlap());
                    }
                    return Ok(Some(outcome));
                }
            }
        }
    }

    async fn ask_replicas(&self, account: AccountKey, settle: bool) -> Result<BTreeSet<String>, Failure> {
        let replicas = Replicas::of(self.cluster);
        match settle {
            true => Ok(replicas.ask(self.deadline, || Question::Settle { account }).await?.into_keys().collect()),
            false => replicas.await_applied(self.deadline).await,
        }
    }

    /// The servers with a directory that have loaded an account which they will not be able to show.
    async fn loaded_before(&self, account: &Account, is_wanted: bool) -> BTreeSet<String> {
        let mut servers = self
            .cluster
            .link
            .read(|link| if is_wanted && link.has_directories() { link.reachable() } else { Vec::new() });
        servers.retain(|server| server.wiring == Wiring::Directory);
        if servers.is_empty() || !Loaded::Opaque.may_be(&account.served.jwt) {
            return BTreeSet::new();
        }
        let answers =
            read_back(&self.session, servers.into_iter().map(|it| it.id).collect(), account.key, self.deadline);
        answers
            .await
            .into_iter()
            .filter(|(_, loaded)| matches!(loaded, Ok(Some(_))))
            .map(|(server, _)| server)
            .collect()
    }
}

pub(super) async fn next_ack(acks: &mut Replies, key: AccountKey) -> Result<Ack, Failure> {
    let reply = acks.next().await.map_err(|error| Failure::undelivered(format!("the push failed: {error}")))?;
    Ok(Ack::read(&reply, key))
}

/// Returns the first error.
pub(super) async fn load(session: &Session, servers: &[String], key: AccountKey, deadline: Instant) -> Option<String> {
    let loads = timeout_at(deadline, join_all(servers.iter().map(|server| session.load(server, key)))).await;
    loads.unwrap_or_default().into_iter().find_map(Result::err).map(|error| error.to_string())
}

type Answers = Vec<(String, Result<Option<Loaded>, NatsError>)>;

pub(super) async fn read_back(session: &Session, servers: Vec<String>, key: AccountKey, deadline: Instant) -> Answers {
    let read = |server: String| async move {
        let loaded = timeout_at(deadline, session.read_back(&server, key)).await;
        (server, loaded.unwrap_or(Err(NatsError::Timeout)))
    };
    join_all(servers.into_iter().map(read)).await
}

pub(super) fn holdings(
    answers: Answers,
    pushed: &Account,
    latest_iat: i64,
    confirmed: i64,
) -> Vec<(String, Result<Holding, String>)> {
    let holding = |loaded: Option<Loaded>| Holding::of(loaded.as_ref(), pushed, latest_iat, confirmed, clock::now());
    answers
        .into_iter()
        .map(|(server, loaded)| (server, loaded.map(holding).map_err(|error| error.to_string())))
        .collect()
}
