//! Keeps the roster and the lease.
//!
//! The lease holder calls the roll, inspects the servers, closes earlier holders' connections, and saves the roster in
//! the lease. The other replicas mirror its roster, and call the roll themselves only while they hear no holder.

use std::time::Duration;

use tokio::time::Instant;

use super::{
    discovery::Discovery,
    election::{Election, HEARTBEAT_EVERY},
    events::{Action, Effects, Event, Heartbeat, LogView, Timeouts},
    inspection::{Inspections, Inspector, ROUTE_DELAY},
    member::Member,
    roster::Roster,
};
use crate::{
    claims::text::quote,
    model::{Code, Failure, Lease, Process, Version},
    nats::{Announcement, PingReply},
};

#[derive(Debug)]
pub struct Membership {
    pub roster: Roster,
    election: Election,
    timeouts: Timeouts,
    session: Option<(Discovery, Inspections)>,
    session_lost_at: Option<Instant>,
    /// The heartbeat whose roster this one is, without that roster, and when it came.
    mirrored: Option<(Heartbeat, Instant)>,
    /// How many servers were present after the last event.
    present: usize,
    /// How many of those that count, ours aside, had a connection to close then.
    unfenced: usize,
    out: Effects,
}

impl Membership {
    pub fn new(me: Process, log: LogView, timeouts: Timeouts, now: Instant) -> Self {
        Self {
            roster: Roster::restore(&log.stored.lease, timeouts.absent_after, now),
            election: Election::new(me, log, lease_timeout(timeouts), now),
            timeouts,
            session: None,
            session_lost_at: None,
            mirrored: None,
            present: 0,
            unfenced: 0,
            out: Effects::default(),
        }
    }

    /// Says whether anything has changed that others wait for.
    pub fn handle(&mut self, event: Event, now: Instant) -> bool {
        self.election.note_running(now);
        self.apply(event, now);
        self.advance(now)
    }

    pub fn next_action(&mut self) -> Option<Action> {
        self.out.actions.pop_front()
    }

    pub fn next_tick(&self, now: Instant) -> Instant {
        let round_ends_at = self.session.as_ref().map(|(discovery, _)| discovery.round_ends_at);
        let times =
            [Some(self.election.next_tick()), round_ends_at, self.roster.next_absence(now), self.roster.drained_at];
        times.into_iter().flatten().filter(|&time| time > now).fold(now + HEARTBEAT_EVERY, Instant::min)
    }

    /// Takes an absent server off the roster. One that answers again is back on it.
    pub fn forget(&mut self, server: &str, now: Instant) -> Result<(), Failure> {
        let is_named = |member: &Member| member.name == server || member.id == server;
        if !self.roster.forget(now, |member, _| is_named(member)).is_empty() {
            self.out.has_changed = true;
            self.out.push(Action::Retry);
            self.advance(now);
            Ok(())
        } else if self.roster.members().any(is_named) {
            Err(Failure::new(
                Code::ServerPresent,
                "this server has answered within the deadline, so it cannot be forgotten",
            ))
        } else {
            Err(Failure::new(Code::NotFound, format!("the roster has no server {}", quote(server))))
        }
    }

    pub fn lease(&self) -> &Lease {
        self.election.lease()
    }

    pub fn log_view(&self) -> &LogView {
        &self.election.log
    }

    pub fn lease_version(&self) -> Option<Version> {
        self.election.log.stored.version
    }

    pub fn is_holder(&self) -> bool {
        self.election.is_holder()
    }

    /// The epoch, while this process holds the lease and follows the log.
    pub fn epoch(&self) -> Option<u64> {
        (self.election.is_holder() && self.election.log.is_current).then_some(self.lease().epoch)
    }

    /// The same, once it may push over its connection.
    pub fn pushing_epoch(&self) -> Option<u64> {
        let (discovery, _) = self.session.as_ref()?;
        let is_ready = discovery.is_complete && self.election.has_connection(&discovery.connection);
        self.epoch().filter(|_| is_ready && self.election.wants_lease())
    }

    /// Whether the lease has the roster as it is.
    pub fn is_saved(&self) -> bool {
        self.election.has_roster
    }

    /// The epoch and revision of the holder's roster, if this is a copy of it.
    pub fn mirrored(&self) -> Option<(u64, u64)> {
        self.mirrored.as_ref().map(|(heartbeat, _)| (heartbeat.epoch, heartbeat.revision))
    }

    /// Whether the roster has every server that this version of the lease has.
    pub fn includes(&self, version: Option<Version>) -> bool {
        let own = self.election.is_holder().then(|| self.lease_version());
        own.or(self.mirrored.as_ref().map(|(heartbeat, _)| heartbeat.version)).is_some_and(|has| has >= version)
    }

    /// Whether a server has answered over the connection.
    pub fn is_connected(&self) -> bool {
        self.session.as_ref().is_some_and(|(discovery, _)| discovery.has_answered)
    }

