//! Shows that the store is fresh, and then delivers the accounts that lookups have withheld.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout_at};
use tracing::{debug, error, info, warn};

use super::deliverer::Deliverer;
use crate::{
    claims::AccountKey,
    clock,
    link::LinkState,
    log::Replica,
    lookup::FreshnessState,
    model::{Code, Failure, Request},
    nats::{LOOKUP_WINDOW, Session},
    protocol::{Member, Wiring},
};

const RETRY_AFTER: Duration = Duration::from_millis(50);

pub(super) struct Prover {
    pub deliverer: Arc<Deliverer>,
    /// The sessions that have pushed while there was no log, until those pushes are known to have arrived.
    unflushed: Mutex<Vec<Session>>,
}

impl Prover {
    pub fn new(deliverer: Arc<Deliverer>) -> Self {
        Self { deliverer, unflushed: Mutex::default() }
    }

    /// Never returns.
    pub async fn run(&self) {
        let Some(replica) = self.deliverer.cluster.log.replica() else { return self.keep_releasing().await };
        tokio::join!(self.keep_proving(replica), self.watch_own_server(replica), self.keep_releasing());
    }

    /// The lease holder knows nothing of pushes that were made without the lease, so they have to arrive before its own.
    pub async fn flush_pushes(&self, deadline: Instant) -> Result<(), Failure> {
        let (cluster, mut sessions) = (&self.deliverer.cluster, self.unflushed.lock().clone());
        // No successor closes the connection of a holder that has made way for an earlier release.
        if self.is_beside_earlier_release() {
            sessions.extend(cluster.link.read(|link| link.session.clone()));
        }
        for session in sessions {
            let (server, client) = session.connection();
            let flushed = async {
                if cluster.link.flush(&session).await.is_err() && cluster.link.read(|link| link.roster.knows(&server)) {
                    cluster.session(deadline).await?.kick(&server, client).await?;
                }
                Ok::<_, Failure>(())
            };
            timeout_at(deadline, flushed).await.map_err(|_| Failure::undelivered("a server has not answered it"))??;
            self.unflushed.lock().retain(|other| other.connection() != session.connection());
        }
        Ok(())
    }

    fn is_beside_earlier_release(&self) -> bool {
        self.deliverer.cluster.log.peers().iter().any(|peer| !peer.report.uses_lease)
    }

    async fn keep_proving(&self, replica: &Replica) {
        let freshness = &self.deliverer.cluster.lookup.freshness;
        let (mut changes, mut proven) = (freshness.changes(), None);
        loop {
            let state = *changes.borrow_and_update();
            if proven == Some((state.since, state.has_server)) {
                // The sender lives as long as `self`.
                changes.changed().await.ok();
                continue;
            }
            match self.prove_by_log(replica, state).await {
                Ok(()) => {
                    proven = Some((state.since, state.has_server));
                    freshness.note_proof(state);
                    continue;
                }
                // The lease holder still has to be told of the server, once there is one.
                Err(_) if self.is_proven_by_replicas(replica, state.since) => freshness.note_proof(state),
                Err(error) => debug!(%error, "this replica has not shown that it is current"),
            }
            sleep(RETRY_AFTER).await;
        }
    }

    /// A change that is committed before the server is in the lease's roster is applied here, and a later one waits for it.
    async fn prove_by_log(&self, replica: &Replica, state: FreshnessState) -> Result<(), Failure> {
        let log = &self.deliverer.cluster.log;
        log.standing()?;
        // Beside an earlier release there is no holder, and each of those replicas calls the roll for itself.
        if state.has_server && !self.is_beside_earlier_release() {
            let starting = Request::Starting { name: replica.peers.name.clone(), age: state.since.elapsed() };
            self.deliverer.request(starting, replica.progress.step_deadline()).await?;
        }
        log.catch_up().await?;
        match log.peers().iter().any(|peer| peer.report.is_restored) {
            true => Err(Failure::new(Code::NoQuorum, "a restored replica has not been compared with the servers yet")),
            false => Ok(()),
        }
    }

    /// For when there is no log to follow. Its server is then among theirs, so no later change can leave it out.
    fn is_proven_by_replicas(&self, replica: &Replica, since: Instant) -> bool {
        let cluster = &self.deliverer.cluster;
        let has_joined =
            |link: &LinkState| link.usable().is_ok() && link.roster.has_answered(&replica.peers.name, since);
        cluster.link.read(has_joined)
            && cluster.log.peers().iter().all(|peer| !peer.report.is_restored)
            && replica.peers.has_all_of_a_majority(since, cluster.link.read(|link| link.roster.pods()))
    }

