//! Delivers whatever the store says is owed, also from before a restart.

use std::{collections::HashSet, time::Duration};

use futures_util::{Stream, StreamExt, future::try_join_all, stream};
use parking_lot::Mutex;
use tokio::{
    sync::mpsc,
    time::{Instant, sleep, timeout},
};
use tracing::{info, warn};

use super::{Courier, Need};
use crate::{
    claims::AccountKey,
    clock,
    model::{Failure, Question, Room, Version},
    nats::{Member, Session, Wiring},
};

const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(15);
const PAGE: u32 = 512;
const AT_ONCE: usize = 16;

/// An account that was just looked up takes 2 s of waiting. Among the others, a few of those would hold up a rotation.
const WAITING_AT_ONCE: usize = 256;

/// Nobody waits for a retry, so it can outlast a recent lookup however short the deadline is.
pub(super) const EXTRA_TIME: Duration = Duration::from_secs(2);

#[derive(Default)]
struct Sweep {
    delivered: usize,
    failed: usize,
    last_failure: Option<Failure>,
}

impl Courier {
    pub(super) async fn keep_retrying(&self) {
        let mut pause = SHORTEST_PAUSE;
        loop {
            let session = self.cluster.connected().await;
            let started = Instant::now();
            let Sweep { delivered, failed, last_failure } = self.sweep(&session).await;
            if let Some(error) = last_failure {
                // A large backlog must not keep the servers busy all the time.
                pause = LONGEST_PAUSE.min(pause * 2).max(started.elapsed());
                warn!(cluster = self.cluster.name, delivered, failed, %error, ?pause, "accounts are undelivered; will try again");
                sleep(SHORTEST_PAUSE / 4).await;
            } else {
                pause = SHORTEST_PAUSE;
                if delivered > 0 {
                    info!(cluster = self.cluster.name, delivered, "delivered the accounts that were owed");
                }
            }
            timeout(pause, self.retry_now.notified()).await.ok();
        }
    }

    async fn sweep(&self, session: &Session) -> Sweep {
        let (sweep, (aside, mut set_aside)) = (Mutex::new(Sweep::default()), mpsc::channel(PAGE as usize));
        let waiting = stream::poll_fn(|context| set_aside.poll_recv(context));
        let (paged, ()) = tokio::join!(
            self.page_through(session, aside, &sweep),
            self.retry_all(session, waiting, WAITING_AT_ONCE, &sweep)
        );
        let mut sweep = sweep.into_inner();
        sweep.last_failure = paged.err().or(sweep.last_failure);
        sweep
    }

    async fn page_through(
        &self,
        session: &Session,
        aside: mpsc::Sender<AccountKey>,
        sweep: &Mutex<Sweep>,
    ) -> Result<(), Failure> {
        let mut before = Version::MAX;
        while !session.is_closed() {
            // The replica that wrote a change gets the first try.
            let first_try = (self.cluster.settings().config.deadline + EXTRA_TIME).as_secs() as i64;
            let peers_until = self.log.leads().then(|| clock::now() - first_try);
            let page = self.store.undelivered(&self.cluster.name, before, peers_until, PAGE)?;
            let Some(last) = page.last() else { break };
            before = last.version;
            let mut keys: Vec<AccountKey> =
                page.iter().map(|owed| owed.value).filter(|&key| !self.delivering.is_wanted(key)).collect();
            if keys.is_empty() {
                continue;
            }
            // Some may have been confirmed a moment ago.
            self.store.settle().await?;
            // A push to a cache makes its server load the account, which is too slow to do for many.
            let many_for_caches = keys.len() > AT_ONCE
                && self.cluster.link.read(|link| link.has_directories() && link.has_full_resolver == Some(false));
            if many_for_caches || self.cluster.settings().record.is_rotating() {
                keys = self.excuse_unloaded(session, keys).await?;
            }
            // A push to a directory may make its server load the account, so there all of them count as work.
            let only_waits = |key: &mut AccountKey| {
                self.cluster.desk.settled_at([*key]).is_some() && !self.cluster.link.read(|link| link.has_directories())
            };
            for key in keys.extract_if(.., only_waits).collect::<Vec<_>>() {
                aside.send(key).await.expect("the sweep receives for as long as there is a sender");
            }
            self.retry_all(session, stream::iter(keys), AT_ONCE, sweep).await;
        }
        Ok(())
    }

