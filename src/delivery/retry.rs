//! Delivers whatever the store has as undelivered, also from before a restart or from another replica.
//!
//! That is the lease holder's work. Another replica only hands it the repairs that it alone knows of.

use std::collections::HashSet;

use futures_util::{Stream, StreamExt, future::try_join_all, stream};
use parking_lot::Mutex;
use tokio::{
    sync::mpsc,
    time::{Instant, sleep_until},
};
use tracing::{info, warn};

use super::{cluster::Cluster, deliverer::Deliverer, replicas::Replicas};
use crate::{
    claims::AccountKey,
    model::{Failure, Need, Order, Question, SizeLimit, Version},
    nats::Session,
    protocol::{Member, Retries, Wiring},
};

const PAGE: u32 = 512;
const AT_ONCE: usize = 16;

/// An account that was just looked up takes 2 s of waiting. Among the others, a few of those would hold up a rotation.
const WAITING_AT_ONCE: usize = 256;

/// Never returns.
pub(super) async fn run(deliverer: &Deliverer) {
    let cluster = &*deliverer.cluster;
    let (mut retries, mut changes) = (Retries::new(Instant::now()), cluster.log.changes());
    // An earlier process may have suspected an overlap in any repair that it left.
    let mut inherited: HashSet<AccountKey> =
        HashSet::from_iter(cluster.store.repairs(&cluster.name).unwrap_or_else(|error| {
            warn!(cluster = cluster.name, %error, "cannot read what an earlier run has left undelivered");
            Vec::new()
        }));
    loop {
        let due_at = retries.due_at();
        tokio::select! {
            () = cluster.wakeups.retry_now.notified() => retries.hurry(Instant::now()),
            () = cluster.wakeups.retry_later.notified() => retries.note_change(Instant::now()),
            _ = changes.changed(), if due_at.is_none() => retries.note_change(Instant::now()),
            () = sleep_until(due_at.unwrap_or_else(Instant::now)), if due_at.is_some() => {
                let ready = |link: &crate::link::LinkState| match link.is_holder() {
                    true => link.pushing().map(|(session, _)| Some(session)),
                    false => link.mirrored().map(|_| None),
                };
                let session = cluster.link.until(ready).await;
                let is_overlap_possible = session.is_some() && cluster.link.read(|link| link.has_directories());
                inherited.drain().filter(|_| is_overlap_possible).for_each(|key| deliverer.pusher.suspect(key));
                let began_at = Instant::now();
                let Outcome { delivered, failed, passed_over, last_failure } =
                    Pass { deliverer, cluster, session, outcome: Mutex::default() }.run().await;
                retries.note_pass(last_failure.is_some(), passed_over > 0, began_at, Instant::now());
                match last_failure {
                    Some(error) => warn!(cluster = cluster.name, delivered, failed, %error, "accounts are undelivered; will try again"),
                    None if delivered > 0 => info!(cluster = cluster.name, delivered, "delivered the accounts that were undelivered"),
                    None => {}
                }
            }
        }
    }
}

/// One pass through the undelivered accounts, latest change first.
struct Pass<'a> {
    deliverer: &'a Deliverer,
    cluster: &'a Cluster,
    /// The lease holder's.
    session: Option<Session>,
    outcome: Mutex<Outcome>,
}

#[derive(Default)]
struct Outcome {
    delivered: usize,
    failed: usize,
    /// Somebody else was delivering these.
    passed_over: usize,
    last_failure: Option<Failure>,
}

