//! Follows the configuration: reloads, rotations and moves.
//!
//! It compares identities with the cluster's record, so a change made while claimward was down is seen like any other.

mod agreement;
mod apply;
mod batch_signing;
mod controller;
mod duties;
mod lock_out;
mod moves;
mod reload;
mod report;
mod reseed;
mod rotation;
mod services;
mod status;
mod unloaded;

use std::{collections::BTreeMap, sync::Arc};

use futures_util::future::join_all;
use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

pub use moves::OldCluster;
pub use report::ClusterStatus;
pub use services::Services;

use crate::{
    accounts::Write,
    config::Config,
    model::{Code, Failure},
};
use controller::Controller;

pub struct Reconciler {
    services: Services,
    config: watch::Sender<Arc<Config>>,
    controllers: RwLock<BTreeMap<String, Arc<Controller>>>,
    reload_error: Mutex<Option<String>>,
    tasks: TaskTracker,
    crashed: CancellationToken,
}

impl Reconciler {
    fn new(services: Services, config: Arc<Config>) -> Self {
        let (controllers, reload_error, tasks, crashed) = Default::default();
        Self { services, config: watch::Sender::new(config), controllers, reload_error, tasks, crashed }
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
        let controllers = std::mem::take(&mut *self.controllers.write());
        join_all(controllers.values().map(|controller| controller.deliverer.stop())).await;
        controllers.values().for_each(|controller| controller.stopped.cancel());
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

    fn controller_for(&self, write: &Write, name: &str) -> Result<Arc<Controller>, Failure> {
        write.caller.require_cluster(name)?;
        self.controller(name).inspect(|controller| write.is_in(&controller.deliverer))
    }

    fn controller(&self, name: &str) -> Result<Arc<Controller>, Failure> {
        self.services.clusters.get(Some(name))?;
        let controller = self.controllers.read().get(name).cloned();
        controller
            .ok_or_else(|| Failure::new(Code::ClusterUnavailable, "the cluster is starting or stopping; try again"))
    }
}
