//! Loads the configuration from a file or from the environment.

use std::path::PathBuf;

use super::{Config, ConfigError, Fingerprint, check, environment, file, inputs::Inputs};
use crate::model::Caller;

/// Where the configuration comes from.
#[derive(Debug, Clone)]
pub enum ConfigSource {
    File(PathBuf),
    Environment,
}

/// The outcome of one load. Some of it is needed even if the whole does not check out.
pub struct LoadedConfig {
    pub config: Result<Config, ConfigError>,
    /// The API tokens that are still configured. `None` if not even their list could be read.
    pub tokens: Option<Vec<Caller>>,
    pub fingerprint: Fingerprint,
}

impl ConfigSource {
    pub fn read(&self) -> LoadedConfig {
        let mut inputs = Inputs::default();
        let (settings, tokens) = match self {
            Self::File(path) => file::read(path, &mut inputs),
            Self::Environment => environment::read(&|name| std::env::var_os(name), &mut inputs),
        };
        let tokens =
            tokens.map(|tokens| tokens.iter().filter_map(|token| check::token(token, &mut inputs).ok()).collect());
        let config = settings.and_then(|settings| check::config(settings, &mut inputs));
        LoadedConfig { config, tokens, fingerprint: inputs.fingerprint() }
    }
}
