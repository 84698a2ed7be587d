//! Which other replicas there are, and how each is doing.
//!
//! Replicas tell the lease holder, which passes the list on. They tell everybody only while they hear no holder or
//! cannot follow the log, since that takes the square of their number in messages.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::{
    duplicates::{DuplicateName, Speakers},
    election::HEARTBEAT_EVERY,
};
use crate::model::{Hello, Version};

const MAX_PEERS: usize = 256;

#[derive(Debug, Clone)]
pub struct Peer {
    pub hello: Hello,
    /// False once it has left or gone quiet, and the holder is closing its connections.
    pub is_awaited: bool,
    /// When this process last heard it itself.
    pub spoke_at: Option<Instant>,
    /// From when its silence counts.
    heard_at: Instant,
    /// It has answered that it has the log up to here.
    applied: Version,
    speakers: Speakers,
}

/// A replica as the holder passes it on.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Relayed {
    hello: Hello,
    is_awaited: bool,
    is_heard: bool,
}

#[derive(Debug)]
pub struct PeerTable {
    /// For how long a replica may be quiet.
    pub timeout: Duration,
    pub current_peer_heard_at: Option<Instant>,
    /// Over the first connection, and over the latest.
    listening_since: Option<(Instant, Instant)>,
    name: String,
    instance: String,
    by_name: BTreeMap<String, Peer>,
    duplicate: DuplicateName,
}

#[derive(Debug, PartialEq)]
pub enum Heard {
    Known,
    Newcomer,
    /// Another process with our name. Until it has heard of us, it answers in our place.
    Duplicate,
    TooMany,
}

impl PeerTable {
    pub fn new(name: String, instance: String, timeout: Duration) -> Self {
        let (by_name, duplicate) = Default::default();
        Self { timeout, listening_since: None, current_peer_heard_at: None, name, instance, by_name, duplicate }
    }

    pub fn all(&self) -> impl Iterator<Item = &Peer> {
        self.by_name.values()
    }

    pub fn in_touch(&self, now: Instant) -> impl Iterator<Item = &Peer> {
        self.all().filter(move |peer| peer.is_awaited && !self.is_quiet(peer, now))
    }

    pub fn duplicate_name(&self, now: Instant) -> Option<&str> {
        self.duplicate.name(now)
    }

    /// Whether every replica that is connected has had the time to be heard.
    pub fn has_listened(&self, now: Instant) -> bool {
        self.listening_since.is_some_and(|(_, latest)| now > latest + 2 * HEARTBEAT_EVERY)
    }

    /// Whether this replica may hold the lease. One of an earlier release pushes without it. And a restored store has to
    /// be compared with the servers, which only the holder does.
    pub fn may_hold_lease(&self, is_restored: bool, now: Instant) -> bool {
        let comes_first = |other: &Hello| {
            let is_restored_too = other.report.is_restored && other.is_current();
            !other.report.uses_lease || (is_restored_too && (!is_restored || other.name < self.name))
        };
        self.listening_since.is_some_and(|(first, _)| now > first + 2 * HEARTBEAT_EVERY)
            && !self.in_touch(now).any(|peer| comes_first(&peer.hello))
    }

    pub fn has_applied(&self, name: &str, version: Version) -> bool {
        self.by_name.get(name).is_some_and(|peer| peer.is_awaited && peer.applied >= version)
    }

    pub fn note_applied(&mut self, name: &str, version: Version) {
        self.by_name.get_mut(name).into_iter().for_each(|peer| peer.applied = peer.applied.max(version));
    }

    /// Nobody was listening until now, so their silence meant nothing.
    pub fn start_listening(&mut self, now: Instant) {
        self.listening_since = Some((self.listening_since.map_or(now, |(first, _)| first), now));
        self.by_name.values_mut().for_each(|peer| peer.heard_at = now);
    }

