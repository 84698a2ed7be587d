//! Which servers have to confirm a change.
//!
//! A server's id changes at every start, so a newcomer takes the place of a member with its name that has gone
//! quiet. While both answer they are two servers, as unnamed ones on different hosts can report the same address.

use std::{collections::BTreeSet, time::Duration};

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::member::{Member, ROUNDS_AS_NEWCOMER, Wiring};
use crate::{
    claims::{OperatorKey, UnixTime},
    model::{ClusterUrl, ConnectionId, Lease, StoredServer, Version},
    nats::{Facts, PingReply},
};

/// How many servers that have left are remembered. A forgotten one that returns is sent everything.
const MAX_DEPARTED: usize = 256;

#[derive(Debug, Clone)]
pub struct Roster {
    /// Those that have left too.
    pub(super) all: Vec<Member>,
    pub(super) url: Option<ClusterUrl>,
    /// For how long a server must be quiet to be absent.
    pub(super) absent_after: Duration,
    /// By then every push over a connection that is closed has reached the servers that run.
    pub(super) drained_at: Option<Instant>,
    /// How many servers they count themselves. Dead ones stay in that count for minutes.
    pub known_servers: usize,
    /// Whether the directories are those of `full` resolvers rather than caches, if that is known.
    pub has_full_resolver: Option<bool>,
}

/// The lease holder's roster, as the other replicas get it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    url: Option<ClusterUrl>,
    known_servers: usize,
    has_full_resolver: Option<bool>,
    servers: Vec<SharedServer>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct SharedServer {
    stored: StoredServer,
    facts: Option<Facts>,
    wiring: Wiring,
    inspected: bool,
    asks: Option<String>,
    is_absent: bool,
    is_saved: bool,
    lame_duck: bool,
    clock: Option<UnixTime>,
}

impl Roster {
    pub fn restore(lease: &Lease, absent_after: Duration, now: Instant) -> Self {
        let all = lease.servers.iter().map(|server| Member::restore(server.clone(), now)).collect();
        Self { all, url: lease.url.clone(), absent_after, drained_at: None, known_servers: 0, has_full_resolver: None }
    }

    /// For a cluster that is asked only once, and whose servers are known to have directories.
    pub fn of_directories<'a>(servers: impl Iterator<Item = (&'a PingReply, Facts)>, now: Instant) -> Self {
        let member = |(answer, facts): (&PingReply, Facts)| Member {
            facts: Some(facts),
            wiring: Wiring::Directory,
            inspected: true,
            is_saved: true,
            ..Member::new(answer.id.clone(), answer.name.clone(), now)
        };
        let all = servers.filter(|(_, facts)| facts.takes_part()).map(member).collect();
        Self { all, ..Self::restore(&Lease::default(), Duration::from_secs(u32::MAX.into()), now) }
    }

    /// The servers that are present or absent.
    pub fn members(&self) -> impl Iterator<Item = &Member> {
        self.all.iter().filter(|member| !member.left)
    }

    pub fn present(&self, now: Instant) -> impl Iterator<Item = &Member> {
        self.members().filter(move |member| !self.is_absent(member, now))
    }

    pub fn absent(&self, now: Instant) -> Vec<String> {
        self.names(|member| self.is_absent(member, now))
    }

    /// Sorted, so that every replica words an answer alike.
    pub fn names(&self, chosen: impl Fn(&Member) -> bool) -> Vec<String> {
        let chosen = || self.members().filter(|member| chosen(member));
        let is_twin = |one: &&Member| one.is_placeholder() && chosen().any(|it| it.name == one.name && it.id != one.id);
        let mut names: Vec<_> = chosen().filter(|one| !is_twin(one)).map(|member| member.name.clone()).collect();
        names.sort();
        names
    }

    pub fn is_absent(&self, member: &Member, now: Instant) -> bool {
        now >= member.heard_at + self.absent_after
    }

    /// When the next server becomes absent, unless it answers first.
    pub fn next_absence(&self, now: Instant) -> Option<Instant> {
        self.present(now).map(|member| member.heard_at).min().map(|heard_at| heard_at + self.absent_after)
    }

    /// Includes servers that have left.
    pub fn get(&self, id: &str) -> Option<&Member> {
        self.all.iter().find(|member| member.id == id)
    }

    pub fn knows(&self, id: &str) -> bool {
        self.get(id).is_some()
    }

    /// How many pods there are, counting those that have left.
    pub fn pods(&self) -> usize {
        BTreeSet::from_iter(self.all.iter().filter(|member| !member.no_operator).map(|member| &member.name)).len()
    }

    pub fn has_directories(&self) -> bool {
        self.members().any(|member| member.wiring == Wiring::Directory)
    }

    /// The names of the servers that are known not to trust a key.
    pub fn distrusting(&self, key: OperatorKey) -> Vec<String> {
        self.names(|member| member.trusts(key) == Some(false))
    }

    /// What each server's clock says by now. A step of our own wall clock does not change this.
    pub fn clocks(&self, now: Instant) -> Vec<(String, UnixTime)> {
        self.members().filter_map(|member| Some((member.name.clone(), read_clock(member, now)?))).collect()
    }

    /// Whether a present server may still have a connection that has to be closed.
    pub fn has_unfenced(&self, now: Instant) -> bool {
        self.present(now).any(|member| !member.abandoned.is_empty())
    }

    /// Whether a push over an earlier connection may still reach a present server.
    pub fn may_get_stale_push(&self, now: Instant) -> bool {
        self.present(now).any(|member| !member.abandoned.is_empty() || !self.is_drained(member))
    }

    /// A frozen server applies what has been waiting for it in any order, so it has to have answered since.
    pub(super) fn is_drained(&self, member: &Member) -> bool {
        member.asked_at >= self.drained_at
    }

    /// Whether a server with this name, and no lame duck, has answered what this process has asked since a time.
    pub fn has_answered(&self, name: &str, since: Instant) -> bool {
        self.members().any(|member| member.name == name && !member.lame_duck && member.asked_at > Some(since))
    }

    pub fn snapshot(&self, now: Instant) -> Snapshot {
        let share = |member: &Member| SharedServer {
            stored: StoredServer { holds_through: 0, connections: member.abandoned.clone(), ..member.stored() },
            facts: member.facts.clone(),
            wiring: member.wiring.clone(),
            inspected: member.inspected,
            asks: member.asks.clone(),
            is_absent: self.is_absent(member, now),
            is_saved: member.is_saved,
            lame_duck: member.lame_duck,
            clock: read_clock(member, now),
        };
        let Self { url, known_servers, has_full_resolver, .. } = self;
        let servers = self.all.iter().map(share).collect();
        Snapshot { url: url.clone(), known_servers: *known_servers, has_full_resolver: *has_full_resolver, servers }
    }
}

