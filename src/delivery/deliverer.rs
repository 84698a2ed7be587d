//! Takes a request to the lease holder, which may be this process.

use std::{sync::Arc, time::Duration};

use tokio::{sync::mpsc, time::Instant};
use tracing::warn;

use super::{
    adoption::Adopter,
    attempt::Driver,
    cluster::Cluster,
    coordinator::{Coordinator, log_view},
    news::{self, Announcer},
    pusher::Pusher,
    replicas::Replicas,
    settings::Settings,
};
use crate::{
    claims::AccountKey,
    clock,
    link::Link,
    log::{KeyedMutex, Log},
    metrics::ClusterMetrics,
    model::{Account, Code, Failure, Need, Order, Receipt, Request},
    nats::LOOKUP_WINDOW,
    protocol::Membership,
    store::Store,
};

/// What does not fit is left to the periodic drift check.
const MAX_RECHECKS: usize = 10_000;

/// How long a process that stops waits for the log to take its lease back.
const RESIGN_WITHIN: Duration = Duration::from_secs(1);

/// Delivers one cluster's accounts.
pub struct Deliverer {
    pub cluster: Arc<Cluster>,
    pub pusher: Pusher,
    pub adopter: Adopter,
    pub(super) coordinator: Coordinator,
    /// Marks the accounts that somebody is delivering, which background work then leaves alone.
    pub(super) delivering: KeyedMutex,
    announcer: Announcer,
    /// The accounts that were pushed, and when. Each is read back once more a moment later.
    rechecks: mpsc::Sender<(Instant, AccountKey)>,
    pub(super) due_rechecks: tokio::sync::Mutex<mpsc::Receiver<(Instant, AccountKey)>>,
}

impl Deliverer {
    pub fn new(name: &str, settings: Settings, store: Store, log: Log, metrics: ClusterMetrics) -> Self {
        // The coordinator reads it again, and reports a failure.
        let view = log_view(name, &settings.record.url, &store, &log).unwrap_or_default();
        let (state, link) = Link::new(Membership::new(log.process(), view, settings.timeouts(), Instant::now()));
        let cluster = Arc::new(Cluster::new(name, settings, link, store, log, metrics));
        let (rechecks, due_rechecks) = mpsc::channel(MAX_RECHECKS);
        Self {
            pusher: Pusher::new(cluster.clone()),
            adopter: Adopter::new(cluster.clone()),
            coordinator: Coordinator::new(cluster.clone(), state),
            delivering: KeyedMutex::default(),
            announcer: Announcer::default(),
            rechecks,
            due_rechecks: due_rechecks.into(),
            cluster,
        }
    }

    /// Delivers an account that was just committed or read. A failure has the receipt, and is retried.
    pub async fn deliver(&self, account: &Account, need: Need, deadline: Instant) -> Result<Receipt, Failure> {
        let timer = self.cluster.metrics.delivery_seconds.start_timer();
        let outcome = self.submit(Order { waits_for_absent: true, ..Order::of(account, need) }, deadline).await;
        if outcome.is_err() {
            timer.stop_and_discard();
        }
        outcome
    }

    /// Does not wait for an absent server to return.
    pub async fn deliver_in_background(&self, account: &Account, need: Need) -> Result<Receipt, Failure> {
        self.submit(Order::of(account, need), self.background_deadline()).await
    }

    /// To be called after changes that nobody waits for.
    pub fn retry_soon(&self) {
        self.cluster.wakeups.retry_now.notify_one();
    }

    /// For a change that is about to be stored, which would make the servers' JWTs look outdated. It waits briefly,
    /// and not at all once the store has been compared with the servers.
    pub async fn adopt_before_changing(&self, key: AccountKey) -> Result<(), Failure> {
        if self.adopter.has_compared() || self.cluster.store.clusters_of(key)?.is_empty() {
            return Ok(());
        }
        let deadline = Instant::now() + self.cluster.settings().config.deadline / 4;
        self.request(Request::Adopt(key), deadline).await.map(drop)
    }

    /// Takes an absent server off the roster. One that answers again is back on it.
    pub async fn forget_server(&self, server: &str) -> Result<(), Failure> {
        self.request(Request::Forget(server.to_owned()), self.cluster.deadline()).await.map(drop)
    }

    /// To be called while the background work still runs.
    pub async fn stop(&self) {
        if let Some(replica) = self.cluster.log.replica()
            && let Err(error) = replica.send_last_audit_entries().await
        {
            warn!(%error, "the latest audit entries stay in the data folder until the next start");
        }
        self.cluster.stopping.cancel();
        self.coordinator.resign(Instant::now() + RESIGN_WITHIN).await;
        news::say_goodbye(&self.cluster.log).await;
    }

    /// Nobody waits for it, so it can outlast a recent lookup however short the deadline is.
    pub(super) fn background_deadline(&self) -> Instant {
        self.cluster.deadline() + LOOKUP_WINDOW
    }

