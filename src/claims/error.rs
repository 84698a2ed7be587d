//! Why claims are refused.

/// nats-server decodes no longer token.
pub const MAX_JWT_BYTES: usize = 1024 * 1024;

/// Why a JWT, key or seed cannot be used. No variant quotes a secret.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum ClaimError {
    #[error("{0}")]
    Malformed(String),
    #[error("expected {expected}, found {found}")]
    WrongKind { expected: &'static str, found: &'static str },
    #[error("the JWT's signature does not match its issuer; it was changed after signing")]
    BadSignature,
    #[error("the JWT has {0} bytes, and nats-server reads at most {MAX_JWT_BYTES}")]
    TooLarge(usize),
    #[error("{0}")]
    Invalid(String),
}

impl ClaimError {
    pub(super) fn invalid(at: &str, problem: impl std::fmt::Display) -> Self {
        Self::Invalid(format!("{at}: {problem}"))
    }
}
