//! Serves account JWTs to servers, remembers recent lookups, and sees wiring probes.
//!
//! A lookup reads one row. Once the store is known to be fresh, it never waits for a writer or for NATS.

mod freshness;
mod over_nats;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use parking_lot::{Mutex, RwLock};
use tokio::{sync::oneshot, time::Instant};
use tracing::error;

pub use freshness::State as FreshnessState;
pub use over_nats::answer_lookups;

use self::freshness::Freshness;
use crate::{
    claims::{AccountClaims, AccountKey, AccountSeed, FAR_FUTURE, Operator, OperatorSeed},
    link::Link,
    log::Log,
    metrics::ClusterMetrics,
    model::{Account, ObservedJwt},
    protocol::{LookupRace, RecentLookups, Wiring},
    store::{Store, StoreError},
};

const MAX_UNANSWERED: usize = 4096;

/// Finds the cluster that a resolver path belongs to.
#[derive(Default)]
pub struct Resolver {
    by_cluster: RwLock<HashMap<String, Arc<LookupService>>>,
    short_path: RwLock<Option<Arc<LookupService>>>,
}

impl Resolver {
    /// `None` is the short path, which names no cluster.
    pub fn service(&self, cluster: Option<&str>) -> Option<Arc<LookupService>> {
        match cluster {
            Some(name) => self.by_cluster.read().get(name).cloned(),
            None => self.short_path.read().clone(),
        }
    }

    pub fn add(&self, lookup: Arc<LookupService>) {
        self.by_cluster.write().insert(lookup.cluster.clone(), lookup);
    }

    pub fn route_short_path(&self, cluster: &str) {
        *self.short_path.write() = self.service(Some(cluster));
    }
}

/// Answers one cluster's lookups.
pub struct LookupService {
    pub freshness: Freshness,
    withholding: RwLock<Withholding>,
    cluster: String,
    store: Store,
    /// `None` for a cluster that is gone from the configuration.
    link: Option<Link>,
    metrics: Arc<ClusterMetrics>,
    recent: Mutex<RecentLookups>,
    probes: Mutex<HashMap<AccountKey, oneshot::Sender<Wiring>>>,
    operator_jwt: RwLock<String>,
    rotation_signer: RwLock<Option<Arc<RotationSigner>>>,
    log: Log,
    /// Unknown keys that were asked for over HTTP. Another replica's probe is among them.
    misses: Mutex<RecentLookups>,
    /// Those that were asked for before the replica first caught up.
    unanswered: Mutex<HashSet<AccountKey>>,
}

/// During a rotation, signs on the fly what servers that start from this operator JWT would refuse.
pub struct RotationSigner {
    pub operator: Operator,
    pub seed: OperatorSeed,
    /// False while the replicas have not agreed on it, when it is only for servers that cannot do without.
    pub is_rotating: bool,
}

/// What is needed to answer while the store is not known to be fresh.
#[derive(Default)]
pub struct Withholding {
    /// The accounts that claimward itself needs in order to find out. They are served as they are.
    pub protected: Vec<AccountKey>,
    /// The latest comes last.
    pub seeds: Vec<OperatorSeed>,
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
    /// The store is not known to be fresh, and nothing can be served in the account's place.
    Unsure,
    Probe,
}

/// A key that no account has. Seeing a lookup of it proves that the server who was asked for it asks us.
pub struct Probe<'a> {
    pub key: AccountKey,
    pub seen: oneshot::Receiver<Wiring>,
    lookup: &'a LookupService,
}

impl LookupService {
    pub fn new(
        cluster: &str,
        store: Store,
        log: Log,
        link: Option<Link>,
        metrics: Arc<ClusterMetrics>,
        is_restored: bool,
    ) -> Self {
        Self {
            freshness: Freshness::new(log.is_replicated(), is_restored),
            withholding: RwLock::default(),
            cluster: cluster.to_owned(),
            recent: RecentLookups::new(Instant::now(), log.may_have_served_before()).into(),
            store,
            link,
            metrics,
            probes: Mutex::default(),
            operator_jwt: RwLock::default(),
            rotation_signer: RwLock::default(),
            log,
            misses: RecentLookups::new(Instant::now(), false).into(),
            unanswered: Mutex::default(),
        }
    }

    pub fn configure(&self, operator_jwt: &str, rotation_signer: Option<RotationSigner>) {
        *self.rotation_signer.write() = rotation_signer.map(Arc::new);
        operator_jwt.clone_into(&mut self.operator_jwt.write());
    }

    pub fn withhold_by(&self, withholding: Withholding) {
        *self.withholding.write() = withholding;
    }

    /// A nats-server has asked over HTTP. Only one that is starting asks for no account.
    pub fn note_server(&self, is_starting: bool) {
        if self.log.is_replicated() {
            self.freshness.note_server(is_starting);
        }
    }

    /// To be awaited before a lookup, so that one which comes a moment early gets the account's own JWT.
    pub async fn await_freshness(&self, key: AccountKey) {
        if self.withholds(key) && self.store.clusters_of(key).is_ok_and(|bound| bound.contains(&self.cluster)) {
            let is_connected = || self.link.as_ref().is_some_and(|link| link.read(|link| link.session.is_ok()));
            self.freshness.wait(if self.log.is_replicated() { self.log.is_current() } else { is_connected() }).await;
        }
    }

