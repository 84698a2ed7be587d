//! The TOML file's shape. The environment is read into the same one.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use serde::Deserialize;

use super::{
    ConfigError, Mode,
    inputs::{Input, Inputs},
    own_user::UserKeys,
};
use crate::{claims::text, model::Scope};

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    pub data_dir: Option<PathBuf>,
    pub master_key_file: Option<Input>,
    pub default_cluster: Option<String>,
    pub audit_retention: Option<String>,
    pub issuer_files: Option<Vec<PathBuf>>,
    pub issuer_tokens: Option<BTreeMap<PathBuf, Vec<String>>>,
    #[serde(default)]
    pub listen: Listen,
    #[serde(default)]
    pub api: Api,
    #[serde(default)]
    pub clusters: BTreeMap<String, Cluster>,
    pub replication: Option<Replication>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Replication {
    pub server_name: Option<String>,
    pub creds_file: Option<Input>,
    pub user: Option<String>,
    pub password_file: Option<Input>,
    pub nkey_seed_file: Option<Input>,
    pub replicas: Option<u8>,
    pub max_bytes: Option<u64>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Listen {
    pub resolver: Option<String>,
    pub api: Option<String>,
    pub ops: Option<String>,
    #[serde(default)]
    pub resolver_public: bool,
    pub max_connections: Option<u16>,
    pub header_timeout: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Api {
    pub tls_cert_file: Option<Input>,
    pub tls_key_file: Option<Input>,
    #[serde(default)]
    pub encrypted_by_proxy: bool,
    #[serde(default)]
    pub anonymous_pull: bool,
    #[serde(default)]
    pub tokens: Vec<Token>,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Token {
    pub name: String,
    pub token_file: Option<Input>,
    pub sha256: Option<String>,
    pub scopes: Vec<Scope>,
    pub clusters: Option<Vec<String>>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Cluster {
    #[serde(default)]
    pub mode: Mode,
    pub url: String,
    pub user: Option<String>,
    pub password_file: Option<Input>,
    pub nkey_seed_file: Option<Input>,
    pub operator_jwt_file: Option<Input>,
    pub operator_seed_file: Option<Input>,
    pub previous_operator_seed_file: Option<Input>,
    pub system_creds_file: Option<Input>,
    #[serde(default)]
    pub preload: Vec<Input>,
    pub tls_ca_file: Option<Input>,
    pub tls_cert_file: Option<Input>,
    pub tls_key_file: Option<Input>,
    pub tls_server_name: Option<String>,
    pub deadline: Option<String>,
    pub forget_after: Option<String>,
    pub audit_interval: Option<String>,
    pub callout: Option<Callout>,
    /// The environment gives the credentials in two halves.
    #[serde(skip)]
    pub system_seed: Option<Input>,
    #[serde(skip)]
    pub system_account: Option<Input>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Callout {
    pub creds_file: Option<Input>,
    pub user: Option<String>,
    pub password_file: Option<Input>,
    pub nkey_seed_file: Option<Input>,
    pub issuer_seed_file: Input,
    pub xkey_seed_file: Option<Input>,
    #[serde(default)]
    pub allow_system_account: bool,
    #[serde(default)]
    pub allow_callout_account: bool,
}

impl Settings {
    pub fn secrets(&self) -> impl Iterator<Item = &Input> {
        let tokens = self.api.tokens.iter().map(|token| &token.token_file);
        let own = [&self.master_key_file, &self.api.tls_key_file].into_iter().chain(tokens).flatten();
        let replication =
            self.replication.iter().flat_map(|it| [&it.creds_file, &it.password_file, &it.nkey_seed_file]).flatten();
        own.chain(replication).chain(self.clusters.values().flat_map(Cluster::secrets))
    }
}

impl Replication {
    pub fn user_keys(&self) -> UserKeys<'_> {
        UserKeys { user: &self.user, password_file: &self.password_file, nkey_seed_file: &self.nkey_seed_file }
    }
}

impl Callout {
    pub fn user_keys(&self) -> UserKeys<'_> {
        UserKeys { user: &self.user, password_file: &self.password_file, nkey_seed_file: &self.nkey_seed_file }
    }
}

impl Cluster {
    pub fn user_keys(&self) -> UserKeys<'_> {
        UserKeys { user: &self.user, password_file: &self.password_file, nkey_seed_file: &self.nkey_seed_file }
    }

    fn secrets(&self) -> impl Iterator<Item = &Input> {
        // A user JWT that comes without its seed is no secret.
        let system_seed = if self.system_seed.is_some() { &self.system_seed } else { &self.system_creds_file };
        let own = [
            &self.operator_seed_file,
            &self.previous_operator_seed_file,
            system_seed,
            &self.tls_key_file,
            &self.password_file,
            &self.nkey_seed_file,
        ];
        let callout = self.callout.iter().flat_map(|callout| {
            let optional =
                [&callout.creds_file, &callout.password_file, &callout.nkey_seed_file, &callout.xkey_seed_file];
            optional.into_iter().flatten().chain([&callout.issuer_seed_file])
        });
        own.into_iter().flatten().chain(callout)
    }
}

/// The settings, and separately their API tokens: a token that was removed must stop working even if a mistake
/// elsewhere in the file fails the reload.
pub type Parsed = (Result<Settings, ConfigError>, Option<Vec<Token>>);

pub fn read(path: &Path, inputs: &mut Inputs) -> Parsed {
    let text = match inputs.read(path) {
        // TOML has no bare CR, which is how some editors end a line.
        Ok(text) => text::Secret::new(text.replace("\r\n", "\n").replace('\r', "\n")),
        Err(problem) => return (Err(ConfigError::new(path.display(), problem)), None),
    };
    inputs.folder = path.parent().unwrap_or(Path::new("")).to_owned();

    // toml's own message shows the line, and a secret may have been pasted there.
    let settings = toml::from_str(&text).map_err(|error| {
        let before = text.bytes().take(error.span().map_or(0, |span| span.start));
        let line = before.filter(|&byte| byte == b'\n').count() + 1;
        ConfigError::new(format!("{}, line {line}", path.display()), text::scrub(error.message()))
    });
    (settings, listed_tokens(&text))
}

/// `None` if the file has no list of tokens to go by, as when it is half written.
fn listed_tokens(text: &str) -> Option<Vec<Token>> {
    let table: toml::Table = text.parse().ok()?;
    let Some(tokens) = table.get("api").and_then(|api| api.get("tokens")) else {
        return table.contains_key("clusters").then(Vec::new);
    };
    Some(tokens.as_array()?.iter().filter_map(|token| token.clone().try_into().ok()).collect())
}
