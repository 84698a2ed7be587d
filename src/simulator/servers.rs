//! Three nats-servers with routes between them.

use std::{collections::BTreeSet, time::Duration};

use tokio::time::Instant;

use super::{
    accounts::{Accounts, Resolver},
    network::{Channel, Connection, Message, Network, PODS, Reply, Request, ToReplica, ToServer},
};
use crate::{
    claims::OperatorKey,
    nats::{Announcement, Facts, LOOKUP_WINDOW, PingReply},
    protocol::{Event, Holding, Probed, ROUTE_DELAY, Wiring},
};

/// A server gives a lookup up after this.
pub const LOOKUP_TIMEOUT: Duration = LOOKUP_WINDOW.saturating_sub(Duration::from_millis(100));

pub struct Server {
    pub run: u64,
    pub is_up: bool,
    pub is_frozen: bool,
    pub accounts: Accounts,
    /// The promise does not cover it: it has left, and has a directory or no replica that would say when it is back.
    pub is_excused: bool,
    /// Each with its replica's run.
    pub clients: Vec<(Connection, u64)>,
    /// What has arrived while it was frozen, or is stuck in a client's connection.
    backlog: Vec<(Channel, ToServer)>,
}

pub struct Servers {
    pub all: Vec<Server>,
    /// The pairs of servers whose route is cut, lower first.
    pub cut: BTreeSet<(usize, usize)>,
    /// The connections in which messages are stuck.
    pub stalled: BTreeSet<u64>,
    operator: OperatorKey,
}

impl Servers {
    pub fn new(resolver: Resolver, operator: OperatorKey) -> Self {
        let server = |_| Server {
            run: 0,
            is_up: true,
            is_frozen: false,
            accounts: Accounts::new(resolver),
            is_excused: false,
            clients: Vec::new(),
            backlog: Vec::new(),
        };
        Self { all: (0..PODS).map(server).collect(), cut: BTreeSet::new(), stalled: BTreeSet::new(), operator }
    }

    pub fn id(&self, server: usize) -> String {
        format!("N{server}R{}", self.all[server].run)
    }

    pub fn are_routed(&self, a: usize, b: usize) -> bool {
        self.all[a].is_up && self.all[b].is_up && !self.cut.contains(&(a.min(b), a.max(b)))
    }

    pub fn send(&self, net: &mut Network, server: usize, channel: Channel, delay: Duration, message: ToServer) {
        net.send(delay, Message::Server { server, run: self.all[server].run, channel, message });
    }

    pub fn receive(&mut self, net: &mut Network, server: usize, run: u64, channel: Channel, message: ToServer) {
        let is_stalled = matches!(channel, Channel::Client(client) if self.stalled.contains(&client));
        if !self.all[server].is_up || self.all[server].run != run {
            return;
        }
        if self.all[server].is_frozen || is_stalled {
            return self.all[server].backlog.push((channel, message));
        }
        match message {
            ToServer::Publish(from, to, request) if self.all[server].clients.iter().any(|(open, _)| *open == from) => {
                for other in
                    (0..PODS).filter(|&other| to.as_ref().is_none_or(|id| *id == self.id(other))).collect::<Vec<_>>()
                {
                    if other == server {
                        self.answer(net, server, from, request.clone());
                    } else if self.are_routed(server, other) && !net.one_in(200) {
                        let delay = net.delay(ROUTE_DELAY * 9 / 10);
                        self.send(net, other, Channel::Route(server), delay, ToServer::Request(from, request.clone()));
                    }
                }
            }
            ToServer::Request(from, request) => self.answer(net, server, from, request),
            ToServer::LookupAnswer { account, generation, asked_at } if net.now < asked_at + LOOKUP_TIMEOUT => {
                self.all[server].accounts.looked_up(account, generation);
            }
            ToServer::Publish(..) | ToServer::LookupAnswer { .. } => {}
        }
    }

    /// Works off what has been waiting: each channel in order, and the channels in any.
    pub fn resume(&mut self, net: &mut Network, server: usize) {
        let mut backlog = std::mem::take(&mut self.all[server].backlog);
        while !backlog.is_empty() {
            let channel = backlog[net.rng.usize(..backlog.len())].0;
            let first = backlog.iter().position(|(other, _)| *other == channel).unwrap();
            self.receive(net, server, self.all[server].run, channel, backlog.remove(first).1);
        }
    }

