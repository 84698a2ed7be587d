use std::time::Duration;

use tokio::time::Instant;

use super::*;
use crate::{
    model::{Lease, Outcome},
    nats::{Ack, PingReply},
};

const ABSENT_AFTER: Duration = Duration::from_secs(4);

/// A roster and a clock that moves a second with each roll call.
struct Rounds {
    roster: Roster,
    now: Instant,
    count: i64,
}

impl Rounds {
    fn after(answers: &[(&str, &str)]) -> Self {
        let now = Instant::now();
        let mut rounds = Self { roster: Roster::restore(&Lease::default(), ABSENT_AFTER, now), now, count: 0 };
        rounds.run(2, answers, &[]);
        answers.iter().for_each(|(id, _)| rounds.roster.get_mut(id).unwrap().behind = false);
        rounds.run(1, answers, &[]);
        rounds
    }

    fn run(&mut self, rounds: usize, answers: &[(&str, &str)], peers: &[String]) {
        for _ in 0..rounds {
            self.now += Duration::from_millis(1);
            for (id, name) in answers {
                let presence = PingReply {
                    id: id.to_string(),
                    name: name.to_string(),
                    peers: Vec::new(),
                    known_servers: 1,
                    time: None,
                    started: id[1..].parse().ok(),
                };
                self.roster.heard(&presence, self.now);
                self.roster.answered(id, Some(self.now));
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

    let lease = Lease { servers: rounds.roster.all.iter().map(Member::stored).collect(), ..Lease::default() };
    rounds.roster = Roster::restore(&lease, ABSENT_AFTER, rounds.now);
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
fn nor_does_one_whose_replica_has_told_of_its_start_in_that_round() {
    let mut rounds = Rounds::after(&[("A1", "a")]);
    rounds.roster.starting("a", rounds.now, rounds.now);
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
fn a_lame_duck_has_to_confirm_until_it_is_quiet_and_its_routes_are_closed() {
    let mut rounds = Rounds::after(&[("A1", "a"), ("B1", "b")]);
    rounds.roster.announced("B1", false);
    rounds.run(3, &[("A1", "a"), ("B1", "b")], &[]);
    assert_eq!(rounds.ids(), ["A1", "B1"]);
    rounds.run(5, &[("A1", "a")], &["b".into()]);
    assert_eq!(rounds.roster.absent(rounds.now), ["b"]);
    rounds.run(1, &[("A1", "a")], &[]);
    assert_eq!(rounds.ids(), ["A1"]);
}

#[test]
fn a_server_that_has_started_again_counts_before_it_answers() {
    let mut rounds = Rounds::after(&[("A1", "a"), ("B1", "b")]);
    rounds.roster.announced("B1", true);
    rounds.roster.starting("b", rounds.now, rounds.now);
    rounds.run(5, &[("A1", "a")], &[]);
    assert_eq!(rounds.roster.absent(rounds.now), ["b"]);
    rounds.run(1, &[("A1", "a"), ("B2", "b")], &[]);
    assert_eq!(rounds.ids(), ["A1", "B2"]);

    // Neither a name that no server has had, nor a server that runs, leaves a ghost.
    rounds.roster.starting("c", rounds.now, rounds.now);
    rounds.roster.starting("a", rounds.now, rounds.now);
    rounds.run(2, &[("A1", "a"), ("B2", "b")], &[]);
    assert_eq!(rounds.ids(), ["A1", "B2"]);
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

#[test]
fn the_last_answer_of_a_server_that_has_shut_down_and_been_replaced_leaves_no_ghost() {
    let mut rounds = Rounds::after(&[("A1", "a")]);
    rounds.roster.announced("A1", true);
    rounds.run(1, &[("A2", "a"), ("A1", "a")], &[]);
    rounds.run(1, &[("A2", "a")], &[]);
    assert_eq!(rounds.ids(), ["A2"]);
}

#[test]
fn a_frozen_server_keeps_its_connections_to_close_when_it_is_taken_to_be_starting() {
    let mut rounds = Rounds::after(&[("A1", "a"), ("B1", "b")]);
    rounds.roster.abandon(&("B1".into(), 7));
    rounds.roster.starting("b", rounds.now, rounds.now);
    rounds.run(5, &[("A1", "a")], &[]);
    assert_eq!(rounds.roster.absent(rounds.now), ["b"]);
    rounds.run(1, &[("A1", "a"), ("B1", "b")], &[]);
    assert_eq!(rounds.ids(), ["A1", "B1"]);
    assert!(rounds.roster.may_get_stale_push(rounds.now));
}

#[test]
fn an_absent_server_stays_absent_though_it_acknowledges_a_push() {
    let mut rounds = Rounds::after(&[("A1", "a"), ("B1", "b")]);
    rounds.run(4, &[("A1", "a")], &[]);
    let mut acks = verdict::Acks::default();
    acks.add(Ack { server: Some("B1".into()), outcome: Outcome::Confirmed, reason: None, cache_skipped: false });
    assert_eq!(acks.judge(&rounds.roster, Pushed::default(), rounds.now).absent, ["b"]);
}