/// Only [`super::Membership`] changes a roster.
impl Roster {
    pub(super) fn get_mut(&mut self, id: &str) -> Option<&mut Member> {
        self.all.iter_mut().find(|member| member.id == id)
    }

    /// A connection was made at `url`. After a move to another cluster the roster starts empty.
    pub(super) fn connected(&mut self, url: &ClusterUrl, server: &str, outage: Duration, now: Instant) {
        self.leave_other_cluster(url, server);
        for member in &mut self.all {
            (member.inspected, member.heard_this_round) = (false, false);
            member.abandoned.extend(member.connection.take());
            // Nobody was listening, so their silence meant nothing.
            if outage >= self.absent_after && !member.behind {
                member.heard_at = now;
            }
        }
    }

    pub(super) fn leave_other_cluster(&mut self, url: &ClusterUrl, server: &str) {
        if self.url.replace(url.clone()).as_ref() != Some(url) && !self.knows(server) {
            self.all.clear();
        }
    }

    /// Notes which connection is ours, once its server is known.
    pub(super) fn connected_through(&mut self, (server, client): &ConnectionId) {
        if let Some(member) = self.get_mut(server) {
            member.connection = Some(*client);
            member.abandoned.retain(|other| other != client);
        }
    }

    pub(super) fn abandon(&mut self, (server, client): &ConnectionId) {
        if let Some(member) = self.get_mut(server).filter(|member| !member.abandoned.contains(client)) {
            member.abandoned.push(*client);
        }
    }

    /// The lease says which servers count. What this process has seen of them stays, and so do others that answer it.
    pub(super) fn take_over(&mut self, lease: &Lease, now: Instant) {
        let mut seen = std::mem::take(&mut self.all);
        for stored in &lease.servers {
            let mut member = Member::restore(stored.clone(), now);
            if let Some(own) = seen.extract_if(.., |own| own.id == stored.id && own.name == stored.name).last() {
                let Member { mut abandoned, behind, holds_through, left, newcomer_rounds, .. } = member;
                abandoned.extend(own.abandoned.iter().filter(|client| !stored.connections.contains(client)));
                let (behind, left) = (behind || own.behind, left || (own.left && own.lame_duck));
                member = Member { abandoned, behind, holds_through, left, newcomer_rounds, ..own };
            }
            self.all.push(member);
        }
        // One whose name the lease counts may be an earlier process of that server. If not, it will answer again.
        let is_counted = |own: &Member| self.knows(&own.id) || self.members().any(|member| member.name == own.name);
        seen.retain(|own| !own.left && own.asked_at.is_some() && !self.is_absent(own, now) && !is_counted(own));
        self.all.extend(seen.into_iter().map(|own| Member {
            behind: true,
            newcomer_rounds: ROUNDS_AS_NEWCOMER,
            ..own
        }));
        self.url.clone_from(&lease.url);
    }

