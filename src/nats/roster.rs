//! Which servers have to confirm a change. It is fed by roll calls, and does no I/O.
//!
//! A server's id changes at every start, so a newcomer takes the place of a member with its name that has gone
//! quiet. While both answer they are two servers, as unnamed ones on different hosts can report the same address.

use std::{collections::BTreeMap, time::Duration};

use tokio::time::Instant;

use super::{Facts, Presence};
use crate::{
    claims::{OperatorKey, UnixTime},
    model::{ClusterUrl, Mustered, RosterRecord, StoredServer, Version},
};

/// A server that restarts just after answering still counts as heard in that round.
const ROUNDS_TO_SETTLE: u8 = 2;

/// How many servers that have left are remembered. A forgotten one that returns is sent everything.
const MAX_DEPARTED: usize = 256;

#[derive(Debug, Clone)]
pub struct Roster {
    pub(super) members: Vec<Member>,
    pub(super) url: Option<ClusterUrl>,
    /// The replicas' muster, as it was last taken over.
    pub shared: BTreeMap<String, Mustered>,
    /// For how long a server must be quiet to be absent.
    pub patience: Duration,
}

#[derive(Debug, Clone)]
pub struct Member {
    /// Empty for a server that only its peers have told of.
    pub id: String,
    pub name: String,
    pub facts: Option<Facts>,
    pub wiring: Wiring,
    /// Whether `facts` and `wiring` were checked over the current connection.
    pub inspected: bool,
    pub behind: bool,
    pub holds_through: Version,
    /// Kept across our restarts, so that an account cannot outgrow it while the server is away.
    pub max_payload: Option<usize>,
    /// Earlier connections of ours to it. A push that is stuck in one could land at any time, until it is closed.
    pub abandoned: Vec<u64>,
    /// The replica whose resolver listener it was seen to ask.
    pub asks: Option<String>,
    /// It started while this replica could not answer for an account with JetStream.
    pub needs_restart: bool,
    pub(super) connection: Option<u64>,
    pub(super) heard_at: Instant,
    pub(super) heard_this_round: bool,
    pub(super) lame_duck: bool,
    pub(super) left: bool,
    pub(super) settling: u8,
    /// What its clock said, and when.
    pub(super) clock: Option<(UnixTime, Instant)>,
}

/// How a server was seen to ask for accounts.
#[derive(Debug, Clone, PartialEq)]
pub enum Wiring {
    Unknown,
    Url,
    /// A `full` or `cache` resolver, which keeps JWTs on disk.
    Directory,
    Broken(String),
}

impl Roster {
    pub fn restore(record: RosterRecord, patience: Duration, now: Instant) -> Self {
        let restore = |server: StoredServer| Member {
            left: server.left,
            behind: server.behind,
            holds_through: server.holds_through,
            max_payload: server.max_payload,
            abandoned: server.connections,
            settling: if server.newcomer { ROUNDS_TO_SETTLE } else { 0 },
            ..Member::new(server.id, server.name, now)
        };
        Self {
            members: record.servers.into_iter().map(restore).collect(),
            url: record.url,
            shared: record.shared,
            patience,
        }
    }

    pub fn record(&self) -> RosterRecord {
        let stored = |member: &Member| StoredServer {
            name: member.name.clone(),
            id: member.id.clone(),
            left: member.left,
            newcomer: member.settling > 0,
            behind: member.behind,
            holds_through: member.holds_through,
            max_payload: member.max_payload,
            connections: member.abandoned.iter().copied().chain(member.connection).collect(),
        };
        RosterRecord {
            url: self.url.clone(),
            servers: self.members.iter().map(stored).collect(),
            shared: self.shared.clone(),
        }
    }

