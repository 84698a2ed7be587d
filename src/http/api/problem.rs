//! Failures as `application/problem+json`. This is the one place that gives a code its status.

use axum::{
    Json,
    http::{HeaderValue, StatusCode, header},
    response::{IntoResponse, Response},
};
use serde::Serialize;
use utoipa::ToSchema;

use crate::model::{Code, Failure, Receipt};

#[derive(Serialize, ToSchema)]
pub struct Problem {
    status: u16,
    title: &'static str,
    code: Code,
    /// What happened, and what to do.
    detail: String,
    #[serde(flatten)]
    #[schema(ignore)]
    receipt: Option<Box<Receipt>>,
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let (Self { code, detail, receipt, .. }, status) = (self.clone(), status(self.code));
        let problem = Problem {
            status: status.as_u16(),
            title: status.canonical_reason().unwrap_or_default(),
            code,
            detail,
            receipt,
        };
        let mut response =
            (status, [(header::CONTENT_TYPE, "application/problem+json")], Json(problem)).into_response();
        let extra = match status {
            StatusCode::SERVICE_UNAVAILABLE => Some((header::RETRY_AFTER, "2")),
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, "Bearer realm=\"claimward\"")),
            _ => None,
        };
        response.headers_mut().extend(extra.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response
    }
}

pub fn status(code: Code) -> StatusCode {
    use Code::*;
    match code {
        Malformed => StatusCode::BAD_REQUEST,
        Unauthenticated => StatusCode::UNAUTHORIZED,
        Forbidden => StatusCode::FORBIDDEN,
        NotFound | UnknownCluster => StatusCode::NOT_FOUND,
        MethodNotAllowed => StatusCode::METHOD_NOT_ALLOWED,
        RequestTimeout => StatusCode::REQUEST_TIMEOUT,
        Stale
        | BoundElsewhere
        | NoSigningKey
        | NoMasterKey
        | ProtectedAccount
        | Suspended
        | RevokedInSource
        | Version1
        | InsufficientResources
        | WrongCode
        | SameCluster
        | CannotLockOut
        | ServerPresent
        | NoCallout
        | NeedsOperator
        | NameTaken
        | ReservedUser
        | RoleInUse
        | ShareConflict
        | Revoked
        | CannotReissue
        | NotReplicated
        | CannotReseed
        | CredentialInUse => StatusCode::CONFLICT,
        Deleted => StatusCode::GONE,
        PreconditionFailed => StatusCode::PRECONDITION_FAILED,
        TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
        BadSignature | UntrustedIssuer | WrongSubject | WrongType | Expired | NotYetValid | InvalidClaims
        | IdempotencyMismatch => StatusCode::UNPROCESSABLE_ENTITY,
        Undelivered | ClusterUnavailable | ResolverNotWired | CalloutNotWired | SigningKeyUntrusted
        | RemovalBlocked | NoQuorum | StoreUnavailable | Overloaded => StatusCode::SERVICE_UNAVAILABLE,
    }
}

pub fn malformed(detail: impl Into<String>) -> Failure {
    Failure::new(Code::Malformed, detail)
}
