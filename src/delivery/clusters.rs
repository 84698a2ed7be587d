//! The running clusters, by name.

use std::{collections::BTreeMap, sync::Arc};

use tokio::{
    sync::watch,
    task::{AbortHandle, JoinSet},
};

use super::{deliverer::Deliverer, replicas::Replicas};
use crate::{
    claims::text::quote,
    model::{Code, Failure, Question, Receipt},
};

#[derive(Default)]
pub struct Clusters(watch::Sender<Directory>);

#[derive(Default)]
pub struct Directory {
    pub deliverers: BTreeMap<String, Arc<Deliverer>>,
    /// Clusters that are gone from the configuration, and how many live tenants each has.
    pub removal_blocked: BTreeMap<String, i64>,
    pub default: Option<String>,
}

impl Clusters {
    pub fn replace(&self, directory: Directory) {
        self.0.send_replace(directory);
    }

    /// The named cluster, or else the default one.
    pub fn get(&self, name: Option<&str>) -> Result<Arc<Deliverer>, Failure> {
        let directory = self.0.borrow();
        let Some(name) = name.or(directory.default.as_deref()) else {
            return Err(Failure::new(
                Code::UnknownCluster,
                "there are several clusters and no default_cluster; name one",
            ));
        };
        directory.deliverers.get(name).cloned().ok_or_else(|| match directory.removal_blocked.get(name) {
            Some(tenants) => Failure::new(
                Code::RemovalBlocked,
                format!("cluster {name} is gone from the configuration, and has {tenants} live tenants; put it back"),
            ),
            None => Failure::new(Code::UnknownCluster, format!("there is no cluster {}", quote(name))),
        })
    }

    /// Keeps a task running for each cluster. It returns only if one panics, and may be dropped at any point.
    pub async fn for_each<F: Future<Output = ()> + Send + 'static>(&self, task: impl Fn(Arc<Deliverer>) -> F) {
        let (mut tasks, mut running) = (JoinSet::new(), Vec::<(Arc<Deliverer>, AbortHandle)>::new());
        let mut changes = self.0.subscribe();
        loop {
            let deliverers: Vec<_> = changes.borrow_and_update().deliverers.values().cloned().collect();
            for (_, removed) in
                running.extract_if(.., |(known, _)| !deliverers.iter().any(|deliverer| Arc::ptr_eq(deliverer, known)))
            {
                removed.abort();
            }
            for deliverer in deliverers {
                if !running.iter().any(|(known, _)| Arc::ptr_eq(&deliverer, known)) {
                    running.push((deliverer.clone(), tasks.spawn(task(deliverer))));
                }
            }
            tokio::select! {
                Some(ended) = tasks.join_next() => if ended.is_err_and(|error| error.is_panic()) { return },
                _ = changes.changed() => {}
            }
        }
    }

    /// Runs a request that writes. Its checks go by all that was committed before it, and it succeeds only when every
    /// replica has what it wrote.
    pub async fn write<T>(&self, work: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
        // Replicas serve one cluster, and a single node has nobody to wait for in any.
        let first = self.0.borrow().deliverers.values().next().cloned();
        let Some(Deliverer { cluster, .. }) = first.as_deref() else { return work.await };
        cluster.log.catch_up().await?;
        let answer = work.await?;
        let stored = || Receipt { cluster: Some(cluster.name.clone()), stored: true, ..Receipt::default() };
        let applied = Replicas::of(cluster).ask(cluster.deadline(), || Question::Applied).await;
        applied.map(|_| answer).map_err(|failure| failure.with_receipt(stored()))
    }

    /// Includes the clusters whose removal is blocked.
    pub fn names(&self) -> Vec<String> {
        let directory = self.0.borrow();
        directory.deliverers.keys().chain(directory.removal_blocked.keys()).cloned().collect()
    }
}