    /// The servers that are present or absent.
    pub fn members(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|member| !member.left)
    }

    pub fn present(&self, now: Instant) -> impl Iterator<Item = &Member> {
        self.members().filter(move |member| !self.is_absent(member, now))
    }

    pub fn absent(&self, now: Instant) -> Vec<String> {
        self.names(|member| self.is_absent(member, now))
    }

    /// Sorted, so that every replica words an answer alike.
    pub fn names(&self, chosen: impl Fn(&Member) -> bool) -> Vec<String> {
        let mut names: Vec<_> = self.members().filter(|member| chosen(member)).map(|m| m.name.clone()).collect();
        names.sort();
        names
    }

    pub fn is_absent(&self, member: &Member, now: Instant) -> bool {
        now.saturating_duration_since(member.heard_at) >= self.patience
    }

    /// Includes servers that have left.
    pub fn knows(&self, id: &str) -> bool {
        self.members.iter().any(|member| member.id == id)
    }

    pub fn get_mut(&mut self, id: &str) -> Option<&mut Member> {
        self.members.iter_mut().find(|member| member.id == id)
    }

    /// The names of the servers that are known not to trust a key.
    pub fn distrusting(&self, key: OperatorKey) -> Vec<String> {
        self.names(|member| member.trusts(key) == Some(false))
    }

    /// What each server's clock says by now. A step of our own wall clock does not change this.
    pub fn clocks(&self, now: Instant) -> Vec<(String, UnixTime)> {
        let reading = |(time, at): (UnixTime, Instant)| time.saturating_add_unsigned((now - at).as_secs());
        self.members().filter_map(|member| Some((member.name.clone(), reading(member.clock?)))).collect()
    }

    /// A connection to `server` was made at `url`. After a move to another cluster the roster starts empty.
    pub fn connected(&mut self, url: &ClusterUrl, server: &str, outage: Duration, now: Instant) {
        if self.url.replace(url.clone()).as_ref() != Some(url) && !self.knows(server) {
            self.members.clear();
            self.shared.clear();
        }
        for member in &mut self.members {
            (member.inspected, member.heard_this_round) = (false, false);
            member.abandoned.extend(member.connection.take());
            // Nobody was listening, so their silence meant nothing.
            if outage >= self.patience && !member.behind {
                member.heard_at = now;
            }
        }
    }

    /// Notes which connection on which server is ours, once that server has answered.
    pub fn connected_through(&mut self, server: &str, client: u64) {
        self.get_mut(server).into_iter().for_each(|member| member.connection = Some(client));
    }

    /// Whether a present server may still have an earlier connection of ours.
    pub fn has_unfenced(&self, now: Instant) -> bool {
        self.present(now).any(|member| !member.abandoned.is_empty())
    }

    /// The servers that have been away, and of which it is known what they missed and how they keep accounts.
    pub fn awaiting_catch_up(&self, now: Instant) -> Vec<Member> {
        let is_settled = |new: &Member| {
            new.settling == 0 || self.members.iter().all(|other| other.name != new.name || other.id == new.id)
        };
        self.present(now)
            .filter(|member| member.behind && member.inspected && member.is_wired() && is_settled(member))
            .cloned()
            .collect()
    }

    pub fn heard(&mut self, presence: &Presence, now: Instant) {
        if !self.knows(&presence.id) {
            self.members.push(Member::new(presence.id.clone(), presence.name.clone(), now));
            self.succeed(|old| old.left);
        }
        let patience = self.patience;
        if let Some(member) = self.get_mut(&presence.id) {
            member.behind |= member.left || now.saturating_duration_since(member.heard_at) >= patience;
            (member.heard_at, member.heard_this_round, member.left) = (now, true, false);
            member.clock = presence.time.map(|time| (time, now));
        }
    }

    pub fn learned(&mut self, id: &str, facts: Facts) {
        let Some(member) = self.get_mut(id) else { return };
        if member.name == member.id {
            (member.name, member.settling) = (facts.address.clone(), ROUNDS_TO_SETTLE);
        }
        (member.max_payload, member.facts) = (Some(facts.max_payload), Some(facts));
        self.succeed(|old| old.left);
    }

    /// A lame duck serves its clients for a while yet, so it leaves only when it goes quiet.
    pub fn announced_lame_duck(&mut self, id: &str) {
        self.get_mut(id).into_iter().for_each(|member| member.lame_duck = true);
    }

    pub fn announced_shutdown(&mut self, id: &str) {
        // The flag covers an answer of its that is still on the way.
        self.get_mut(id).into_iter().for_each(|member| (member.lame_duck, member.left) = (true, true));
    }

    /// Ends a roll call that began when every change up to `delivered` had been delivered. `peers` are the servers
    /// that those who answered have routes to.
    pub fn end_round(&mut self, peers: &[String], delivered: Version, now: Instant) {
        self.succeed(|old| !old.heard_this_round);
        for peer in peers {
            if !self.members.iter().any(|member| member.name == *peer || member.id == *peer) {
                // A server without a name goes by its id.
                let id = if peer.len() == 56 && peer.starts_with('N') { peer.clone() } else { String::new() };
                self.members.push(Member::new(id, peer.clone(), now));
            }
        }
        for member in &mut self.members {
            member.left |= member.lame_duck && !member.heard_this_round;
            member.behind |= member.left || now.saturating_duration_since(member.heard_at) >= self.patience;
            if member.heard_this_round && !member.behind {
                member.holds_through = delivered;
            }
            (member.heard_this_round, member.settling) = (false, member.settling.saturating_sub(1));
        }
        let mut excess = self.members.iter().filter(|member| member.left).count().saturating_sub(MAX_DEPARTED);
        self.members.retain(|member| {
            let dropped = member.left && excess > 0;
            excess -= usize::from(dropped);
            !dropped
        });
    }

    /// Takes the absent servers that `chosen` picks, given how long each has been absent, off the roster.
    pub fn forget(&mut self, now: Instant, chosen: impl Fn(&Member, Duration) -> bool) -> Vec<String> {
        let mut forgotten = Vec::new();
        for member in self.members.iter_mut().filter(|member| !member.left) {
            let absent_for = now.saturating_duration_since(member.heard_at).checked_sub(self.patience);
            if absent_for.is_some_and(|absent_for| chosen(member, absent_for)) {
                (member.left, member.behind) = (true, true);
                forgotten.push(member.name.clone());
            }
        }
        forgotten
    }

    /// Lets each newcomer take the place of one earlier member with its name that `is_gone`.
    fn succeed(&mut self, is_gone: impl Fn(&Member) -> bool) {
        let mut index = 0;
        while let Some(new) = self.members.get(index) {
            match self.members[..index].iter().position(|old| new.settling > 0 && old.name == new.name && is_gone(old))
            {
                Some(position) => {
                    let old = self.members.remove(position);
                    let new = &mut self.members[index - 1];
                    (new.holds_through, new.behind, new.settling) = (old.holds_through, true, 0);
                    new.max_payload = new.max_payload.or(old.max_payload);
                }
                None => index += 1,
            }
        }
    }
}

impl Member {
    pub(super) fn new(id: String, name: String, now: Instant) -> Self {
        Self {
            id,
            name,
            facts: None,
            wiring: Wiring::Unknown,
            inspected: false,
            behind: true,
            holds_through: 0,
            max_payload: None,
            abandoned: Vec::new(),
            asks: None,
            needs_restart: false,
            connection: None,
            heard_at: now,
            clock: None,
            heard_this_round: false,
            lame_duck: false,
            left: false,
            settling: ROUNDS_TO_SETTLE,
        }
    }

    /// `None` while that is not known.
    pub fn trusts(&self, key: OperatorKey) -> Option<bool> {
        self.facts.as_ref().map(|facts| facts.trusted.contains(&key))
    }

    /// The name of the replica that it gets accounts from.
    pub fn replica(&self) -> &str {
        self.asks.as_deref().unwrap_or(&self.name)
    }

    pub fn is_wired(&self) -> bool {
        matches!(self.wiring, Wiring::Url | Wiring::Directory)
    }
}
