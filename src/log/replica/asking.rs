//! Questions to the other replicas, which each answers once it has applied what the asker has.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures_util::StreamExt;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, timeout_at},
};
use tracing::{debug, warn};

use super::{Obstacle, Replica};
use crate::{
    claims::{AccountKey, text::scrub},
    model::{Answer, Ask, Code, Failure, Mark, Question},
    nats::Replies,
};

const QUESTIONS: &str = "claimward.replicas.ask";
const TICK: Duration = Duration::from_millis(25);

/// A question is lost if a route drops, and a replica may have been restarting.
const ASK_AGAIN_AFTER: Duration = Duration::from_millis(500);
const MAX_UNDER_WAY: usize = 8192;
const LONGEST_PATIENCE: Duration = Duration::from_secs(65);

/// By replica, the accounts for which its answer is yes.
pub type Answers = BTreeMap<String, Vec<AccountKey>>;

/// Whom to ask, and what. It is made anew for each round, since servers and replicas come and go meanwhile.
pub struct Inquiry {
    pub replicas: BTreeSet<String>,
    pub question: Question,
}

impl Replica {
    /// Succeeds when every replica of the inquiry has answered.
    pub async fn ask(&self, deadline: Instant, inquiry: impl Fn() -> Inquiry) -> Result<Answers, Failure> {
        let latest = {
            let state = self.state.borrow();
            Mark { history: state.place.holds.history.clone(), version: state.latest }
        };
        let (mut answers, mut reasons) = (Answers::new(), BTreeMap::new());
        let (mut replies, mut ask_at): (Option<Replies>, _) = (None, Instant::now());
        loop {
            self.twin_problem().map_or(Ok(()), |problem| Err(Failure::new(Code::Undelivered, problem)))?;
            let Inquiry { mut replicas, question } = inquiry();
            let is_known = |name: &&String| question == Question::Applied && self.has_applied(name, latest.version);
            answers.extend(replicas.iter().filter(is_known).map(|name| (name.clone(), Vec::new())));
            replicas.retain(|name| *name != self.name && !answers.contains_key(name));
            if replicas.is_empty() {
                return Ok(answers);
            }
            if Instant::now() >= deadline {
                let cause = |name: &String| {
                    format!("replica {name}: {}", reasons.get(name).map_or("it is silent", String::as_str))
                };
                let causes: Vec<String> = replicas.iter().map(cause).collect();
                return Err(Failure::new(
                    Code::Undelivered,
                    format!("not every replica has confirmed ({})", causes.join("; ")),
                ));
            }
            let after =
                Some(latest.clone()).filter(|_| !matches!(question, Question::Probed { .. } | Question::Reseed));
            if Instant::now() >= ask_at {
                // A little less, so that a replica's own reason comes before we give up.
                let patience = deadline.saturating_duration_since(Instant::now()).saturating_sub(TICK * 2);
                let ask = Ask {
                    to: replicas.into_iter().collect(),
                    cluster: self.cluster.clone(),
                    after: after.clone(),
                    patience,
                    question,
                };
                self.send(&ask, &mut replies).await;
                ask_at = Instant::now() + ASK_AGAIN_AFTER;
            }
            match next_answer(&mut replies, deadline.min(Instant::now() + TICK)).await {
                Some(Answer { replica, outcome: Ok(accounts) }) => {
                    after.inspect(|mark| self.note_applied(&replica, mark.version));
                    answers.insert(replica, accounts);
                }
                Some(Answer { replica, outcome: Err(reason) }) => drop(reasons.insert(replica, scrub(&reason))),
                None => {}
            }
        }
    }

    /// The first replica in touch to say yes, or else those that have answered otherwise.
    pub async fn ask_anyone(&self, question: Question, patience: Duration) -> Result<String, BTreeSet<String>> {
        let (deadline, mut replies, mut others) = (Instant::now() + patience, None, BTreeSet::new());
        let to: Vec<String> = self.peers_in_touch().into_iter().map(|peer| peer.hello.name).collect();
        let ask = Ask { to, cluster: self.cluster.clone(), after: None, patience, question };
        self.send(&ask, &mut replies).await;
        while ask.to.iter().any(|name| !others.contains(name)) && Instant::now() < deadline {
            match next_answer(&mut replies, deadline).await {
                Some(Answer { replica, outcome: Ok(accounts) }) if !accounts.is_empty() => return Ok(replica),
                answer => others.extend(answer.map(|answer| answer.replica)),
            }
        }
        Err(others)
    }

