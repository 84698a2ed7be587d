//! Makes the servers hold what the store holds. The decisions are in `protocol`, and the I/O is here.

mod adoption;
mod attempt;
mod cluster;
mod clusters;
mod config_mode;
mod coordinator;
mod deliverer;
mod drift;
mod heartbeats;
mod log_connection;
mod news;
mod old_cluster;
mod proof;
mod pusher;
mod reconnect;
mod replicas;
mod retry;
mod settings;
mod system_connection;

use std::sync::Arc;

use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};
use serde_json::Value;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep_until},
};

pub use self::{
    cluster::Cluster,
    clusters::{Clusters, Directory},
    config_mode::ConfigMode,
    deliverer::Deliverer,
    drift::DriftCheck,
    old_cluster::OldServers,
    reconnect::{Ended, stay_connected},
    replicas::Replicas,
    settings::Settings,
};
pub use crate::{model::Need, protocol::absence};

use self::proof::Prover;
use crate::{
    log::Reply,
    model::{Failure, Question, Request},
};

/// The background work. It never returns, and may be dropped at any point. `answer_others` takes the replicas'
/// questions that are not about delivery.
pub async fn run<F>(
    deliverer: Arc<Deliverer>,
    answer_others: impl Fn(Question, Instant) -> F + Clone + Send + Sync + 'static,
) where
    F: Future<Output = Result<Value, Failure>> + Send,
{
    let prover = Arc::new(Prover::new(deliverer.clone()));
    let answer = {
        let prover = prover.clone();
        move |question, deadline| answer(prover.clone(), question, deadline, answer_others.clone())
    };
    // A task of their own, so that their reading and signing cannot hold up the heartbeats and cost the lease.
    let (mut bulk_work, own) = (JoinSet::new(), deliverer.clone());
    bulk_work.spawn(async move { tokio::join!(Box::pin(retry::run(&own)), Box::pin(DriftCheck::of(&own).run())) });
    // Unlike `join!`, this polls only the one that was woken.
    let parts = FuturesUnordered::from_iter([
        deliverer.coordinator.run().boxed(),
        system_connection::run(&deliverer.cluster, &deliverer.coordinator).boxed(),
        log_connection::run(&deliverer, answer).boxed(),
        bulk_work.join_all().map(drop).boxed(),
        prover.run().boxed(),
    ]);
    parts.collect().await
}

async fn answer<F: Future<Output = Result<Value, Failure>>>(
    prover: Arc<Prover>,
    question: Question,
    deadline: Instant,
    answer_others: impl Fn(Question, Instant) -> F,
) -> Result<Reply, Failure> {
    let (deliverer, cluster, mut reply) = (&prover.deliverer, &prover.deliverer.cluster, Reply::default());
    match question {
        Question::Applied => {}
        Question::Landed { account } | Question::Settle { account } => {
            // The asker would not know of our pushes. It has lost the lease, or its release has none.
            deliverer.coordinator.read_lease();
            if cluster.link.read(|link| link.is_holder()) {
                return Err(Failure::undelivered("it holds the lease"));
            }
            let mut race = cluster.lookup.race(&cluster.current(account)?);
            deliverer.pusher.await_queued(account).await;
            prover.flush_pushes(deadline).await?;
            let settles = matches!(question, Question::Settle { .. });
            while let Some(time) = cluster.lookup.race_lasts_until(&mut race).filter(|_| settles) {
                if time >= deadline {
                    let cause = "its server has just looked the account up, and may yet apply the older JWT";
                    return Err(Failure::undelivered(cause));
                }
                sleep_until(time).await;
            }
        }
        Question::LookedUp { accounts } => {
            for key in accounts {
                reply.accounts.extend(cluster.lookup.was_just_looked_up(&cluster.current(key)?).then_some(key));
            }
        }
        Question::Probed { key } => reply.accounts.extend(cluster.lookup.has_missed(key).then_some(key)),
        Question::Holder(mut request) => {
            if let Request::Deliver(order) = &mut request
                && let Err(failure) = deliverer.review(order).await
            {
                return Ok(Reply { verdict: Some(Err(failure)), ..reply });
            }
            let verdict = deliverer.serve(&mut request, deadline).await;
            reply.verdict = Some(verdict.ok_or_else(|| Failure::undelivered("it does not hold the lease"))?);
        }
        Question::CloseApproved { .. }
        | Question::EndApprovals { .. }
        | Question::UpToDate { .. }
        | Question::WithoutRole { .. }
        | Question::Slot(_)
        | Question::Denials(_)
        | Question::Reseed => reply.body = answer_others(question, deadline).await?,
    }
    Ok(reply)
}
