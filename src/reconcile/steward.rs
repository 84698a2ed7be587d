//! Keeps one cluster's record in step with its configuration and its servers, and runs its background work.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tracing::{error, info, warn};

use super::{Parts, agreement::Agreement, moves::Evidence};
use crate::{
    clock,
    config::ClusterConfig,
    delivery::{Cluster, Courier, Settings},
    log::Log,
    model::{AuditEntry, ClusterRecord, ClusterUrl, Failure, RosterRecord},
};

const PERIOD: Duration = Duration::from_millis(200);
const AFTER_FAILURE: Duration = Duration::from_secs(2);

/// How far a replica's configuration has got into the log.
#[derive(Default)]
struct Following {
    preloaded: Option<Arc<ClusterConfig>>,
    agreement: Agreement,
}

pub(super) struct Steward {
    pub courier: Arc<Courier>,
    pub parts: Parts,
    pub stopped: CancellationToken,
    /// What was last found out about a new URL.
    pub evidence: Mutex<Option<(ClusterUrl, Evidence)>>,
    pub lock_out_error: Mutex<Option<String>>,
    pub preload_errors: Mutex<Vec<String>>,
    /// Held from a commit of the record until the settings show it, so that they never go back.
    updating: tokio::sync::Mutex<()>,
}

impl Steward {
    pub async fn new(parts: &Parts, name: &str, config: Arc<ClusterConfig>) -> Result<Arc<Self>, Failure> {
        let is_alone = parts.log.replica().is_none();
        let record = parts.log.provisional().update(name, None, |stored| Ok(follow(stored, &config, is_alone))).await?;
        let roster = parts.store.record::<RosterRecord>(name)?.map(|roster| roster.value).unwrap_or_default();
        let settings = settings(name, config, record, None);
        let cluster =
            Cluster::new(name, settings, roster, parts.store.clone(), &parts.log, parts.metrics.cluster(name));
        Ok(Arc::new(Self {
            courier: Arc::new(Courier::new(cluster, parts.store.clone(), parts.log.clone())),
            parts: parts.clone(),
            stopped: CancellationToken::new(),
            evidence: Mutex::default(),
            lock_out_error: Mutex::default(),
            preload_errors: Mutex::default(),
            updating: tokio::sync::Mutex::default(),
        }))
    }

    pub fn cluster(&self) -> &Cluster {
        &self.courier.cluster
    }

    pub async fn reconfigure(&self, config: Arc<ClusterConfig>) -> Result<(), Failure> {
        let _turn = self.updating.lock().await;
        let cluster = self.cluster();
        let (log, is_alone) = (self.parts.log.provisional(), cluster.replica.is_none());
        let record = log.update(&cluster.name, None, |stored| Ok(follow(stored, &config, is_alone))).await?;
        self.install(config, record).await?;
        self.courier.retry_soon();
        Ok(())
    }

    pub async fn update_record(
        &self,
        entry: Option<AuditEntry>,
        mut edit: impl FnMut(&mut ClusterRecord) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let _turn = self.updating.lock().await;
        let (cluster, current) = (self.cluster(), self.cluster().settings());
        let record = self.parts.log.update(&cluster.name, entry, |stored| {
            let mut record = stored.unwrap_or_else(|| current.record.clone());
            edit(&mut record).map(|()| record)
        });
        self.install(current.config.clone(), record.await?).await
    }

    async fn install(&self, config: Arc<ClusterConfig>, record: ClusterRecord) -> Result<(), Failure> {
        let (cluster, earlier) = (self.cluster(), self.cluster().settings());
        let has_moved = earlier.record.url != record.url
            || earlier.record.system_account.is_some_and(|key| record.system_account != Some(key));
        if has_moved && cluster.replica.is_some() {
            // Another replica may clear `redeliver` before this one has seen it.
            self.parts.store.owe_since(&cluster.name, 0, clock::now()).await?;
        }
        cluster.apply(settings(&cluster.name, config, record, Some(&earlier)));
        Ok(())
    }

    /// Puts a replica's configuration into the log, and takes up what the others have made of the record.
    async fn follow_log(&self, Following { preloaded, agreement }: &mut Following) -> Result<(), Failure> {
        let (cluster, log) = (self.cluster(), &self.parts.log);
        let Some(replica) = cluster.replica.as_ref().filter(|replica| replica.is_current()) else {
            agreement.observe(None, Instant::now());
            return Ok(());
        };
        let turn = self.updating.lock().await;
        let current = cluster.settings();
        let terms = cluster.replicas_agree().then(|| (current.configuration(), current.record.clone()));
        agreement.observe(terms, Instant::now());
        let has_departed = cluster.link.read(|link| link.roster.shared.values().any(|server| server.left));
        let agreed = agreement.holds(has_departed, Instant::now());
        let record = log.update(&cluster.name, None, |stored| {
            let is_unchanged = stored.as_ref() == Some(&current.record);
            Ok(follow(stored, &current.config, agreed && is_unchanged))
        });
        let record = record.await?;
        if record != current.record {
            self.install(current.config.clone(), record).await?;
        }
        drop(turn);
        if preloaded.as_ref().is_none_or(|earlier| !Arc::ptr_eq(earlier, &current.config)) && self.preload(log).await {
            *preloaded = Some(current.config.clone());
        }
        if agreed && log.leads() {
            replica.follow_settings().await?;
        }
        Ok(())
    }

