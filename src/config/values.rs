//! The configuration once it has been checked.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{ConfigError, IssuerFiles, MasterKey, NatsTls, OwnUser};
use crate::{
    claims::{AccountKey, AccountSeed, CurveSeed, Operator, OperatorSeed},
    model::{Caller, ClusterUrl, Failure, Push},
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
    /// `None` in config mode.
    pub operator: Option<Operator>,
    pub seed: Option<OperatorSeed>,
    pub previous_seed: Option<OperatorSeed>,
    /// The error says why there are no usable credentials. That is no configuration error, so that lookups go on.
    pub system_user: Result<OwnUser, String>,
    pub preload: Vec<Push>,
    pub tls: NatsTls,
    pub deadline: Duration,
    pub forget_after: Option<Duration>,
    pub audit_interval: Duration,
    pub callout: Option<Callout>,
    pub replication: Option<Replication>,
}

impl ClusterConfig {
    pub fn mode(&self) -> Mode {
        if self.operator.is_some() { Mode::Operator } else { Mode::Config }
    }

    pub fn operator(&self) -> Result<&Operator, Failure> {
        self.operator.as_ref().ok_or_else(Failure::needs_operator)
    }

    pub fn is_strict(&self) -> bool {
        self.operator.as_ref().is_some_and(Operator::is_strict)
    }

    /// As the system user's JWT has it.
    pub fn system_account(&self) -> Option<AccountKey> {
        Some(self.system_user.as_ref().ok()?.jwt()?.account)
    }

    /// As the callout user's JWT has it.
    pub fn callout_account(&self) -> Option<AccountKey> {
        self.callout.as_ref()?.account()
    }

    /// The users that claimward connects as.
    pub fn own_users(&self) -> impl Iterator<Item = &OwnUser> {
        let others = self.callout.iter().map(|it| &it.user).chain(self.replication.iter().map(|it| &it.user));
        self.system_user.iter().chain(others)
    }
}

/// Where a cluster's accounts are.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// In JWTs that an operator signs
    #[default]
    Operator,
    /// In the servers' nats.conf
    Config,
}

#[derive(Debug, Clone)]
pub struct Callout {
    pub user: OwnUser,
    /// Signs the answers.
    pub issuer: AccountSeed,
    pub xkey: Option<CurveSeed>,
    /// In config mode, whether a login may lead there.
    pub allows_system_account: bool,
    pub allows_callout_account: bool,
}

impl Callout {
    /// `None` in config mode, where only the servers know it.
    pub fn account(&self) -> Option<AccountKey> {
        Some(self.user.jwt()?.account)
    }

    /// The `sub` of the servers' requests.
    pub fn subject(&self) -> AccountKey {
        self.account().unwrap_or(self.issuer.public())
    }
}

#[derive(Debug, Clone)]
pub struct Replication {
    /// The server beside this replica. The replica goes by the same name.
    pub server_name: String,
    pub user: OwnUser,
    /// On how many servers JetStream keeps the log.
    pub replicas: u8,
    pub max_bytes: u64,
}

impl Replication {
    /// `None` in config mode, where only the servers know it.
    pub fn account(&self) -> Option<AccountKey> {
        Some(self.user.jwt()?.account)
    }
}
