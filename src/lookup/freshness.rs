//! Whether the store is known to have every denial that was confirmed. Until then no tenant's JWT is served as it is.
//!
//! A replica may have missed changes while it or its server was down, and a restored store lacks those since its backup.

use std::{collections::HashSet, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, timeout},
};

use crate::{claims::AccountKey, nats::LOOKUP_WINDOW};

/// Leaves the time to answer before the server gives up.
const LONGEST_WAIT: Duration = LOOKUP_WINDOW.saturating_sub(Duration::from_millis(500));

pub struct Freshness {
    state: watch::Sender<State>,
    /// Stored accounts whose JWT was withheld. A server may have a lock-out in its place.
    withheld: Mutex<HashSet<AccountKey>>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct State {
    /// A replica's proof that it is current has to be from after this.
    pub since: Instant,
    pub is_proven: bool,
    /// A nats-server has asked this process, and so runs.
    pub has_server: bool,
    /// The store is a backup, and has not been compared with the servers yet.
    pub is_restored: bool,
}

impl State {
    pub fn is_fresh(&self) -> bool {
        self.is_proven && !self.is_restored
    }
}

impl Freshness {
    pub fn new(is_replica: bool, is_restored: bool) -> Self {
        let state = State { since: Instant::now(), is_proven: !is_replica, has_server: !is_replica, is_restored };
        Self { state: watch::Sender::new(state), withheld: Mutex::default() }
    }

    pub fn state(&self) -> State {
        *self.state.borrow()
    }

    pub fn changes(&self) -> watch::Receiver<State> {
        self.state.subscribe()
    }

    /// For a replica. Changes were confirmed without its server while that was down, and will be until the others
    /// know that it is back.
    pub fn note_server(&self, is_starting: bool) {
        if is_starting || !self.state().has_server {
            self.state.send_modify(|state| {
                (state.is_proven, state.has_server) = (false, true);
                if is_starting {
                    state.since = Instant::now();
                }
            });
        }
    }

    /// For a replica whose server has a directory, and so is first seen when it already runs.
    pub fn doubt(&self) {
        self.state.send_modify(|state| (state.is_proven, state.since) = (false, Instant::now()));
    }

    /// It counts only if no server has started since the proof began at that state.
    pub fn note_proof(&self, began_at: State) {
        self.state.send_if_modified(|state| {
            let holds = (state.since, state.has_server) == (began_at.since, began_at.has_server);
            holds && !std::mem::replace(&mut state.is_proven, true)
        });
    }

    pub fn note_compared(&self) {
        self.state.send_if_modified(|state| std::mem::take(&mut state.is_restored));
    }

    /// Waits for a proof that `is_near`, or that has only just become necessary.
    pub async fn wait(&self, is_near: bool) {
        let limit = if is_near { LONGEST_WAIT } else { LONGEST_WAIT.saturating_sub(self.state().since.elapsed()) };
        // The lookup then goes by the state as it is.
        timeout(limit, self.changes().wait_for(State::is_fresh)).await.ok();
    }

    pub fn withhold(&self, key: AccountKey) {
        self.withheld.lock().insert(key);
        // The proof may have come meanwhile, and this has to be seen to all the same.
        self.state.send_modify(|_| ());
    }

    pub fn take_withheld(&self) -> HashSet<AccountKey> {
        std::mem::take(&mut self.withheld.lock())
    }
}
