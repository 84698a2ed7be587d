//! Asks a cluster's servers about themselves. Nothing is pushed, and no real account is loaded.

use std::{collections::BTreeSet, time::Duration};

use bytes::Bytes;
use futures_util::{StreamExt, future::join_all};
use serde_json::Value;
use tokio::time::sleep;

use crate::{
    claims::{AccountClaims, AccountKey, AccountSeed},
    clock,
    config::ClusterConfig,
    model::parse_rfc3339,
    nats::{Endpoint, Facts, Loaded, NatsError, PingReply, Role, Session},
};

const MIN_ROLL_CALL: Duration = Duration::from_secs(1);
const MAX_ROLL_CALL: Duration = Duration::from_secs(4);

/// A lookup over NATS can arrive just after the server's reply.
const LOOKUP_GRACE: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Survey {
    /// How the login at each configured URL went. Empty without credentials.
    pub logins: Vec<(String, Result<(), NatsError>)>,
    pub session: Option<(Session, Endpoint)>,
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
    pub presence: PingReply,
    pub version: String,
    pub offset: Option<ClockOffset>,
    pub facts: Result<Facts, NatsError>,
    /// Whether it has a `full` or `cache` resolver.
    pub looks_up_over_nats: Result<bool, NatsError>,
}

/// How many seconds a server's clock is ahead of ours. It was read at some moment between request and reply.
#[derive(Debug, Clone, Copy)]
pub struct ClockOffset {
    pub at_least: f64,
    pub at_most: f64,
}

struct Answer {
    presence: PingReply,
    version: String,
    offset: Option<ClockOffset>,
}

pub async fn take(cluster: &ClusterConfig) -> Survey {
    let mut survey = Survey::default();
    let Ok(user) = &cluster.system_user else { return survey };
    let endpoint = Endpoint { user: user.clone(), tls: cluster.tls.clone(), role: Role::System };
    let attempts = join_all(cluster.url.servers().map(|url| Session::connect(url, &endpoint))).await;
    let mut sessions = Vec::new();
    for (url, attempt) in cluster.url.servers().zip(attempts) {
        survey.logins.push((url.to_owned(), attempt.map(|session| sessions.push(session))));
    }
    let Some(session) = sessions.first() else { return survey };

    match roll_call(session).await {
        Ok((answers, silent)) => {
            survey.silent = silent;
            let unheard = |id: &str| answers.iter().all(|answer| answer.presence.id != id);
            let reached = sessions.iter().map(Session::server);
            survey.silent.extend(reached.filter(|info| unheard(&info.server_id)).map(|info| info.server_name));
            if let Some(account) = cluster.system_account() {
                survey.system_account = loaded(session, account).await;
            }
            survey.servers = inspect(session, answers).await;
        }
        Err(error) => survey.roll_call_error = Some(error),
    }
    survey.denial = session.permission_violation();
    survey.session = Some((session.clone(), endpoint));
    survey
}

/// Also returns the servers that have a route and have not answered.
async fn roll_call(session: &Session) -> Result<(Vec<Answer>, BTreeSet<String>), NatsError> {
    let (mut answers, asked_at) = (Vec::<Answer>::new(), clock::precise_now());
    let inspect = |reply: &[u8]| answers.extend(Answer::read(reply, asked_at, clock::precise_now()));
    let silent = session.call_roll(MIN_ROLL_CALL, MAX_ROLL_CALL, inspect).await?.silent_peers();
    answers.sort_by(|a, b| (&a.presence.name, &a.presence.id).cmp(&(&b.presence.name, &b.presence.id)));
    answers.dedup_by(|a, b| a.presence.id == b.presence.id);
    Ok((answers, silent.into_iter().collect()))
}

impl Answer {
    fn read(reply: &[u8], asked_at: Duration, answered_at: Duration) -> Option<Self> {
        let (presence, reply) = (PingReply::read(reply)?, serde_json::from_slice::<Value>(reply).ok()?);
        let time = reply["server"]["time"].as_str().and_then(parse_rfc3339);
        let offset = time.map(|time| time.unix_timestamp_nanos() as f64 / 1e9).map(|time| ClockOffset {
            at_least: time - answered_at.as_secs_f64(),
            at_most: time - asked_at.as_secs_f64(),
        });
        let version = reply["server"]["ver"].as_str().unwrap_or_default().chars().take(40).collect();
        Some(Self { presence, version, offset })
    }
}

/// The account as the server has loaded it. On `None`, doctor judges permissions by another copy, or not at all.
async fn loaded(session: &Session, account: AccountKey) -> Option<AccountClaims> {
    match session.read_back(&session.server().server_id, account).await {
        Ok(Some(Loaded::Shown { jwt, .. })) => AccountClaims::of_stored(&jwt).ok(),
        Ok(Some(Loaded::Opaque) | None) | Err(_) => None,
    }
}

async fn inspect(session: &Session, answers: Vec<Answer>) -> Vec<Server> {
    let peers = answers.len().saturating_sub(1);
    let inspections = answers.into_iter().map(|Answer { presence, version, offset }| async move {
        let facts = session.facts(&presence.id).await;
        let looks_up_over_nats =
            if session.has_operator() { probe(session, &presence.id, peers).await } else { Ok(false) };
        Server { presence, version, offset, facts, looks_up_over_nats }
    });
    let mut servers = join_all(inspections).await;
    servers.retain(|server| server.facts.as_ref().map_or(true, Facts::takes_part));
    servers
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
