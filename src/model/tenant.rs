//! The records beside an account that claimward created.

use data_encoding::HEXLOWER;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{Account, Code, Failure, Lifecycle, Record, Sealed, TokenDigest};
use crate::claims::{AccountKey, AccountRef, UnixTime, text::quote};

/// For the name of a new or renamed account. nsc stores an account as `accounts/NAME/NAME.jwt`, and trims the name.
pub fn check_account_name(name: &str) -> Result<(), Failure> {
    if !name.contains(['/', '\\']) && !matches!(name.trim(), "." | "..") {
        return Ok(());
    }
    let detail = format!("name: {} has / or \\, or is . or .., and nsc would use it as a path", quote(name));
    Err(Failure::new(Code::InvalidClaims, detail))
}

/// One attempt to create or name an account. What must be unique is claimed for it before the account is stored.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Creation {
    pub account: AccountKey,
    pub cluster: String,
    /// It cannot finish from this time on.
    pub until: UnixTime,
    /// A repeated request has returned the account, so it is kept even if the first request failed.
    #[serde(default)]
    pub reported: bool,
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
        match account.map(|account| account.overlay.lifecycle) {
            None | Some(Lifecycle::Pending { .. }) if now < self.until => Progress::Running,
            None | Some(Lifecycle::Pending { .. } | Lifecycle::Deleted { abandoned: true, .. }) => Progress::Failed,
            Some(Lifecycle::Deleted { .. }) => Progress::Deleted,
            Some(Lifecycle::Active | Lifecycle::Suspended) => Progress::Finished,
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

    fn owner(&self) -> Option<AccountRef> {
        Some(self.creation.account.into())
    }

    fn expires_at(&self) -> Option<UnixTime> {
        Some(self.creation.until.saturating_add(Self::LIFETIME))
    }
}

/// The caller's own name for a tenant. Its id is that name. Of the accounts that have had it, this one has it now.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ExternalId {
    pub creation: Creation,
}

impl Record for ExternalId {
    const KIND: &str = "external_id";
}

/// Held by the one write that may give an account a name. Afterwards the account's own record has the name.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct NameClaim {
    pub creation: Creation,
}

impl Record for NameClaim {
    const KIND: &str = "name";

    fn expires_at(&self) -> Option<UnixTime> {
        Some(self.creation.until)
    }
}

/// A record by which one write claims what must be unique.
pub trait Claiming: Record + Send + 'static {
    fn creation(&mut self) -> &mut Creation;
}

impl Claiming for Idempotency {
    fn creation(&mut self) -> &mut Creation {
        &mut self.creation
    }
}

impl Claiming for ExternalId {
    fn creation(&mut self) -> &mut Creation {
        &mut self.creation
    }
}

impl Claiming for NameClaim {
    fn creation(&mut self) -> &mut Creation {
        &mut self.creation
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
