//! What is asked of a server before its confirmations count: what it trusts, that it has closed earlier connections,
//! and that it asks this claimward for accounts.
//!
//! A server with `resolver: MEMORY`, or with a URL that points elsewhere, acknowledges pushes like any other.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use tokio::time::Instant;

use super::{
    events::{Action, Effects, Probed},
    member::Wiring,
    roster::Roster,
};
use crate::{
    model::ConnectionId,
    nats::{Facts, unsupported},
};

/// How long a message may take between two servers that both run.
pub const ROUTE_DELAY: Duration = Duration::from_millis(500);

/// Each probe makes the server log a warning.
const PROBE_BROKEN_EVERY: Duration = Duration::from_secs(3);
const PROBE_WIRED_EVERY: Duration = Duration::from_secs(300);

/// The requests that are out over one connection.
#[derive(Debug, Default)]
pub(super) struct Inspections {
    /// When each server was asked for its facts. Its further steps follow from that answer.
    under_way: BTreeMap<String, Instant>,
    catching_up: BTreeSet<String>,
    /// The `drained_at` for which the servers have been asked.
    drain_checked: Option<Instant>,
}

pub(super) struct Inspector<'a> {
    pub state: &'a mut Inspections,
    pub roster: &'a mut Roster,
    pub out: &'a mut Effects,
    /// The server that we are connected to.
    pub own_server: &'a str,
    /// Only the holder closes connections and catches servers up.
    pub is_holder: bool,
    pub now: Instant,
}

impl Inspector<'_> {
    pub fn begin(&mut self, server: &str) {
        if self.roster.get(server).is_some_and(|member| !member.no_operator)
            && !self.state.under_way.contains_key(server)
        {
            self.state.under_way.insert(server.to_owned(), self.now);
            self.out.push(Action::ReadFacts(server.to_owned()));
        }
    }

    pub fn on_facts(&mut self, server: &str, facts: Option<Facts>) {
        let Some(facts) = facts else { return self.give_up(server) };
        self.out.has_changed |= self.roster.learned(server, facts);
        self.out.has_changed |= self.roster.answered(server, self.state.under_way.get(server).copied());
        self.go_on(server);
    }

    pub fn on_closed(&mut self, (server, client): &ConnectionId, was_open: Option<bool>) {
        let Some(was_open) = was_open else { return self.give_up(server) };
        self.roster.get_mut(server).into_iter().for_each(|member| member.abandoned.retain(|other| other != client));
        // Our own server passes its clients' pushes on in order.
        let delay = if server == self.own_server { Duration::ZERO } else { ROUTE_DELAY };
        self.roster.drained_at = self.roster.drained_at.max(Some(self.now + delay));
        self.out.has_changed = true;
        if was_open {
            self.out.push(Action::CheckDrift { is_suspicious: true });
        }
        self.go_on(server);
    }

    pub fn on_probed(&mut self, server: &str, probed: Option<Probed>) {
        let (Some(probed), Some(member)) = (probed, self.roster.get_mut(server)) else {
            return self.give_up(server);
        };
        let before = std::mem::replace(&mut member.wiring, probed.wiring.clone());
        if before != probed.wiring || !member.inspected {
            self.out.push(Action::Retry);
        }
        if matches!(before, Wiring::Broken(_)) != matches!(probed.wiring, Wiring::Broken(_)) {
            // It may have loaded accounts from elsewhere.
            self.out.push(Action::CheckDrift { is_suspicious: false });
        }
        (member.asks, member.inspected, member.probed_at) = (probed.asks, true, self.now);
        if probed.wiring == Wiring::Directory {
            self.roster.has_full_resolver = probed.has_full_resolver;
        }
        self.out.has_changed = true;
        self.finish(server);
    }

    /// Asks the servers once the routes have had the time to drain, which saves waiting for the next round.
    pub fn check_drain(&mut self) {
        if self.roster.drained_at > self.state.drain_checked && self.roster.drained_at <= Some(self.now) {
            self.state.drain_checked = self.roster.drained_at;
            let servers = self.roster.present(self.now).filter(|member| member.inspected);
            servers.map(|member| member.id.clone()).collect::<Vec<_>>().iter().for_each(|server| self.begin(server));
        }
    }

    /// A server that was away is checked for drift. One with a directory is first sent what changed meanwhile.
    pub fn catch_up(&mut self) {
        let due =
            self.roster.awaiting_catch_up(self.now).map(|one| (one.id.clone(), one.wiring.clone(), one.holds_through));
        for (server, wiring, after) in due.collect::<Vec<_>>() {
            if wiring != Wiring::Directory {
                self.on_caught_up(&server, true);
            } else if self.state.catching_up.insert(server.clone()) {
                self.out.push(Action::CatchUp { server, after });
            }
        }
    }

    pub fn on_caught_up(&mut self, server: &str, has_worked: bool) {
        self.state.catching_up.remove(server);
        if let Some(member) = self.roster.get_mut(server).filter(|_| has_worked) {
            (member.behind, self.out.has_changed) = (false, true);
            self.out.push(Action::Retry);
            self.out.push(Action::CheckDrift { is_suspicious: true });
        }
    }

    fn go_on(&mut self, server: &str) {
        let Some(member) = self.roster.get(server).filter(|member| !member.no_operator) else {
            return self.give_up(server);
        };
        let refusal = member.facts.as_ref().and_then(|facts| unsupported(&facts.version));
        let was_broken = matches!(member.wiring, Wiring::Broken(_));
        let probe_at = member.probed_at + if was_broken { PROBE_BROKEN_EVERY } else { PROBE_WIRED_EVERY };
        match (member.abandoned.first(), refusal) {
            (Some(&client), None) if self.is_holder => self.out.push(Action::Close((server.to_owned(), client))),
            _ if member.inspected && self.now < probe_at => self.finish(server),
            (_, None) => self.out.push(Action::Probe { server: server.to_owned(), was_broken }),
            (_, Some(reason)) => self.on_probed(
                server,
                Some(Probed { wiring: Wiring::Broken(reason), asks: None, has_full_resolver: None }),
            ),
        }
    }

    /// The next round tries again.
    fn give_up(&mut self, server: &str) {
        self.state.under_way.remove(server);
    }

    fn finish(&mut self, server: &str) {
        let asked_at = self.state.under_way.remove(server);
        if asked_at < self.roster.drained_at && self.roster.drained_at <= Some(self.now) {
            self.begin(server);
        }
    }
}
