//! Finds the account and the cluster that a request is for, and checks that the caller may reach them.

use std::sync::Arc;

use super::{operation::Operation, write::Write};
use crate::{
    claims::AccountKey,
    delivery::Clusters,
    model::{Account, Caller, Code, Failure, Scope},
    store::Store,
};

pub(super) struct Locator {
    pub store: Store,
    pub clusters: Arc<Clusters>,
}

impl Locator {
    /// The cluster in which the caller may see a stored account.
    pub fn cluster_of(&self, caller: &Caller, key: AccountKey, named: Option<&str>) -> Result<String, Failure> {
        caller.require_account(key)?;
        let mut bound = self.store.clusters_of(key)?;
        if let Some(name) = named {
            caller.require_cluster(name)?;
            if !bound.iter().any(|cluster| cluster == name) {
                self.clusters.get(named)?;
                return Err(not_found(key));
            }
            return Ok(name.to_owned());
        }
        if bound.len() > 1 {
            // A system account of several clusters.
            bound.retain(|cluster| caller.reaches(cluster));
            let default = self.clusters.get(None).ok().map(|deliverer| deliverer.cluster.name.clone());
            match default.filter(|default| bound.contains(default)) {
                Some(default) => return Ok(default),
                None if bound.len() > 1 => {
                    return Err(Failure::new(Code::Malformed, "several clusters have this account; add ?cluster="));
                }
                None => {}
            }
        }
        let cluster = bound.pop().ok_or_else(|| not_found(key))?;
        caller.require_cluster(&cluster).map(|()| cluster)
    }

    /// Finds the stored account that a write is for, and checks that the caller may write to it.
    pub fn begin(&self, write: &Write, key: AccountKey) -> Result<Operation, Failure> {
        write.concerns(key);
        let cluster = self.cluster_of(&write.caller, key, write.named_cluster.as_deref())?;
        self.begin_in(write, key, Some(&cluster))
    }

    pub fn begin_in(&self, write: &Write, key: AccountKey, cluster: Option<&str>) -> Result<Operation, Failure> {
        cluster.map(|name| write.caller.require_cluster(name)).transpose()?;
        let deliverer = self.clusters.get(cluster)?;
        write.caller.require_cluster(&deliverer.cluster.name)?;
        write.is_in(&deliverer);
        deliverer.cluster.settings().config.operator()?;
        if deliverer.cluster.is_protected(key) {
            write.caller.require(Scope::Admin, "a write to the system, callout or replication account")?;
        }
        write.caller.require_account(key)?;
        let precondition = write.account_precondition.clone();
        // Also here, as a request may have nothing to commit in the account.
        if !precondition.lock().is_none() {
            let etag = self.store.account(&deliverer.cluster.name, key)?.map(|found| found.value.etag());
            precondition.lock().check(etag.as_deref())?;
        }
        Ok(Operation { actor: Some(write.caller.name.clone()), precondition, ..Operation::new(deliverer, key) })
    }

    pub fn visible(&self, caller: &Caller, key: AccountKey, cluster: Option<&str>) -> Result<Account, Failure> {
        self.stored(&self.cluster_of(caller, key, cluster)?, key)
    }

    pub fn stored(&self, cluster: &str, key: AccountKey) -> Result<Account, Failure> {
        Ok(self.store.account(cluster, key)?.ok_or_else(|| not_found(key))?.value)
    }
}

pub(super) fn not_found(key: AccountKey) -> Failure {
    Failure::new(Code::NotFound, format!("there is no account {key}"))
}
