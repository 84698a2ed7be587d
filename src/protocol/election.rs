//! Who holds the lease, when to take it, and what to write into it.
//!
//! Time decides only when a replica tries. What keeps two holders from both confirming is the log: each change comes
//! before or after the new epoch there, so whoever has applied a change knows whether it still holds the lease.

use std::time::Duration;

use tokio::time::Instant;

use super::{
    events::{Action, Effects, LogView},
    member::Member,
    roster::Roster,
};
use crate::model::{ConnectionId, Lease, Process, StoredServer};

pub const HEARTBEAT_EVERY: Duration = Duration::from_millis(500);

/// An earlier run under our own name is either gone or a duplicate, and a duplicate sends heartbeats.
const OWN_NAME_TIMEOUT: Duration = Duration::from_secs(1);

/// How stale `holds_through` may be in the lease. That only costs pushes.
const SAVE_PROGRESS_EVERY: Duration = Duration::from_secs(60);
const SAVE_AGAIN_AFTER: Duration = Duration::from_millis(250);

#[derive(Debug)]
pub(super) struct Election {
    pub me: Process,
    pub log: LogView,
    /// For how long a holder may be silent.
    pub timeout: Duration,
    pub is_stopping: bool,
    /// Whether the lease has the roster as it is, progress aside.
    pub has_roster: bool,
    /// From when the holder's silence counts.
    silent_since: Instant,
    ran_at: Instant,
    is_saving: bool,
    saved_at: Instant,
    save_again_at: Instant,
}

impl Election {
    pub fn new(me: Process, log: LogView, timeout: Duration, now: Instant) -> Self {
        Self {
            me,
            log,
            timeout,
            is_stopping: false,
            has_roster: false,
            silent_since: now,
            ran_at: now,
            is_saving: false,
            saved_at: now,
            save_again_at: now,
        }
    }

    pub fn lease(&self) -> &Lease {
        &self.log.stored.lease
    }

    pub fn is_holder(&self) -> bool {
        self.lease().holder.as_ref() == Some(&self.me)
    }

    pub fn wants_lease(&self) -> bool {
        self.log.is_eligible && !self.is_stopping
    }

    /// Whether the next holder will close this connection.
    pub fn has_connection(&self, (server, client): &ConnectionId) -> bool {
        self.lease().servers.iter().any(|stored| stored.id == *server && stored.connections.contains(client))
    }

    /// Says whether this process has just become the holder.
    pub fn observe(&mut self, log: LogView, now: Instant) -> bool {
        let was_holder = self.is_holder();
        if log.stored.lease.epoch != self.lease().epoch {
            self.silent_since = now;
        }
        self.log = log;
        self.is_holder() && !was_holder
    }

    /// Says whether a heartbeat counts. One of a later epoch does, since our store may be behind.
    pub fn hear(&mut self, epoch: u64, now: Instant) -> bool {
        let counts = !self.is_holder() && epoch >= self.lease().epoch;
        if counts {
            self.silent_since = now;
        }
        counts
    }

    /// Silence counts only while this process runs, and could have heard the holder.
    pub fn note_running(&mut self, now: Instant) {
        let was_frozen = now - std::mem::replace(&mut self.ran_at, now) > 2 * HEARTBEAT_EVERY;
        if was_frozen || !self.log.is_current {
            self.silent_since = now;
        }
    }

    pub fn compare(&mut self, roster: &mut Roster) {
        let lease = self.lease();
        let is_same = |(stored, member): (&StoredServer, &Member)| {
            *stored == StoredServer { holds_through: stored.holds_through, ..member.stored() }
        };
        for member in &mut roster.all {
            member.is_saved = lease.servers.iter().any(|stored| stored.id == member.id && !stored.left);
        }
        let is_alike = lease.url == roster.url && lease.servers.len() == roster.all.len();
        self.has_roster = is_alike && lease.servers.iter().zip(&roster.all).all(is_same);
    }

    /// Takes, updates or gives up the lease if that is due. A replica takes it only if it `can_push`.
    pub fn save(&mut self, roster: &Roster, can_push: bool, out: &mut Effects, now: Instant) {
        if self.is_saving || now < self.save_again_at || !self.log.is_current {
            return;
        }
        let (epoch, me) = (self.lease().epoch, Some(self.me.clone()));
        let lease = if !self.is_holder() {
            if !self.wants_lease() || now < self.claim_at() || !(can_push || self.me.replica.is_none()) {
                return;
            }
            Lease { epoch: epoch + 1, holder: me, ..self.lease().clone() }
        } else if self.wants_lease() && self.has_roster && now < self.saved_at + SAVE_PROGRESS_EVERY {
            return;
        } else {
            let servers = roster.all.iter().map(Member::stored).collect();
            Lease { epoch, holder: me.filter(|_| self.wants_lease()), url: roster.url.clone(), servers }
        };
        (self.is_saving, self.saved_at) = (true, now);
        out.push(Action::Save { expected: self.log.stored.version, lease });
    }

    pub fn saved(&mut self, failed: bool, now: Instant) {
        self.is_saving = false;
        if failed {
            self.save_again_at = now + SAVE_AGAIN_AFTER;
        }
    }

    pub fn next_tick(&self) -> Instant {
        if self.is_holder() { self.save_again_at } else { self.save_again_at.max(self.claim_at()) }
    }

    fn claim_at(&self) -> Instant {
        match (self.lease().holder.as_ref().and_then(|holder| holder.replica.as_ref()), &self.me.replica) {
            (None, _) | (_, None) => self.silent_since,
            (Some(holder), Some(own)) if holder == own => self.silent_since + OWN_NAME_TIMEOUT,
            _ => self.silent_since + self.timeout,
        }
    }
}
