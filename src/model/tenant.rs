//! The records beside an account that claimward created or issued users in.

use data_encoding::HEXLOWER;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{Account, Record, Sealed, Standing, TokenDigest};
use crate::claims::{AccountKey, UnixTime, UserKey};

/// One attempt to create an account. What must be unique is claimed for it before the account is stored.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Creation {
    pub account: AccountKey,
    pub cluster: String,
    /// It cannot finish from this time on.
    pub until: UnixTime,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Progress {
    Running,
    Finished,
    /// It finished, and the account was deleted later.
    Deleted,
    /// It will never finish, so what it claimed is free.
    Failed,
}

impl Creation {
    pub fn progress(&self, account: Option<&Account>, now: UnixTime) -> Progress {
        match account.map(|account| account.overlay.standing) {
            None | Some(Standing::Pending { .. }) if now < self.until => Progress::Running,
            None | Some(Standing::Pending { .. } | Standing::Deleted { abandoned: true, .. }) => Progress::Failed,
            Some(Standing::Deleted { .. }) => Progress::Deleted,
            Some(Standing::Active | Standing::Suspended) => Progress::Finished,
        }
    }
}

/// An `Idempotency-Key`, and the answer that it replays.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Idempotency {
    pub creation: Creation,
    /// A digest of the request.
    pub request: String,
    pub answer: Option<Sealed>,
}

impl Idempotency {
    const LIFETIME: UnixTime = 24 * 3600;

    /// Each token has keys of its own, so none can replay another's answer.
    pub fn id(token: TokenDigest, key: &str) -> String {
        HEXLOWER.encode(&Sha256::new().chain_update(token.0).chain_update(key).finalize())
    }

    pub fn seal_context(id: &str) -> String {
        format!("idempotency {id}")
    }
}

impl Record for Idempotency {
    const KIND: &str = "idempotency";

    fn owner(&self) -> Option<AccountKey> {
        Some(self.creation.account)
    }

    fn expires_at(&self) -> Option<UnixTime> {
        Some(self.creation.until.saturating_add(Self::LIFETIME))
    }
}

/// The caller's own name for a tenant. Its id is that name.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ExternalId {
    pub creation: Creation,
}

impl Record for ExternalId {
    const KIND: &str = "external_id";
}

/// A user that was issued here. Neither its seed nor its JWT is kept.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct IssuedUser {
    pub account: AccountKey,
    pub key: UserKey,
    pub issuer: AccountKey,
    pub name: String,
    pub issued_at: UnixTime,
    pub expires_at: Option<UnixTime>,
}

impl IssuedUser {
    pub fn id(account: AccountKey, user: UserKey) -> String {
        format!("{account}.{user}")
    }
}

impl Record for IssuedUser {
    const KIND: &str = "user";

    fn owner(&self) -> Option<AccountKey> {
        Some(self.account)
    }
}

/// Which master key the store's secrets are sealed with.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct MasterKeyRecord {
    pub fingerprint: String,
}

impl MasterKeyRecord {
    pub const ID: &str = "current";
}

impl Record for MasterKeyRecord {
    const KIND: &str = "master_key";
}
