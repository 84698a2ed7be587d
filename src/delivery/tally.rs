//! Whether the replies so far add up to "every server enforces it".

use std::collections::HashMap;

use tokio::time::Instant;

use super::Need;
use crate::{
    claims::OperatorKey,
    model::{Code, Failure, Outcome, ServerOutcome},
    nats::{Ack, Member, Roster, Wiring},
};

#[derive(Default)]
pub struct Tally {
    acks: HashMap<String, Ack>,
    /// Why the latest reply that names no server counts for nothing.
    stray: Option<String>,
}

/// What is being delivered.
#[derive(Debug, Clone, Copy)]
pub struct Parcel {
    pub issuer: Option<OperatorKey>,
    /// A server that holds an expired account refuses its JWT, and admits nobody. A read-back has to show that.
    pub expired: bool,
}

#[derive(Debug, Default)]
pub struct Verdict {
    pub servers: Vec<ServerOutcome>,
    pub absent: Vec<String>,
    /// Servers that replied and are not in the roster yet. Nothing is known of their wiring.
    pub strangers: usize,
    stray: Option<String>,
}

impl Tally {
    /// A server has one voice: a later reply can take a confirmation back, and cannot give one.
    pub fn add(&mut self, ack: Ack) {
        match ack.server.clone() {
            None => self.stray = ack.reason,
            Some(id) if ack.outcome == Outcome::Confirmed => drop(self.acks.entry(id).or_insert(ack)),
            Some(id) => drop(self.acks.insert(id, ack)),
        }
    }

    /// The servers whose `cache` resolver did not apply the JWT.
    pub fn skipped(&self) -> impl Iterator<Item = &String> {
        self.acks.iter().filter(|(_, ack)| ack.cache_skipped).map(|(id, _)| id)
    }

    pub fn judge(&self, roster: &Roster, parcel: Parcel, now: Instant) -> Verdict {
        let mut verdict = Verdict { stray: self.stray.clone(), ..Verdict::default() };
        let entry = |id: &str, name: &str, (outcome, reason)| ServerOutcome {
            id: id.to_owned(),
            name: name.to_owned(),
            outcome,
            reason,
        };
        for member in roster.members() {
            match self.acks.get(&member.id) {
                None if roster.is_absent(member, now) => verdict.absent.push(member.name.clone()),
                ack => verdict.servers.push(entry(&member.id, &member.name, outcome(member, ack, parcel))),
            }
        }
        for id in self.acks.keys().filter(|id| !roster.knows(id)) {
            verdict.servers.push(entry(id, id, (Outcome::Silent, Some("it has not answered the roll call".into()))));
            verdict.strangers += 1;
        }
        verdict.servers.sort_by(|a, b| a.name.cmp(&b.name));
        verdict.absent.sort();
        verdict
    }
}

fn outcome(member: &Member, ack: Option<&Ack>, parcel: Parcel) -> (Outcome, Option<String>) {
    if let Some(issuer) = parcel.issuer.filter(|&issuer| member.trusts(issuer) == Some(false)) {
        return (
            Outcome::Untrusted,
            Some(format!("it does not trust {issuer}; a server learns keys only by a restart")),
        );
    }
    match (&member.wiring, ack) {
        (Wiring::Broken(reason), _) => (Outcome::NotWired, Some(reason.clone())),
        (_, None) => (Outcome::Silent, None),
        _ if !member.inspected => (Outcome::Silent, Some("it has not answered the wiring probe".into())),
        (Wiring::Url, Some(ack)) if parcel.expired && ack.outcome == Outcome::Refused => (Outcome::Confirmed, None),
        (_, Some(ack)) => (ack.outcome, ack.reason.clone()),
    }
}

impl Verdict {
    pub fn has(&self, outcome: Outcome) -> bool {
        self.servers.iter().any(|server| server.outcome == outcome)
    }

    pub fn overrule(&mut self, id: &str, outcome: Outcome, reason: String) {
        for server in self.servers.iter_mut().filter(|server| server.id == id) {
            (server.outcome, server.reason) = (outcome, Some(reason.clone()));
        }
    }

    /// `None` if the present servers have confirmed. A failure also names the absent ones, if they are needed.
    pub fn failure_among_present(&self, need: Need) -> Option<Failure> {
        self.failure(Need::WhoIsThere).and_then(|_| self.failure(need))
    }