    /// A peer that is busy may miss the announcement.
    pub fn stop(&mut self, net: &mut Network, server: usize, announces: bool) {
        if announces {
            self.announce(net, server, Announcement::Shutdown(self.id(server)));
        }
        for (connection, run) in std::mem::take(&mut self.all[server].clients) {
            net.send(
                Duration::from_millis(5),
                Message::Replica { replica: connection.replica, run, message: ToReplica::Closed(connection) },
            );
        }
        let stopped = &mut self.all[server];
        (stopped.is_up, stopped.is_frozen, stopped.backlog) = (false, false, Vec::new());
        stopped.accounts.restart();
    }

    pub fn start(&mut self, net: &mut Network, server: usize) {
        (self.all[server].is_up, self.all[server].run) = (true, net.number());
        self.announce(net, server, Announcement::Stats(self.id(server)));
    }

    fn announce(&self, net: &mut Network, server: usize, announcement: Announcement) {
        for (connection, _) in self.all.iter().flat_map(|other| &other.clients) {
            self.reply(net, server, *connection, Reply::Event(Event::Announced(announcement.clone())));
        }
    }

    fn answer(&mut self, net: &mut Network, server: usize, from: Connection, request: Request) {
        let (id, name) = (self.id(server), server.to_string());
        let reply = match request {
            Request::RollCall { round } => {
                let peers: Vec<_> =
                    (0..PODS).filter(|&other| other != server && self.are_routed(server, other)).collect();
                let (known_servers, peers) = (peers.len() + 1, peers.iter().map(usize::to_string).collect());
                let (time, started) = (None, Some(self.all[server].run as i64));
                Reply::Answer {
                    round,
                    event: Event::Answer(PingReply { id, name, peers, known_servers, time, started }),
                }
            }
            Request::Facts => {
                let facts = Facts { version: "2.12.0".into(), trusted: vec![self.operator], ..Facts::default() };
                Reply::Event(Event::Facts(id, Some(facts)))
            }
            Request::Close(client) => {
                let closed = self.all[server].clients.extract_if(.., |(open, _)| open.client == client).last();
                if let Some((connection, run)) = closed {
                    let (replica, delay) = (connection.replica, net.delay(LOOKUP_WINDOW));
                    net.send(delay, Message::Replica { replica, run, message: ToReplica::Closed(connection) });
                }
                Reply::Event(Event::Closed((id, client), Some(closed.is_some())))
            }
            Request::Probe => {
                let resolver = self.all[server].accounts.resolver;
                let wiring = if resolver == Resolver::Url { Wiring::Url } else { Wiring::Directory };
                let has_full_resolver = Some(resolver == Resolver::Full);
                Reply::Event(Event::Probed(id, Some(Probed { wiring, asks: None, has_full_resolver })))
            }
            Request::Push { inbox, account, generation } => {
                Reply::Ack { inbox, server: id, cache_skipped: self.all[server].accounts.push(account, generation) }
            }
            Request::ReadBack { inbox, account, generation } => {
                let holding = |loaded| if loaded >= generation { Holding::Current } else { Holding::Other };
                let holding = self.all[server].accounts.loaded(account).map_or(Holding::Nothing, holding);
                Reply::Holding { inbox, server: id, holding }
            }
        };
        self.reply(net, server, from, reply);
    }

    /// It may be lost or late, and an acknowledgement may come twice.
    fn reply(&self, net: &mut Network, server: usize, to: Connection, reply: Reply) {
        let Some(&(_, run)) = self.all[to.server].clients.iter().find(|(open, _)| *open == to) else { return };
        let is_through =
            self.are_routed(server, to.server) && !self.all[to.server].is_frozen && !self.stalled.contains(&to.client);
        let copies =
            if net.one_in(100) { 0 } else { 1 + usize::from(matches!(reply, Reply::Ack { .. }) && net.one_in(20)) };
        for _ in (0..copies).filter(|_| is_through) {
            let delay = net.delay(ROUTE_DELAY / 2);
            net.send(
                delay,
                Message::Replica { replica: to.replica, run, message: ToReplica::Reply(to, reply.clone()) },
            );
        }
    }

    pub fn answer_lookup(&self, net: &mut Network, server: usize, account: usize, generation: i64, now: Instant) {
        let delay = Duration::from_millis(net.rng.u64(1..2500));
        let delay = if net.rng.bool() { delay } else { delay / 500 };
        self.send(net, server, Channel::Lookup, delay, ToServer::LookupAnswer { account, generation, asked_at: now });
    }
}
