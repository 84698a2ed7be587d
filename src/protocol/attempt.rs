//! One attempt to have an account confirmed by every server.
//!
//! The account is pushed in rounds. A round confirms a change only if it began when no older JWT could reach a server
//! any more: by a lookup, here or at another replica, or by a push over an earlier connection.

use std::{collections::BTreeSet, time::Duration};

use tokio::time::Instant;

use super::{
    holding::Holding,
    member::{Member, Wiring},
    roster::Roster,
    verdict::{Acks, Pushed, Verdict},
};
use crate::{
    model::{Failure, Need, Order, Outcome, ServerOutcome},
    nats::Ack,
};

/// A push is lost if a route drops. The pause doubles, or repeats would keep slow servers from ever answering.
const PUSH_AGAIN_AFTER: Duration = Duration::from_secs(1);

/// Replicas mostly answer within this, which saves a second push. A silent one must not hold a revocation up.
const REPLICAS_HEAD_START: Duration = Duration::from_millis(50);

/// Before a round that repeats one which a server has not applied.
const PAUSE: Duration = Duration::from_millis(25);

/// Each direct push during an attempt calls for another signature.
const MAX_SIGNATURES: usize = 3;

const NOT_LOADED: &str = "its cache resolver has not loaded the account, and may have an older JWT on disk";

/// What the driver has to do next. All but `AskReplicas` and `Wait` are finished before the next poll.
#[derive(Debug)]
pub enum Step {
    /// Ask the replicas to apply the change and, if `settle`, to wait out their lookups. [`Attempt::replicas_answered`].
    AskReplicas {
        settle: bool,
    },
    /// Adopt what the servers hold, and push with a new inbox. Report with [`Attempt::pushed`].
    Push {
        after_load: bool,
    },
    /// The same JWT or a later one, with the same inbox.
    PushAgain,
    /// Make these servers load the account. Report with [`Attempt::loaded`].
    Load(Vec<String>),
    /// Report with [`Attempt::read_back`].
    ReadBack(Vec<String>),
    /// Remember, beyond this attempt, that a directory may apply two JWTs of the account at once.
    Suspect,
    /// Only other bytes make a server look at a JWT again. Report with [`Attempt::signed`].
    SignAgain,
    /// For an acknowledgement, the replicas or a change of the view, but no longer than this.
    Wait(Instant),
    /// The lease is lost, and with it the right to confirm.
    Deposed,
    Done(Result<(), Failure>),
}

pub struct View<'a> {
    pub cluster: &'a str,
    /// The lease's, while this process may push.
    pub epoch: Option<u64>,
    pub roster: &'a Roster,
    /// The other replicas that have to answer.
    pub replicas: &'a BTreeSet<String>,
    /// Until when a server may apply an older JWT that it has looked up at this process.
    pub lookups_until: Option<Instant>,
    /// A server may have applied two JWTs at once.
    pub is_suspected: bool,
}

#[derive(Debug)]
pub struct Attempt {
    epoch: u64,
    need: Need,
    waits_for_absent: bool,
    began_at: Instant,
    deadline: Instant,
    answered: BTreeSet<String>,
    is_asking: bool,
    /// Why the replicas have not all answered. It fails the attempt once the servers have had their push.
    replicas_failure: Option<Failure>,
    round: Option<Round>,
    next_round_at: Instant,
    /// The servers that had loaded an unshowable account before it was first pushed. No load can have raced the push there.
    loaded_before: Option<BTreeSet<String>>,
    has_loaded: bool,
    has_suspected: bool,
    /// Read-backs in a row that found another JWT.
    drifts: usize,
    signatures: usize,
    next: Option<Step>,
    verdict: Verdict,
}

#[derive(Debug)]
struct Round {
    began_at: Instant,
    /// Whether it began when no older JWT was about.
    is_final: bool,
    /// The servers whose acknowledgements count.
    ready: BTreeSet<String>,
    pushed: Pushed,
    acks: Acks,
    push_again_at: Instant,
    pause: Duration,
    /// The servers that were read back or had no need of it, and whether an overlap was suspected then.
    checked: Option<(BTreeSet<String>, bool)>,
}

