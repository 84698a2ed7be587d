//! Time in JWTs.

/// Seconds since 1970, as JWTs count them.
pub type UnixTime = i64;

/// A revocation until this time covers every JWT, whatever its `iat`.
pub const FOREVER: UnixTime = i64::MAX;

/// The end of 30 December 9999, the latest time that a server can print in every zone. With a later revocation it
/// cannot show the account's JWT.
pub const FAR_FUTURE: UnixTime = 253_402_214_399;
