//! Why a request did not succeed: a stable code for programs, and a sentence that says what to do.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Receipt;
use crate::claims::ClaimError;

#[derive(Debug, Clone, Serialize, Deserialize, thiserror::Error)]
#[error("{detail}")]
pub struct Failure {
    pub code: Code,
    pub detail: String,
    /// How far a write got.
    pub receipt: Option<Box<Receipt>>,
    /// The name of the server at fault, where a program needs it.
    pub server: Option<String>,
}

impl Failure {
    pub fn needs_operator() -> Self {
        let detail = "this needs an operator, and the cluster has mode = \"config\": its accounts are in nats.conf";
        Self::new(Code::NeedsOperator, detail)
    }

    pub fn new(code: Code, detail: impl Into<String>) -> Self {
        Self { code, detail: detail.into(), receipt: None, server: None }
    }

    pub fn on_server(self, name: &str) -> Self {
        Self { server: Some(name.to_owned()), ..self }
    }

    pub fn undelivered(detail: impl Into<String>) -> Self {
        Self::new(Code::Undelivered, detail)
    }

    pub fn with_receipt(self, receipt: Receipt) -> Self {
        Self { receipt: Some(Box::new(receipt)), ..self }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[expect(clippy::enum_variant_names, reason = "the names are those on the wire")]
pub enum Code {
    Malformed,
    Unauthenticated,
    Forbidden,
    NotFound,
    UnknownCluster,
    MethodNotAllowed,
    RequestTimeout,
    Stale,
    BoundElsewhere,
    NoSigningKey,
    NoMasterKey,
    ProtectedAccount,
    Suspended,
    RevokedInSource,
    #[serde(rename = "version_1")]
    Version1,
    InsufficientResources,
    WrongCode,
    SameCluster,
    CannotLockOut,
    ServerPresent,
    NoCallout,
    NeedsOperator,
    CredentialInUse,
    NameTaken,
    ReservedUser,
    RoleInUse,
    ShareConflict,
    Revoked,
    CannotReissue,
    NotReplicated,
    CannotReseed,
    Deleted,
    PreconditionFailed,
    TooLarge,
    BadSignature,
    UntrustedIssuer,
    WrongSubject,
    WrongType,
    Expired,
    NotYetValid,
    InvalidClaims,
    IdempotencyMismatch,
    Undelivered,
    ClusterUnavailable,
    ResolverNotWired,
    CalloutNotWired,
    SigningKeyUntrusted,
    RemovalBlocked,
    NoQuorum,
    StoreUnavailable,
    Overloaded,
}

impl Code {
    /// Whether the request was in order, and the same one may succeed later.
    pub fn is_temporary(self) -> bool {
        matches!(
            self,
            Self::Undelivered
                | Self::ClusterUnavailable
                | Self::ResolverNotWired
                | Self::CalloutNotWired
                | Self::SigningKeyUntrusted
                | Self::RemovalBlocked
                | Self::NoQuorum
                | Self::StoreUnavailable
                | Self::Overloaded
        )
    }

    pub fn name(self) -> String {
        super::audit::wire_name(self)
    }
}

impl From<ClaimError> for Failure {
    fn from(error: ClaimError) -> Self {
        let code = match error {
            ClaimError::Malformed(_) => Code::Malformed,
            ClaimError::WrongKind { .. } => Code::WrongType,
            ClaimError::BadSignature => Code::BadSignature,
            ClaimError::TooLarge(_) => Code::TooLarge,
            ClaimError::Invalid(_) => Code::InvalidClaims,
        };
        Self::new(code, error.to_string())
    }
}