impl Attempt {
    pub fn new(order: &Order, epoch: u64, deadline: Instant, now: Instant) -> Self {
        Self {
            epoch,
            need: order.need,
            waits_for_absent: order.waits_for_absent,
            began_at: now,
            deadline,
            answered: BTreeSet::new(),
            is_asking: false,
            replicas_failure: None,
            round: None,
            next_round_at: now,
            loaded_before: None,
            has_loaded: false,
            has_suspected: false,
            drifts: 0,
            signatures: 0,
            next: None,
            verdict: Verdict::default(),
        }
    }

    pub fn poll(&mut self, view: &View, now: Instant) -> Step {
        if view.epoch != Some(self.epoch) {
            return Step::Deposed;
        }
        if let Some(step) = self.next.take() {
            return step;
        }
        // An absent server's directory may have the account from before the store did.
        let roster = view.roster;
        if self.need == Need::WhoIsThere
            && roster.has_directories()
            && roster.members().any(|it| roster.is_absent(it, now))
        {
            (self.need, self.answered) = (Need::Everyone, BTreeSet::new());
        }
        if !self.is_asking && self.replicas_failure.is_none() && !view.replicas.is_subset(&self.answered) {
            self.is_asking = true;
            return Step::AskReplicas { settle: self.need == Need::Everyone };
        }
        let obstacle = self.obstacle(view, now);
        let Some(round) = &mut self.round else { return self.begin_round(view, obstacle.is_none(), now) };
        round.is_final &= obstacle.is_none() && Some(round.began_at) >= roster.drained_at;
        self.verdict = round.acks.judge(roster, round.pushed, now);

        let is_late = now >= self.deadline;
        // It has joined, returned or been inspected since the round began.
        let is_new = |member: &Member| is_ready(member, roster, self.need) && !round.ready.contains(&member.id);
        let has_new = roster.present(now).any(is_new);
        if self.verdict.has(Outcome::Untrusted) {
            return self.conclude(view.cluster);
        }
        if has_new && !is_late {
            return self.repeat_round(view, now);
        }
        if (self.verdict.has(Outcome::Silent) || self.verdict.servers.is_empty()) && !is_late {
            if now < round.push_again_at {
                return Step::Wait(round.push_again_at.min(self.wake_at(roster, now)));
            }
            round.pause *= 2;
            round.push_again_at = now + round.pause;
            return Step::PushAgain;
        }
        if let Some(failure) = self.verdict.failure_among_present(view.cluster, self.need) {
            return Step::Done(Err(failure));
        }
        if let Some(failure) = self.replicas_failure.take() {
            return Step::Done(Err(failure));
        }
        if let Some((cause, until)) = obstacle {
            return match until.unwrap_or(now) >= self.deadline && !self.is_asking {
                true => Step::Done(Err(Failure::undelivered(cause))),
                false => Step::Wait(until.unwrap_or(self.deadline).min(self.wake_at(roster, now)).max(now + PAUSE)),
            };
        }
        let is_counted = self.verdict.servers.iter().all(|server| round.ready.contains(&server.id));
        if !is_counted || (self.need == Need::Everyone && !round.is_final) {
            return match is_late {
                true => Step::Done(Err(Failure::undelivered("an older JWT may have reached a server after this one"))),
                false if is_counted => self.repeat_round(view, now),
                // It acknowledged, and has gone quiet before it could count.
                false => Step::Wait(self.wake_at(roster, now)),
            };
        }
        self.check_directories(view, now).unwrap_or_else(|| match self.verdict.failure(view.cluster, self.need) {
            Some(_) if self.waits_for_absent && !is_late => Step::Wait(self.deadline),
            _ => self.conclude(view.cluster),
        })
    }

    /// `loaded` is needed only if [`Self::wants_loaded_before`] said so.
    pub fn pushed(&mut self, pushed: Pushed, loaded: BTreeSet<String>) {
        self.round.iter_mut().for_each(|round| round.pushed = pushed);
        // Pushing the same bytes again changes nothing in a directory, so the first answer is the one that counts.
        self.loaded_before.get_or_insert(loaded);
    }

    pub fn wants_loaded_before(&self) -> bool {
        self.loaded_before.is_none()
    }