    /// Takes the holder's roster in place of its own. An announcement that the holder has missed is kept.
    pub(super) fn mirror(&mut self, snapshot: Snapshot, now: Instant) {
        let mirror = |shared: SharedServer| {
            let own = self.get(&shared.stored.id).filter(|own| own.lame_duck);
            Member {
                facts: shared.facts,
                wiring: shared.wiring,
                inspected: shared.inspected,
                asks: shared.asks,
                is_saved: shared.is_saved,
                lame_duck: shared.lame_duck || own.is_some(),
                left: shared.stored.left || own.is_some_and(|own| own.left),
                clock: shared.clock.map(|time| (time, now)),
                heard_at: now.checked_sub(self.absent_after).filter(|_| shared.is_absent).unwrap_or(now),
                ..Member::restore(shared.stored, now)
            }
        };
        self.all = snapshot.servers.into_iter().map(mirror).collect();
        (self.url, self.known_servers) = (snapshot.url, snapshot.known_servers);
        self.has_full_resolver = snapshot.has_full_resolver;
    }

    /// The holder's roster is as it was at `before`.
    pub(super) fn mirror_unchanged(&mut self, before: Instant, now: Instant) {
        let absent_after = self.absent_after;
        self.all.iter_mut().filter(|one| before < one.heard_at + absent_after).for_each(|one| one.heard_at = now);
    }

    /// Says whether the server was new, absent or gone.
    pub(super) fn heard(&mut self, presence: &PingReply, now: Instant) -> bool {
        let is_new = !self.knows(&presence.id);
        if is_new {
            self.all.push(Member::new(presence.id.clone(), presence.name.clone(), now));
            self.replace_restarted(|old| old.left);
        }
        let absent_after = self.absent_after;
        let Some(member) = self.get_mut(&presence.id) else { return is_new };
        let was_away = (member.left && !member.no_operator) || now >= member.heard_at + absent_after;
        member.behind |= was_away;
        member.was_passed_over |= member.left;
        (member.heard_at, member.heard_this_round) = (now, true);
        (member.left, member.started) = (member.no_operator, presence.started);
        member.clock = presence.time.map(|time| (time, now));
        is_new || was_away
    }

    /// Says whether any of it is news.
    pub(super) fn learned(&mut self, id: &str, facts: Facts) -> bool {
        let Some(member) = self.get_mut(id).filter(|member| member.facts.as_ref() != Some(&facts)) else {
            return false;
        };
        // A reload can swap the resolver.
        if member.facts.as_ref().is_none_or(|known| known.config_load_time != facts.config_load_time) {
            (member.wiring, member.inspected) = (Wiring::Unknown, false);
        }
        if !facts.takes_part() {
            (member.no_operator, member.left) = (true, true);
        }
        if member.name == member.id {
            (member.name, member.newcomer_rounds) = (facts.address.clone(), ROUNDS_AS_NEWCOMER);
        }
        (member.max_payload, member.facts) = (Some(facts.max_payload), Some(facts));
        self.replace_restarted(|old| old.left);
        true
    }

    /// A known server has started anew, and has to confirm from now on even if it never gets through to its peers.
    pub(super) fn starting(&mut self, name: &str, since: Instant, now: Instant) {
        let is_known = self.all.iter().any(|member| member.name == name && !member.no_operator);
        self.all.retain(|one| !(one.is_placeholder() && one.name == name && one.heard_at < since));
        let has_placeholder = self.all.iter().any(|one| one.is_placeholder() && one.name == name);
        if is_known && !has_placeholder && !self.has_answered(name, since) {
            self.all.push(Member::new(String::new(), name.to_owned(), now));
        }
    }

    /// A server has answered what was asked at a time. Says whether that changes anything that others wait for.
    pub(super) fn answered(&mut self, id: &str, asked_at: Option<Instant>) -> bool {
        let (drained_at, count) = (self.drained_at, self.all.len());
        let Some(member) = self.get_mut(id) else { return false };
        let (was_undrained, name) =
            (std::mem::replace(&mut member.asked_at, asked_at) < drained_at, member.name.clone());
        if !member.lame_duck {
            self.all.retain(|one| !(one.is_placeholder() && one.name == name && Some(one.heard_at) < asked_at));
        }
        was_undrained || self.all.len() < count
    }

    /// A lame duck serves its clients for a while yet, and says nothing when it exits. So it leaves only when it is
    /// quiet and its routes are closed. A server that has shut down counts as one too, as an answer may be on its way.
    pub(super) fn announced(&mut self, id: &str, has_shut_down: bool) {
        if let Some(member) = self.get_mut(id) {
            (member.lame_duck, member.left) = (true, member.left || has_shut_down);
        }
    }

