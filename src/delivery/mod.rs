//! Makes the servers hold what the store holds: push, confirm, retry, audit.

mod attempt;
mod audit;
mod cluster;
mod connection;
mod directory;
mod fellowship;
mod inspection;
mod read_back;
mod replicas;
mod retry;
mod sending;
mod survey;
mod tally;

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use parking_lot::RwLock;
use tokio::{
    sync::Notify,
    task::{AbortHandle, JoinSet},
    time::sleep,
};

pub use attempt::Need;
pub use cluster::{Cluster, Settings};

use crate::{
    claims::text::quote,
    log::{Log, Turns},
    model::{Code, Failure, Question, Receipt},
    store::Store,
};

/// Delivers one cluster's accounts.
pub struct Courier {
    pub cluster: Cluster,
    store: Store,
    log: Log,
    /// Held from reading a record until its push is queued, so that pushes leave in the order of their generations.
    sending: Turns,
    /// Marks the accounts that somebody is delivering, which background work then leaves alone.
    delivering: Turns,
    /// Held while the roster is merged with the replicas' muster.
    sharing: tokio::sync::Mutex<()>,
    retry_now: Notify,
    audit_now: Notify,
    roll_call_now: Notify,
    rechecks: audit::Rechecks,
    overlaps: sending::Overlaps,
    /// False only until the first audit after a start at which no server had been away.
    suspicious: AtomicBool,
    /// Whether an audit has compared all files of `full` resolvers over the current session.
    directories_read: AtomicBool,
}

impl Courier {
    pub fn new(cluster: Cluster, store: Store, log: Log) -> Self {
        Self {
            cluster,
            store,
            log,
            sending: Turns::default(),
            delivering: Turns::default(),
            sharing: tokio::sync::Mutex::default(),
            retry_now: Notify::new(),
            audit_now: Notify::new(),
            roll_call_now: Notify::new(),
            rechecks: audit::Rechecks::default(),
            overlaps: sending::Overlaps::default(),
            suspicious: AtomicBool::new(false),
            directories_read: AtomicBool::new(false),
        }
    }

    /// The background work. It never returns, and may be dropped at any point.
    pub async fn run(self: Arc<Self>) {
        tokio::join!(
            self.stay_connected(),
            self.keep_retrying(),
            self.keep_auditing(),
            self.keep_rechecking(),
            self.keep_replicating()
        );
    }

    /// To be called after changes that nobody waits for.
    pub fn retry_soon(&self) {
        self.retry_now.notify_one();
    }
}

/// The clusters, by name.
#[derive(Default)]
pub struct Clusters(RwLock<Directory>);

#[derive(Default)]
pub struct Directory {
    pub couriers: BTreeMap<String, Arc<Courier>>,
    /// Clusters that are gone from the configuration, and how many live tenants each has.
    pub removal_blocked: BTreeMap<String, i64>,
    pub default: Option<String>,
}

impl Clusters {
    pub fn replace(&self, directory: Directory) {
        *self.0.write() = directory;
    }

    /// The named cluster, or else the default one.
    pub fn get(&self, name: Option<&str>) -> Result<Arc<Courier>, Failure> {
        let directory = self.0.read();
        let Some(name) = name.or(directory.default.as_deref()) else {
            return Err(Failure::new(
                Code::UnknownCluster,
                "there are several clusters and no default_cluster; name one",
            ));
        };
        directory.couriers.get(name).cloned().ok_or_else(|| match directory.removal_blocked.get(name) {
            Some(tenants) => Failure::new(
                Code::RemovalBlocked,
                format!("cluster {name} is gone from the configuration, and has {tenants} live tenants; put it back"),
            ),
            None => Failure::new(Code::UnknownCluster, format!("there is no cluster {}", quote(name))),
        })
    }

    /// Keeps a task running for each cluster. It returns only if one panics, and may be dropped at any point.
    pub async fn for_each<F: Future<Output = ()> + Send + 'static>(&self, task: impl Fn(Arc<Courier>) -> F) {
        let (mut tasks, mut running) = (JoinSet::new(), Vec::<(Arc<Courier>, AbortHandle)>::new());
        loop {
            let couriers: Vec<_> = self.0.read().couriers.values().cloned().collect();
            for (_, removed) in
                running.extract_if(.., |(known, _)| !couriers.iter().any(|courier| Arc::ptr_eq(courier, known)))
            {
                removed.abort();
            }
            for courier in couriers {
                if !running.iter().any(|(known, _)| Arc::ptr_eq(&courier, known)) {
                    running.push((courier.clone(), tasks.spawn(task(courier))));
                }
            }
            if tasks.try_join_next().is_some_and(|ended| ended.is_err_and(|error| error.is_panic())) {
                return;
            }
            sleep(Duration::from_millis(100)).await;
        }
    }

    /// Runs a request that writes. Its checks go by all that was committed before it, and it succeeds only when every
    /// replica has what it wrote.
    pub async fn write<T>(&self, work: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
        let replicated = self.0.read().couriers.values().find(|courier| courier.cluster.replica.is_some()).cloned();
        let Some(Courier { cluster, log, .. }) = replicated.as_deref() else { return work.await };
        log.catch_up().await?;
        let answer = work.await?;
        let stored = || Receipt { cluster: Some(cluster.name.clone()), stored: true, ..Receipt::default() };
        let applied = cluster.ask_replicas(cluster.deadline(), |_| Question::Applied).await;
        applied.map(|_| answer).map_err(|failure| failure.with_receipt(stored()))
    }

    /// Includes the clusters whose removal is blocked.
    pub fn names(&self) -> Vec<String> {
        let directory = self.0.read();
        directory.couriers.keys().chain(directory.removal_blocked.keys()).cloned().collect()
    }
}
