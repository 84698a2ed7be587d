//! The option that names the configuration.

use std::path::PathBuf;

use clap::Args;

use crate::config::ConfigSource;

#[derive(Args)]
pub(super) struct ConfigArg {
    /// The TOML configuration. Without it, the environment describes one cluster
    #[arg(long, value_name = "FILE")]
    pub(super) config: Option<PathBuf>,
}

impl ConfigArg {
    pub(super) fn source(self) -> ConfigSource {
        self.config.map_or(ConfigSource::Environment, ConfigSource::File)
    }
}
