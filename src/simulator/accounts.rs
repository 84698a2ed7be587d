//! How one nats-server keeps accounts, each as the generation of its JWT.
//!
//! `tests/it/server_model.rs` includes this file and compares it with real servers, so it uses nothing of the crate.

use std::collections::BTreeMap;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Resolver {
    Url,
    Full,
    Cache,
}

#[derive(Debug, Clone)]
pub struct Accounts {
    pub resolver: Resolver,
    loaded: BTreeMap<usize, i64>,
    files: BTreeMap<usize, i64>,
}

impl Accounts {
    pub fn new(resolver: Resolver) -> Self {
        Self { resolver, loaded: BTreeMap::new(), files: BTreeMap::new() }
    }

    /// Every push is acknowledged, and an older JWT replaces a newer one. Says whether a cache has skipped it.
    pub fn push(&mut self, account: usize, generation: i64) -> bool {
        let is_loaded = self.loaded.get_mut(&account).map(|loaded| *loaded = generation).is_some();
        if self.resolver == Resolver::Full || (self.resolver == Resolver::Cache && is_loaded) {
            self.files.insert(account, generation);
        }
        self.resolver == Resolver::Cache && !is_loaded
    }

    /// A client connects. Says whether the server has the account now, and so makes no lookup.
    pub fn load(&mut self, account: usize) -> bool {
        self.enforced(account).map(|generation| self.loaded.insert(account, generation)).is_some()
    }

    /// The answer to a lookup is applied whatever has been pushed since it was asked for. Only a file stays if it is newer.
    pub fn looked_up(&mut self, account: usize, generation: i64) {
        self.loaded.insert(account, generation);
        if self.resolver != Resolver::Url {
            self.files.entry(account).and_modify(|file| *file = generation.max(*file)).or_insert(generation);
        }
    }

    pub fn restart(&mut self) {
        self.loaded.clear();
    }

    /// What ACCOUNTZ shows.
    pub fn loaded(&self, account: usize) -> Option<i64> {
        self.loaded.get(&account).copied()
    }

    /// What a client that connects now would be held to, unless that takes a lookup.
    pub fn enforced(&self, account: usize) -> Option<i64> {
        self.loaded(account).or(self.files.get(&account).copied())
    }
}
