//! How a connection or a request fails.

use crate::model::{Code, Failure};

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum NatsError {
    #[error("{0} refused the credentials; check that it trusts the operator and can load their account")]
    LoginRefused(String),
    #[error("{0} refused claimward's user; check its credential, and that nats.conf has it among the auth_users")]
    UserRefused(String),
    #[error("cannot connect to {0}: {1}; check the URL, and that nats-server runs")]
    Unreachable(String, String),
    #[error("the connection to NATS was lost")]
    Closed,
    #[error("the request could not be sent: {0}")]
    NotSent(String),
    #[error("no server listens for the request")]
    NoResponders,
    #[error("no reply came in time")]
    Timeout,
    #[error("the server answered: {0}")]
    NoSuchClient(String),
    /// The server has not loaded the account.
    #[error("the server answered: {0}")]
    NoSuchAccount(String),
    #[error("the server answered: {0}")]
    BadReply(String),
}

impl NatsError {
    pub fn is_refusal(&self) -> bool {
        matches!(self, Self::LoginRefused(_) | Self::UserRefused(_))
    }
}

impl From<NatsError> for Failure {
    fn from(error: NatsError) -> Self {
        Self::new(Code::Undelivered, error.to_string())
    }
}
