//! Puts a checked configuration into force.

use std::{collections::BTreeMap, sync::Arc};

use tokio::time::Instant;
use tracing::{error, info};

use super::{Reconciler, Steward};
use crate::{
    config::Config,
    delivery::Directory,
    lookup::Desk,
    model::{ClusterRecord, Failure, RosterRecord, Routing, State},
    nats::{Link, Roster},
};

impl Reconciler {
    pub(super) async fn apply(&self, config: Arc<Config>) -> Result<(), Failure> {
        let parts = &self.parts;
        parts.keeper.configure(&config);
        parts.logins.configure(&config);
        if let Some(problem) = parts.keeper.problem() {
            error!(%problem, "creating tenants and issuing users will fail; lookups, pushes and revocations go on");
        }

        let (mut stewards, mut new) = (BTreeMap::new(), Vec::new());
        for (name, cluster) in &config.clusters {
            let running = self.stewards.read().get(name).cloned();
            let steward = match running {
                Some(steward) => steward.reconfigure(cluster.clone()).await.map(|()| steward)?,
                None => {
                    Steward::new(parts, name, cluster.clone()).await.inspect(|steward| new.push(steward.clone()))?
                }
            };
            stewards.insert(name.clone(), steward);
        }
        let removal_blocked = self.removal_blocked(&config)?;
        let short_path = self.short_path(&config, &removal_blocked).await?;

        // From here on nothing fails, so a rejected reload leaves no cluster half added or half removed.
        for (name, steward) in std::mem::replace(&mut *self.stewards.write(), stewards.clone()) {
            if !stewards.contains_key(&name) {
                info!(cluster = name, "removed a cluster");
                steward.stopped.cancel();
            }
        }
        let couriers = stewards.iter().map(|(name, steward)| (name.clone(), steward.courier.clone())).collect();
        for (name, tenants) in &removal_blocked {
            error!(
                cluster = name,
                tenants, "a cluster with live tenants is gone from the configuration: writes fail, lookups go on"
            );
        }
        parts.clusters.replace(Directory { couriers, removal_blocked, default: config.default_cluster.clone() });
        for steward in stewards.values() {
            steward.preload(&parts.log.provisional()).await;
        }
        for steward in new {
            parts.resolver.add(steward.courier.cluster.desk.clone());
            // Two tasks, so that signing a rotation's batch does not hold up the roll call.
            self.spawn(steward.stopped.clone().run_until_cancelled_owned(steward.courier.clone().run()));
            self.spawn(steward.run());
        }
        if let Err(error) = self.serve_removed_clusters() {
            error!(%error, "the lookups of removed clusters cannot be served");
        }
        short_path.inspect(|name| parts.resolver.route_short_path(name));
        self.config.send_replace(config);
        Ok(())
    }

    /// The stored clusters that the configuration lacks, with how many live tenants each has, if it has any.
    pub(super) fn removal_blocked(&self, config: &Config) -> Result<BTreeMap<String, i64>, Failure> {
        let (store, mut blocked) = (&self.parts.store, BTreeMap::new());
        for (name, record) in
            store.all::<ClusterRecord>()?.into_iter().filter(|(name, _)| !config.clusters.contains_key(name))
        {
            let census = store.census(&name)?;
            let mut tenants = census.total() - census.in_state(State::Deleted);
            for key in record.value.known_system_account().into_iter().chain(record.value.callout_account) {
                tenants -= i64::from(
                    store.account(&name, key)?.is_some_and(|account| account.value.state() != State::Deleted),
                );
            }
            if tenants > 0 {
                blocked.insert(name, tenants);
            }
        }
        Ok(blocked)
    }

    /// The short path stays with its cluster for as long as that exists.
    async fn short_path(&self, config: &Config, blocked: &BTreeMap<String, i64>) -> Result<Option<String>, Failure> {
        let stored = self.parts.store.record::<Routing>(Routing::ID)?.map(|routing| routing.value.short_path);
        let kept = stored.filter(|name| config.clusters.contains_key(name) || blocked.contains_key(name));
        let Some(short_path) = kept.or_else(|| config.default_cluster.clone()) else { return Ok(None) };
        self.parts
            .log
            .provisional()
            .update(Routing::ID, None, |_| Ok(Routing { short_path: short_path.clone() }))
            .await?;
        Ok(Some(short_path))
    }

    /// Their servers may still run, and a 404 for an account that owns streams makes a restarting one unhealthy.
    fn serve_removed_clusters(&self) -> Result<(), Failure> {
        let parts = &self.parts;
        for (name, record) in parts.store.all::<ClusterRecord>()? {
            if parts.resolver.desk(Some(&name)).is_none() {
                let unconnected =
                    Link::new(Roster::restore(RosterRecord::default(), Default::default(), Instant::now()));
                let desk = Desk::new(&name, parts.store.clone(), unconnected, Arc::new(parts.metrics.cluster(&name)));
                desk.configure(&record.value.operator_jwt, None);
                parts.resolver.add(Arc::new(desk));
            }
        }
        Ok(())
    }
}
