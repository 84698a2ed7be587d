//! Whether the replies so far add up to "every server enforces it".

use std::collections::BTreeMap;

use tokio::time::Instant;

use super::{
    member::{Member, Wiring},
    roster::Roster,
};
use crate::{
    claims::{OperatorKey, UnixTime, text::shell_word},
    model::{Account, Code, Failure, Need, Outcome, ServerOutcome},
    nats::Ack,
};

#[derive(Debug, Default)]
pub(super) struct Acks {
    acks: BTreeMap<String, Ack>,
    /// Why the latest reply that names no server counts for nothing.
    stray: Option<String>,
}

/// What matters of the JWT that was pushed.
#[derive(Debug, Clone, Copy, Default)]
pub struct Pushed {
    pub issuer: Option<OperatorKey>,
    /// A server that holds an expired account refuses its JWT, and admits nobody. A read-back has to show that.
    pub expired: bool,
}

impl Pushed {
    pub fn of(account: &Account, now: UnixTime) -> Self {
        Self { issuer: account.served.issuer, expired: account.has_expired(now) }
    }
}

#[derive(Debug, Default)]
pub(super) struct Verdict {
    pub servers: Vec<ServerOutcome>,
    pub absent: Vec<String>,
    stray: Option<String>,
}

impl Acks {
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

    pub fn judge(&self, roster: &Roster, pushed: Pushed, now: Instant) -> Verdict {
        let mut verdict = Verdict { servers: Vec::new(), absent: roster.absent(now), stray: self.stray.clone() };
        let entry = |id: &str, name: &str, (outcome, reason)| ServerOutcome {
            id: id.to_owned(),
            name: name.to_owned(),
            outcome,
            reason,
        };
        // An absent server's acknowledgement does not count, as nobody has waited for its replica.
        for member in roster.present(now) {
            verdict.servers.push(entry(&member.id, &member.name, outcome(member, self.acks.get(&member.id), pushed)));
        }
        for id in self.acks.keys().filter(|id| !roster.knows(id)) {
            verdict.servers.push(entry(id, id, (Outcome::Silent, Some("it has not answered the roll call".into()))));
        }
        verdict.servers.sort_by(|a, b| a.name.cmp(&b.name));
        verdict
    }
}

/// Says what to do about an absent server. Its name is its own text, and the command is meant for a shell.
pub fn absence(cluster: &str, server: &str) -> String {
    let argument = shell_word(server);
    format!(
        "{server}: it is absent, and may still be serving; if it is gone for good, run `claimward clusters forget {cluster} {argument}`"
    )
}

fn outcome(member: &Member, ack: Option<&Ack>, pushed: Pushed) -> (Outcome, Option<String>) {
    if let Some(issuer) = pushed.issuer.filter(|&issuer| member.trusts(issuer) == Some(false)) {
        return (
            Outcome::Untrusted,
            Some(format!("it does not trust {issuer}; a server learns keys only by a restart")),
        );
    }
    match (&member.wiring, ack) {
        (Wiring::Broken(reason), _) => (Outcome::NotWired, Some(reason.clone())),
        (_, None) => (Outcome::Silent, None),
        _ if !member.inspected => (Outcome::Silent, Some("it has not answered the wiring probe".into())),
        _ if !member.is_saved => (Outcome::Silent, Some("it is not in the stored roster yet".into())),
        (Wiring::Url, Some(ack)) if pushed.expired && ack.outcome == Outcome::Refused => (Outcome::Confirmed, None),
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
    pub fn failure_among_present(&self, cluster: &str, need: Need) -> Option<Failure> {
        self.failure(cluster, Need::WhoIsThere).and_then(|_| self.failure(cluster, need))
    }

    /// `None` if the change is delivered.
    pub fn failure(&self, cluster: &str, need: Need) -> Option<Failure> {
        let unconfirmed = self.servers.iter().filter(|server| server.outcome != Outcome::Confirmed);
        let mut causes: Vec<String> = unconfirmed
            .map(|server| format!("{}: {}", server.name, server.reason.as_deref().unwrap_or("it did not reply")))
            .collect();
        if need == Need::Everyone || self.servers.is_empty() {
            causes.extend(self.absent.iter().map(|name| absence(cluster, name)));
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
    use crate::{model::Lease, nats::PingReply};

    const ABSENT_AFTER: Duration = Duration::from_secs(4);

    fn judge(acks: &[(Option<&str>, Outcome)], need: Need, b_quiet_for: Duration) -> Option<Failure> {
        verdict(acks, b_quiet_for).failure("main", need)
    }

    /// Servers a and b are wired. b was last heard `b_quiet_for` ago.
    fn verdict(acks: &[(Option<&str>, Outcome)], b_quiet_for: Duration) -> Verdict {
        let (start, mut counted) = (Instant::now(), Acks::default());
        let now = start + b_quiet_for;
        let mut roster = Roster::restore(&Lease::default(), ABSENT_AFTER, start);
        for (id, time) in [("a", now), ("b", start)] {
            roster.heard(
                &PingReply {
                    id: id.into(),
                    name: id.into(),
                    peers: Vec::new(),
                    known_servers: 2,
                    time: None,
                    started: None,
                },
                time,
            );
            let member = roster.get_mut(id).unwrap();
            (member.wiring, member.inspected, member.is_saved) = (Wiring::Url, true, true);
        }
        for &(server, outcome) in acks {
            let reason = (outcome != Outcome::Confirmed).then(|| "its reason".into());
            counted.add(Ack { server: server.map(str::to_owned), outcome, reason, cache_skipped: false });
        }
        counted.judge(&roster, Pushed { issuer: None, expired: false }, now)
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
        assert!(judge(&a, Need::WhoIsThere, ABSENT_AFTER).is_none());
        assert!(judge(&a, Need::Everyone, ABSENT_AFTER).unwrap().detail.contains("b: it is absent"));
    }

    #[test]
    fn a_slow_server_does_not_hide_an_absent_one() {
        let failure = |acks| verdict(acks, ABSENT_AFTER).failure_among_present("main", Need::Everyone);
        assert!(failure(&[(Some("a"), Outcome::Confirmed)]).is_none());
        assert!(failure(&[]).unwrap().detail.contains("a: it did not reply; b: it is absent"));
    }
}
