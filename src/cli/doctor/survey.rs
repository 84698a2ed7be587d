//! Asks a cluster's servers about themselves. Nothing is pushed, and no real account is loaded.

use std::{collections::BTreeSet, time::Duration};

use bytes::Bytes;
use futures_util::{StreamExt, future::join_all};
use jiff::Timestamp;
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout_at};

use crate::{
    claims::{AccountClaims, AccountKey, AccountSeed},
    clock,
    config::ClusterConfig,
    nats::{Endpoint, Facts, Loaded, NatsError, Presence, Role, Session},
};

/// No server's reply lists the servers behind gateways and leaf nodes, so the roll call always lasts this long.
const ROLL_CALL: Duration = Duration::from_secs(1);
const ROLL_CALL_WITH_STRAGGLERS: Duration = Duration::from_secs(4);

/// A lookup over NATS can arrive just after the server's reply.
const LOOKUP_GRACE: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Survey {
    /// How the login at each configured URL went. Empty without credentials.
    pub logins: Vec<(String, Result<(), NatsError>)>,
    pub roll_call_error: Option<NatsError>,
    /// A permission that a server denied.
    pub denial: Option<String>,
    pub servers: Vec<Server>,
    /// Servers that are known to exist, and did not answer.
    pub silent: BTreeSet<String>,
    /// As a server has loaded it.
    pub system_account: Option<AccountClaims>,
}

pub struct Server {
    pub presence: Presence,
    pub version: String,
    pub lead: Option<Lead>,
    pub facts: Result<Facts, NatsError>,
    /// Whether it has a `full` or `cache` resolver.
    pub looks_up_over_nats: Result<bool, NatsError>,
}

/// How many seconds a server's clock is ahead of ours. It was read at some moment between request and reply.
#[derive(Debug, Clone, Copy)]
pub struct Lead {
    pub at_least: f64,
    pub at_most: f64,
}

struct Answer {
    presence: Presence,
    version: String,
    lead: Option<Lead>,
}

pub async fn take(cluster: &ClusterConfig) -> Survey {
    let mut survey = Survey::default();
    let Ok(credentials) = &cluster.credentials else { return survey };
    let endpoint = Endpoint { credentials: credentials.clone(), tls: cluster.tls.clone(), role: Role::System };
    let attempts = join_all(cluster.url.servers().map(|url| Session::connect(url, &endpoint))).await;
    let mut sessions = Vec::new();
    for (url, attempt) in cluster.url.servers().zip(attempts) {
        survey.logins.push((url.to_owned(), attempt.map(|session| sessions.push(session))));
    }
    let Some(session) = sessions.first() else { return survey };

    match roll_call(session).await {
        Ok(answers) => {
            survey.silent = silent_peers(&answers);
            let unheard = |id: &str| answers.iter().all(|answer| answer.presence.id != id);
            let reached = sessions.iter().map(Session::server);
            survey.silent.extend(reached.filter(|info| unheard(&info.server_id)).map(|info| info.server_name));
            survey.system_account = loaded(session, credentials.user.account).await;
            survey.servers = inspect(session, answers).await;
        }
        Err(error) => survey.roll_call_error = Some(error),
    }
    survey.denial = session.denial();
    survey
}

async fn roll_call(session: &Session) -> Result<Vec<Answer>, NatsError> {
    let (mut replies, started, asked_at) = (session.inbox(), Instant::now(), clock::precise_now());
    replies.roll_call().await?;
    let mut answers = Vec::<Answer>::new();
    while started.elapsed() < ROLL_CALL_WITH_STRAGGLERS {
        let is_complete = !answers.is_empty() && silent_peers(&answers).is_empty();
        let deadline = started + if is_complete { ROLL_CALL } else { ROLL_CALL_WITH_STRAGGLERS };
        let Ok(reply) = timeout_at(deadline, replies.next()).await else { break };
        let answer = Answer::read(&reply?, asked_at, clock::precise_now());
        let answer = answer.filter(|new| answers.iter().all(|known| known.presence.id != new.presence.id));
        answers.extend(answer);
    }
    answers.sort_by(|a, b| a.presence.name.cmp(&b.presence.name));
    if answers.is_empty() { Err(NatsError::Timeout) } else { Ok(answers) }
}

impl Answer {
    fn read(reply: &[u8], asked_at: Duration, answered_at: Duration) -> Option<Self> {
        let (presence, reply) = (Presence::read(reply)?, serde_json::from_slice::<Value>(reply).ok()?);
        let time = reply["server"]["time"].as_str().and_then(|time| time.parse::<Timestamp>().ok());
        let lead = time
            .map(|time| time.as_duration().as_secs_f64())
            .map(|time| Lead { at_least: time - answered_at.as_secs_f64(), at_most: time - asked_at.as_secs_f64() });
        let version = reply["server"]["ver"].as_str().unwrap_or_default().chars().take(40).collect();
        Some(Self { presence, version, lead })
    }
}

fn silent_peers(answers: &[Answer]) -> BTreeSet<String> {
    let peers = answers.iter().flat_map(|answer| &answer.presence.peers);
    peers.filter(|&peer| answers.iter().all(|answer| answer.presence.name != *peer)).cloned().collect()
}

/// Without it the permissions are judged by another copy, or reported as not checked.
async fn loaded(session: &Session, account: AccountKey) -> Option<AccountClaims> {
    match session.read_back(&session.server().server_id, account).await {
        Ok(Some(Loaded::Shown { jwt, .. })) => AccountClaims::of_stored(&jwt).ok(),
        Ok(Some(Loaded::Opaque) | None) | Err(_) => None,
    }
}

async fn inspect(session: &Session, answers: Vec<Answer>) -> Vec<Server> {
    let peers = answers.len().saturating_sub(1);
    let inspections = answers.into_iter().map(|Answer { presence, version, lead }| async move {
        let facts = session.facts(&presence.id).await;
        let looks_up_over_nats = probe(session, &presence.id, peers).await;
        Server { presence, version, lead, facts, looks_up_over_nats }
    });
    join_all(inspections).await
}

/// Makes the server look for an account that does not exist, and says whether it asked over NATS.
async fn probe(session: &Session, server: &str, peers: usize) -> Result<bool, NatsError> {
    let (key, mut lookups) = (AccountSeed::generate().public(), session.lookups().await?);
    let answer_lookup = async {
        while let Some(lookup) = lookups.next().await {
            if lookup.subject.contains(key.as_str()) {
                // The server's other system requests wait until it has one "not found" for each peer.
                for _ in 0..peers.max(1) {
                    session.reply(&lookup, Bytes::new()).await?;
                }
                return Ok(true);
            }
        }
        Err(NatsError::Closed)
    };
    let provoke_lookup = async {
        session.load(server, key).await?;
        sleep(LOOKUP_GRACE).await;
        Ok(false)
    };
    tokio::select! {
        biased;
        seen = answer_lookup => seen,
        unseen = provoke_lookup => unseen,
    }
}
