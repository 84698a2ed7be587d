//! A lock for each account, which exists only while somebody wants it.

use std::{collections::HashMap, sync::Arc};

use tokio::sync::{Mutex, OwnedMutexGuard};

use crate::claims::AccountKey;

#[derive(Default)]
pub struct KeyedMutex(parking_lot::Mutex<HashMap<AccountKey, Queue>>);

#[derive(Default)]
struct Queue {
    lock: Arc<Mutex<()>>,
    interested: usize,
}

pub struct KeyedGuard<'a> {
    owner: &'a KeyedMutex,
    key: AccountKey,
    held: Option<OwnedMutexGuard<()>>,
}

impl KeyedMutex {
    pub async fn lock(&self, key: AccountKey) -> KeyedGuard<'_> {
        let (mut guard, lock) = self.join(key);
        guard.held = Some(lock.lock_owned().await);
        guard
    }

    /// Shows an interest in the account without waiting for it.
    pub fn mark(&self, key: AccountKey) -> KeyedGuard<'_> {
        self.join(key).0
    }

    pub fn is_in_use(&self, key: AccountKey) -> bool {
        self.0.lock().contains_key(&key)
    }

    fn join(&self, key: AccountKey) -> (KeyedGuard<'_>, Arc<Mutex<()>>) {
        let mut queues = self.0.lock();
        let queue = queues.entry(key).or_default();
        queue.interested += 1;
        (KeyedGuard { owner: self, key, held: None }, queue.lock.clone())
    }
}

impl Drop for KeyedGuard<'_> {
    fn drop(&mut self) {
        let mut queues = self.owner.0.lock();
        if let Some(queue) = queues.get_mut(&self.key) {
            queue.interested -= 1;
            if queue.interested == 0 {
                queues.remove(&self.key);
            }
        }
    }
}
