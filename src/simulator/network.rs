//! Simulated time, and the messages that are on their way.

use std::{collections::BTreeMap, time::Duration};

use fastrand::Rng;
use tokio::time::Instant;

use crate::{
    model::{Lease, Need, Version},
    protocol::{Event, Heartbeat, Holding},
};

pub const PODS: usize = 3;
pub const ACCOUNTS: usize = 3;

/// A system connection: the replica, its server, and the client's id there.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Connection {
    pub replica: usize,
    pub server: usize,
    pub client: u64,
}

#[derive(Debug, Clone)]
pub enum Request {
    RollCall { round: u64 },
    Facts,
    Close(u64),
    Probe,
    Push { inbox: u64, account: usize, generation: i64 },
    ReadBack { inbox: u64, account: usize, generation: i64 },
}

#[derive(Debug, Clone)]
pub enum Reply {
    Answer { round: u64, event: Event },
    Event(Event),
    Ack { inbox: u64, server: String, cache_skipped: bool },
    Holding { inbox: u64, server: String, holding: Holding },
}

#[derive(Debug, Clone)]
pub enum Entry {
    Account(usize, i64),
    Lease(Lease),
}

/// Between replicas.
#[derive(Debug, Clone)]
pub enum Rpc {
    Heartbeat(Heartbeat),
    Deliver { account: usize, generation: i64, need: Need },
    Settle { attempt: u64, account: usize },
    Settled { attempt: u64 },
    Starting { since: Instant },
    Counted { since: Instant },
    Delivered(usize, i64),
}

#[derive(Debug, Clone)]
pub enum ToServer {
    /// From a client of its own, for one server's id or for all.
    Publish(Connection, Option<String>, Request),
    /// Over a route.
    Request(Connection, Request),
    LookupAnswer {
        account: usize,
        generation: i64,
        asked_at: Instant,
    },
}

#[derive(Debug, Clone)]
pub enum ToReplica {
    Tick,
    Connect,
    Closed(Connection),
    Reply(Connection, Reply),
    /// The log has reached this replica up to here.
    Apply(usize),
    Saved {
        failed: bool,
    },
    /// It counts once the receiver has applied the log up to `after`.
    Rpc {
        from: usize,
        after: usize,
        rpc: Rpc,
    },
}

#[derive(Debug, Clone)]
pub enum Message {
    /// For one run of a server, by a channel that keeps its order.
    Server {
        server: usize,
        run: u64,
        channel: Channel,
        message: ToServer,
    },
    Replica {
        replica: usize,
        run: u64,
        message: ToReplica,
    },
    /// A compare-and-set reaches the log.
    Save {
        replica: usize,
        run: u64,
        expected: Option<Version>,
        lease: Lease,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Channel {
    Client(u64),
    Route(usize),
    Lookup,
}

pub struct Network {
    pub now: Instant,
    pub rng: Rng,
    queue: BTreeMap<(Instant, u64), Message>,
    /// When the last message of each channel to each server arrives.
    last: BTreeMap<(usize, Channel), Instant>,
    numbers: u64,
}

impl Network {
    pub fn new(seed: u64, now: Instant) -> Self {
        Self { now, rng: Rng::with_seed(seed), queue: BTreeMap::new(), last: BTreeMap::new(), numbers: 0 }
    }

    pub fn number(&mut self) -> u64 {
        self.numbers += 1;
        self.numbers
    }

    pub fn one_in(&mut self, chances: u32) -> bool {
        self.rng.u32(..chances) == 0
    }

    /// Mostly a moment, and now and then anything up to `longest`.
    pub fn delay(&mut self, longest: Duration) -> Duration {
        let longest = if self.one_in(6) { longest.as_micros() as u64 } else { 3000 };
        Duration::from_micros(self.rng.u64(100..longest))
    }

    pub fn send(&mut self, delay: Duration, message: Message) {
        let mut at = self.now + delay;
        if let Message::Server { server, channel: channel @ (Channel::Client(_) | Channel::Route(_)), .. } = message {
            at = *self.last.entry((server, channel)).and_modify(|last| *last = at.max(*last)).or_insert(at);
        }
        let number = self.number();
        self.queue.insert((at, number), message);
    }

    /// Moves the time on to the next message, or to `until`.
    pub fn next(&mut self, until: Instant) -> Option<Message> {
        let next = self.queue.first_entry().filter(|next| next.key().0 <= until).map(|next| next.remove_entry());
        self.now = next.as_ref().map_or(until, |((at, _), _)| *at);
        next.map(|(_, message)| message)
    }
}