    pub fn acknowledged(&mut self, ack: Ack) {
        if let Some(round) = &mut self.round {
            round.acks.add(ack);
        }
    }

    pub fn replicas_answered(&mut self, settled: bool, outcome: Result<BTreeSet<String>, Failure>) {
        self.is_asking = false;
        match outcome {
            Ok(replicas) if settled || self.need != Need::Everyone => self.answered.extend(replicas),
            Ok(_) => {}
            Err(failure) => self.replicas_failure = Some(failure),
        }
    }

    pub fn loaded(&mut self, error: Option<String>, now: Instant) {
        self.next_round_at = now + if self.has_loaded { 4 * PAUSE } else { Duration::ZERO };
        (self.round, self.loaded_before, self.has_loaded) = (None, None, true);
        if self.next_round_at >= self.deadline {
            self.next = Some(Step::Done(Err(Failure::undelivered(error.unwrap_or_else(|| NOT_LOADED.into())))));
        }
    }

    /// Takes back the confirmations that do not hold.
    pub fn read_back(&mut self, cluster: &str, answers: Vec<(String, Result<Holding, String>)>, now: Instant) {
        let Some(Round { pushed, checked: Some((_, is_suspected)), .. }) = &self.round else { return };
        let (may_overlap, mut in_doubt) = (*is_suspected && !pushed.expired, false);
        for (server, holding) in answers {
            let was_loaded = self.loaded_before.as_ref().is_some_and(|loaded| loaded.contains(&server));
            let (outcome, problem) = match holding {
                Ok(Holding::Nothing) => continue,
                Err(error) => (Outcome::Silent, format!("the read-back failed: {error}")),
                Ok(Holding::Unexpired) => {
                    (Outcome::Refused, "the account has expired, and it may hold a JWT that has not".into())
                }
                Ok(_) if may_overlap => (
                    Outcome::Refused,
                    "it may have applied two JWTs at once, and cannot show all that is in force".into(),
                ),
                Ok(Holding::Unshowable) if !was_loaded => {
                    in_doubt = true;
                    (Outcome::Refused, "a load may have raced the push, and it cannot show which JWT it took".into())
                }
                Ok(Holding::Current | Holding::Unshowable) => continue,
                Ok(Holding::Other) => (Outcome::Refused, "it acknowledged the push, and holds another JWT".into()),
            };
            self.verdict.overrule(&server, outcome, problem);
        }
        let Some(failure) = self.verdict.failure_among_present(cluster, self.need) else { return };
        let may_sign = !pushed.expired && !self.verdict.has(Outcome::Silent);
        let limit = if may_overlap { MAX_SIGNATURES } else { 1 };
        self.drifts += 1;
        if self.drifts == 1 && !in_doubt && !may_overlap && now + PAUSE < self.deadline {
            // A server shows a JWT a moment after it has applied it.
            (self.round, self.next_round_at) = (None, now + PAUSE);
        } else if may_sign && self.signatures < limit {
            self.next = Some(Step::SignAgain);
        } else {
            self.next = Some(Step::Done(Err(failure)));
        }
    }

    /// `is_suspected` is false now if the account cannot be signed. What the servers show is then all there is to go by.
    pub fn signed(&mut self, cluster: &str, has_signed: bool, is_suspected: bool) {
        let was_suspected = self.round.take().and_then(|round| round.checked).is_some_and(|(_, was)| was);
        (self.signatures, self.is_asking) = (self.signatures + 1, false);
        if has_signed {
            (self.answered, self.loaded_before, self.need) = (BTreeSet::new(), None, Need::Everyone);
        } else if is_suspected || !was_suspected {
            self.next = Some(self.conclude(cluster));
        }
        self.drifts = usize::from(has_signed);
    }

    /// Whether the present servers have confirmed, and have been read back if they had to be.
    pub fn has_present_confirmed(&self) -> bool {
        let is_confirmed = |server: &ServerOutcome| server.outcome == Outcome::Confirmed;
        self.round.as_ref().is_some_and(|round| round.checked.is_some())
            && self.verdict.servers.iter().all(is_confirmed)
    }

    /// Whether the last read-back covered a suspected overlap.
    pub fn has_checked_overlap(&self) -> bool {
        self.round.as_ref().and_then(|round| round.checked.as_ref()).is_some_and(|(_, was_suspected)| *was_suspected)
    }

