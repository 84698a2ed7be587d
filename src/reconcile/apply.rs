//! Puts a checked configuration into force.

use std::{collections::BTreeMap, sync::Arc};

use tracing::{error, info};

use super::{Reconciler, Services, controller::Controller, duties};
use crate::{
    config::Config,
    delivery::Directory,
    lookup::LookupService,
    model::{ClusterRecord, Failure, Routing, State, Versioned},
    store::{RowName, StoreError},
};

impl Reconciler {
    /// Applies the first configuration, and starts each cluster's background work. It does not wait for NATS.
    pub async fn start(services: Services, config: Config) -> Result<Self, Failure> {
        let config = Arc::new(config);
        let reconciler = Self::new(services, config.clone());
        reconciler.apply(config).await.map(|()| reconciler)
    }

    pub(super) async fn apply(&self, config: Arc<Config>) -> Result<(), Failure> {
        let services = &self.services;
        services.master_keys.configure(&config);
        services.logins.oidc.configure(&config);
        if let Some(problem) = services.master_keys.problem() {
            error!(%problem, "creating tenants and issuing users will fail; lookups, pushes and revocations go on");
        }

        let (mut controllers, mut new) = (BTreeMap::new(), Vec::new());
        for (name, cluster) in &config.clusters {
            let running = self.controllers.read().get(name).cloned();
            let controller = match running {
                Some(controller) => controller.reconfigure(cluster.clone()).await.map(|()| controller)?,
                None => Controller::new(services, name, cluster.clone())
                    .await
                    .inspect(|controller| new.push(controller.clone()))?,
            };
            controllers.insert(name.clone(), controller);
        }
        let removal_blocked = self.removal_blocked(&config)?;
        let short_path = self.short_path(&config, &removal_blocked).await?;

        // From here on nothing fails, so a rejected reload leaves no cluster half added or half removed.
        for (name, controller) in std::mem::replace(&mut *self.controllers.write(), controllers.clone()) {
            if !controllers.contains_key(&name) {
                info!(cluster = name, "removed a cluster");
                controller.stopped.cancel();
            }
        }
        let deliverers =
            controllers.iter().map(|(name, controller)| (name.clone(), controller.deliverer.clone())).collect();
        for (name, tenants) in &removal_blocked {
            error!(
                cluster = name,
                tenants, "a cluster with live tenants is gone from the configuration: writes fail, lookups go on"
            );
        }
        services.clusters.replace(Directory { deliverers, removal_blocked, default: config.default_cluster.clone() });
        for controller in controllers.values() {
            controller.preload(&services.log.provisional()).await;
        }
        for controller in new {
            services.resolver.add(controller.deliverer.cluster.lookup.clone());
            // Two tasks, so that signing a rotation's batch does not hold up the roll call.
            self.spawn(duties::deliver(controller.clone()));
            self.spawn(duties::reconcile(controller));
        }
        if let Err(error) = self.serve_removed_clusters(&config) {
            error!(%error, "the lookups of removed clusters cannot be served");
        }
        short_path.inspect(|name| services.resolver.route_short_path(name));
        self.config.send_replace(config);
        Ok(())
    }

    /// The stored clusters that the configuration lacks, with how many live tenants each has, if it has any.
    pub(super) fn removal_blocked(&self, config: &Config) -> Result<BTreeMap<String, i64>, Failure> {
        let (store, mut blocked) = (&self.services.store, BTreeMap::new());
        for (name, record) in self.removed_clusters(config)? {
            let counts = store.account_counts(&name)?;
            let mut tenants = counts.total() - counts.in_state(State::Deleted);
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

    /// A damaged record of a cluster that is configured is left to that cluster.
    fn removed_clusters(&self, config: &Config) -> Result<Vec<(String, Versioned<ClusterRecord>)>, Failure> {
        let is_removed = |record: &Result<(String, _), StoreError>| match record {
            Ok((name, _)) | Err(StoreError::Damaged(RowName::Record { id: name, .. })) => {
                !config.clusters.contains_key(name)
            }
            Err(_) => true,
        };
        Ok(self.services.store.each::<ClusterRecord>()?.into_iter().filter(is_removed).collect::<Result<_, _>>()?)
    }

    /// The short path stays with its cluster for as long as that exists.
    async fn short_path(&self, config: &Config, blocked: &BTreeMap<String, i64>) -> Result<Option<String>, Failure> {
        let stored = self.services.store.record::<Routing>(Routing::ID)?.map(|routing| routing.value.short_path);
        let kept = stored.filter(|name| config.clusters.contains_key(name) || blocked.contains_key(name));
        let with_operator: Vec<&String> =
            config.clusters.iter().filter(|(_, it)| it.operator.is_some()).map(|it| it.0).collect();
        let default = match with_operator[..] {
            [only] => Some(only.clone()),
            _ => config.default_cluster.clone().filter(|name| with_operator.contains(&name)),
        };
        let Some(short_path) = kept.or(default) else { return Ok(None) };
        self.services
            .log
            .provisional()
            .update(Routing::ID, None, |_| Ok(Routing { short_path: short_path.clone() }))
            .await?;
        Ok(Some(short_path))
    }

    /// Their servers may still run, and a 404 for an account that owns streams makes a restarting one unhealthy.
    fn serve_removed_clusters(&self, config: &Config) -> Result<(), Failure> {
        let services = &self.services;
        for (name, record) in self.removed_clusters(config)? {
            if services.resolver.service(Some(&name)).is_none() {
                let metrics = Arc::new(services.metrics.cluster(&name));
                let lookup =
                    LookupService::new(&name, services.store.clone(), services.log.clone(), None, metrics, false);
                lookup.configure(&record.value.operator_jwt, None);
                services.resolver.add(Arc::new(lookup));
            }
        }
        Ok(())
    }
}