    /// Ends a roll call that began when every change up to `delivered` had been delivered. `peers` are the servers
    /// that those who answered have routes to.
    pub(super) fn end_round(&mut self, peers: &[String], delivered: Version, now: Instant) {
        // A process's last answer can come after its successor's first, and make it look like the newcomer.
        let is_earlier =
            |one: &Member| self.all.iter().any(|other| other.name == one.name && other.started > one.started);
        let is_late = |one: &&Member| one.newcomer_rounds > 0 && !one.heard_this_round && one.started.is_some();
        let late =
            Vec::from_iter(self.all.iter().filter(is_late).filter(|one| is_earlier(one)).map(|one| one.id.clone()));
        self.all.retain(|member| !late.contains(&member.id));
        self.replace_restarted(|old| !old.heard_this_round);
        self.all.retain(|member| !member.no_operator || member.heard_this_round);
        for peer in peers {
            if !self.all.iter().any(|member| member.name == *peer || member.id == *peer) {
                // A server without a name goes by its id.
                let id = if peer.len() == 56 && peer.starts_with('N') { peer.clone() } else { String::new() };
                self.all.push(Member::new(id, peer.clone(), now));
            }
        }
        for member in &mut self.all {
            let is_routed = peers.contains(&member.name) || peers.contains(&member.id);
            member.left |= member.lame_duck && !member.heard_this_round && !is_routed;
            member.behind |= member.left || now >= member.heard_at + self.absent_after;
            if member.heard_this_round && !member.behind {
                member.holds_through = delivered;
            }
            (member.heard_this_round, member.newcomer_rounds) = (false, member.newcomer_rounds.saturating_sub(1));
        }
        let has_departed = |member: &Member| member.left && !member.no_operator;
        let excess = self.all.iter().filter(|member| has_departed(member)).count().saturating_sub(MAX_DEPARTED);
        self.all.extract_if(.., |member| has_departed(member)).take(excess).for_each(drop);
    }

    /// The servers that have been away, and of which it is known what they missed and how they keep accounts.
    pub(super) fn awaiting_catch_up(&self, now: Instant) -> impl Iterator<Item = &Member> {
        let is_settled = |new: &Member| {
            new.newcomer_rounds == 0 || self.all.iter().all(|other| other.name != new.name || other.id == new.id)
        };
        self.present(now).filter(move |one| one.behind && one.inspected && one.is_wired() && is_settled(one))
    }

    /// Takes the absent servers that `chosen` picks, given how long each has been absent, off the roster.
    pub(super) fn forget(&mut self, now: Instant, chosen: impl Fn(&Member, Duration) -> bool) -> Vec<String> {
        let mut forgotten = Vec::new();
        for member in self.all.iter_mut().filter(|member| !member.left) {
            let absent_for = now.checked_duration_since(member.heard_at + self.absent_after);
            if absent_for.is_some_and(|absent_for| chosen(member, absent_for)) {
                (member.left, member.behind) = (true, true);
                forgotten.push(member.name.clone());
            }
        }
        forgotten
    }

    /// Lets each newcomer take the place of one earlier member with its name that `is_gone`.
    fn replace_restarted(&mut self, is_gone: impl Fn(&Member) -> bool) {
        let mut index = 0;
        while let Some(new) = self.all.get(index) {
            let is_alike = |old: &Member| {
                old.name == new.name
                    && old.no_operator == new.no_operator
                    && !old.is_placeholder()
                    && !new.is_placeholder()
            };
            match self.all[..index].iter().position(|old| new.newcomer_rounds > 0 && is_alike(old) && is_gone(old)) {
                Some(position) => {
                    let old = self.all.remove(position);
                    let new = &mut self.all[index - 1];
                    // The old one may itself have been about to take the place of a third.
                    (new.holds_through, new.behind, new.newcomer_rounds) =
                        (old.holds_through, true, old.newcomer_rounds);
                    new.max_payload = new.max_payload.or(old.max_payload);
                }
                None => index += 1,
            }
        }
    }
}

impl Snapshot {
    /// Clocks aside, which differ at every look.
    pub fn differs_from(&self, other: &Self) -> bool {
        let timeless = |snapshot: &Self| {
            let mut snapshot = snapshot.clone();
            snapshot.servers.iter_mut().for_each(|server| server.clock = None);
            snapshot
        };
        timeless(self) != timeless(other)
    }

    pub(super) fn is_of(&self, url: &ClusterUrl) -> bool {
        self.url.as_ref() == Some(url)
    }
}

fn read_clock(member: &Member, now: Instant) -> Option<UnixTime> {
    member.clock.map(|(time, at)| time.saturating_add_unsigned((now - at).as_secs()))
}