    /// Whether every server has had the time to get into the roster.
    pub fn is_complete(&self) -> bool {
        self.is_connected() && (self.mirrored.is_some() || self.session.as_ref().is_some_and(|(it, _)| it.is_complete))
    }

    fn apply(&mut self, event: Event, now: Instant) {
        match event {
            Event::Tick => {}
            Event::Configured(timeouts) => {
                (self.timeouts, self.election.timeout) = (timeouts, lease_timeout(timeouts));
                self.roster.absent_after = timeouts.absent_after;
            }
            Event::Connected(url, connection) => {
                self.mirrored.take_if(|_| self.roster.url.as_ref() != Some(&url));
                self.session = Some((Discovery::new(url, connection, now), Inspections::default()));
                self.begin_round(now);
            }
            Event::Disconnected => {
                if self.session.take().is_some_and(|(discovery, _)| discovery.has_answered) {
                    self.session_lost_at = Some(now);
                }
                self.out.has_changed = true;
                self.out.actions.retain(|action| matches!(action, Action::Save { .. } | Action::Forgot(_)));
            }
            Event::Answer(answer) => self.on_answer(answer, now),
            Event::Announced(Announcement::Stats(id)) => {
                let is_counted = |one: &Member| one.no_operator || !(one.left || self.roster.is_absent(one, now));
                if !self.roster.get(&id).is_some_and(is_counted) {
                    self.call_roll();
                }
            }
            Event::Announced(Announcement::LameDuck(id)) => self.roster.announced(&id, false),
            Event::Announced(Announcement::Shutdown(id)) => {
                self.roster.announced(&id, true);
                self.out.has_changed = true;
                self.out.push(Action::Retry);
            }
            Event::Facts(server, facts) => self.inspect(now, |it| it.on_facts(&server, facts)),
            Event::Closed(connection, was_open) => self.inspect(now, |it| it.on_closed(&connection, was_open)),
            Event::Probed(server, probed) => self.inspect(now, |it| it.on_probed(&server, probed)),
            Event::CaughtUp(server, after) => {
                // What was read before is from before these accounts were marked.
                let round = self.session.as_mut().map(|(discovery, _)| &mut discovery.delivered_through);
                for delivered in round.into_iter().chain([&mut self.election.log.delivered_through]) {
                    *delivered = after.unwrap_or(Version::MAX).min(*delivered);
                }
                self.inspect(now, |it| it.on_caught_up(&server, after.is_some()));
            }
            Event::Log(log) => {
                let before = &self.election.log;
                self.out.has_changed |= (log.stored.version, log.is_current, log.is_eligible)
                    != (before.stored.version, before.is_current, before.is_eligible);
                if self.election.observe(log, now) {
                    self.take_over(now);
                }
            }
            Event::Saved { failed } => self.election.saved(failed, now),
            Event::Heartbeat(heartbeat) => self.on_heartbeat(heartbeat, now),
            Event::Fence(connections) => {
                connections.iter().for_each(|connection| self.roster.abandon(connection));
                self.out.has_changed = true;
                self.call_roll();
            }
            Event::Starting { name, since } => {
                self.roster.starting(&name, since, now);
                self.out.has_changed = true;
                self.call_roll();
            }
            Event::Stop => (self.election.is_stopping, self.out.has_changed) = (true, true),
        }
    }

    /// Does what the time and the last event have made due.
    fn advance(&mut self, now: Instant) -> bool {
        if self.mirrored.take_if(|(_, heard_at)| now >= *heard_at + self.election.timeout).is_some() {
            self.discover_again(now);
        }
        if self.session.as_ref().is_some_and(|(discovery, _)| now >= discovery.round_ends_at) {
            self.end_round(now);
        }
        let present = self.roster.present(now).count();
        self.out.has_changed |= std::mem::replace(&mut self.present, present) != present;
        // A server that has gone with an earlier connection open may have passed a push on just before.
        let own = self.session.as_ref().map(|(discovery, _)| &discovery.connection.0);
        let unfenced = self.roster.members().filter(|it| Some(&it.id) != own && !it.abandoned.is_empty()).count();
        if unfenced < std::mem::replace(&mut self.unfenced, unfenced) && self.roster.all.len() > 1 {
            (self.roster.drained_at, self.out.has_changed) = (Some(now + ROUTE_DELAY), true);
        }
        if self.election.is_holder() {
            self.inspect(now, |it| it.check_drain());
        }
        if self.out.has_changed && self.mirrored.is_none() {
            if let Some((discovery, _)) = self.session.as_ref().filter(|(discovery, _)| discovery.has_answered) {
                self.roster.connected_through(&discovery.connection);
            }
            if self.epoch().is_some() {
                self.inspect(now, |it| it.catch_up());
            }
            self.election.compare(&mut self.roster);
        }
        self.election.save(&self.roster, self.is_connected(), &mut self.out, now);
        std::mem::take(&mut self.out.has_changed)
    }

