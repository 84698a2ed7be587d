//! Imports into the store of a claimward that is stopped. Nothing here connects or runs in the background.

use std::{collections::BTreeMap, path::Path, sync::Arc};

use super::{draft::Draft, report::Outcome};
use crate::{
    accounts::Accounts,
    cli::Error,
    config::{ClusterConfig, Config},
    delivery::{Clusters, Deliverer, Directory, Settings},
    log::{Log, MasterKeyProvider},
    logins::Logins,
    metrics::Metrics,
    model::{ClusterRecord, Code, Push},
    store::{OpenError, Snapshot, SnapshotError, Store},
};

pub struct ToStore {
    accounts: Accounts,
    cluster: Option<String>,
    /// Declared last, so that it is removed after the store in it is closed.
    _scratch: Option<Draft>,
}

impl ToStore {
    pub async fn open(config: &Config, cluster: Option<String>, dry_run: bool) -> Result<Self, Error> {
        if !dry_run && (config.replication().is_some() || was_a_replica(&config.data_dir)?) {
            return Err("a replica's store changes only through the log; import through the API with --url".into());
        }
        let scratch = dry_run.then(|| scratch_copy(&config.data_dir)).transpose()?;
        let folder = scratch.as_ref().map_or(config.data_dir.as_path(), Draft::path);
        let store = Store::open(folder).map_err(|error| match error {
            OpenError::InUse(_) => format!("{error}; stop it, or import through its API with --url"),
            _ => error.to_string(),
        })?;

        if dry_run && !store.was_empty() {
            // A copy counts as a backup, whatever it was made from.
            for name in config.clusters.keys() {
                if !Snapshot::open(&config.data_dir)?.is_restored(name)? {
                    store.note_compared(name).await?;
                }
            }
        }

        let (log, metrics, mut deliverers) = (Log::local(store.clone()), Metrics::new(), BTreeMap::new());
        for (name, config) in &config.clusters {
            let settings = settings(&store, name, config)?;
            let deliverer = Deliverer::new(name, settings, store.clone(), log.clone(), metrics.cluster(name));
            deliverer.adopter.note_compared_elsewhere();
            deliverers.insert(name.clone(), Arc::new(deliverer));
        }
        let clusters = Arc::<Clusters>::default();
        clusters.replace(Directory { deliverers, default: config.default_cluster.clone(), ..Directory::default() });
        if let Some(name) = &cluster {
            clusters.get(Some(name))?;
        }

        let master_keys = Arc::new(MasterKeyProvider::new(store.clone(), log.clone()));
        let logins = Arc::new(Logins::new(store.clone(), log.clone(), clusters.clone(), master_keys.clone()));
        Ok(Self { accounts: Accounts::new(store, log, clusters, master_keys, logins), cluster, _scratch: scratch })
    }

    pub async fn take(&self, token: &str) -> Result<Outcome, Error> {
        match self.accounts.pushes.import(self.cluster.as_deref(), &Push::read(token)?).await {
            Ok(true) => Ok(Outcome::Taken { warnings: Vec::new() }),
            Ok(false) => Ok(Outcome::Unchanged),
            Err(failure) => match failure.code {
                Code::Stale => Ok(Outcome::NotNewer),
                Code::Deleted => Ok(Outcome::Deleted),
                Code::StoreUnavailable => Err(failure.into()),
                _ => Ok(Outcome::Failed(failure.detail)),
            },
        }
    }
}

/// The cluster as `serve` would see it, so that the same key signs. The record is not written: that would start a rotation.
fn settings(store: &Store, name: &str, config: &Arc<ClusterConfig>) -> Result<Settings, Error> {
    let stored = store.record::<ClusterRecord>(name)?.map(|record| record.value);
    let mut record = stored.unwrap_or_else(|| ClusterRecord::new(config.url.clone(), String::new()));
    record.callout_account = config.callout_account();
    if let Some(seed) = &config.seed {
        record.aim_at(seed.public());
    }
    let replaced = record.rotation.map(|rotation| rotation.from);
    let previous_seed = config.previous_seed.clone().filter(|seed| Some(seed.public()) == replaced);
    Ok(Settings { config: config.clone(), record, is_record_damaged: false, previous_seed })
}

fn was_a_replica(data_dir: &Path) -> Result<bool, Error> {
    match Snapshot::open(data_dir) {
        Err(SnapshotError::Missing(_)) => Ok(false),
        snapshot => Ok(snapshot?.is_a_replicas()?),
    }
}

/// A dry run is a real one on a copy, so the two cannot disagree.
fn scratch_copy(data_dir: &Path) -> Result<Draft, Error> {
    let scratch = Draft::folder_beside(&std::env::temp_dir().join("store"), 0o700)
        .map_err(|error| format!("a dry run needs a temporary folder; check TMPDIR: {error}"))?;
    match Snapshot::open(data_dir) {
        Err(SnapshotError::Missing(_)) => {}
        snapshot => drop(snapshot?.copy_into(&scratch.path().join(Snapshot::FILE))?),
    }
    Ok(scratch)
}
