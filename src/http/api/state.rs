//! What the API's handlers share.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::task::TaskTracker;

use super::{body::MemoryBudget, refusals::RefusalLog};
use crate::{
    accounts::Accounts,
    delivery::Clusters,
    log::Log,
    logins::Logins,
    model::{Caller, Code, Failure, Scope},
    nsc::NameIndex,
    reconcile::{Reconciler, Services},
    store::Store,
};

const MAX_WRITES: usize = 512;

/// Further permits for writes that take access away, which a flood of other writes must not keep out.
const EXTRA_REVOKE_WRITES: usize = 128;

/// Tenants have permits of their own, so that they cannot keep the platform's writes out.
const MAX_TENANT_WRITES: usize = 256;

/// Reads that ask the servers or the other replicas.
const MAX_SEARCHES: usize = 64;

const REQUEST_BUDGET_BYTES: usize = 16 * 1024 * 1024;

pub struct Api {
    pub(super) accounts: Arc<Accounts>,
    pub(super) logins: Arc<Logins>,
    pub(super) reconciler: Arc<Reconciler>,
    pub(super) clusters: Arc<Clusters>,
    pub(super) store: Store,
    pub(super) log: Log,
    /// Writes run here and not on their connections, so that a caller who hangs up stops nothing.
    pub(super) writes: TaskTracker,
    write_permits: Arc<Semaphore>,
    revoke_permits: Arc<Semaphore>,
    tenant_permits: Arc<Semaphore>,
    search_permits: Arc<Semaphore>,
    pub(super) request_budget: MemoryBudget,
    pub(super) refusals: RefusalLog,
    pub(super) names: Arc<NameIndex>,
}

impl Api {
    pub fn new(parts: Services, reconciler: Arc<Reconciler>, writes: TaskTracker) -> Self {
        let Services { accounts, logins, clusters, store, log, .. } = parts;
        Self {
            refusals: RefusalLog::new(log.clone(), writes.clone()),
            names: Arc::new(NameIndex::new(store.clone())),
            accounts,
            logins,
            reconciler,
            clusters,
            store,
            log,
            writes,
            write_permits: Arc::new(Semaphore::new(MAX_WRITES)),
            revoke_permits: Arc::new(Semaphore::new(EXTRA_REVOKE_WRITES)),
            tenant_permits: Arc::new(Semaphore::new(MAX_TENANT_WRITES)),
            search_permits: Arc::new(Semaphore::new(MAX_SEARCHES)),
            request_budget: MemoryBudget::new(REQUEST_BUDGET_BYTES),
        }
    }

    pub(super) fn search_permit(&self) -> Result<OwnedSemaphorePermit, Failure> {
        let permit = self.search_permits.clone().try_acquire_owned();
        permit.map_err(|_| Failure::new(Code::Overloaded, "too many searches are under way; try again"))
    }

    pub(super) fn write_permit(&self, caller: &Caller, scope: Scope) -> Result<OwnedSemaphorePermit, Failure> {
        let spare = (scope == Scope::Revoke && !caller.is_tenant()).then_some(&self.revoke_permits);
        let permit = [if caller.is_tenant() { &self.tenant_permits } else { &self.write_permits }]
            .into_iter()
            .chain(spare)
            .find_map(|permits| permits.clone().try_acquire_owned().ok());
        permit.ok_or_else(|| Failure::new(Code::Overloaded, "too many writes are under way; try again"))
    }
}
