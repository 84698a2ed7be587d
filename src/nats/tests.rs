use std::time::Duration;

use serde_json::json;
use tokio::time::Instant;

use super::*;
use crate::{
    claims::AccountSeed,
    model::{Outcome, RosterRecord},
};

const PATIENCE: Duration = Duration::from_secs(4);

#[test]
fn only_a_2xx_for_this_account_from_a_named_server_without_an_error_confirms() {
    let (account, other) = (AccountSeed::generate().public(), AccountSeed::generate().public());
    let (server, good) = (json!({"id": "N1"}), json!({"code": 200, "account": account, "message": "jwt updated"}));
    for (reply, outcome, reason) in [
        (json!({"server": server, "data": good}), Outcome::Confirmed, ""),
        (json!({"server": server, "data": good, "error": null}), Outcome::Confirmed, ""),
        (json!({"server": server, "data": {"code": 200}}), Outcome::Malformed, "no account"),
        (json!({"server": server, "data": {"code": "200", "account": account}}), Outcome::Malformed, "no code"),
        (
            json!({"server": server, "data": {"code": 500, "account": account, "message": "disk\nfull"}}),
            Outcome::Refused,
            "500 disk full",
        ),
        (json!({"server": server, "data": {"code": 300, "account": account}}), Outcome::Refused, "300"),
        (
            json!({"server": server, "data": good, "error": {"description": "validation failed"}}),
            Outcome::Refused,
            "validation failed",
        ),
        (json!({"server": server, "data": good, "error": "no"}), Outcome::Refused, "no"),
        (json!({"server": server, "data": good, "error": {}}), Outcome::Refused, "{}"),
        (json!({"server": server, "data": {"code": 200, "account": other}}), Outcome::WrongAccount, "another account"),
        (json!({"server": server}), Outcome::Malformed, "no code"),
        (json!({"data": good}), Outcome::Malformed, "which server"),
        (json!({"server": {"id": "N1.>"}, "data": good}), Outcome::Malformed, "which server"),
        (good.clone(), Outcome::Malformed, "which server"),
        (json!([200]), Outcome::Malformed, "which server"),
    ] {
        let ack = Ack::read(reply.to_string().as_bytes(), account);
        assert_eq!(ack.outcome, outcome, "{reply}");
        assert!(ack.reason.unwrap_or_default().contains(reason), "{reply}");
    }
    for reply in [&b""[..], b"+OK", b"{\"server\":", b"\xFF"] {
        assert_eq!(Ack::read(reply, account).outcome, Outcome::Malformed);
    }
}

/// A roster and a clock that moves a second with each roll call.
struct Rounds {
    roster: Roster,
    now: Instant,
    count: i64,
}

impl Rounds {
    fn after(answers: &[(&str, &str)]) -> Self {
        let now = Instant::now();
        let mut rounds = Self { roster: Roster::restore(RosterRecord::default(), PATIENCE, now), now, count: 0 };
        rounds.run(2, answers, &[]);
        answers.iter().for_each(|(id, _)| rounds.roster.get_mut(id).unwrap().behind = false);
        rounds.run(1, answers, &[]);
        rounds
    }

    fn run(&mut self, rounds: usize, answers: &[(&str, &str)], peers: &[String]) {
        for _ in 0..rounds {
            for (id, name) in answers {
                let presence = Presence {
                    id: id.to_string(),
                    name: name.to_string(),
                    peers: Vec::new(),
                    known_servers: 1,
                    time: None,
                };
                self.roster.heard(&presence, self.now);
            }
            (self.now, self.count) = (self.now + Duration::from_secs(1), self.count + 1);
            self.roster.end_round(peers, self.count, self.now);
        }
    }

    fn ids(&self) -> Vec<&str> {
        self.roster.members().map(|member| member.id.as_str()).collect()
    }
}

#[test]
fn a_quiet_server_is_absent_until_it_returns_under_its_name_and_keeps_its_place_in_the_log() {
    let mut rounds = Rounds::after(&[("A1", "a"), ("B1", "b")]);
    rounds.run(2, &[("A1", "a")], &[]);
    assert!(rounds.roster.absent(rounds.now).is_empty());
    rounds.run(2, &[("A1", "a")], &[]);
    assert_eq!(rounds.roster.absent(rounds.now), ["b"]);

    rounds.roster = Roster::restore(rounds.roster.record(), PATIENCE, rounds.now);
    rounds.run(1, &[("A1", "a"), ("B2", "b")], &[]);
    assert_eq!(rounds.ids(), ["A1", "B2"]);
    let returned = rounds.roster.get_mut("B2").unwrap();
    assert_eq!((returned.behind, returned.holds_through), (true, 3));
}

#[test]
fn a_server_that_restarts_within_one_round_leaves_no_ghost() {
    let mut rounds = Rounds::after(&[("A1", "a")]);
    rounds.run(1, &[("A1", "a"), ("A2", "a")], &[]);
    rounds.run(1, &[("A2", "a")], &[]);
    assert_eq!(rounds.ids(), ["A2"]);
}

#[test]
fn two_servers_with_one_name_both_have_to_confirm() {
    let mut rounds = Rounds::after(&[("A1", "0.0.0.0:4222"), ("B1", "0.0.0.0:4222")]);
    rounds.run(5, &[("B1", "0.0.0.0:4222")], &[]);
    assert_eq!((rounds.ids(), rounds.roster.absent(rounds.now).len()), (vec!["A1", "B1"], 1));
}

#[test]
fn a_lame_duck_has_to_confirm_until_it_goes_quiet() {
    let mut rounds = Rounds::after(&[("A1", "a"), ("B1", "b")]);
    rounds.roster.announced_lame_duck("B1");
    rounds.run(3, &[("A1", "a"), ("B1", "b")], &[]);
    assert_eq!(rounds.ids(), ["A1", "B1"]);
    rounds.run(1, &[("A1", "a")], &["b".into()]);
    assert_eq!(rounds.ids(), ["A1"]);
}

#[test]
fn a_server_that_only_its_peers_know_has_to_confirm_until_it_is_forgotten() {
    let mut rounds = Rounds::after(&[("A1", "a")]);
    rounds.run(5, &[("A1", "a")], &["b".into()]);
    assert_eq!(rounds.roster.absent(rounds.now), ["b"]);
    assert_eq!(rounds.roster.forget(rounds.now, |_, _| true), ["b"]);
    rounds.run(1, &[("A1", "a")], &["b".into()]);
    assert_eq!(rounds.ids(), ["A1"]);
}

#[test]
fn servers_are_named_in_order_whichever_answered_first() {
    let mut rounds = Rounds::after(&[("C1", "c"), ("A1", "a"), ("B1", "b")]);
    rounds.run(4, &[("A1", "a")], &[]);
    assert_eq!(rounds.roster.absent(rounds.now), ["b", "c"]);
}