    fn on_answer(&mut self, answer: PingReply, now: Instant) {
        let Some((discovery, _)) = &mut self.session else { return };
        let is_first = discovery.note_alive(now);
        self.out.has_changed |= is_first;
        if self.mirrored.is_some() {
            return;
        }
        if is_first {
            let outage = self.session_lost_at.map_or(Duration::MAX, |time| now - time);
            self.roster.connected(&discovery.url, &discovery.connection.0, outage, now);
            drain_after_change_of_server(&mut self.roster, &discovery.connection.0, now);
            self.out.push(Action::CheckDrift { is_suspicious: false });
        }
        // A replica that has just connected will most likely hear a holder, which saves the servers its probes.
        let inspects = self.election.is_holder() || now >= discovery.opened_at + 2 * HEARTBEAT_EVERY;
        let server = answer.id.clone();
        discovery.add(answer, &mut self.roster, &mut self.out, now);
        if inspects {
            self.inspect(now, |it| it.begin(&server));
        }
    }

    fn on_heartbeat(&mut self, mut heartbeat: Heartbeat, now: Instant) {
        if !self.election.hear(heartbeat.epoch, now) {
            return;
        }
        let url = self.session.as_ref().map(|(discovery, _)| &discovery.url);
        match (heartbeat.roster.take(), &self.mirrored) {
            (Some(roster), _) if url.is_none_or(|url| roster.is_of(url)) => {
                self.roster.mirror(roster, now);
                self.session.iter_mut().for_each(|(_, inspections)| *inspections = Inspections::default());
                self.out.has_changed = true;
            }
            (None, Some((last, heard_at))) if (last.epoch, last.revision) == (heartbeat.epoch, heartbeat.revision) => {
                self.roster.mirror_unchanged(*heard_at, now);
                self.out.has_changed |= last.version != heartbeat.version;
            }
            _ => return,
        }
        self.mirrored = Some((heartbeat, now));
    }

    fn take_over(&mut self, now: Instant) {
        self.mirrored = None;
        self.roster.take_over(self.election.lease(), now);
        if let Some((discovery, _)) = self.session.as_ref().filter(|(discovery, _)| discovery.has_answered) {
            self.roster.leave_other_cluster(&discovery.url, &discovery.connection.0);
        }
        if self.election.me.replica.is_some() {
            self.roster.drained_at = Some(now + ROUTE_DELAY);
            // Only the last holder knew which accounts it had yet to repair.
            self.roster.all.iter_mut().for_each(|member| member.behind = true);
        }
        self.discover_again(now);
        self.out.push(Action::Retry);
        self.out.push(Action::CheckDrift { is_suspicious: false });
    }

    fn discover_again(&mut self, now: Instant) {
        self.session.iter_mut().for_each(|(discovery, _)| discovery.is_complete = false);
        self.out.has_changed = true;
        self.begin_round(now);
    }

    fn begin_round(&mut self, now: Instant) {
        if let Some((discovery, _)) = &mut self.session {
            discovery.delivered_through = self.election.log.delivered_through;
            discovery.begin_round(self.mirrored.is_some(), self.timeouts.deadline, &mut self.out, now);
        }
    }

    fn end_round(&mut self, now: Instant) {
        let Some((discovery, _)) = &mut self.session else { return };
        let was_roll_call = discovery.end_round(
            self.mirrored.is_none().then_some(&mut self.roster),
            self.timeouts.deadline,
            &mut self.out,
            now,
        );
        if let Some(limit) = self.timeouts.forget_after.filter(|_| was_roll_call && self.epoch().is_some()) {
            for server in self.roster.forget(now, |_, absent_for| absent_for >= limit) {
                self.out.push(Action::Forgot(server));
                self.out.push(Action::Retry);
            }
        }
        self.begin_round(now);
    }

    fn call_roll(&mut self) {
        if let Some((discovery, _)) = self.session.as_mut().filter(|_| self.mirrored.is_none()) {
            discovery.call_roll(&mut self.out);
        }
    }

    fn inspect(&mut self, now: Instant, step: impl FnOnce(&mut Inspector)) {
        let is_holder = self.epoch().is_some();
        if let Some((discovery, state)) = self.session.as_mut().filter(|_| self.mirrored.is_none()) {
            let (roster, out, own_server) = (&mut self.roster, &mut self.out, discovery.connection.0.as_str());
            step(&mut Inspector { state, roster, out, own_server, is_holder, now });
        }
    }
}

/// The server of an earlier connection may have gone, and have passed a push on just before.
fn drain_after_change_of_server(roster: &mut Roster, own_server: &str, now: Instant) {
    if roster.all.len() > 1 && roster.all.iter().any(|member| member.id != own_server && !member.abandoned.is_empty()) {
        roster.drained_at = Some(now + ROUTE_DELAY);
    }
}

fn lease_timeout(timeouts: Timeouts) -> Duration {
    (timeouts.deadline / 2).clamp(4 * HEARTBEAT_EVERY, 6 * HEARTBEAT_EVERY)
}
