//! Records in SQLite, and sealed secrets.
//!
//! One thread writes. Reads use connections of their own, so they never wait for it.

mod accounts;
mod audit;
mod cache;
mod checksum;
mod damage;
mod error;
mod files;
mod handle;
mod open;
mod outbox;
mod progress;
mod readers;
mod records;
mod replica;
mod rotation;
mod salvage;
mod snapshot;
mod source_delta;
mod sql;
mod vault;
mod writer;
mod yielding;

#[cfg(test)]
mod tests;

pub use accounts::{AccountCounts, AccountFilter};
pub use audit::{AuditFilter, Tenant as AuditTenant};
pub use error::{RowName, StoreError};
pub use handle::Store;
pub use open::{OpenError, RESTORING, lock};
pub use replica::{Cursor, ReceivedEntry};
pub use rotation::{EncodedAccount, SignedAgain};
pub use salvage::Salvaged;
pub use snapshot::{ServedRow, Snapshot, SnapshotError};
pub use vault::Vault;
