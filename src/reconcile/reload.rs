//! Reads the configuration again when asked to, or when a file that it names has changed.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::Notify,
    task::spawn_blocking,
    time::{Instant, timeout},
};
use tracing::{error, info, warn};

use super::Reconciler;
use crate::{
    config::{Config, ConfigSource, Fingerprint, LoadedConfig},
    model::Caller,
};

const POLL: Duration = Duration::from_secs(1);

/// What stood in the way may have been in the store: live tenants, or a full disk.
const RETRY_REJECTED: Duration = Duration::from_secs(5);

impl Reconciler {
    /// Never returns.
    pub async fn follow(&self, source: ConfigSource, fingerprint: Fingerprint, asked: &Notify) {
        let (mut fingerprint, mut read_at) = (Arc::new(fingerprint), Instant::now());
        loop {
            let was_asked = timeout(POLL, asked.notified()).await.is_ok();
            let due = was_asked || (self.reload_error.lock().is_some() && read_at.elapsed() > RETRY_REJECTED);
            let (source, seen) = (source.clone(), fingerprint.clone());
            match spawn_blocking(move || (due || seen.is_outdated()).then(|| source.read())).await {
                Ok(None) => {}
                Ok(Some(LoadedConfig { config, tokens, fingerprint: read })) => {
                    (fingerprint, read_at) = (Arc::new(read), Instant::now());
                    self.reload(config.map_err(|error| error.to_string()), tokens, was_asked).await;
                }
                Err(error) => error!(%error, "the configuration could not be read"),
            }
        }
    }

    async fn reload(&self, config: Result<Config, String>, tokens: Option<Vec<Caller>>, was_asked: bool) {
        // Confirmations that are still on their way to the disk count too.
        let config = self.services.store.flush_lazy_writes().await.map_err(|error| error.to_string()).and(config);
        let outcome = match config.and_then(|config| self.check_reload(config)) {
            Ok(config) => self.apply(Arc::new(config)).await.map_err(|failure| failure.detail),
            Err(reason) => Err(reason),
        };
        if let (Err(_), Some(tokens)) = (&outcome, tokens) {
            self.keep_only(&tokens);
        }
        self.services.metrics.config_rejected.set(outcome.is_err().into());
        let earlier = std::mem::replace(&mut *self.reload_error.lock(), outcome.clone().err());
        match outcome {
            Ok(()) => info!("reloaded the configuration"),
            Err(reason) if was_asked || earlier.as_ref() != Some(&reason) => {
                error!(reason, "rejected a reload; the last good configuration stays")
            }
            Err(_) => {}
        }
    }

    /// Refuses what cannot change while running, and what would break something that works.
    fn check_reload(&self, new: Config) -> Result<Config, String> {
        let old = self.config();
        if new.data_dir != old.data_dir || new.listen != old.listen || new.tls.is_some() != old.tls.is_some() {
            return Err("data_dir, [listen], and whether the API uses TLS change only by a restart".into());
        }
        let identity = |config: &Config| {
            config.replication().map(|(cluster, own)| (cluster.to_owned(), own.server_name.clone(), own.account()))
        };
        if identity(&new) != identity(&old) {
            return Err(
                "whether there is [replication], its cluster, server_name and account change only by a restart".into(),
            );
        }
        if let Some((name, tenants)) = self
            .removal_blocked(&new)
            .map_err(|failure| failure.detail)?
            .into_iter()
            .find(|(name, _)| old.clusters.contains_key(name))
        {
            return Err(format!(
                "cluster {name} has {tenants} live tenants, so it cannot be removed; delete them first"
            ));
        }
        for name in old.clusters.keys().filter(|name| !new.clusters.contains_key(*name)) {
            let deletions = self.services.store.unfinished_deletions(name).map_err(|error| error.to_string())?;
            if deletions > 0 {
                return Err(format!(
                    "the servers of cluster {name} have not confirmed {deletions} deletions; if they are gone for good, remove it by a restart"
                ));
            }
        }
        for (name, cluster) in &new.clusters {
            if let Err(reason) = &cluster.system_user
                && old.clusters.get(name).is_some_and(|old| old.system_user.is_ok())
            {
                return Err(reason.clone());
            }
        }
        match (self.services.master_keys.problem(), self.services.master_keys.problem_with(&new.master_key)) {
            (None, Some(problem)) => Err(problem.detail),
            _ => Ok(new),
        }
    }

    /// Taking a token or a scope away must work whatever else is wrong.
    fn keep_only(&self, listed: &[Caller]) {
        let mut config = Config::clone(&self.config());
        config.tokens.retain_mut(|token| {
            let newer = listed.iter().find(|newer| newer.digest == token.digest);
            match newer {
                Some(newer) => token.narrow_to(newer),
                None => warn!(token = token.name, "removed an API token, although the reload is rejected"),
            }
            newer.is_some()
        });
        self.config.send_replace(Arc::new(config));
    }
}
