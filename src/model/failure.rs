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
    /// The request cannot be read, or has an unknown field or parameter.
    Malformed,
    /// The token is missing, unknown or expired.
    Unauthenticated,
    /// The token lacks the scope or the cluster, or is a tenant's and may not do this.
    Forbidden,
    /// There is no such route or resource, or it is another tenant's.
    NotFound,
    /// The configuration has no such cluster.
    UnknownCluster,
    /// The route does not take this method.
    MethodNotAllowed,
    /// The body did not arrive in time.
    RequestTimeout,
    /// The stored account is newer. Sign the JWT again, or read the account and repeat the edit.
    Stale,
    /// The account belongs to another cluster.
    BoundElsewhere,
    /// This needs a signature, and claimward has no key for it. Set `operator_seed_file`.
    NoSigningKey,
    /// The master key is missing or wrong. Set `master_key_file`.
    NoMasterKey,
    /// The system, callout and replication accounts do not allow this.
    ProtectedAccount,
    /// The account is suspended, or the JWT was pulled while it was. Resume it first.
    Suspended,
    /// The revocation is in the account's own claims. Remove it there.
    RevokedInSource,
    /// A version 1 JWT cannot be signed again. Run `nsc upgrade-jwt`, and push it.
    #[serde(rename = "version_1")]
    Version1,
    /// The server lacks the JetStream storage for these limits.
    InsufficientResources,
    /// The code is not that of the pending move. Read it from the status.
    WrongCode,
    /// The old and the new URL lead to one cluster, so `lock-out` would shut everybody out.
    SameCluster,
    /// The old cluster cannot be locked out safely. The detail says why.
    CannotLockOut,
    /// The server still answers, so it cannot be forgotten.
    ServerPresent,
    /// The cluster has no auth callout, or it cannot serve this login. The detail says why.
    NoCallout,
    /// The cluster is in config mode, which does not have this.
    NeedsOperator,
    /// Another login has this nkey or certificate.
    CredentialInUse,
    /// The name is in use. Choose another.
    NameTaken,
    /// The name or key is that of one of claimward's own users.
    ReservedUser,
    /// The role has live users, logins or rules. `force` shuts them out.
    RoleInUse,
    /// A share clashes with an import, an export or a limit.
    ShareConflict,
    /// The user's key is revoked. Lift that, or use a new key.
    Revoked,
    /// What the user was given is not known for sure. Issue it with `public_key`.
    CannotReissue,
    /// This claimward has no `[replication]`.
    NotReplicated,
    /// A replica is silent, or none has all that the others have.
    CannotReseed,
    /// The account is deleted. An administrator can push it with `restore`.
    Deleted,
    /// `If-Match` or `If-None-Match` does not hold. Read the resource again.
    PreconditionFailed,
    /// A size or a count is past its limit.
    TooLarge,
    /// The JWT's signature does not verify.
    BadSignature,
    /// The JWT is signed by a key that is not trusted for it.
    UntrustedIssuer,
    /// The JWT is for another account than the route's.
    WrongSubject,
    /// The JWT is of another kind, such as a user's in place of an account's.
    WrongType,
    /// The JWT, or the replayed credential, has expired.
    Expired,
    /// The JWT is dated ahead. Check the signer's clock.
    NotYetValid,
    /// Servers would refuse or ignore a value, or a replayed user is no longer admitted.
    InvalidClaims,
    /// The `Idempotency-Key` was used for another request.
    IdempotencyMismatch,
    /// Not every server has confirmed. The receipt names them.
    Undelivered,
    /// claimward has no working connection to the servers.
    ClusterUnavailable,
    /// A server does not ask this claimward for accounts. Run `claimward doctor`.
    ResolverNotWired,
    /// A server does not send its logins to this claimward. Run `claimward doctor`.
    CalloutNotWired,
    /// A server does not trust the signing key. Restart it with the new operator JWT.
    SigningKeyUntrusted,
    /// The cluster has tenants, and is gone from the configuration. Put it back.
    RemovalBlocked,
    /// The replicas' stream cannot be written. Bring back a majority of the servers.
    NoQuorum,
    /// The disk is full or failing, or a record is damaged.
    StoreUnavailable,
    /// Too many requests are waiting, or another is changing the same thing.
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