    pub fn hear(&mut self, hello: Hello, now: Instant) -> Heard {
        if hello.name == self.name {
            let is_news = hello.instance != self.instance && !hello.is_leaving && self.duplicate.note(&hello.name, now);
            return if is_news { Heard::Duplicate } else { Heard::Known };
        }
        let earlier = self.by_name.get(&hello.name);
        if earlier.is_none() && self.by_name.len() >= MAX_PEERS {
            return Heard::TooMany;
        }
        let is_new =
            !hello.is_leaving && earlier.is_none_or(|it| !it.is_awaited || it.hello.instance != hello.instance);
        let mut peer = self.updated(hello, now);
        if peer.speakers.take_turns(&peer.hello.instance, peer.hello.is_leaving) {
            self.duplicate.note(&peer.hello.name, now);
        }
        self.by_name.insert(peer.hello.name.clone(), Peer { spoke_at: Some(now), ..peer });
        if is_new { Heard::Newcomer } else { Heard::Known }
    }

    pub fn relayed(&self, now: Instant) -> Vec<Relayed> {
        let relay = |peer: &Peer| Relayed {
            hello: peer.hello.clone(),
            is_awaited: peer.is_awaited,
            is_heard: !self.is_quiet(peer, now),
        };
        self.all().map(relay).collect()
    }

    /// Takes the holder's list, but for the replicas that this process has just heard itself.
    pub fn mirror(&mut self, relayed: &[Relayed], now: Instant) {
        let is_fresh =
            |peer: &Peer| !peer.hello.is_leaving && peer.spoke_at.is_some_and(|at| now < at + 2 * HEARTBEAT_EVERY);
        self.by_name.retain(|name, peer| is_fresh(peer) || relayed.iter().any(|other| other.hello.name == *name));
        for Relayed { hello, is_awaited, is_heard } in relayed {
            if hello.name != self.name && !self.by_name.get(&hello.name).is_some_and(is_fresh) {
                let heard_at = now.checked_sub(self.timeout).filter(|_| !is_heard).unwrap_or(now);
                let peer = self.updated(hello.clone(), heard_at);
                self.by_name.insert(hello.name.clone(), Peer { is_awaited: *is_awaited, ..peer });
            }
        }
    }

    /// The awaited replicas that have left or gone quiet, each with the time from when that is certain: silence counts
    /// only if this process has reached the log since.
    pub fn lapsed(&self, now: Instant) -> impl Iterator<Item = (&Hello, Option<Instant>)> {
        let lapsed = self.all().filter(move |peer| peer.is_awaited && self.is_quiet(peer, now));
        lapsed.map(|peer| (&peer.hello, (!peer.hello.is_leaving).then_some(peer.heard_at + self.timeout)))
    }

    pub fn stop_awaiting(&mut self, name: &str) {
        self.by_name.get_mut(name).into_iter().for_each(|peer| peer.is_awaited = false);
    }

    /// Forgets the replicas that are not awaited, unless their server is.
    pub fn forget_unless(&mut self, is_expected: impl Fn(&str) -> bool) {
        self.by_name.retain(|name, peer| peer.is_awaited || is_expected(name));
    }

    fn updated(&mut self, hello: Hello, heard_at: Instant) -> Peer {
        if hello.is_current() {
            self.current_peer_heard_at = self.current_peer_heard_at.max(Some(heard_at));
        }
        let earlier = self.by_name.remove(&hello.name);
        let same_run = earlier.as_ref().filter(|peer| peer.is_awaited && peer.hello.instance == hello.instance);
        let (applied, spoke_at) = same_run.map_or((0, None), |peer| (peer.applied, peer.spoke_at));
        let speakers = earlier.map(|peer| peer.speakers).unwrap_or_default();
        Peer { hello, is_awaited: true, spoke_at, heard_at, applied, speakers }
    }

    fn is_quiet(&self, peer: &Peer, now: Instant) -> bool {
        peer.hello.is_leaving || now >= peer.heard_at + self.timeout
    }
}