impl Pass<'_> {
    async fn run(self) -> Outcome {
        let (aside, mut set_aside) = mpsc::channel(PAGE as usize);
        let waiting = stream::poll_fn(|context| set_aside.poll_recv(context));
        let (paged, ()) = tokio::join!(self.page_through(aside), self.retry_all(waiting, WAITING_AT_ONCE));
        let outcome = self.outcome.into_inner();
        Outcome { last_failure: paged.err().or(outcome.last_failure), ..outcome }
    }

    async fn page_through(&self, aside: mpsc::Sender<AccountKey>) -> Result<(), Failure> {
        let (Cluster { name, store, link, lookup, .. }, mut before) = (self.cluster, Version::MAX);
        loop {
            let page = store.undelivered(name, before, self.session.is_none(), PAGE)?;
            let Some(last) = page.last() else { return Ok(()) };
            before = last.version;
            let mut keys: Vec<AccountKey> =
                page.iter().map(|pending| pending.value).filter(|&key| self.may_take(key)).collect();
            if keys.is_empty() {
                continue;
            }
            // Some may have been confirmed a moment ago.
            store.flush_lazy_writes().await?;
            // A push to a cache makes its server load the account, which is too slow to do for many.
            let many_for_caches = keys.len() > AT_ONCE
                && link.read(|link| link.has_directories() && link.roster.has_full_resolver == Some(false));
            if let Some(session) =
                self.session.as_ref().filter(|_| many_for_caches || self.cluster.settings().record.is_rotating())
            {
                let _turn = self.cluster.bulk_work.lock().await;
                keys = self.confirm_unloaded(session, keys).await?;
                store.flush_lazy_writes().await?;
            }
            // A push to a directory may make its server load the account, so there all of them count as work.
            let only_waits =
                |key: &mut AccountKey| lookup.settled_at([*key]).is_some() && !link.read(|link| link.has_directories());
            for key in keys.extract_if(.., only_waits).collect::<Vec<_>>() {
                aside.send(key).await.expect("the pass receives for as long as there is a sender");
            }
            self.retry_all(stream::iter(keys), AT_ONCE).await;
        }
    }

    async fn retry_all(&self, keys: impl Stream<Item = AccountKey>, at_once: usize) {
        let retry = |key| async move {
            let result = self.retry(key).await;
            let mut outcome = self.outcome.lock();
            match result {
                Ok(delivered) => outcome.delivered += usize::from(delivered),
                Err(failure) => (outcome.failed, outcome.last_failure) = (outcome.failed + 1, Some(failure)),
            }
        };
        keys.for_each_concurrent(at_once, retry).await;
    }

    /// Says whether there was something to deliver.
    async fn retry(&self, key: AccountKey) -> Result<bool, Failure> {
        let cluster = self.cluster;
        if !self.may_take(key) || cluster.store.pending_delivery(&cluster.name, key)?.is_none() {
            return Ok(false);
        }
        let mut account = cluster.current(key)?;
        if cluster.is_distrusted(&account) {
            // It may have been signed with a key that the servers were expected to learn, while there was no other.
            let render = |stored: Option<_>| cluster.render(stored.unwrap_or_else(|| account.clone()), SizeLimit::Full);
            account = cluster.log.update_account(cluster.id(key), None, render).await?.account;
        }
        let order = Order { is_repair: self.session.is_none(), ..Order::of(&account, Need::of(&account)) };
        self.deliverer.submit(order, self.deliverer.background_deadline()).await.map(|_| true)
    }

    /// Nothing is taken once the connection or the lease that the pass began with is lost.
    fn may_take(&self, key: AccountKey) -> bool {
        let is_holder = self.cluster.link.read(|link| link.is_holder());
        let may_take = self.session.as_ref().map_or(!is_holder, |session| is_holder && !session.is_closed())
            && !self.deliverer.delivering.is_in_use(key);
        self.outcome.lock().passed_over += usize::from(!may_take);
        may_take
    }

    /// Under URL and `cache` resolvers, an account that no server has loaded, cached or just looked up is delivered by
    /// being stored. Returns the others.
    async fn confirm_unloaded(&self, session: &Session, keys: Vec<AccountKey>) -> Result<Vec<AccountKey>, Failure> {
        let Some(servers) = self.cluster.link.read(|link| {
            let servers = link.reachable();
            let asks_us = |server: &Member| {
                server.wiring == Wiring::Url || (server.is_wired() && link.roster.has_full_resolver == Some(false))
            };
            (servers.len() == link.roster.members().count() && servers.iter().all(asks_us)).then_some(servers)
        }) else {
            return Ok(keys);
        };
        // In this order: once no older lookup can be applied, the servers' lists are complete.
        let (mut quiet, mut rest) = (Vec::new(), Vec::new());
        for key in keys {
            let Ok(account) = self.cluster.current(key) else {
                // Its retry reports why, and the others go on.
                rest.push(key);
                continue;
            };
            let looked_up = self.cluster.lookup.was_just_looked_up(&account);
            if looked_up || self.cluster.is_distrusted(&account) {
                rest.push(key)
            } else {
                quiet.push((key, account.generation))
            }
        }
        let question = || Question::LookedUp { accounts: quiet.iter().map(|(key, _)| *key).collect() };
        let looked_up_elsewhere = Replicas::of(self.cluster).ask(self.cluster.deadline(), question).await?;
        let lists = try_join_all(servers.iter().map(|server| session.loaded_accounts(&server.id))).await?;
        let mut loaded: HashSet<AccountKey> =
            lists.into_iter().chain(looked_up_elsewhere.into_values().map(|reply| reply.accounts)).flatten().collect();
        let caches = servers.iter().filter(|server| server.wiring == Wiring::Directory).count();
        if caches > 0 {
            match session.stored_accounts(caches).await {
                Ok((cached, lists)) if lists == caches => loaded.extend(cached),
                // Without every list, any of them may be on a disk.
                _ => loaded.extend(quiet.iter().map(|(key, _)| key)),
            }
        }
        rest.extend(quiet.extract_if(.., |(key, _)| loaded.contains(key)).map(|(key, _)| key));
        quiet.iter().for_each(|&(key, _)| self.deliverer.pusher.acquit(key));
        self.deliverer.note_delivered(&quiet).await;
        Ok(rest)
    }
}
