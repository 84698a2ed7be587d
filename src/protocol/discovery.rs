//! The roll calls over one connection: a round each second.

use std::time::Duration;

use tokio::time::Instant;

use super::{
    events::{Action, Effects},
    roster::Roster,
};
use crate::{
    model::{ClusterUrl, ConnectionId, Version},
    nats::{PingReply, RollCall},
};

const ROUND: Duration = Duration::from_secs(1);
const CALLS_PER_ROUND: usize = 5;

#[derive(Debug)]
pub(super) struct Discovery {
    pub url: ClusterUrl,
    pub connection: ConnectionId,
    pub opened_at: Instant,
    /// The first answer shows that the credentials are the system account's.
    pub has_answered: bool,
    /// Whether every server has had the time to answer.
    pub is_complete: bool,
    pub round_ends_at: Instant,
    /// Every change up to here had been delivered when the round began.
    pub delivered_through: Version,
    heard_at: Instant,
    answers: RollCall,
    /// 0 in a round that only pings.
    calls: usize,
}

impl Discovery {
    pub fn new(url: ClusterUrl, connection: ConnectionId, now: Instant) -> Self {
        Self {
            url,
            connection,
            opened_at: now,
            has_answered: false,
            is_complete: false,
            round_ends_at: now,
            delivered_through: 0,
            heard_at: now,
            answers: RollCall::default(),
            calls: 0,
        }
    }

    /// A replica that mirrors the holder's roster only checks that its own connection works.
    pub fn begin_round(&mut self, only_pings: bool, deadline: Duration, out: &mut Effects, now: Instant) {
        (self.round_ends_at, self.answers, self.calls) = (now + ROUND.min(deadline / 4), RollCall::default(), 0);
        out.push(Action::BeginRound);
        if only_pings { out.push(Action::Ping) } else { self.call_roll(out) }
    }

    pub fn call_roll(&mut self, out: &mut Effects) {
        if self.calls < CALLS_PER_ROUND {
            self.calls += 1;
            out.push(Action::CallRoll);
        }
    }

    /// Says whether it is the first answer.
    pub fn note_alive(&mut self, now: Instant) -> bool {
        self.heard_at = now;
        !std::mem::replace(&mut self.has_answered, true)
    }

    pub fn add(&mut self, answer: PingReply, roster: &mut Roster, out: &mut Effects, now: Instant) {
        out.has_changed |= roster.heard(&answer, now);
        self.answers.add(answer);
        roster.known_servers = roster.known_servers.max(self.answers.known_servers());
        if !self.is_complete && self.calls > 0 && self.answers.is_complete() {
            (self.is_complete, out.has_changed) = (true, true);
        }
    }

    /// Says whether it was a roll call that servers answered. There is no roster to keep while the holder's is mirrored.
    pub fn end_round(
        &mut self,
        roster: Option<&mut Roster>,
        deadline: Duration,
        out: &mut Effects,
        now: Instant,
    ) -> bool {
        // A round that ends late says nothing: this process may have been frozen, with the answers waiting.
        if now >= self.round_ends_at + ROUND {
            return false;
        }
        if self.heard_at + ROUND.min(deadline / 4) < self.round_ends_at && now - self.heard_at > deadline / 3 {
            out.push(Action::Reconnect);
        }
        let Some(roster) = roster.filter(|_| self.calls > 0 && !self.answers.is_empty()) else { return false };
        let peers = self.answers.peers_of(|answer| roster.get(&answer.id).is_none_or(|member| !member.no_operator));
        roster.known_servers = self.answers.known_servers();
        roster.end_round(&peers, self.delivered_through, now);
        (self.is_complete, out.has_changed) = (true, true);
        true
    }
}