    /// Each server's outcome, and the names of the absent ones.
    pub fn into_outcomes(self) -> (Vec<ServerOutcome>, Vec<String>) {
        (self.verdict.servers, self.verdict.absent)
    }

    /// Why a push that is sent now could not be the last, and until when if that is known.
    fn obstacle(&self, view: &View, now: Instant) -> Option<(&'static str, Option<Instant>)> {
        if !view.replicas.is_subset(&self.answered) {
            Some(("not every replica has confirmed", None))
        } else if self.need != Need::Everyone {
            None
        } else if view.lookups_until.is_some() {
            Some(("a server has just looked the account up, and may yet apply the older JWT", view.lookups_until))
        } else if view.roster.may_get_stale_push(now) {
            Some(("an earlier connection of ours may yet deliver an older JWT", None))
        } else {
            None
        }
    }

    fn begin_round(&mut self, view: &View, is_final: bool, now: Instant) -> Step {
        let (roster, mut begin_at) = (view.roster, self.next_round_at);
        if self.need == Need::Everyone && self.is_asking && view.lookups_until.is_none() {
            begin_at = begin_at.max(self.began_at + REPLICAS_HEAD_START);
        }
        // A directory applies the pushes of different connections side by side, and can end with the older in force.
        let may_overlap = self.need == Need::Everyone && roster.has_directories() && roster.may_get_stale_push(now);
        if may_overlap && !self.has_suspected {
            begin_at = begin_at.max(self.began_at + (self.deadline - self.began_at) / 3);
            if now >= begin_at {
                self.has_suspected = true;
                return Step::Suspect;
            }
        }
        if now < begin_at {
            return Step::Wait(begin_at);
        }
        let ready = roster.members().filter(|member| is_ready(member, roster, self.need));
        self.round = Some(Round {
            began_at: now,
            is_final,
            ready: ready.map(|member| member.id.clone()).collect(),
            pushed: Pushed::default(),
            acks: Acks::default(),
            push_again_at: now + PUSH_AGAIN_AFTER,
            pause: PUSH_AGAIN_AFTER,
            checked: None,
        });
        Step::Push { after_load: self.has_loaded }
    }

    fn repeat_round(&mut self, view: &View, now: Instant) -> Step {
        self.round = None;
        self.begin_round(view, self.obstacle(view, now).is_none(), now)
    }

    /// The next step for servers whose acknowledgement is not enough, if any is left.
    fn check_directories(&mut self, view: &View, now: Instant) -> Option<Step> {
        let round = self.round.as_mut().filter(|_| self.need != Need::Acknowledgement)?;
        // A `cache` resolver replaces its file only for an account that it has loaded.
        let skipped: Vec<String> = round.acks.skipped().filter(|_| !round.pushed.expired).cloned().collect();
        if !skipped.is_empty() {
            skipped.iter().for_each(|server| self.verdict.overrule(server, Outcome::Silent, NOT_LOADED.into()));
            return Some(Step::Load(skipped));
        }
        let servers: BTreeSet<String> = self.verdict.servers.iter().map(|server| server.id.clone()).collect();
        if round.checked.as_ref().is_some_and(|(checked, _)| checked.is_superset(&servers)) {
            return None;
        }
        round.checked = Some((servers, view.is_suspected));
        let is_doubted = |one: &&Member| one.wiring == Wiring::Directory || round.pushed.expired || view.is_suspected;
        let doubted: Vec<String> = view.roster.present(now).filter(is_doubted).map(|one| one.id.clone()).collect();
        (!doubted.is_empty()).then_some(Step::ReadBack(doubted))
    }

    fn conclude(&self, cluster: &str) -> Step {
        Step::Done(self.verdict.failure(cluster, self.need).map_or(Ok(()), Err))
    }

    fn wake_at(&self, roster: &Roster, now: Instant) -> Instant {
        roster.next_absence(now).map_or(self.deadline, |time| time.min(self.deadline))
    }
}

fn is_ready(member: &Member, roster: &Roster, need: Need) -> bool {
    member.can_confirm() && (need != Need::Everyone || (member.abandoned.is_empty() && roster.is_drained(member)))
}