    pub fn operator_jwt(&self) -> String {
        self.operator_jwt.read().clone()
    }

    pub fn look_up(&self, key: AccountKey, via: Via) -> Result<Answer, StoreError> {
        let counters = if via == Via::Http { &self.metrics.http_lookups } else { &self.metrics.nats_lookups };
        // Noted before the read. The other order could serve an old JWT that a writer does not know to wait for.
        self.recent.lock().note(key, Instant::now());
        let (is_current, withholds) = (self.log.is_current(), self.withholds(key));
        let found = self.store.served_jwt(&self.cluster, key).inspect_err(|error| {
            counters.errors.inc();
            error!(cluster = self.cluster, account = %key, %error, "a lookup failed");
        })?;
        if let Some(jwt) = found.as_ref().filter(|_| withholds) {
            counters.errors.inc();
            return Ok(self.withhold(key, jwt, via));
        }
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

    /// When no lookup that has been made so far of any of these accounts can still be applied, if that is yet to come.
    pub fn settled_at(&self, keys: impl IntoIterator<Item = AccountKey>) -> Option<Instant> {
        self.recent.lock().settled_at(keys, Instant::now())
    }

    /// Whether a server may yet apply what it has looked up of the account or of its imports.
    pub fn was_just_looked_up(&self, account: &Account) -> bool {
        self.settled_at(account.imports.iter().copied().chain([account.key])).is_some()
    }

    pub fn race(&self, account: &Account) -> LookupRace {
        LookupRace::new(&self.recent.lock(), account.key, account.imports.iter().copied().collect(), Instant::now())
    }

    pub fn race_lasts_until(&self, race: &mut LookupRace) -> Option<Instant> {
        race.lasts_until(&self.recent.lock(), Instant::now())
    }

    pub fn has_unanswered(&self) -> bool {
        !self.unanswered.lock().is_empty()
    }

    pub fn has_missed(&self, key: AccountKey) -> bool {
        self.misses.lock().has(key)
    }

    pub fn take_unanswered(&self) -> HashSet<AccountKey> {
        std::mem::take(&mut self.unanswered.lock())
    }

    fn withholds(&self, key: AccountKey) -> bool {
        !self.freshness.state().is_fresh() && !self.withholding.read().protected.contains(&key)
    }

    /// A server that boots without an account leaves its copy of the streams dead, so it gets a JWT that admits nobody.
    /// A `cache` resolver would keep that as a file.
    fn withhold(&self, key: AccountKey, jwt: &str, via: Via) -> Answer {
        let seeds = &self.withholding.read().seeds;
        let locked = || {
            let mut claims = AccountClaims::of_stored(jwt).ok().filter(|claims| !claims.is_version_1())?;
            let seed = seeds.iter().find(|seed| Some(seed.public()) == claims.issuer()).or(seeds.last())?;
            claims.revoke_everyone(FAR_FUTURE);
            Some(claims.sign(seed, ObservedJwt::PROVISIONAL_IAT))
        };
        let Some(locked) = (via == Via::Http).then(locked).flatten() else {
            self.note_miss(key, via);
            return Answer::Unsure;
        };
        self.freshness.withhold(key);
        Answer::Jwt(locked)
    }

    fn note_miss(&self, key: AccountKey, via: Via) {
        if via != Via::Http || !self.log.is_replicated() {
            return;
        }
        self.misses.lock().note(key, Instant::now());
        let mut unanswered = self.unanswered.lock();
        if !(self.log.has_caught_up() && self.freshness.state().is_proven) && unanswered.len() < MAX_UNANSWERED {
            unanswered.insert(key);
        }
    }

    pub fn probe(&self) -> Probe<'_> {
        let (key, (sender, seen)) = (AccountSeed::generate().public(), oneshot::channel());
        self.probes.lock().insert(key, sender);
        Probe { key, seen, lookup: self }
    }

    fn signed_on_the_fly(&self, jwt: &str) -> Option<String> {
        let rotation_signer = self.rotation_signer.read().clone()?;
        let claims = AccountClaims::of_stored(jwt).ok().filter(|claims| !claims.is_version_1())?;
        let servers = self.link.as_ref()?.read(|link| if link.session.is_ok() { link.reachable() } else { Vec::new() });
        let distrusts = |key| servers.iter().any(|server| server.trusts(key) == Some(false));
        let is_needed = rotation_signer.is_rotating || servers.is_empty() || claims.issuer().is_none_or(distrusts);
        let is_listed = claims.issuer().is_some_and(|issuer| rotation_signer.operator.trusts(issuer));
        (is_needed && !is_listed && !distrusts(rotation_signer.seed.public()))
            .then(|| claims.sign(&rotation_signer.seed, claims.issued_at().saturating_add(1)))
    }
}

impl Drop for Probe<'_> {
    fn drop(&mut self) {
        self.lookup.probes.lock().remove(&self.key);
    }
}
