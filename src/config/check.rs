//! Reads what the settings name, and checks that the parts belong together.

use std::{
    collections::BTreeMap,
    net::{SocketAddr, ToSocketAddrs},
    sync::Arc,
    time::Duration,
};

use data_encoding::HEXLOWER_PERMISSIVE;

use super::{
    ClusterConfig, Config, ConfigError, IssuerFiles, Listen, MasterKey, cluster, file, inputs::Inputs, replication, tls,
};
use crate::{
    claims::text,
    model::{AuditEntry, Caller, TokenDigest, parse_duration},
};

const MIN_TOKEN_LENGTH: usize = 16;

const API_WITHOUT_TLS: &str = "it is beyond loopback without TLS, so tokens and credentials would cross the network \
    in the clear; set api.tls_cert_file and api.tls_key_file (CLAIMWARD_API_TLS_CERT and CLAIMWARD_API_TLS_KEY), or, \
    if a mesh or a proxy encrypts the traffic, api.encrypted_by_proxy = true (CLAIMWARD_API_ENCRYPTED_BY_PROXY=true)";

pub fn config(settings: file::Settings, inputs: &mut Inputs) -> Result<Config, ConfigError> {
    let secret_files = settings.secrets().filter_map(|input| Some(inputs.folder.join(input.path()?))).collect();
    let issuer_files = IssuerFiles::read(&settings, &|name| std::env::var(name).ok())?;
    let (mut clusters, replicated) = (BTreeMap::new(), settings.replication.as_ref());
    if replicated.is_some() && settings.clusters.len() > 1 {
        return Err(ConfigError::new(
            "replication",
            "replicas serve one cluster; give the others a claimward of their own",
        ));
    }
    for (name, settings) in &settings.clusters {
        let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-' || byte == b'_');
        if !is_plain || !(1..=64).contains(&name.len()) {
            return Err(ConfigError::new(
                format!("clusters.{}", text::quote(name)),
                "a name has 1 to 64 letters, digits, - or _",
            ));
        }
        let mut cluster = cluster::check(&format!("clusters.{name}"), settings, inputs)?;
        cluster.replication = replicated.map(|settings| replication::check(settings, &cluster, inputs)).transpose()?;
        clusters.insert(name.clone(), Arc::new(cluster));
    }
    let default_cluster = match (settings.default_cluster, clusters.len()) {
        (_, 0) => return Err(ConfigError::new("clusters", "there is none; add a table such as [clusters.main]")),
        (Some(name), _) if !clusters.contains_key(&name) => return Err(no_such_cluster("default_cluster", &name)),
        (None, 1) => clusters.keys().next().cloned(),
        (name, _) => name,
    };
    let (listen, tls) = (listen(&settings.listen)?, tls::server(&settings.api, inputs)?);
    if !listen.api.ip().to_canonical().is_loopback() && tls.is_none() && !settings.api.encrypted_by_proxy {
        return Err(ConfigError::new("listen.api", API_WITHOUT_TLS));
    }
    Ok(Config {
        data_dir: inputs.folder.join(settings.data_dir.unwrap_or_else(|| "data".into())),
        master_key: settings.master_key_file.map(|input| inputs.parse("master_key_file", &input, MasterKey::read)),
        secret_files,
        default_cluster,
        audit_retention: duration_or_never("audit_retention", settings.audit_retention.as_deref().unwrap_or("365d"))?,
        listen,
        tls,
        issuer_files,
        anonymous_pull: settings.api.anonymous_pull,
        tokens: tokens(&settings.api.tokens, &clusters, inputs)?,
        clusters,
    })
}

fn tokens(
    settings: &[file::Token],
    clusters: &BTreeMap<String, Arc<ClusterConfig>>,
    inputs: &mut Inputs,
) -> Result<Vec<Caller>, ConfigError> {
    let mut tokens = Vec::<Caller>::new();
    for settings in settings {
        let new = token(settings, inputs)?;
        let at = format!("api.tokens, {}", new.name);
        if let Some(twin) = tokens.iter().find(|other| other.name == new.name || other.digest == new.digest) {
            return Err(ConfigError::new(
                at,
                format!("has the same name or secret as the earlier token {}", twin.name),
            ));
        }
        if let Some(name) = new.clusters.iter().flatten().find(|name| !clusters.contains_key(*name)) {
            return Err(no_such_cluster(&at, name));
        }
        tokens.push(new);
    }
    if tokens.is_empty() {
        return Err(ConfigError::new(
            "api.tokens",
            "there is none, and the API is never open; add an [[api.tokens]] table",
        ));
    }
    Ok(tokens)
}

