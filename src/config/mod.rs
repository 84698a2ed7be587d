//! From a TOML file or the environment to one checked value.

mod check;
mod environment;
mod file;
mod inputs;
mod replication;
mod tls;

#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    net::SocketAddr,
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use data_encoding::{BASE64, BASE64_NOPAD, BASE64URL_NOPAD, HEXLOWER_PERMISSIVE};
use zeroize::Zeroizing;

pub use inputs::{Fingerprint, read_text, shown as shown_path};
pub use replication::Replication;
pub use tls::NatsTls;

use crate::{
    claims::{AccountKey, AccountSeed, Credentials, CurveSeed, Operator, OperatorSeed, text},
    model::{Caller, ClusterUrl, Push},
};

#[derive(Debug, Clone)]
pub struct Config {
    pub data_dir: PathBuf,
    /// One that cannot be read fails only what needs it.
    pub master_key: Option<Result<MasterKey, ConfigError>>,
    pub default_cluster: Option<String>,
    /// `None` keeps entries for ever.
    pub audit_retention: Option<Duration>,
    pub listen: Listen,
    pub tls: Option<Arc<rustls::ServerConfig>>,
    pub anonymous_pull: bool,
    /// The files that an issuer may name.
    pub issuer_files: Vec<PathBuf>,
    /// The files that hold a seed, a private key or a token.
    pub secret_files: BTreeSet<PathBuf>,
    pub tokens: Vec<Caller>,
    pub clusters: BTreeMap<String, Arc<ClusterConfig>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Listen {
    pub resolver: SocketAddr,
    pub api: SocketAddr,
    pub ops: SocketAddr,
    pub max_connections: usize,
    pub header_timeout: Duration,
}

#[derive(Debug, Clone)]
pub struct ClusterConfig {
    pub url: ClusterUrl,
    pub operator: Operator,
    pub seed: Option<OperatorSeed>,
    pub previous_seed: Option<OperatorSeed>,
    /// The error says why there are none. Lookups must go on without them.
    pub credentials: Result<Credentials, String>,
    pub preload: Vec<Push>,
    pub tls: NatsTls,
    pub deadline: Duration,
    pub forget_after: Option<Duration>,
    pub audit_interval: Duration,
    pub callout: Option<Callout>,
    pub replication: Option<Replication>,
}

impl Config {
    /// The only cluster, if it is replicated.
    pub fn replication(&self) -> Option<(&str, &Replication)> {
        self.clusters.iter().find_map(|(name, cluster)| Some((name.as_str(), cluster.replication.as_ref()?)))
    }
}

#[derive(Debug, Clone)]
pub struct Callout {
    pub credentials: Credentials,
    /// Signs the answers.
    pub issuer: AccountSeed,
    pub xkey: Option<CurveSeed>,
}

impl Callout {
    pub fn account(&self) -> AccountKey {
        self.credentials.user.account
    }
}

/// Where the configuration comes from.
#[derive(Debug, Clone)]
pub enum Origin {
    File(PathBuf),
    Environment,
}

/// One reading of the configuration. Some of it is needed even if the whole does not check out.
pub struct Reading {
    pub config: Result<Config, ConfigError>,
    /// The tokens that are still configured, if that much could be told.
    pub tokens: Option<Vec<Caller>>,
    pub fingerprint: Fingerprint,
}

impl Origin {
    pub fn read(&self) -> Reading {
        let mut inputs = inputs::Inputs::default();
        let (settings, tokens) = match self {
            Self::File(path) => file::read(path, &mut inputs),
            Self::Environment => environment::read(&|name| std::env::var_os(name), &mut inputs),
        };
        let tokens =
            tokens.map(|tokens| tokens.iter().filter_map(|token| check::token(token, &mut inputs).ok()).collect());
        let config = settings.and_then(|settings| check::config(settings, &mut inputs));
        Reading { config, tokens, fingerprint: inputs.fingerprint() }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{place}: {problem}")]
pub struct ConfigError {
    place: String,
    problem: String,
}

impl ConfigError {
    pub fn new(place: impl fmt::Display, problem: impl fmt::Display) -> Self {
        Self { place: place.to_string(), problem: problem.to_string() }
    }
}

#[derive(Clone, PartialEq, Eq)]
pub struct MasterKey(pub Zeroizing<[u8; 32]>);

impl MasterKey {
    pub fn read(text: &str) -> Result<Self, String> {
        let text = text::piece(text, |_| true);
        let encodings = [HEXLOWER_PERMISSIVE, BASE64, BASE64_NOPAD];
        let decoded = encodings.iter().filter_map(|encoding| encoding.decode(text.as_bytes()).ok());
        let url_safe = BASE64URL_NOPAD.decode(text.trim_end_matches('=').as_bytes());
        let key = decoded.chain(url_safe).map(Zeroizing::new).find_map(|bytes| bytes.as_slice().try_into().ok());
        key.map(|key| Self(Zeroizing::new(key)))
            .ok_or_else(|| format!("expected 32 bytes as hex or base64, found {}", text::describe(&text)))
    }
}

impl fmt::Debug for MasterKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("MasterKey(..)")
    }
}
