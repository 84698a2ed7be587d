//! Serves account JWTs to servers, remembers recent lookups, and sees wiring probes.
//!
//! A lookup reads one row. It never waits for a writer or for NATS.

mod over_nats;
mod recent;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use parking_lot::{Mutex, RwLock};
use tokio::{sync::oneshot, time::Instant};
use tracing::error;

pub use over_nats::answer_lookups;

use crate::{
    claims::{AccountClaims, AccountKey, AccountSeed, Operator, OperatorSeed},
    log::Replica,
    metrics::ClusterMetrics,
    nats::{Link, Wiring},
    store::{Store, StoreError},
};

const MAX_UNANSWERED: usize = 4096;

/// Finds the cluster that a resolver path belongs to.
#[derive(Default)]
pub struct Resolver {
    desks: RwLock<HashMap<String, Arc<Desk>>>,
    short_path: RwLock<Option<Arc<Desk>>>,
}

impl Resolver {
    /// `None` is the short path, which names no cluster.
    pub fn desk(&self, cluster: Option<&str>) -> Option<Arc<Desk>> {
        match cluster {
            Some(name) => self.desks.read().get(name).cloned(),
            None => self.short_path.read().clone(),
        }
    }

    pub fn add(&self, desk: Arc<Desk>) {
        self.desks.write().insert(desk.cluster.clone(), desk);
    }

    pub fn route_short_path(&self, cluster: &str) {
        *self.short_path.write() = self.desk(Some(cluster));
    }
}

/// Answers one cluster's lookups.
pub struct Desk {
    cluster: String,
    store: Store,
    link: Link,
    metrics: Arc<ClusterMetrics>,
    recent: recent::Recent,
    probes: Mutex<HashMap<AccountKey, oneshot::Sender<Wiring>>>,
    operator_jwt: RwLock<String>,
    stand_in: RwLock<Option<Arc<StandIn>>>,
    replica: Option<Arc<Replica>>,
    /// Unknown keys that were asked for over HTTP. Another replica's probe is among them.
    in_vain: recent::Recent,
    /// Those that were asked for before the replica first caught up.
    unanswered: Mutex<HashSet<AccountKey>>,
}

/// During a rotation, signs on the fly what servers that start from this operator JWT would refuse.
pub struct StandIn {
    pub operator: Operator,
    pub seed: OperatorSeed,
    /// False while the replicas have not agreed on it, when it is only for servers that cannot do without.
    pub is_rotating: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Via {
    Http,
    Nats,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Answer {
    Jwt(String),
    Unknown,
    /// A replica does not have it, and has not caught up.
    Unsure,
    Probe,
}

/// A key that no account has. Seeing a lookup of it proves that the server who was asked for it asks us.
pub struct Probe<'a> {
    pub key: AccountKey,
    pub seen: oneshot::Receiver<Wiring>,
    desk: &'a Desk,
}

impl Desk {
    pub fn new(cluster: &str, store: Store, link: Link, metrics: Arc<ClusterMetrics>) -> Self {
        Self {
            cluster: cluster.to_owned(),
            recent: recent::Recent::new(Instant::now(), !store.was_empty()),
            store,
            link,
            metrics,
            probes: Mutex::default(),
            operator_jwt: RwLock::default(),
            stand_in: RwLock::default(),
            replica: None,
            in_vain: recent::Recent::new(Instant::now(), false),
            unanswered: Mutex::default(),
        }
    }

    pub fn of_replica(self, replica: Option<Arc<Replica>>) -> Self {
        // A replica's folder may have been emptied while its server ran.
        Self {
            recent: recent::Recent::new(Instant::now(), replica.is_some() || !self.store.was_empty()),
            replica,
            ..self
        }
    }

    pub fn configure(&self, operator_jwt: &str, stand_in: Option<StandIn>) {
        *self.stand_in.write() = stand_in.map(Arc::new);
        operator_jwt.clone_into(&mut self.operator_jwt.write());
    }

    pub fn operator_jwt(&self) -> String {
        self.operator_jwt.read().clone()
    }

    pub fn look_up(&self, key: AccountKey, via: Via) -> Result<Answer, StoreError> {
        let counters = if via == Via::Http { &self.metrics.http_lookups } else { &self.metrics.nats_lookups };
        // Noted before the read. The other order could serve an old JWT that a writer does not know to wait for.
        self.recent.note(key, Instant::now());
        let is_current = self.replica.as_ref().is_none_or(|replica| replica.is_current());
        let found = self.store.served_jwt(&self.cluster, key).inspect_err(|error| {
            counters.errors.inc();
            error!(cluster = self.cluster, account = %key, %error, "a lookup failed");
        })?;
        if let Some(jwt) = found {
            counters.hits.inc();
            return Ok(Answer::Jwt(self.signed_on_the_fly(&jwt).unwrap_or(jwt)));
        }
        let Some(probe) = self.probes.lock().remove(&key) else {
            self.note_miss(key, via);
            if is_current {
                counters.misses.inc()
            } else {
                counters.errors.inc()
            }
            return Ok(if is_current { Answer::Unknown } else { Answer::Unsure });
        };
        // A prober that has given up will probe again.
        probe.send(if via == Via::Http { Wiring::Url } else { Wiring::Directory }).ok();
        Ok(Answer::Probe)
    }

    /// When no lookup that has been made so far of any of these accounts can still land, if that is yet to come.
    pub fn settled_at(&self, keys: impl IntoIterator<Item = AccountKey>) -> Option<Instant> {
        self.recent.settled_at(keys, Instant::now())
    }

    pub fn was_asked_in_vain(&self, key: AccountKey) -> bool {
        self.in_vain.has(key)
    }

    pub fn take_unanswered(&self) -> HashSet<AccountKey> {
        std::mem::take(&mut self.unanswered.lock())
    }

    fn note_miss(&self, key: AccountKey, via: Via) {
        let Some(replica) = self.replica.as_ref().filter(|_| via == Via::Http) else { return };
        self.in_vain.note(key, Instant::now());
        let mut unanswered = self.unanswered.lock();
        if !replica.has_caught_up() && unanswered.len() < MAX_UNANSWERED {
            unanswered.insert(key);
        }
    }

    pub fn probe(&self) -> Probe<'_> {
        let (key, (sender, seen)) = (AccountSeed::generate().public(), oneshot::channel());
        self.probes.lock().insert(key, sender);
        Probe { key, seen, desk: self }
    }

    fn signed_on_the_fly(&self, jwt: &str) -> Option<String> {
        let stand_in = self.stand_in.read().clone()?;
        let claims = AccountClaims::of_stored(jwt).ok().filter(|claims| !claims.is_version_1())?;
        let servers = self.link.read(|link| if link.session.is_ok() { link.reachable() } else { Vec::new() });
        let distrusts = |key| servers.iter().any(|server| server.trusts(key) == Some(false));
        let is_needed = stand_in.is_rotating || servers.is_empty() || claims.issuer().is_none_or(distrusts);
        let is_listed = claims.issuer().is_some_and(|issuer| stand_in.operator.trusts(issuer));
        (is_needed && !is_listed && !distrusts(stand_in.seed.public()))
            .then(|| claims.sign(&stand_in.seed, claims.issued_at().saturating_add(1)))
    }
}

impl Drop for Probe<'_> {
    fn drop(&mut self) {
        self.desk.probes.lock().remove(&self.key);
    }
}
