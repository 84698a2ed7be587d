//! The records, their edits, and the decisions on them. No I/O and no clock.
//!
//! Records are stored as their serde form, so a change to one is a change of the store's format.

mod access;
mod account;
mod adoption;
mod api_token;
mod audit;
mod ban;
mod cluster;
mod denial;
mod edit;
mod enforcement;
mod entry;
mod failure;
mod generations;
mod history;
mod issuer;
mod lease;
mod login;
mod named_role;
mod own_keys;
mod precondition;
mod push;
mod receipt;
mod record;
mod refusals;
mod replica;
mod requested;
mod restored;
mod rule;
mod search;
mod served;
mod share;
mod tenant;
mod time;
mod url;
mod user;
mod watermarks;
mod withdrawal;

#[cfg(test)]
mod tests;

pub use self::time::{LATEST_DATE, parse_duration, parse_grace, parse_rfc3339, parse_time, rfc3339};
pub use self::url::ClusterUrl;
pub use access::{Caller, Scope, TokenDigest};
pub use account::{Account, Lifecycle, Purge, Sealed, Source, State};
pub use adoption::ObservedJwt;
pub use api_token::{ApiToken, TokenUse};
pub use audit::{Action, AuditEntry};
pub use ban::{Ban, BanTarget};
pub use cluster::{ClusterRecord, Moved, Phase, Rotation, Routing};
pub use denial::{Denial, DenialFilter, Reason, RefusedBy, RefusedLogin};
pub use edit::{ClaimsEdit, Edited};
pub use enforcement::{Enforcement, OpenConnection, over_the_limits};
pub use entry::{Change, Entry, NotedAudit, RawRecord, subject_token};
pub use failure::{Code, Failure};
pub use generations::Editable;
pub use history::{Following, Header, HistoryVersion, LastEntry, LogPosition};
pub use issuer::{Issuer, IssuerAddress, MAX_SUBJECT_BYTES, Provider, is_loopback, key_url};
pub use lease::{ConnectionId, Lease, LegacyMembers, LegacyRoster, Process, StoredServer};
pub use login::{
    AuthPolicy, AuthRecord, CalloutPolicy, Credential, CredentialIndex, Location, Login, Method, check_auth_name,
};
pub use named_role::NamedRole;
pub use own_keys::{MAX_ROLES, check_role_name};
pub use precondition::{Precondition, etag_of, sha256_hex};
pub use push::{Push, PushOptions, check_validity};
pub use receipt::{Need, Outcome, Receipt, ServerOutcome};
pub use record::{PROVISIONAL, Record, Version, Versioned};
pub use refusals::Refusals;
pub use replica::{Answer, Ask, Hello, Order, Question, Report, Request, SlotRequest};
pub use requested::{read_access, read_privileges};
pub use restored::RestoreOutcome;
pub use rule::{ExternalIdTemplate, Rule, RuleAccount, claim_text};
pub use search::{Search, Selector, issuer_identity, split_issuer_identity};
pub use served::{Signing, SizeLimit};
pub use share::Share;
pub use tenant::{
    Claiming, Creation, ExternalId, Idempotency, MasterKeyRecord, NameClaim, Progress, check_account_name,
};
pub use user::{IssuedUser, LastRestore};
