//! How claimward itself logs in to servers.

use std::fmt;

use super::{
    ConfigError, Mode,
    inputs::{Input, Inputs},
};
use crate::claims::{Credentials, User, UserSeed, text::Secret};

pub(super) const NEEDS_OPERATOR: &str = "is for a cluster with an operator, and this one has mode = \"config\"";

/// With an operator it has a JWT. Without one it is a user in nats.conf.
#[derive(Clone)]
pub enum OwnUser {
    Jwt(Credentials),
    Password { name: String, password: Secret },
    Nkey(UserSeed),
}

impl OwnUser {
    pub fn jwt(&self) -> Option<&User> {
        if let Self::Jwt(credentials) = self { Some(&credentials.user) } else { None }
    }

    /// As `auth_users` and the servers' lists have it.
    pub fn name(&self) -> String {
        match self {
            Self::Jwt(credentials) => credentials.user.key.to_string(),
            Self::Password { name, .. } => name.clone(),
            Self::Nkey(seed) => seed.public().to_string(),
        }
    }
}

impl PartialEq for OwnUser {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Jwt(one), Self::Jwt(other)) => one.user.jwt.token() == other.user.jwt.token(),
            (Self::Password { name, password }, Self::Password { name: other, password: theirs }) => {
                name == other && password == theirs
            }
            (Self::Nkey(one), Self::Nkey(other)) => one.public() == other.public(),
            _ => false,
        }
    }
}

impl fmt::Debug for OwnUser {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "OwnUser({})", self.name())
    }
}

/// The keys of a table that name a user of nats.conf.
pub(super) struct UserKeys<'a> {
    pub user: &'a Option<String>,
    pub password_file: &'a Option<Input>,
    pub nkey_seed_file: &'a Option<Input>,
}

impl UserKeys<'_> {
    pub fn read(&self, at: &str, inputs: &mut Inputs) -> Result<OwnUser, ConfigError> {
        match (self.user, self.password_file, self.nkey_seed_file) {
            (Some(name), Some(input), None) if !name.is_empty() && !name.contains(char::is_control) => {
                let password = inputs.parse(&format!("{at}.password_file"), input, password)?;
                Ok(OwnUser::Password { name: name.clone(), password })
            }
            (None, None, Some(input)) => {
                inputs.parse(&format!("{at}.nkey_seed_file"), input, UserSeed::read).map(OwnUser::Nkey)
            }
            _ => Err(ConfigError::new(at, "needs either user and password_file, or nkey_seed_file")),
        }
    }

    /// For a table in which a cluster with an operator has `creds_file`.
    pub fn or_creds(
        &self,
        creds: &Option<Input>,
        mode: Mode,
        at: &str,
        inputs: &mut Inputs,
    ) -> Result<OwnUser, ConfigError> {
        let key = format!("{at}.creds_file");
        match (mode, creds) {
            (Mode::Config, None) => self.read(at, inputs),
            (Mode::Config, Some(_)) => Err(ConfigError::new(key, NEEDS_OPERATOR)),
            (Mode::Operator, creds) => {
                self.refuse(at)?;
                let creds = creds.as_ref().ok_or_else(|| ConfigError::new(&key, "is missing"))?;
                inputs.parse(&key, creds, |text| Credentials::read(text, text)).map(OwnUser::Jwt)
            }
        }
    }

    /// For a cluster with an operator.
    pub fn refuse(&self, at: &str) -> Result<(), ConfigError> {
        if self.user.is_none() && self.password_file.is_none() && self.nkey_seed_file.is_none() {
            return Ok(());
        }
        let problem = "user, password_file and nkey_seed_file are for a cluster with mode = \"config\"";
        Err(ConfigError::new(at, problem))
    }
}

fn password(text: &str) -> Result<Secret, &'static str> {
    match text.trim_matches(['\r', '\n']) {
        "" => Err("is empty"),
        line if line.contains(['\r', '\n']) => Err("has more than one line"),
        line => Ok(line.to_owned().into()),
    }
}
