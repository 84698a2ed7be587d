//! Questions to other replicas, which each answers once it has applied what the asker has.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures_util::{StreamExt, stream::select};
use tokio::{
    sync::{Mutex, watch},
    task::JoinSet,
    time::{Instant, sleep_until, timeout_at},
};
use tracing::{debug, warn};

use super::{peers::Peers, progress::Progress};
use crate::{
    claims::{AccountKey, text::scrub},
    model::{Answer, Ask, Failure, HistoryVersion, Question, Receipt, subject_token},
    nats::{Replies, Session},
};

const QUESTIONS: &str = "claimward.replicas.ask";

/// A question is lost if a route drops, and a replica may have been restarting.
const ASK_AGAIN_AFTER: Duration = Duration::from_millis(500);

/// A replica gives up this much earlier than its asker, who so gets its reason.
const REPLY_TIME: Duration = Duration::from_millis(50);

/// The holder's verdict is worth waiting this much longer for, on a busy machine.
const LATE_VERDICT: Duration = Duration::from_millis(500);

/// After waiting this long for another's answers a caller asks for itself, and so learns a replica's reason to refuse.
const LONGEST_TURN: Duration = Duration::from_millis(100);

const MAX_UNDER_WAY: usize = 8192;
const LONGEST_TIMEOUT: Duration = Duration::from_secs(65);

/// By replica.
pub type Answers = BTreeMap<String, Reply>;

#[derive(Debug, Default)]
pub struct Reply {
    /// The accounts of the question for which the answer is yes.
    pub accounts: Vec<AccountKey>,
    /// What came of a request to the lease holder.
    pub verdict: Option<Result<Receipt, Failure>>,
    /// The answer to a question about logins.
    pub body: serde_json::Value,
}

impl Reply {
    pub fn read<T: serde::de::DeserializeOwned>(self) -> Result<T, Failure> {
        serde_json::from_value(self.body).map_err(|_| Failure::undelivered("a replica's answer could not be read"))
    }
}

/// Whom to ask, and what. It is made anew after each answer, since servers and replicas come and go meanwhile.
pub struct Inquiry {
    pub replicas: BTreeSet<String>,
    pub question: Question,
}

#[derive(Clone)]
pub struct Rpc {
    pub(super) cluster: String,
    pub(super) progress: Arc<Progress>,
    pub(super) peers: Arc<Peers>,
    pub(super) asking_applied: Arc<Mutex<()>>,
}

impl Rpc {
    /// Succeeds when every replica of the inquiry has answered. `inquiry` sees the answers so far, and is made anew
    /// when `servers` changes.
    pub async fn ask<T>(
        &self,
        deadline: Instant,
        mut servers: watch::Receiver<T>,
        inquiry: impl Fn(&Answers) -> Inquiry,
    ) -> Result<Answers, Failure> {
        let latest = HistoryVersion {
            history: self.progress.place().holds.history,
            version: self.progress.state.borrow().latest,
        };
        let (mut answers, mut reasons, mut peers) = (Answers::new(), BTreeMap::new(), self.peers.table.subscribe());
        let (mut replies, mut ask_at): (Option<Replies>, _) = (None, Instant::now());
        loop {
            self.peers.check_names().map_err(Failure::undelivered)?;
            let Inquiry { mut replicas, question } = inquiry(&answers);
            replicas.retain(|name| *name != self.peers.name && !answers.contains_key(name));
            let give_up =
                deadline + if matches!(question, Question::Holder(_)) { LATE_VERDICT } else { Duration::ZERO };
            if replicas.is_empty() {
                return Ok(answers);
            } else if Instant::now() >= give_up {
                let cause =
                    |name| format!("replica {name}: {}", reasons.get(name).map_or("it is silent", String::as_str));
                let causes: Vec<String> = replicas.iter().map(cause).collect();
                return Err(Failure::undelivered(format!("not every replica has confirmed ({})", causes.join("; "))));
            }
            let after = (!matches!(question, Question::Probed { .. } | Question::Reseed | Question::Denials(_)))
                .then(|| latest.clone());
            if Instant::now() >= ask_at {
                let timeout = deadline.saturating_duration_since(Instant::now() + REPLY_TIME);
                let (to, cluster, after) = (replicas.into_iter().collect(), self.cluster.clone(), after.clone());
                if ask_at < deadline {
                    self.send(&Ask { to, cluster, after, timeout, question }, &mut replies).await;
                }
                ask_at = Instant::now() + ASK_AGAIN_AFTER;
            }
            tokio::select! {
                biased;
                Some(Answer { replica, outcome, verdict, body }) = next_answer(&mut replies) => match outcome {
                    Ok(accounts) => {
                        if let Some(mark) = after {
                            self.peers.table.send_if_modified(|table| (table.note_applied(&replica, mark.version), false).1);
                        }
                        answers.insert(replica, Reply { accounts, verdict, body });
                    }
                    Err(reason) => drop(reasons.insert(replica, scrub(&reason))),
                },
                Ok(()) = peers.changed() => {}
                Ok(()) = servers.changed() => {}
                () = sleep_until(ask_at.min(give_up)) => {}
            }
        }
    }