    /// `None` if the change is delivered.
    pub fn failure(&self, need: Need) -> Option<Failure> {
        let unconfirmed = self.servers.iter().filter(|server| server.outcome != Outcome::Confirmed);
        let mut causes: Vec<String> = unconfirmed
            .map(|server| format!("{}: {}", server.name, server.reason.as_deref().unwrap_or("it did not reply")))
            .collect();
        if need == Need::Everyone || self.servers.is_empty() {
            causes.extend(self.absent.iter().map(|name| {
                format!("{name}: it is absent, and if it is gone for good an administrator can forget it")
            }));
        }
        let code = if self.has(Outcome::NotWired) {
            Code::ResolverNotWired
        } else if self.has(Outcome::Untrusted) {
            Code::SigningKeyUntrusted
        } else if self.servers.is_empty() {
            causes.insert(0, "no server answers".into());
            Code::ClusterUnavailable
        } else if causes.is_empty() {
            return None;
        } else {
            Code::Undelivered
        };
        causes.extend(self.stray.clone());
        Some(Failure::new(code, format!("not every server has confirmed ({})", causes.join("; "))))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::{model::RosterRecord, nats::Presence};

    const PATIENCE: Duration = Duration::from_secs(4);

    fn judge(acks: &[(Option<&str>, Outcome)], need: Need, b_quiet_for: Duration) -> Option<Failure> {
        verdict(acks, b_quiet_for).failure(need)
    }

    /// Servers a and b are wired. b was last heard `b_quiet_for` ago.
    fn verdict(acks: &[(Option<&str>, Outcome)], b_quiet_for: Duration) -> Verdict {
        let (start, mut tally) = (Instant::now(), Tally::default());
        let now = start + b_quiet_for;
        let mut roster = Roster::restore(RosterRecord::default(), PATIENCE, start);
        for (id, time) in [("a", now), ("b", start)] {
            roster.heard(
                &Presence { id: id.into(), name: id.into(), peers: Vec::new(), known_servers: 2, time: None },
                time,
            );
            let member = roster.get_mut(id).unwrap();
            (member.wiring, member.inspected) = (Wiring::Url, true);
        }
        for &(server, outcome) in acks {
            let reason = (outcome != Outcome::Confirmed).then(|| "its reason".into());
            tally.add(Ack { server: server.map(str::to_owned), outcome, reason, cache_skipped: false });
        }
        tally.judge(&roster, Parcel { issuer: None, expired: false }, now)
    }

    #[test]
    fn each_server_has_to_confirm_for_itself() {
        let [a, b, stranger] = ["a", "b", "c"].map(|id| (Some(id), Outcome::Confirmed));
        let b_refuses = (Some("b"), Outcome::Refused);
        assert!(judge(&[a, b], Need::Everyone, Duration::ZERO).is_none());
        for (acks, cause) in [
            (&[][..], "a: it did not reply; b: it did not reply"),
            (&[a, a], "b: it did not reply"),
            (&[a, stranger], "b: it did not reply"),
            (&[a, b, stranger], "c: it has not answered the roll call"),
            (&[a, (None, Outcome::Malformed)], "b: it did not reply; its reason"),
            (&[a, (Some("b"), Outcome::WrongAccount)], "b: its reason"),
            (&[a, b_refuses, b], "b: its reason"),
            (&[a, b, b_refuses], "b: its reason"),
        ] {
            let failure = judge(acks, Need::WhoIsThere, Duration::ZERO).unwrap();
            assert!(failure.code == Code::Undelivered && failure.detail.contains(cause), "{acks:?}: {failure}");
        }
    }

    #[test]
    fn an_absent_server_holds_up_a_change_and_not_a_new_account() {
        let a = [(Some("a"), Outcome::Confirmed)];
        assert!(judge(&a, Need::WhoIsThere, PATIENCE).is_none());
        assert!(judge(&a, Need::Everyone, PATIENCE).unwrap().detail.contains("b: it is absent"));
    }

    #[test]
    fn a_slow_server_does_not_hide_an_absent_one() {
        let failure = |acks| verdict(acks, PATIENCE).failure_among_present(Need::Everyone);
        assert!(failure(&[(Some("a"), Outcome::Confirmed)]).is_none());
        assert!(failure(&[]).unwrap().detail.contains("a: it did not reply; b: it is absent"));
    }
}
