//! The environment, which describes one cluster named `default`.

use std::{convert::Infallible, ffi::OsString, path::PathBuf};

use super::{
    ConfigError,
    file::{Api, Cluster, Listen, Parsed, Settings, Token},
    inputs::{Input, Inputs},
};
use crate::{claims::text, model::Scope};

type Lookup<'a> = &'a dyn Fn(&str) -> Option<OsString>;

pub fn read(lookup: Lookup, inputs: &mut Inputs) -> Parsed {
    let settings = settings(&Variables(lookup), inputs);
    let tokens = settings.as_ref().ok().map(|settings| settings.api.tokens.clone());
    (settings, tokens)
}

fn settings(variables: &Variables, inputs: &mut Inputs) -> Result<Settings, ConfigError> {
    let required = |name| {
        let problem = format!("is not set; give a configuration file with --config, or else set it or {name}_FILE");
        variables.input(name)?.ok_or_else(|| ConfigError::new(name, problem))
    };
    let operator_jwt_file = Some(required("NATS_OPERATOR_JWT")?);
    let token_file = Some(required("CLAIMWARD_API_TOKEN")?);
    let url = match variables.input("NATS_SYSTEM_URL")? {
        Some(url) => inputs.parse("", &url, |url| Ok::<_, Infallible>(url.to_owned()))?,
        None => format!("nats://{}:4222", variables.text("NATS_HOST")?.as_deref().unwrap_or("127.0.0.1")),
    };
    let cluster = Cluster {
        url,
        operator_jwt_file,
        operator_seed_file: variables.input("NATS_OPERATOR_SEED")?,
        previous_operator_seed_file: variables.input("NATS_PREVIOUS_OPERATOR_SEED")?,
        system_creds_file: variables.input("NATS_SYSTEM_USER_JWT")?,
        system_seed: variables.input("NATS_SYSTEM_USER_SEED")?,
        system_account: variables.input("NATS_SYSTEM_ACCOUNT_PUBLIC_KEY")?,
        preload: preload(variables)?,
        ..Cluster::default()
    };
    let token = Token { name: "admin".into(), token_file, sha256: None, scopes: vec![Scope::Admin], clusters: None };
    let (tls_cert_file, tls_key_file) =
        (variables.input("CLAIMWARD_API_TLS_CERT")?, variables.input("CLAIMWARD_API_TLS_KEY")?);
    if tls_cert_file.is_some() != tls_key_file.is_some() {
        return Err(ConfigError::new("CLAIMWARD_API_TLS_CERT and CLAIMWARD_API_TLS_KEY", "set both, or neither"));
    }
    Ok(Settings {
        data_dir: variables.text("CLAIMWARD_DATA_DIR")?.map(PathBuf::from),
        master_key_file: variables.input("CLAIMWARD_MASTER_KEY")?,
        listen: Listen {
            resolver: variables.text("CLAIMWARD_LISTEN_RESOLVER")?,
            api: variables.text("CLAIMWARD_LISTEN_API")?,
            ops: variables.text("CLAIMWARD_LISTEN_OPS")?,
            resolver_public: variables.flag("CLAIMWARD_LISTEN_RESOLVER_PUBLIC")?,
            ..Listen::default()
        },
        api: Api {
            tls_cert_file,
            tls_key_file,
            encrypted_by_proxy: variables.flag("CLAIMWARD_API_ENCRYPTED_BY_PROXY")?,
            tokens: vec![token],
            ..Api::default()
        },
        clusters: [("default".into(), cluster)].into(),
        ..Settings::default()
    })
}

/// Files, or the JWTs themselves, separated by commas.
fn preload(variables: &Variables) -> Result<Vec<Input>, ConfigError> {
    const NAME: &str = "CLAIMWARD_PRELOAD";
    let value = match variables.input(NAME)? {
        Some(Input::Variable { value, .. }) => value,
        file => return Ok(file.into_iter().collect()),
    };
    let pieces = text::pieces(&value);
    let entries =
        pieces.iter().flat_map(|piece| piece.split([',', '\n'])).map(str::trim).filter(|entry| !entry.is_empty());
    let input = |entry: &str| match entry.starts_with("eyJ") {
        true => Input::Variable { name: NAME, value: entry.to_owned().into() },
        false => Input::VariableFile { name: NAME.into(), path: entry.into() },
    };
    Ok(entries.map(input).collect())
}

struct Variables<'a>(Lookup<'a>);

impl Variables<'_> {
    /// An empty variable counts as unset, as templates often leave one.
    fn text(&self, name: &str) -> Result<Option<String>, ConfigError> {
        let Some(value) = self.0(name) else { return Ok(None) };
        let value = text::decode(value.as_encoded_bytes()).map_err(|error| ConfigError::new(name, error))?;
        Ok(Some(value.trim().to_owned()).filter(|value| !value.is_empty()))
    }

    fn flag(&self, name: &str) -> Result<bool, ConfigError> {
        match self.text(name)?.as_deref() {
            None | Some("false") => Ok(false),
            Some("true") => Ok(true),
            Some(_) => Err(ConfigError::new(name, "must be true or false")),
        }
    }

    fn input(&self, name: &'static str) -> Result<Option<Input>, ConfigError> {
        let file_name = format!("{name}_FILE");
        match (self.text(name)?, self.text(&file_name)?) {
            (Some(_), Some(_)) => {
                Err(ConfigError::new(name, format!("is set, and so is {file_name}; keep one of them")))
            }
            (Some(value), None) => Ok(Some(Input::Variable { name, value: value.into() })),
            (None, path) => Ok(path.map(|path| Input::VariableFile { name: file_name, path: path.into() })),
        }
    }
}