    pub(super) async fn submit(&self, order: Order, deadline: Instant) -> Result<Receipt, Failure> {
        let (Cluster { name, store, link, log, wakeups, .. }, key) = (&*self.cluster, order.account);
        let _delivering = self.delivering.mark(key);
        let failure = match self.request(Request::Deliver(order), deadline).await {
            Ok(receipt) => {
                let generation = receipt.generation.unwrap_or(order.generation);
                if order.is_repair {
                    store.note_delivered(name, key, generation)
                } else {
                    store.note_change_delivered(name, key, generation)
                }
                return Ok(receipt);
            }
            // Duplicate names also keep servers from being inspected, which would otherwise hide the cause.
            Err(failure) => {
                log.check_names().err().map_or(failure.clone(), |cause| Failure { receipt: failure.receipt, ..cause })
            }
        };
        store.note_undelivered(name, key, failure.detail.clone());
        wakeups.retry_later.notify_one();
        let unsent = || Receipt { absent: link.read(|link| link.roster.absent(Instant::now())), ..order.receipt(name) };
        let receipt = failure.receipt.as_deref().cloned().unwrap_or_else(unsent);
        Err(failure.with_receipt(receipt))
    }

    pub(super) async fn request(&self, mut request: Request, deadline: Instant) -> Result<Receipt, Failure> {
        let replicas = Replicas::of(&self.cluster);
        loop {
            let verdict = match self.serve(&mut request, deadline).await {
                None => replicas.request(&request, deadline).await,
                verdict => verdict,
            };
            match verdict {
                Some(verdict) => return verdict,
                None if Instant::now() >= deadline => return Err(replicas.why_no_holder()),
                None => {}
            }
        }
    }

    /// Does what is asked of the lease holder. `None` if this process is not that, or no longer.
    pub(super) async fn serve(&self, request: &mut Request, deadline: Instant) -> Option<Result<Receipt, Failure>> {
        let (cluster, link) = (&*self.cluster, &self.cluster.link);
        // The change is in the store, so if the lease had changed hands before it, the store says so.
        self.coordinator.read_lease();
        while link.read(|link| link.is_holder()) {
            if matches!(request, Request::Forget(_) | Request::Starting { .. }) {
                return Some(self.coordinator.change_roster(request, deadline).await);
            }
            if let Err(reason) = cluster.settings().endpoint() {
                return Some(Err(Failure::new(Code::ClusterUnavailable, reason)));
            }
            let pushing =
                link.wait(deadline, |link| link.pushing().map(Some).or((!link.is_holder()).then_some(None))).await;
            let Some((session, epoch)) = pushing.unwrap_or_default() else {
                return link.read(|link| link.is_holder()).then(|| Err(Replicas::of(cluster).why_no_holder()));
            };
            let verdict = match request {
                Request::Adopt(key) => Some(
                    self.adopter.before_pushing(&session, *key, false, deadline).await.map(|()| Receipt::default()),
                ),
                Request::Deliver(order) => {
                    let driver = Driver { cluster, pusher: &self.pusher, adopter: &self.adopter, session, deadline };
                    self.attempt(driver, order, epoch).await
                }
                Request::Forget(_) | Request::Starting { .. } => None,
            };
            if verdict.is_some() || Instant::now() >= deadline {
                return verdict;
            }
        }
        None
    }

    async fn attempt(&self, driver: Driver<'_>, order: &mut Order, epoch: u64) -> Option<Result<Receipt, Failure>> {
        let (_delivering, is_change) = (self.delivering.mark(order.account), order.need == Need::Everyone);
        let verdict = Box::pin(driver.run(order, epoch)).await;
        if is_change {
            self.rechecks.try_send((Instant::now(), order.account)).ok();
        }
        match &verdict {
            Some(Ok(_)) => self.note_delivered(&[(order.account, order.generation)]).await,
            _ => self.cluster.wakeups.retry_later.notify_one(),
        }
        verdict
    }

    /// Makes up for what another replica could not know when it gave the order.
    pub(super) async fn review(&self, order: &mut Order) -> Result<(), Failure> {
        let (Cluster { name, store, link, .. }, key) = (&*self.cluster, order.account);
        if order.is_repair {
            store.mark_undelivered(name, key, clock::now()).await?;
            if link.read(|link| link.has_directories()) {
                self.pusher.suspect(key);
            }
        } else if order.need == Need::Acknowledgement
            && store.pending_delivery(name, key)?.is_some_and(|pending| pending.is_repair)
        {
            order.need = Need::of(&self.cluster.current(key)?);
        }
        Ok(())
    }

    /// Takes accounts with their generations.
    pub(super) async fn note_delivered(&self, accounts: &[(AccountKey, i64)]) {
        let Cluster { name, store, log, .. } = &*self.cluster;
        accounts.iter().for_each(|&(key, generation)| store.note_delivered(name, key, generation));
        self.announcer.announce(log, accounts.iter().copied()).await;
    }
}