    /// Returns `replicas`, once each has applied what this one has now. Callers take turns, since the answers to one
    /// of them mostly settle it for those who wait.
    pub async fn await_applied<T>(
        &self,
        deadline: Instant,
        servers: watch::Receiver<T>,
        replicas: impl Fn() -> BTreeSet<String>,
    ) -> Result<BTreeSet<String>, Failure> {
        let (needed, now) = (self.progress.state.borrow().latest, Instant::now());
        let longest = LONGEST_TURN.min(deadline.saturating_duration_since(now) / 2);
        let _turn = timeout_at(now + longest, self.asking_applied.lock()).await;
        let known = parking_lot::Mutex::new(BTreeSet::new());
        let inquiry = |_: &_| {
            let (have, replicas): (BTreeSet<_>, _) =
                replicas().into_iter().partition(|name| self.peers.table.borrow().has_applied(name, needed));
            known.lock().extend(have);
            Inquiry { replicas, question: Question::Applied }
        };
        let answers = self.ask(deadline, servers, inquiry).await?;
        Ok(known.into_inner().into_iter().chain(answers.into_keys()).collect())
    }

    /// Answers until the session ends. It may be dropped at any point.
    pub async fn serve<F>(&self, session: &Session, answer: impl Fn(Question, Instant) -> F + Clone + Send + 'static)
    where
        F: Future<Output = Result<Reply, Failure>> + Send,
    {
        let (Ok(to_all), Ok(to_us)) =
            (session.listen(QUESTIONS).await, session.listen(subject_of(&self.peers.name)).await)
        else {
            return;
        };
        let (mut questions, mut under_way, mut asked) = (select(to_all, to_us), JoinSet::new(), BTreeMap::new());
        while let Some(message) = questions.next().await {
            while let Some(ended) = under_way.try_join_next() {
                match ended {
                    Ok(inbox) => drop(asked.remove(&inbox)),
                    Err(_) => asked.clear(),
                }
            }
            let ask = match serde_json::from_slice::<Ask>(&message.payload) {
                Ok(ask) if !ask.to.contains(&self.peers.name) => continue,
                Ok(ask) if under_way.len() < MAX_UNDER_WAY => ask,
                _ => {
                    warn!("dropped another replica's request: it is unreadable, or too many are waiting");
                    continue;
                }
            };
            // Working on a repeat as well would only make a slow replica slower.
            if asked.insert(message.reply.clone(), ask.question.clone()).as_ref() == Some(&ask.question) {
                continue;
            }
            let (rpc, session, answer) = (self.clone(), session.clone(), answer.clone());
            under_way.spawn(async move {
                let deadline = Instant::now() + ask.timeout.min(LONGEST_TIMEOUT);
                let outcome = match rpc.prepare(&ask, deadline).await {
                    Ok(()) => answer(ask.question, deadline).await.map_err(|failure| failure.detail),
                    Err(reason) => Err(reason),
                };
                let (outcome, verdict, body) = match outcome {
                    Ok(Reply { accounts, verdict, body }) => (Ok(accounts), verdict, body),
                    Err(reason) => (Err(reason), None, serde_json::Value::Null),
                };
                let reply = Answer { replica: rpc.peers.name.clone(), outcome, verdict, body };
                if let Err(error) = session.reply(&message, encode(&reply).into()).await {
                    debug!(%error, "a replica's question could not be answered");
                }
                message.reply
            });
        }
    }

    async fn prepare(&self, ask: &Ask, deadline: Instant) -> Result<(), String> {
        self.peers.check_names()?;
        if ask.cluster != self.cluster {
            return Err(format!("it calls its cluster {}", self.cluster));
        }
        let Some(mark) = &ask.after else { return Ok(()) };
        self.progress.await_applied(mark, deadline).await.map_err(|error| error.to_string())
    }

    async fn send(&self, ask: &Ask, replies: &mut Option<Replies>) {
        if replies.as_ref().is_none_or(|replies| replies.session().is_closed()) {
            *replies = self.progress.session().map(|session| session.inbox());
        }
        let subject = match (&ask.question, &ask.to[..]) {
            (Question::Holder(_) | Question::Probed { .. } | Question::Slot(_) | Question::Denials(_), [name]) => {
                subject_of(name)
            }
            _ => QUESTIONS.to_owned(),
        };
        if let Some(replies) = replies
            && let Err(error) = replies.request(subject, encode(ask)).await
        {
            debug!(%error, "the other replicas could not be asked");
        }
    }
}

fn encode(message: &impl serde::Serialize) -> String {
    serde_json::to_string(message).expect("questions and answers have only text as keys")
}

fn subject_of(replica: &str) -> String {
    format!("{QUESTIONS}.{}", subject_token(replica))
}

/// Whatever goes wrong counts as silence. `None` if no more can come.
async fn next_answer(replies: &mut Option<Replies>) -> Option<Answer> {
    let replies = replies.as_mut()?;
    while !replies.session().is_closed() {
        if let Some(answer) = replies.next().await.ok().and_then(|reply| serde_json::from_slice(&reply).ok()) {
            return Some(answer);
        }
    }
    None
}
