//! Reports the rows that have failed their checksum.

use super::{RowName, Store, StoreError, replica};
use crate::claims::AccountKey;

impl Store {
    /// Leaves out those that have been written again since.
    pub fn damaged(&self) -> Vec<RowName> {
        let mut rows = self.0.damage.rows.lock();
        rows.retain(|name| !matches!(self.0.readers.read(|db| replica::change_named(db, name)), Ok(Some(_))));
        rows.iter().cloned().collect()
    }

    pub fn is_damaged(&self, cluster: &str, key: AccountKey) -> bool {
        matches!(self.served_jwt(cluster, key), Err(StoreError::Damaged(_)))
    }

    pub async fn damage_found(&self) {
        self.0.damage.found.notified().await;
    }
}
