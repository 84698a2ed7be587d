//! NATS JWTs and keys: decode, verify, validate, edit, sign. No I/O and no clock.

mod account;
mod callout;
mod jwt;
mod keys;
mod operator;
mod rules;
mod shape;
mod subject;
pub mod text;
mod user;
mod xkey;

#[cfg(test)]
mod tests;

pub use account::{AccountClaims, Reservation, Revocations, Target, merge_patch};
pub use callout::{AuthRequest, Presented};
pub use jwt::{Jwt, Kind, MAX_JWT_BYTES};
pub use keys::{AccountKey, AccountSeed, OperatorKey, OperatorSeed, UserKey, UserSeed};
pub use operator::{Operator, trusted_keys};
pub use user::{Credentials, NewUser, Permissions, User};
pub use xkey::{CurveKey, CurveSeed, Envelope};

/// Seconds since 1970, as JWTs count them.
pub type UnixTime = i64;

/// A revocation until this time covers every JWT, whatever its `iat`.
pub const FOREVER: UnixTime = i64::MAX;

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
    fn invalid(at: &str, problem: impl std::fmt::Display) -> Self {
        Self::Invalid(format!("{at}: {problem}"))
    }
}
