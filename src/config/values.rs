//! The configuration once it has been checked.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use super::{ConfigError, IssuerFiles, MasterKey, NatsTls};
use crate::{
    claims::{AccountKey, AccountSeed, Credentials, CurveSeed, Operator, OperatorSeed},
    model::{Caller, ClusterUrl, Push},
};

#[derive(Debug, Clone)]
pub struct Config {
    pub data_dir: PathBuf,
    /// A master key that cannot be read fails only the requests that need it.
    pub master_key: Option<Result<MasterKey, ConfigError>>,
    pub default_cluster: Option<String>,
    /// `None` keeps entries for ever.
    pub audit_retention: Option<Duration>,
    pub listen: Listen,
    pub tls: Option<Arc<rustls::ServerConfig>>,
    pub anonymous_pull: bool,
    pub issuer_files: IssuerFiles,
    /// The files that hold a seed, a private key or a token.
    pub secret_files: BTreeSet<PathBuf>,
    pub tokens: Vec<Caller>,
    pub clusters: BTreeMap<String, Arc<ClusterConfig>>,
}

impl Config {
    /// The only cluster, if it is replicated.
    pub fn replication(&self) -> Option<(&str, &Replication)> {
        self.clusters.iter().find_map(|(name, cluster)| Some((name.as_str(), cluster.replication.as_ref()?)))
    }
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
    /// The error says why there are no usable credentials. That is no configuration error, so that lookups go on.
    pub credentials: Result<Credentials, String>,
    pub preload: Vec<Push>,
    pub tls: NatsTls,
    pub deadline: Duration,
    pub forget_after: Option<Duration>,
    pub audit_interval: Duration,
    pub callout: Option<Callout>,
    pub replication: Option<Replication>,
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

#[derive(Debug, Clone)]
pub struct Replication {
    /// The server beside this replica. The replica goes by the same name.
    pub server_name: String,
    pub credentials: Credentials,
    /// On how many servers JetStream keeps the log.
    pub replicas: u8,
    pub max_bytes: u64,
}

impl Replication {
    pub fn account(&self) -> AccountKey {
        self.credentials.user.account
    }
}
