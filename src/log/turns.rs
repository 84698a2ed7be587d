//! A lock for each account, which exists only while somebody wants it.

use std::{collections::HashMap, sync::Arc};

use tokio::sync::{Mutex, OwnedMutexGuard};

use crate::claims::AccountKey;

#[derive(Default)]
pub struct Turns(parking_lot::Mutex<HashMap<AccountKey, Queue>>);

#[derive(Default)]
struct Queue {
    lock: Arc<Mutex<()>>,
    interested: usize,
}

pub struct Turn<'a> {
    turns: &'a Turns,
    key: AccountKey,
    held: Option<OwnedMutexGuard<()>>,
}

impl Turns {
    pub async fn take(&self, key: AccountKey) -> Turn<'_> {
        let (mut turn, lock) = self.join(key);
        turn.held = Some(lock.lock_owned().await);
        turn
    }

    /// Shows an interest in the account without waiting for it.
    pub fn mark(&self, key: AccountKey) -> Turn<'_> {
        self.join(key).0
    }

    pub fn is_wanted(&self, key: AccountKey) -> bool {
        self.0.lock().contains_key(&key)
    }

    fn join(&self, key: AccountKey) -> (Turn<'_>, Arc<Mutex<()>>) {
        let mut queues = self.0.lock();
        let queue = queues.entry(key).or_default();
        queue.interested += 1;
        (Turn { turns: self, key, held: None }, queue.lock.clone())
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let mut queues = self.turns.0.lock();
        if let Some(queue) = queues.get_mut(&self.key) {
            queue.interested -= 1;
            if queue.interested == 0 {
                queues.remove(&self.key);
            }
        }
    }
}