    /// Never returns, and may be dropped at any point.
    pub async fn keep_answering<F>(self: Arc<Self>, answer: impl Fn(Question, Instant) -> F + Clone + Send + 'static)
    where
        F: Future<Output = Result<Vec<AccountKey>, Failure>> + Send,
    {
        let (mut under_way, mut asked) = (JoinSet::new(), BTreeMap::new());
        loop {
            self.wait(Instant::now() + LONGEST_PATIENCE, |state| {
                state.session.as_ref().is_some_and(|session| !session.is_closed())
            })
            .await;
            let Some(session) = self.session() else { continue };
            let Ok(questions) = session.listen(QUESTIONS).await else {
                session.close();
                continue;
            };
            let mut questions = std::pin::pin!(questions.take_until(session.closed()));
            while let Some(message) = questions.next().await {
                while let Some(ended) = under_way.try_join_next() {
                    match ended {
                        Ok(inbox) => drop(asked.remove(&inbox)),
                        Err(_) => asked.clear(),
                    }
                }
                let ask = match serde_json::from_slice::<Ask>(&message.payload) {
                    Ok(ask) if !ask.to.contains(&self.name) => continue,
                    Ok(ask) if under_way.len() < MAX_UNDER_WAY => ask,
                    _ => {
                        warn!("a replica's question could not be read, or was one too many");
                        continue;
                    }
                };
                // Working on a repeat as well would only make a slow replica slower.
                if asked.insert(message.reply.clone(), ask.question.clone()).as_ref() == Some(&ask.question) {
                    continue;
                }
                let (replica, session, answer) = (self.clone(), session.clone(), answer.clone());
                under_way.spawn(async move {
                    let deadline = Instant::now() + ask.patience.min(LONGEST_PATIENCE);
                    let outcome = match replica.prepare(&ask, deadline).await {
                        Ok(()) => answer(ask.question, deadline).await.map_err(|failure| failure.detail),
                        Err(reason) => Err(reason),
                    };
                    let reply = serde_json::json!(Answer { replica: replica.name.clone(), outcome });
                    if let Err(error) = session.reply(&message, reply.to_string().into()).await {
                        debug!(%error, "a replica's question could not be answered");
                    }
                    message.reply
                });
            }
        }
    }

    async fn prepare(&self, ask: &Ask, deadline: Instant) -> Result<(), String> {
        self.twin_problem().map_or(Ok(()), Err)?;
        if ask.cluster != self.cluster {
            return Err(format!("it calls its cluster {}", self.cluster));
        }
        let Some(mark) = &ask.after else { return Ok(()) };
        self.await_applied(mark, deadline).await.map_err(|obstacle| obstacle.to_string())
    }

    pub(super) async fn await_applied(&self, mark: &Mark, deadline: Instant) -> Result<(), Obstacle> {
        let is_decided = |state: &super::State| state.has_applied(mark) || state.is_stuck();
        if !self.wait(deadline.min(Instant::now() + TICK * 4), is_decided).await {
            // A barrier finds out whether the consumer is alive.
            self.barrier_wanted.notify_one();
            self.wait(deadline, is_decided).await;
        }
        let state = self.state.borrow();
        match state.objection.as_ref().map_or(state.tape.as_ref(), Err) {
            Err(obstacle) if obstacle.is_lasting() || !state.has_applied(mark) => Err(obstacle.clone()),
            _ if state.has_applied(mark) => Ok(()),
            _ => Err(Obstacle::Unready("it has not applied the change yet".into())),
        }
    }

    async fn send(&self, ask: &Ask, replies: &mut Option<Replies>) {
        if replies.as_ref().is_none_or(|replies| replies.session().is_closed()) {
            *replies = self.session().map(|session| session.inbox());
        }
        if let Some(replies) = replies
            && let Err(error) = replies.ask(QUESTIONS.to_owned(), serde_json::json!(ask).to_string()).await
        {
            debug!(%error, "the other replicas could not be asked");
        }
    }
}

/// Whatever goes wrong counts as silence.
async fn next_answer(replies: &mut Option<Replies>, until: Instant) -> Option<Answer> {
    let reply = async {
        if let Some(replies) = replies
            && let Ok(reply) = replies.next().await
        {
            return serde_json::from_slice(&reply).ok();
        }
        sleep(TICK).await;
        None
    };
    timeout_at(until, reply).await.ok().flatten()
}