    async fn retry_all(
        &self,
        session: &Session,
        keys: impl Stream<Item = AccountKey>,
        at_once: usize,
        sweep: &Mutex<Sweep>,
    ) {
        let retry = |key| async move {
            let outcome = self.retry(session, key).await;
            let mut sweep = sweep.lock();
            match outcome {
                Ok(delivered) => sweep.delivered += usize::from(delivered),
                Err(failure) => (sweep.failed, sweep.last_failure) = (sweep.failed + 1, Some(failure)),
            }
        };
        keys.for_each_concurrent(at_once, retry).await;
    }

    /// Says whether there was something to deliver.
    async fn retry(&self, session: &Session, key: AccountKey) -> Result<bool, Failure> {
        if session.is_closed() || self.delivering.is_wanted(key) || self.store.owed(&self.cluster.name, key)?.is_none()
        {
            return Ok(false);
        }
        let mut account = self.current(key)?;

        if self.cluster.is_distrusted(&account) {
            // It may have been signed with a key that the servers were expected to learn, while there was no other.
            let signed = self.log.update_account(self.cluster.id(key), None, |stored| {
                self.cluster.render(stored.unwrap_or_else(|| account.clone()), Room::All)
            });
            account = signed.await?.account;
        }
        self.deliver_in_background(&account, Need::of(&account)).await.map(|_| true)
    }

    /// Under URL and `cache` resolvers, an account that no server has loaded, cached or just looked up is delivered by
    /// being stored. Returns the others.
    async fn excuse_unloaded(&self, session: &Session, keys: Vec<AccountKey>) -> Result<Vec<AccountKey>, Failure> {
        let Some(servers) = self.cluster.link.read(|link| {
            let servers = link.reachable();
            let asks_us = |server: &Member| {
                server.wiring == Wiring::Url || (server.is_wired() && link.has_full_resolver == Some(false))
            };
            (servers.len() == link.roster.members().count() && servers.iter().all(asks_us)).then_some(servers)
        }) else {
            return Ok(keys);
        };
        // In this order: once no older lookup can land, the servers' lists are complete.
        let (mut quiet, mut rest) = (Vec::new(), Vec::new());
        for key in keys {
            let account = self.current(key)?;
            let looked_up = self.cluster.desk.settled_at(account.imports.iter().copied().chain([key])).is_some();
            if looked_up || self.cluster.is_distrusted(&account) {
                rest.push(key)
            } else {
                quiet.push((key, account.generation))
            }
        }
        let question = |_| Question::LookedUp { accounts: quiet.iter().map(|(key, _)| *key).collect() };
        let looked_up_elsewhere = self.cluster.ask_replicas(self.cluster.deadline(), question).await?;
        let lists = try_join_all(servers.iter().map(|server| session.loaded_accounts(&server.id))).await?;
        let mut loaded: HashSet<AccountKey> =
            lists.into_iter().chain(looked_up_elsewhere.into_values()).flatten().collect();
        let caches = servers.iter().filter(|server| server.wiring == Wiring::Directory).count();
        if caches > 0 {
            match session.stored_accounts(caches).await {
                Ok((cached, lists)) if lists == caches => loaded.extend(cached),
                // Without every list, any of them may be on a disk.
                _ => loaded.extend(quiet.iter().map(|(key, _)| key)),
            }
        }
        for (key, generation) in quiet {
            if loaded.contains(&key) {
                rest.push(key);
            } else {
                self.overlaps.acquit(key);
                self.note_delivered(key, generation).await;
            }
        }
        Ok(rest)
    }
}
