//! From a TOML file or the environment to one checked value.

mod check;
mod cluster;
mod environment;
mod error;
mod file;
mod inputs;
mod issuer_files;
mod master_key;
mod own_user;
mod replication;
mod source;
mod tls;
mod values;

#[cfg(test)]
mod tests;

pub use error::ConfigError;
pub use inputs::{Fingerprint, read_text, shown as shown_path};
pub use issuer_files::IssuerFiles;
pub use master_key::MasterKey;
pub use own_user::OwnUser;
pub use source::{ConfigSource, LoadedConfig};
pub use tls::NatsTls;
pub use values::{Callout, ClusterConfig, Config, Listen, Mode, Replication};