    async fn watch_own_server(&self, replica: &Replica) {
        let (cluster, mut known) = (&self.deliverer.cluster, String::new());
        loop {
            let is_new = |server: &Member| {
                server.replica() == replica.peers.name
                    && (server.is_wired() || (server.inspected && !cluster.has_operator()))
            };
            let server = cluster.link.until(|link| {
                let server =
                    link.usable().ok().and(link.roster.present(Instant::now()).filter(|it| is_new(it)).last())?;
                (server.id != known || (cluster.log.is_current() && cluster.lookup.has_unanswered()))
                    .then(|| server.clone())
            });
            let server = server.await;
            // Only a server with a URL resolver asks for something when it starts. Others are first seen when they run.
            if std::mem::replace(&mut known, server.id.clone()) != server.id && server.wiring != Wiring::Url {
                cluster.lookup.freshness.doubt();
            }
            if cluster.log.is_current()
                && let Err(error) = self.check_boot(&server)
            {
                warn!(%error, "cannot tell whether the server needs a restart");
            }
        }
    }

    /// A lookup that fails while a server boots leaves its copy of the account's streams dead.
    fn check_boot(&self, server: &Member) -> Result<(), Failure> {
        let (cluster, mut accounts) = (&self.deliverer.cluster, Vec::new());
        for key in cluster.lookup.take_unanswered() {
            if let Some(account) = cluster.store.account(&cluster.name, key)?
                && account.value.served_claims()?.uses_jetstream()
            {
                accounts.push(key);
            }
        }
        if !accounts.is_empty() {
            error!(
                server = server.name,
                ?accounts,
                "the server started before this replica had these accounts; restart it, or its copy of their streams stays dead"
            );
            *cluster.server_to_restart.lock() = Some(server.id.clone());
        }
        Ok(())
    }

    async fn keep_releasing(&self) {
        let cluster = &self.deliverer.cluster;
        let (freshness, mut changes) = (&cluster.lookup.freshness, cluster.lookup.freshness.changes());
        loop {
            let withheld = if changes.borrow_and_update().is_fresh() { freshness.take_withheld() } else { [].into() };
            if withheld.is_empty() {
                // The sender lives as long as `self`.
                changes.changed().await.ok();
                continue;
            }
            let keys: Vec<AccountKey> = withheld.into_iter().collect();
            match self.release(&keys).await {
                Ok(()) => info!(cluster = cluster.name, accounts = keys.len(), "delivering the withheld accounts"),
                Err(error) => {
                    error!(cluster = cluster.name, %error, "withheld accounts stay locked out; will try again");
                    keys.into_iter().for_each(|key| freshness.withhold(key));
                    sleep(LOOKUP_WINDOW).await;
                }
            }
        }
    }

    async fn release(&self, keys: &[AccountKey]) -> Result<(), Failure> {
        let cluster = &self.deliverer.cluster;
        futures_util::future::try_join_all(
            keys.iter().map(|&key| cluster.store.mark_undelivered(&cluster.name, key, clock::now())),
        )
        .await?;
        self.deliverer.retry_soon();
        let has_no_holder = || !cluster.log.is_current() || self.is_beside_earlier_release();
        let Some(replica) = cluster.log.replica().filter(|_| has_no_holder()) else { return Ok(()) };
        // Nothing changes without the log, and whoever confirms a later change has these pushes flushed first.
        sleep(LOOKUP_WINDOW + RETRY_AFTER * 4).await;
        let session = cluster.session(cluster.deadline()).await?;
        self.unflushed.lock().retain(|other| other.connection() != session.connection());
        self.unflushed.lock().push(session.clone());
        for &key in keys {
            let may_push = match cluster.log.is_current() {
                true => self.is_beside_earlier_release(),
                false => self.is_proven_by_replicas(replica, cluster.lookup.freshness.state().since),
            };
            if !may_push {
                return cluster.log.standing();
            }
            self.deliverer.pusher.push_without_lease(&session.inbox(), key).await?;
        }
        self.flush_pushes(cluster.deadline()).await
    }
}
