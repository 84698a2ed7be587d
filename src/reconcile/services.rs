use std::sync::Arc;

use crate::{
    accounts::Accounts,
    delivery::Clusters,
    log::{Log, MasterKeyProvider},
    logins::Logins,
    lookup::Resolver,
    metrics::Metrics,
    store::Store,
};

/// What a configuration is applied to.
#[derive(Clone)]
pub struct Services {
    pub store: Store,
    pub log: Log,
    pub clusters: Arc<Clusters>,
    pub resolver: Arc<Resolver>,
    pub master_keys: Arc<MasterKeyProvider>,
    pub logins: Arc<Logins>,
    pub accounts: Arc<Accounts>,
    pub metrics: Arc<Metrics>,
}