    /// A JWT that cannot be stored is reported and stops nothing, since the servers need every other lookup.
    /// Says whether trying again would change nothing.
    pub async fn preload(&self, log: &Log) -> bool {
        let (mut errors, mut is_final) = (Vec::new(), true);
        for push in &self.cluster().settings().config.preload {
            if let Err(error) = self.parts.accounts.preload(log, &self.courier, push).await {
                is_final &= !error.code.is_temporary();
                error!(cluster = self.cluster().name, account = %push.key, %error, "an account in preload was not stored");
                errors.push(format!("account {} in preload was not stored: {error}", push.key));
            }
        }
        *self.preload_errors.lock() = errors;
        for problem in self.callout_problems() {
            error!(cluster = self.cluster().name, problem, "every callout login is denied");
        }
        is_final
    }

    pub fn callout_problems(&self) -> Vec<String> {
        crate::logins::callout_problems(&self.parts.store, self.cluster())
            .unwrap_or_else(|failure| vec![failure.detail])
    }

    pub async fn run(self: Arc<Self>) {
        let (mut leftover, mut following) = (0, Following::default());
        let duties = async {
            tokio::join!(
                self.parts.accounts.keep_up(&self.courier),
                async {
                    loop {
                        self.rest("following the system account", self.follow_system_account().await).await;
                    }
                },
                async {
                    loop {
                        self.rest("the rotation", self.rotate(&mut leftover).await).await;
                    }
                },
                async {
                    loop {
                        self.rest("locking out on the old cluster", self.lock_out().await).await;
                    }
                },
                async {
                    loop {
                        self.rest("following the log", self.follow_log(&mut following).await).await;
                    }
                },
                self.keep_investigating(),
                self.clone().keep_answering(),
            )
        };
        self.stopped.run_until_cancelled(duties).await;
        self.cluster().link.read(|link| link.session.iter().for_each(|session| session.close()));
        self.courier.save_roster().await;
    }

    async fn rest(&self, duty: &str, outcome: Result<(), Failure>) {
        if let Err(error) = &outcome {
            warn!(cluster = self.cluster().name, %error, "{duty} is held up; will try again");
        }
        sleep(if outcome.is_ok() { PERIOD } else { AFTER_FAILURE }).await;
    }

    /// The system account is recorded once a server has confirmed it, so that wrong credentials change nothing.
    async fn follow_system_account(&self) -> Result<(), Failure> {
        let cluster = self.cluster();
        if cluster.replica.as_ref().is_some_and(|replica| !replica.is_current()) {
            return Ok(());
        }
        let confirmed =
            cluster.link.read(|link| link.usable().ok().and(link.reachable().first()?.facts.as_ref()?.system_account));
        if let Some(key) = confirmed.filter(|&key| cluster.settings().record.system_account != Some(key)) {
            let follow = |record: &mut ClusterRecord| {
                record.redeliver |= record.system_account.replace(key).is_some_and(|earlier| earlier != key);
                Ok(())
            };
            self.update_record(None, follow).await?;
        }
        let record = cluster.settings().record.clone();
        if record.redeliver {
            let accounts = self.parts.store.owe_since(&cluster.name, 0, clock::now()).await?;
            info!(cluster = cluster.name, accounts, "delivering every account again");
            let done = |current: &mut ClusterRecord| {
                // Another change meanwhile needs a round of its own.
                current.redeliver = (&current.url, current.system_account) != (&record.url, record.system_account);
                Ok(())
            };
            self.update_record(None, done).await?;
            self.courier.retry_soon();
        }
        Ok(())
    }
}

/// What a configuration changes in the record at once. The URL is not among it. Until the replicas have `agreed`,
/// the record only goes forward, or it would swing between their configurations.
fn follow(stored: Option<ClusterRecord>, config: &ClusterConfig, agreed: bool) -> ClusterRecord {
    let agreed = agreed || stored.is_none();
    let mut record = stored.unwrap_or_else(|| ClusterRecord::new(config.url.clone(), String::new()));
    if agreed {
        record.operator_jwt = config.operator.jwt.token().to_owned();
        record.callout_account = config.callout.as_ref().map(|callout| callout.account());
    }
    if let Some(key) =
        config.seed.as_ref().map(|seed| seed.public()).filter(|&key| agreed || record.is_step_forward(key))
    {
        record.aim_at(key);
    }
    record
}

fn settings(name: &str, config: Arc<ClusterConfig>, record: ClusterRecord, earlier: Option<&Settings>) -> Settings {
    if config.url != record.url && earlier.is_none_or(|earlier| earlier.config.url != config.url) {
        warn!(cluster = name, from = %record.url, to = %config.url, "the URL has changed; nothing is sent there until the move is confirmed");
    }
    if let Some(rotation) = record
        .rotation
        .filter(|_| earlier.map_or(record.is_rotating(), |earlier| earlier.record.rotation != record.rotation))
    {
        info!(cluster = name, from = %rotation.from, to = %rotation.to, phase = ?rotation.phase, "rotating the operator signing key");
    }
    let in_memory = earlier.into_iter().flat_map(|earlier| [&earlier.config.seed, &earlier.previous_seed]).flatten();
    // A replica's key can be ahead of the record.
    let is_ahead = config.seed.as_ref().is_some_and(|seed| record.signing_key != Some(seed.public()));
    let replaced = if is_ahead { record.signing_key } else { record.rotation.map(|rotation| rotation.from) };
    let is_replaced = |key| replaced == Some(key);
    let previous_seed = config.previous_seed.iter().chain(in_memory).find(|seed| is_replaced(seed.public())).cloned();
    Settings { config, record, previous_seed }
}
