//! Delivers lock-outs to a cluster that the accounts have left. It has no lease, and none of its lookups come here.

use std::{collections::BTreeSet, time::Duration};

use futures_util::future::try_join_all;
use tokio::time::{Instant, timeout_at};

use super::attempt::{holdings, load, next_ack, read_back};
use crate::{
    clock,
    model::{Account, Failure, Need, Order},
    nats::{Ack, Session},
    protocol::{Attempt, Pushed, Roster, Step, View},
};

const ROLL_CALL: Duration = Duration::from_millis(500);

pub struct OldServers {
    session: Session,
    pub roster: Roster,
}

impl OldServers {
    pub async fn discover(session: Session) -> Result<Self, Failure> {
        let answers = session.call_roll(ROLL_CALL, ROLL_CALL, |_| ()).await?;
        let facts = try_join_all(answers.answers().map(|answer| session.facts(&answer.id))).await?;
        let roster = Roster::of_directories(answers.answers().zip(facts), Instant::now());
        Ok(Self { session, roster })
    }

    pub async fn deliver(&self, account: &Account, deadline: Instant) -> Result<(), Failure> {
        let (session, key, nobody) = (&self.session, account.key, BTreeSet::new());
        let view = View {
            cluster: &account.cluster,
            epoch: Some(0),
            roster: &self.roster,
            replicas: &nobody,
            lookups_until: None,
            is_suspected: false,
        };
        let mut attempt = Attempt::new(&Order::of(account, Need::Everyone), 0, deadline, Instant::now());
        let (mut acks, mut without_file) = (session.inbox(), BTreeSet::new());
        loop {
            match attempt.poll(&view, Instant::now()) {
                Step::Push { .. } | Step::PushAgain => {
                    acks = session.inbox();
                    acks.push(key, &account.served.jwt).await?;
                    // No lookup is answered here, so no load can race the push.
                    let servers = self.roster.members().map(|member| member.id.clone()).collect();
                    attempt.pushed(Pushed::of(account, clock::now()), servers);
                }
                Step::Load(servers) => {
                    let error = load(session, &servers, key, deadline).await;
                    let answers = read_back(session, servers, key, deadline).await.into_iter();
                    // A cache that cannot load the account has no file of it.
                    without_file.extend(answers.filter(|(_, it)| error.is_none() && *it == Ok(None)).map(|(id, _)| id));
                    attempt.loaded(error, Instant::now());
                }
                Step::ReadBack(servers) => {
                    let answers = read_back(session, servers, key, deadline).await;
                    attempt.read_back(view.cluster, holdings(answers, account, 0, i64::MAX), Instant::now());
                }
                Step::Wait(until) => {
                    if let Ok(ack) = timeout_at(until, next_ack(&mut acks, key)).await {
                        let ack = ack?;
                        let has_file = ack.server.as_ref().is_none_or(|server| !without_file.contains(server));
                        attempt.acknowledged(Ack { cache_skipped: ack.cache_skipped && has_file, ..ack });
                    }
                }
                // The next try signs it anew.
                Step::SignAgain => attempt.signed(view.cluster, false, false),
                Step::Done(outcome) => return outcome,
                Step::AskReplicas { .. } | Step::Suspect | Step::Deposed => {
                    return Err(Failure::undelivered("the old cluster has neither replicas nor a lease"));
                }
            }
        }
    }
}
