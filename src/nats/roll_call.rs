//! The answers to one roll call.

use std::collections::{BTreeMap, BTreeSet};

use super::PingReply;

#[derive(Debug, Default)]
pub struct RollCall(BTreeMap<String, PingReply>);

impl RollCall {
    pub fn add(&mut self, answer: PingReply) {
        self.0.insert(answer.id.clone(), answer);
    }

    pub fn answers(&self) -> impl Iterator<Item = &PingReply> {
        self.0.values()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The names of the servers that the chosen ones have routes to.
    pub fn peers_of(&self, chosen: impl Fn(&PingReply) -> bool) -> Vec<String> {
        let peers: BTreeSet<&String> = self.answers().filter(|one| chosen(one)).flat_map(|one| &one.peers).collect();
        peers.into_iter().cloned().collect()
    }

    /// Those that have a route and have not answered.
    pub fn silent_peers(&self) -> Vec<String> {
        let mut peers = self.peers_of(|_| true);
        peers.retain(|peer| self.answers().all(|answer| answer.name != *peer));
        peers
    }

    /// The most servers that any has heard of.
    pub fn known_servers(&self) -> usize {
        self.answers().map(|answer| answer.known_servers).max().unwrap_or(0)
    }

    /// Whether those who answered know of nobody who has not.
    pub fn is_complete(&self) -> bool {
        self.known_servers() <= self.0.len() && self.silent_peers().is_empty()
    }
}
