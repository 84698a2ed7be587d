//! The running clusters, by name.

use std::{collections::BTreeMap, sync::Arc};

use tokio::{
    sync::watch,
    task::{AbortHandle, JoinSet},
};

use super::{deliverer::Deliverer, replicas::Replicas};
use crate::{
    claims::{AccountRef, text::quote},
    model::{Caller, Code, Failure, Receipt},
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

    /// The cluster in config mode that a request for this account is meant for. `None` if it is for one with an operator.
    pub fn of_name(
        &self,
        caller: &Caller,
        account: AccountRef,
        named: Option<&str>,
    ) -> Result<Option<Arc<Deliverer>>, Failure> {
        caller.require_account(account)?;
        let directory = self.0.borrow();
        let meant = || directory.deliverers.values().filter(|it| named.is_none_or(|name| it.cluster.name == name));
        let mut found: Vec<_> = meant().filter(|it| !it.cluster.has_operator()).collect();
        if account.key().is_some() && (found.is_empty() || found.len() < meant().count()) {
            return Ok(None);
        }
        let Some(first) = found.first() else {
            return Err(match named.filter(|_| meant().count() == 0) {
                Some(name) => Failure::new(Code::UnknownCluster, format!("there is no cluster {}", quote(name))),
                None => Failure::new(
                    Code::Malformed,
                    "expected an account public key; only in config mode is an account its name",
                ),
            });
        };
        if !found.iter().any(|it| caller.reaches(&it.cluster.name)) {
            caller.require_cluster(&first.cluster.name)?;
        }
        found.retain(|it| caller.reaches(&it.cluster.name));
        let is_meant = |it: &&&Arc<Deliverer>| found.len() == 1 || directory.default.as_ref() == Some(&it.cluster.name);
        let several = || Failure::new(Code::UnknownCluster, "several clusters are in config mode; name one");
        found.iter().find(is_meant).map(|&it| Some(it.clone())).ok_or_else(several)
    }

    /// Fails if the named cluster, or else every one, is in config mode.
    pub fn require_operator(&self, named: Option<&str>) -> Result<(), Failure> {
        let directory = self.0.borrow();
        let meant: Vec<_> =
            directory.deliverers.values().filter(|it| named.is_none_or(|name| it.cluster.name == name)).collect();
        let may_have_one = meant.is_empty() || (named.is_none() && !directory.removal_blocked.is_empty());
        if may_have_one || meant.iter().any(|it| it.cluster.has_operator()) {
            Ok(())
        } else {
            Err(Failure::needs_operator())
        }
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
        let applied = Replicas::of(cluster).await_applied(cluster.deadline()).await;
        applied.map(|_| answer).map_err(|failure| failure.with_receipt(stored()))
    }

    /// Includes the clusters whose removal is blocked.
    pub fn names(&self) -> Vec<String> {
        let directory = self.0.borrow();
        directory.deliverers.keys().chain(directory.removal_blocked.keys()).cloned().collect()
    }
}
