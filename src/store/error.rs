//! How a read or a write fails.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{
    claims::{AccountKey, text::quote},
    model::{Code, Failure},
};

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum StoreError {
    #[error("the record was changed at the same time; try again")]
    Conflict,
    #[error("too many writes are waiting for the disk; try again")]
    Busy,
    #[error("the store failed: {0}; check the data folder's disk")]
    Failed(String),
    #[error(
        "{0} is damaged, and is not used; a replica that runs repairs it by itself, and `claimward restore` mends any store"
    )]
    Damaged(RowName),
}

impl StoreError {
    pub(super) fn failed(cause: impl ToString) -> Self {
        Self::Failed(cause.to_string())
    }
}

impl From<rusqlite::Error> for StoreError {
    fn from(error: rusqlite::Error) -> Self {
        Self::failed(error)
    }
}

impl From<serde_json::Error> for StoreError {
    fn from(error: serde_json::Error) -> Self {
        Self::Failed(format!("a record is damaged ({error})"))
    }
}

impl From<crate::claims::ClaimError> for StoreError {
    fn from(error: crate::claims::ClaimError) -> Self {
        Self::Failed(format!("a key is damaged ({error})"))
    }
}

impl From<StoreError> for Failure {
    fn from(error: StoreError) -> Self {
        let code = match error {
            StoreError::Failed(_) | StoreError::Damaged(_) => Code::StoreUnavailable,
            StoreError::Conflict | StoreError::Busy => Code::Overloaded,
        };
        Self::new(code, error.to_string())
    }
}

/// Names a row, by text that may itself be damaged.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum RowName {
    Account { key: String, cluster: String },
    Record { kind: String, id: String },
}

impl fmt::Display for RowName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Account { key, .. } => match key.parse::<AccountKey>() {
                Ok(key) => write!(f, "account {key}"),
                Err(_) => write!(f, "account {}", quote(key)),
            },
            Self::Record { kind, id } => write!(f, "the {} record {}", quote(kind), quote(id)),
        }
    }
}
