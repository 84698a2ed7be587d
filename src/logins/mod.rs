//! The use cases on logins and issuers: keep them, check a client against them, and end their connections.

mod admit;
mod certificate;
mod end;
mod jwks;
mod keep;
mod oidc;
mod passwords;
mod readiness;
mod throttle;

use std::{path::PathBuf, sync::Arc};

use parking_lot::RwLock;
use tokio::time::Instant;

pub use admit::{Admission, method_of};
pub use keep::NewCredential;
pub use readiness::{callout_account_problems, callout_problems};

use crate::{
    config::Config,
    delivery::Clusters,
    log::{Keeper, Log},
    store::Store,
};

pub struct Logins {
    store: Store,
    log: Log,
    clusters: Arc<Clusters>,
    keeper: Arc<Keeper>,
    passwords: Arc<passwords::Passwords>,
    key_sets: jwks::KeySets,
    approvals: end::Approvals,
    first_tries: end::FirstTries,
    issuer_files: RwLock<Vec<PathBuf>>,
    /// When this process took over from an earlier one, whose approvals it does not know.
    restarted_at: Option<Instant>,
}

impl Logins {
    pub fn new(store: Store, log: Log, clusters: Arc<Clusters>, keeper: Arc<Keeper>) -> Self {
        Self {
            restarted_at: (log.replica().is_some() || !store.was_empty()).then(Instant::now),
            store,
            log,
            clusters,
            keeper,
            passwords: Arc::new(passwords::Passwords::new()),
            key_sets: jwks::KeySets::default(),
            approvals: end::Approvals::default(),
            first_tries: end::FirstTries::default(),
            issuer_files: RwLock::default(),
        }
    }

    pub fn configure(&self, config: &Config) {
        self.issuer_files.write().clone_from(&config.issuer_files);
    }
}