pub fn token(settings: &file::Token, inputs: &mut Inputs) -> Result<Caller, ConfigError> {
    let file::Token { name, scopes, clusters, .. } = settings.clone();
    if !(1..=64).contains(&name.len()) || name.contains(char::is_control) || name == AuditEntry::OWN_ACTOR {
        let problem = "a token's name has 1 to 64 bytes and no control characters, and is not \"claimward\"";
        return Err(ConfigError::new("api.tokens", problem));
    }
    let at = format!("api.tokens, {name}");
    if scopes.is_empty() || clusters.as_ref().is_some_and(Vec::is_empty) {
        return Err(ConfigError::new(at, "an empty list of scopes or clusters allows nothing"));
    }
    let digest = match (&settings.token_file, &settings.sha256) {
        (Some(input), None) => inputs.parse(&format!("{at}, token_file"), input, |text| {
            let token = text::piece(text, |_| true);
            match token.len() >= MIN_TOKEN_LENGTH && token.bytes().all(|byte| byte.is_ascii_graphic()) {
                true => Ok(TokenDigest::of(token.as_bytes())),
                false => Err(format!("a token is at least {MIN_TOKEN_LENGTH} ASCII characters, without spaces")),
            }
        })?,
        (None, Some(hex)) => {
            let digest = HEXLOWER_PERMISSIVE.decode(hex.trim().as_bytes()).ok().and_then(|bytes| bytes.try_into().ok());
            TokenDigest(digest.ok_or_else(|| ConfigError::new(at, "sha256 must be 64 hex digits"))?)
        }
        _ => return Err(ConfigError::new(at, "needs either token_file or sha256")),
    };
    Ok(Caller { name, digest, scopes, clusters, accounts: None })
}

fn listen(settings: &file::Listen) -> Result<Listen, ConfigError> {
    let address = |key, text: &Option<String>, port| match text {
        None => Ok(SocketAddr::from(([127, 0, 0, 1], port))),
        Some(text) => {
            let found =
                text.trim().to_socket_addrs().ok().and_then(|addresses| addresses.min_by_key(SocketAddr::is_ipv6));
            found.ok_or_else(|| {
                ConfigError::new(key, format!("{} is not an address such as 127.0.0.1:{port}", text::quote(text)))
            })
        }
    };
    let resolver = address("listen.resolver", &settings.resolver, 4290)?;
    if !resolver.ip().is_loopback() && !settings.resolver_public {
        let problem =
            "lookups have no authentication, so this must be a loopback address unless resolver_public = true";
        return Err(ConfigError::new("listen.resolver", problem));
    }
    Ok(Listen {
        resolver,
        api: address("listen.api", &settings.api, 4291)?,
        ops: address("listen.ops", &settings.ops, 4292)?,
        max_connections: match settings.max_connections.unwrap_or(1024) {
            0 => return Err(ConfigError::new("listen.max_connections", "must be at least 1")),
            count => count.into(),
        },
        header_timeout: parse_duration(settings.header_timeout.as_deref().unwrap_or("10s"))
            .map_err(|problem| ConfigError::new("listen.header_timeout", problem))?,
    })
}

pub(super) fn duration(key: &str, text: &str) -> Result<Duration, ConfigError> {
    match parse_duration(text).map_err(|problem| ConfigError::new(key, problem))? {
        duration if duration < Duration::from_secs(1) => Err(ConfigError::new(key, "must be at least 1s")),
        duration => Ok(duration),
    }
}

pub(super) fn duration_or_never(key: &str, text: &str) -> Result<Option<Duration>, ConfigError> {
    (text != "never").then(|| duration(key, text)).transpose()
}

fn no_such_cluster(key: &str, name: &str) -> ConfigError {
    ConfigError::new(key, format!("there is no cluster {}", text::quote(name)))
}
