//! Why a client is turned away, and what to do about it.

use serde::{Deserialize, Serialize};
use time::OffsetDateTime;
use utoipa::ToSchema;

use super::Failure;
use crate::claims::{AccountRef, ClaimError, UserRefusal};

/// Neither `detail` nor `identity` holds what a client has merely typed, since that may be a secret in the wrong field.
#[derive(Debug, Clone, PartialEq)]
pub struct Denial {
    pub reason: Reason,
    pub detail: String,
    pub identity: Option<String>,
    pub account: Option<AccountRef>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    UnknownLogin,
    WrongSecret,
    BadSignature,
    InvalidToken,
    Expired,
    NotYetValid,
    UnknownSigner,
    Revoked,
    Banned,
    NoRule,
    UnsafeClaim,
    NoRole,
    NotAllowed,
    UnknownAccount,
    Suspended,
    AccountExpired,
    TooManyConnections,
    #[serde(rename = "no_jetstream")]
    NoJetStream,
    NoCredential,
    Throttled,
    Overloaded,
    InvalidRequest,
    Late,
    KeysUnavailable,
    CalloutUnsafe,
    /// A server has refused the client, and claimward finds no cause.
    RefusedByServer,
    Internal,
}

impl Denial {
    /// Adds who it was, unless that is known already.
    pub fn of(self, identity: &str, account: Option<AccountRef>) -> Self {
        Self { identity: self.identity.or_else(|| Some(identity.into())), account: self.account.or(account), ..self }
    }
}

impl Reason {
    pub fn because(self, detail: impl ToString) -> Denial {
        Denial { reason: self, detail: detail.to_string(), identity: None, account: None }
    }

    /// Whether the fault is on our side, and the client's credential may be good.
    pub fn is_error(self) -> bool {
        matches!(self, Self::Overloaded | Self::Late | Self::KeysUnavailable | Self::CalloutUnsafe | Self::Internal)
    }

    pub fn name(self) -> String {
        super::audit::wire_name(self)
    }

    /// The callout's metric has one label for all faults of a token, and one for all that an account denies.
    pub fn callout_label(self) -> String {
        match self {
            Self::Expired | Self::NotYetValid | Self::UnknownSigner => Self::InvalidToken.name(),
            Self::Revoked | Self::UnknownAccount | Self::Suspended => "account_locked".into(),
            reason => reason.name(),
        }
    }

    pub fn remedy(self) -> &'static str {
        match self {
            Self::UnknownLogin => "check the name or the credential against `claimward logins list`, and the cluster",
            Self::WrongSecret => "give the client the right password, or set a new one with `claimward logins set`",
            Self::BadSignature => "give the client its credentials again; they are damaged or do not belong together",
            Self::InvalidToken => "check that the client sends the whole token, and that an issuer has its iss and aud",
            Self::Expired => "give the client a new token, or new credentials with `claimward users reissue`",
            Self::NotYetValid => "wait, or correct the clock of whoever signed it",
            Self::UnknownSigner => "issue it again with a key that is in force; its own may have been rotated away",
            Self::Revoked => "issue a new user, or lift the revocation if it was a mistake",
            Self::Banned => "if the ban is a mistake, lift it with `claimward bans delete`",
            Self::NoRule => "add a rule that matches the token with `claimward issuers set`",
            Self::UnsafeClaim => "correct the claim at the provider, or the rule that uses it",
            Self::NoRole => "create the role with `claimward roles set`, or name another",
            Self::NotAllowed => "connect in a way that is allowed, or change what the user or its role is given",
            Self::UnknownAccount => "create or push the account, or correct what leads to it",
            Self::Suspended => "resume the account with `claimward accounts resume`",
            Self::AccountExpired => "give the account a later expiry",
            Self::TooManyConnections => "close a connection or raise the limit; `claimward connections` lists them",
            Self::NoJetStream => "give the account JetStream storage, in which servers keep MQTT sessions",
            Self::NoCredential => "send a password, a token, an nkey or a certificate beside the sentinel",
            Self::Throttled => "wait a few seconds, and look for a client that guesses passwords from this address",
            Self::Overloaded | Self::Late => "try again; if it lasts, run `claimward doctor`",
            Self::InvalidRequest | Self::CalloutUnsafe => "run `claimward doctor`, which checks the callout's set-up",
            Self::KeysUnavailable => "check that claimward can reach the provider's keys",
            Self::RefusedByServer => "check the client's seed or sentinel; the server's debug log has the cause",
            Self::Internal => "try again, and read claimward's log",
        }
    }
}

impl From<Failure> for Denial {
    fn from(failure: Failure) -> Self {
        Reason::Internal.because(failure)
    }
}

/// For a user JWT that cannot be read.
impl From<ClaimError> for Denial {
    fn from(error: ClaimError) -> Self {
        if matches!(error, ClaimError::BadSignature) { Reason::BadSignature } else { Reason::InvalidToken }
            .because(error)
    }
}

impl From<UserRefusal> for Denial {
    fn from(refusal: UserRefusal) -> Self {
        let reason = match refusal {
            UserRefusal::UnknownSigner => Reason::UnknownSigner,
            UserRefusal::Revoked => Reason::Revoked,
            UserRefusal::Expired => Reason::Expired,
            UserRefusal::NotYetValid => Reason::NotYetValid,
            UserRefusal::ClosedLimits => Reason::TooManyConnections,
            UserRefusal::SentToCallout => Reason::NoCredential,
            UserRefusal::InvalidSubject | UserRefusal::OwnLimitsInScope => Reason::InvalidToken,
            UserRefusal::UnfitForTemplate => Reason::UnsafeClaim,
            UserRefusal::NoSubscriptions | UserRefusal::Bearer | UserRefusal::ConnectionType | UserRefusal::Address => {
                Reason::NotAllowed
            }
        };
        reason.because(refusal)
    }
}

/// A login that was refused.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RefusedLogin {
    pub time: OffsetDateTime,
    pub cluster: String,
    /// The server's id, and the connection's there. A request that cannot be read has neither.
    pub connection: Option<(String, u64)>,
    pub server_name: Option<String>,
    pub address: Option<String>,
    pub identity: Option<String>,
    pub account: Option<AccountRef>,
    pub reason: Reason,
    pub detail: String,
    pub refused_by: RefusedBy,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum RefusedBy {
    Callout,
    Server,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct DenialFilter {
    pub account: Option<AccountRef>,
    pub identity: Option<String>,
    pub limit: usize,
}

impl DenialFilter {
    pub fn takes(&self, refused: &RefusedLogin) -> bool {
        self.account.is_none_or(|account| refused.account == Some(account))
            && (self.identity.is_none() || self.identity == refused.identity)
    }
}
