//! What became of a write, server by server.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Account, State};
use crate::claims::AccountRef;

/// Which servers have to confirm.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Need {
    /// Any server may hold an older JWT, an absent one too.
    Everyone,
    /// The store has served no other JWT, but a directory may have one from before. The present servers have to
    /// confirm, and there has to be one.
    WhoIsThere,
    /// The same, for an account of which no server can hold another JWT. An acknowledgement is then enough.
    Acknowledgement,
}

impl Need {
    pub fn of(account: &Account) -> Self {
        match account.state() {
            _ if account.generation > 1 => Self::Everyone,
            State::Pending => Self::Acknowledgement,
            _ => Self::WhoIsThere,
        }
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct Receipt {
    /// Null if the request failed before it had an account.
    #[schema(value_type = Option<String>)]
    pub account: Option<AccountRef>,
    pub cluster: Option<String>,
    /// The generation of the served JWT. Null if nothing was stored.
    pub generation: Option<i64>,
    /// The change is durable, and lookups serve it.
    pub stored: bool,
    /// Every server enforces it.
    pub delivered: bool,
    pub servers: Vec<ServerOutcome>,
    /// Names of the servers that have been quiet for a whole deadline.
    pub absent: Vec<String>,
    pub warnings: Vec<String>,
}

impl Receipt {
    pub fn stored(account: &Account) -> Self {
        Self {
            account: Some(account.key.into()),
            cluster: Some(account.cluster.clone()),
            generation: Some(account.generation),
            stored: true,
            ..Self::default()
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct ServerOutcome {
    pub id: String,
    pub name: String,
    pub outcome: Outcome,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Confirmed,
    Refused,
    WrongAccount,
    Malformed,
    Silent,
    /// It does not ask claimward for accounts, so its reply proves nothing.
    NotWired,
    /// It does not trust the key that signed the JWT.
    Untrusted,
}

impl Outcome {
    pub fn name(self) -> String {
        super::audit::wire_name(self)
    }
}
