//! Keeps one cluster's record in step with its configuration and its servers.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tracing::{error, info, warn};

use super::{agreement::Agreement, report::Evidence, services::Services};
use crate::{
    clock,
    config::ClusterConfig,
    delivery::{Cluster, Deliverer, Replicas, Settings},
    log::Log,
    model::{AuditEntry, ClusterRecord, ClusterUrl, Code, Failure},
    store::StoreError,
};

/// How far a replica's configuration has got into the log.
#[derive(Default)]
pub(super) struct Following {
    preloaded: Option<Arc<ClusterConfig>>,
    agreement: Agreement,
}

pub(super) struct Controller {
    pub deliverer: Arc<Deliverer>,
    pub services: Services,
    pub stopped: CancellationToken,
    /// What was last found out about a new URL.
    pub evidence: Mutex<Option<(ClusterUrl, Evidence)>>,
    pub lock_out_error: Mutex<Option<String>>,
    pub preload_errors: Mutex<Vec<String>>,
    /// Held from a commit of the record until the settings show it, so that they never go back.
    updating: tokio::sync::Mutex<()>,
}

impl Controller {
    pub async fn new(services: &Services, name: &str, config: Arc<ClusterConfig>) -> Result<Arc<Self>, Failure> {
        let record = follow_provisionally(services, name, &config).await?;
        let settings = settings(name, config, record, None);
        Ok(Arc::new(Self {
            deliverer: Arc::new(Deliverer::new(
                name,
                settings,
                services.store.clone(),
                services.log.clone(),
                services.metrics.cluster(name),
            )),
            services: services.clone(),
            stopped: CancellationToken::new(),
            evidence: Mutex::default(),
            lock_out_error: Mutex::default(),
            preload_errors: Mutex::default(),
            updating: tokio::sync::Mutex::default(),
        }))
    }

    pub fn cluster(&self) -> &Cluster {
        &self.deliverer.cluster
    }

    pub async fn reconfigure(&self, config: Arc<ClusterConfig>) -> Result<(), Failure> {
        let _turn = self.updating.lock().await;
        let cluster = self.cluster();
        let record = follow_provisionally(&self.services, &cluster.name, &config).await?;
        cluster.apply(settings(&cluster.name, config, record, Some(&cluster.settings())));
        self.deliverer.retry_soon();
        Ok(())
    }

    pub async fn update_record(
        &self,
        entry: Option<AuditEntry>,
        mut edit: impl FnMut(&mut ClusterRecord) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let _turn = self.updating.lock().await;
        let (cluster, current) = (self.cluster(), self.cluster().settings());
        let record = self.services.log.update(&cluster.name, entry, |stored| {
            let mut record = stored.unwrap_or_else(|| current.record.clone());
            edit(&mut record).map(|()| record)
        });
        self.install(record.await?);
        Ok(())
    }

    fn install(&self, record: ClusterRecord) {
        let (cluster, earlier) = (self.cluster(), self.cluster().settings());
        cluster.apply(settings(&cluster.name, earlier.config.clone(), Some(record), Some(&earlier)));
    }

    /// Puts a replica's configuration into the log, and takes up what the others have made of the record.
    pub async fn follow_log(&self, Following { preloaded, agreement }: &mut Following) -> Result<(), Failure> {
        let (cluster, log) = (self.cluster(), &self.services.log);
        if !log.is_replicated() || !log.is_current() {
            agreement.observe(None, Instant::now());
            return Ok(());
        }
        let turn = self.updating.lock().await;
        let current = cluster.settings();
        let terms = Replicas::of(cluster).agree().then(|| (current.configuration(), current.record.clone()));
        agreement.observe(terms, Instant::now());
        let has_departed = cluster.link.read(|link| link.roster.pods() > link.roster.members().count());
        let agreed = agreement.holds(has_departed, Instant::now());
        let record = log.update(&cluster.name, None, |stored| {
            let is_unchanged = stored.as_ref() == Some(&current.record);
            Ok(follow(stored, &current.config, agreed && is_unchanged))
        });
        let record = record.await?;
        if record != current.record || current.is_record_damaged {
            self.install(record);
        }
        drop(turn);
        if preloaded.as_ref().is_none_or(|earlier| !Arc::ptr_eq(earlier, &current.config)) && self.preload(log).await {
            *preloaded = Some(current.config.clone());
        }
        if agreed && log.leads() {
            log.resize().await?;
        }
        Ok(())
    }

    /// A JWT that cannot be stored is reported and stops nothing, since the servers need every other lookup.
    /// Says whether trying again would change nothing.
    pub async fn preload(&self, log: &Log) -> bool {
        let (mut errors, mut is_final) = (Vec::new(), true);
        for push in &self.cluster().settings().config.preload {
            if let Err(error) = self.services.accounts.pushes.preload(log, &self.deliverer, push).await {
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
        crate::logins::callout_problems(&self.services.store, self.cluster())
            .unwrap_or_else(|failure| vec![failure.detail])
    }

    /// The system account is recorded once a server has confirmed it, so that wrong credentials change nothing.
    pub async fn follow_system_account(&self) -> Result<(), Failure> {
        let cluster = self.cluster();
        if !self.services.log.leads() || cluster.settings().is_record_damaged {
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
            let accounts = self.services.store.mark_undelivered_since(&cluster.name, 0, clock::now()).await?;
            info!(cluster = cluster.name, accounts, "delivering every account again");
            let done = |current: &mut ClusterRecord| {
                // Another change meanwhile needs a round of its own.
                current.redeliver = (&current.url, current.system_account) != (&record.url, record.system_account);
                Ok(())
            };
            self.update_record(None, done).await?;
            self.deliverer.retry_soon();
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
        record.operator_jwt = config.operator.as_ref().map(|it| it.jwt.token().to_owned()).unwrap_or_default();
        record.callout_account = config.callout_account();
    }
    if let Some(key) =
        config.seed.as_ref().map(|seed| seed.public()).filter(|&key| agreed || record.is_step_forward(key))
    {
        record.aim_at(key);
    }
    record
}

/// `None` if the record is damaged. Lookups can do without it, and a replica repairs it from the log.
async fn follow_provisionally(
    services: &Services,
    name: &str,
    config: &ClusterConfig,
) -> Result<Option<ClusterRecord>, Failure> {
    match services.store.record::<ClusterRecord>(name) {
        Err(StoreError::Damaged(_)) => return Ok(None),
        Ok(Some(stored)) if stored.value.operator_jwt.is_empty() == config.operator.is_some() => {
            let detail = format!(
                "cluster {name} is stored with the other mode, and its logins belong to that; give it a new name"
            );
            return Err(Failure::new(Code::Malformed, detail));
        }
        _ => {}
    }
    let is_alone = !services.log.is_replicated();
    services.log.provisional().update(name, None, |stored| Ok(follow(stored, config, is_alone))).await.map(Some)
}

fn settings(
    name: &str,
    config: Arc<ClusterConfig>,
    record: Option<ClusterRecord>,
    earlier: Option<&Settings>,
) -> Settings {
    let is_record_damaged = record.is_none();
    let record = record.unwrap_or_else(|| follow(None, &config, true));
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
    Settings { config, record, is_record_damaged, previous_seed }
}
