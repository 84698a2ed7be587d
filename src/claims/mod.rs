//! NATS JWTs and keys: decode, verify, validate, edit, sign. No I/O and no clock.

mod access;
mod account;
mod account_ref;
mod admission;
mod callout;
mod cycles;
mod dates;
mod denials;
mod difference;
mod error;
mod grants;
mod ignored;
mod imports;
mod jwt;
mod keys;
mod mappings;
mod operator;
mod placeholders;
mod privileges;
mod rollback;
mod rules;
mod scoped_keys;
mod shape;
mod share;
mod subject;
pub mod text;
mod user;
mod user_access;
mod values;
mod wildcard_gaps;
mod xkey;

#[cfg(test)]
mod tests;

pub use access::ShownUser;
pub use account::{AccountClaims, Reservation, Revocations, Target};
pub use account_ref::AccountRef;
pub use admission::{Client, Dialect, EffectiveUser, UserRefusal, check_client_subject};
pub use callout::{AuthRequest, Presented, RequestFault, TOKEN_PREFIX, looks_like_token};
pub use dates::{FAR_FUTURE, FOREVER, UnixTime};
pub use difference::{changed_paths, merge_difference};
pub use error::{ClaimError, MAX_JWT_BYTES};
pub use ignored::Release;
pub use json_patch::merge as merge_patch;
pub use jwt::{Jwt, Kind, is_nats_jwt};
pub use keys::{AccountKey, AccountSeed, OperatorKey, OperatorSeed, UserKey, UserSeed};
pub use operator::{Operator, trusted_keys};
pub use placeholders::{Member, is_plain_token};
pub use privileges::{ConnectionType, Inbox, Privileges};
pub use shape::{claims_schema, permissions_schema};
pub use share::{ShareHalf, ShareHalves, ShareTerms};
pub use user::{Credentials, NewUser, Permissions, User};
pub use user_access::UserAccess;
pub use xkey::{CurveKey, CurveSeed, SharedKey};
