//! Follows the configuration: reloads, rotations and moves.
//!
//! It compares identities with the cluster's record, so a change made while claimward was down is seen like any other.

mod agreement;
mod apply;
mod forget;
mod lock_out;
mod moves;
mod reload;
mod replicas;
mod rotation;
mod status;
mod steward;

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

pub use moves::OldCluster;
pub use status::ClusterStatus;

use crate::{
    accounts::{Accounts, Write},
    config::Config,
    delivery::Clusters,
    log::{Keeper, Log},
    logins::Logins,
    lookup::Resolver,
    metrics::Metrics,
    model::{Code, Failure},
    store::Store,
};
use steward::Steward;

/// The parts that a configuration is applied to.
#[derive(Clone)]
pub struct Parts {
    pub store: Store,
    pub log: Log,
    pub clusters: Arc<Clusters>,
    pub resolver: Arc<Resolver>,
    pub keeper: Arc<Keeper>,
    pub logins: Arc<Logins>,
    pub accounts: Arc<Accounts>,
    pub metrics: Arc<Metrics>,
}

pub struct Reconciler {
    parts: Parts,
    config: watch::Sender<Arc<Config>>,
    stewards: RwLock<BTreeMap<String, Arc<Steward>>>,
    reload_error: Mutex<Option<String>>,
    tasks: TaskTracker,
    crashed: CancellationToken,
}

impl Reconciler {
    /// Applies the first configuration, and starts each cluster's background work. It does not wait for NATS.
    pub async fn start(parts: Parts, config: Config) -> Result<Self, Failure> {
        let config = Arc::new(config);
        let reconciler = Self {
            parts,
            config: watch::Sender::new(config.clone()),
            stewards: RwLock::default(),
            reload_error: Mutex::default(),
            tasks: TaskTracker::new(),
            crashed: CancellationToken::new(),
        };
        reconciler.apply(config).await?;
        Ok(reconciler)
    }

    /// The configuration in force.
    pub fn config(&self) -> Arc<Config> {
        self.config.borrow().clone()
    }

    /// Waits until a cluster's background work panics.
    pub async fn crashed(&self) {
        self.crashed.cancelled().await;
    }

    pub async fn stop(&self) {
        if let Some(replica) = self.parts.log.replica() {
            replica.say_goodbye().await;
        }
        let stewards = std::mem::take(&mut *self.stewards.write());
        stewards.values().for_each(|steward| steward.stopped.cancel());
        self.tasks.close();
        self.tasks.wait().await;
    }

    fn spawn(&self, work: impl Future<Output: Send> + Send + 'static) {
        let unless_finished = self.crashed.clone().drop_guard();
        self.tasks.spawn(async {
            work.await;
            unless_finished.disarm();
        });
    }

    fn steward_for(&self, write: &Write, name: &str) -> Result<Arc<Steward>, Failure> {
        write.caller.require_cluster(name)?;
        self.steward(name).inspect(|steward| write.is_in(&steward.courier))
    }

    fn steward(&self, name: &str) -> Result<Arc<Steward>, Failure> {
        self.parts.clusters.get(Some(name))?;
        let steward = self.stewards.read().get(name).cloned();
        steward.ok_or_else(|| Failure::new(Code::ClusterUnavailable, "the cluster is starting or stopping; try again"))
    }
}
