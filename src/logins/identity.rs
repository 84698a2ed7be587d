//! What a client presents, who a checked credential says that it is, and what that entitles it to.

use std::{num::NonZeroU32, sync::Arc};

use serde_json::Value;

use super::token_login::TokenLogin;
use crate::{
    claims::{AccountRef, AuthRequest, ConnectionType, Presented, UnixTime, UserAccess, UserKey, looks_like_token},
    model::Method,
};

/// A login, or a question about one.
pub struct Attempt<'a> {
    pub presented: &'a Presented,
    /// As PEM.
    pub certificate: Option<&'a str>,
    pub client: ClientFacts,
    /// The address against which a wrong password counts.
    pub sender: &'a str,
    pub server_time: UnixTime,
}

/// What a rule's `when` knows as `client`.
#[derive(Clone)]
pub struct ClientFacts {
    /// Only `explain` may lack it.
    pub address: Option<String>,
    pub connection_type: Option<ConnectionType>,
}

impl<'a> Attempt<'a> {
    pub fn of(request: &'a AuthRequest) -> Self {
        Self {
            presented: &request.presented,
            certificate: request.certificate.as_deref(),
            client: ClientFacts { address: Some(request.address.clone()), connection_type: request.connection_type },
            sender: &request.address,
            server_time: request.issued_at,
        }
    }
}

/// How a client seems to log in, before anything is checked.
pub fn method_of(request: &AuthRequest) -> Method {
    match &request.presented {
        Presented::Password { password, .. } if !looks_like_token(password) => Method::Password,
        Presented::Password { password: token, .. } | Presented::Token(token) => Method::of_token(token),
        Presented::Nkey { .. } => Method::Nkey,
        Presented::Nothing if request.certificate.is_some() => Method::Certificate,
        Presented::Nothing => Method::None,
    }
}

pub(super) struct Identity {
    /// What its connections are called: the login's name, or `issuer/NAME/SUBJECT`.
    pub name: String,
    pub source: Source,
    /// Of the login or the issuer.
    pub revision: i64,
    pub account: AccountRef,
    pub access: UserAccess,
    pub lifetime: Lifetime,
    pub max_connections: Option<NonZeroU32>,
    /// Of the certificate that the server has verified, whether or not that is the credential.
    pub certificate_sha256: Option<String>,
}

pub(super) enum Source {
    Login { nkey: Option<UserKey> },
    Issuer { subject: String, claims: Value, rule: usize, login: Arc<TokenLogin> },
}

/// How long a connection may last.
#[derive(Clone, Copy, Default)]
pub(super) struct Lifetime {
    pub seconds: Option<i64>,
    pub until: Option<UnixTime>,
}

impl Lifetime {
    /// Servers count it in nanoseconds, which overflow after 292 years.
    const LONGEST: i64 = 100 * 365 * 24 * 3600;

    /// Servers close a connection up to a second after its JWT's `exp`.
    pub fn ending_by(self, time: UnixTime) -> Self {
        Self { until: self.until.into_iter().chain([time.saturating_sub(1)]).min(), ..self }
    }

    pub fn end(self, start: UnixTime) -> Option<UnixTime> {
        let end = self.seconds.map(|seconds| start.saturating_add(seconds)).into_iter().chain(self.until).min();
        end.map(|end| end.min(start.saturating_add(Self::LONGEST)))
    }
}
