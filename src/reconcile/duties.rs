//! A cluster's background work, until the cluster is removed or the process stops.

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout};
use tracing::warn;

use super::{
    controller::{Controller, Following},
    rotation::Progress,
};
use crate::{
    delivery::{self, Cluster},
    model::{Failure, Question},
    nats::Session,
};

/// Changes that come together share a step.
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);

/// The replicas' agreement ripens with time alone.
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
const AFTER_FAILURE: Duration = Duration::from_secs(2);

pub(super) async fn deliver(controller: Arc<Controller>) {
    let asked = controller.clone();
    let work = delivery::run(controller.deliverer.clone(), move |question, deadline| {
        answer(asked.clone(), question, deadline)
    });
    controller.stopped.run_until_cancelled(work).await;
    controller.cluster().link.read(|link| link.session.iter().for_each(Session::close));
}

pub(super) async fn reconcile(controller: Arc<Controller>) {
    let (controller, cluster) = (&*controller, controller.cluster());
    let background = async move {
        if cluster.has_operator() {
            controller.services.accounts.background.run(&controller.deliverer).await;
        }
    };
    let system_account = async move {
        loop {
            step(cluster, "following the system account", Box::pin(controller.follow_system_account())).await;
        }
    };
    let rotation = async move {
        let mut progress = Progress::default();
        loop {
            step(cluster, "the rotation", Box::pin(controller.rotate(&mut progress))).await;
        }
    };
    let old_cluster = async move {
        loop {
            step(cluster, "locking out on the old cluster", Box::pin(controller.lock_out())).await;
        }
    };
    let log = async move {
        let mut following = Following::default();
        loop {
            step(cluster, "following the log", Box::pin(controller.follow_log(&mut following))).await;
        }
    };
    // Unlike `join!`, this polls only the one that was woken. Every connection of a client wakes the first two.
    let duties = FuturesUnordered::from_iter([
        background.boxed(),
        controller.services.logins.watch(cluster).boxed(),
        system_account.boxed(),
        rotation.boxed(),
        old_cluster.boxed(),
        log.boxed(),
        controller.keep_comparing_urls().boxed(),
    ]);
    controller.stopped.run_until_cancelled(duties.collect::<()>()).await;
}

/// Does one step of a duty, and waits until there may be another.
async fn step(cluster: &Cluster, duty: &str, work: impl Future<Output = Result<(), Failure>>) {
    let (mut log, mut link, mut settings) = (cluster.log.changes(), cluster.link.changes(), cluster.settings_changes());
    link.mark_unchanged();
    if let Err(error) = work.await {
        warn!(cluster = cluster.name, %error, "{duty} is held up; will try again");
        return sleep(AFTER_FAILURE).await;
    }
    sleep(SHORTEST_PAUSE).await;
    let changed = async {
        tokio::select! { _ = log.changed() => {}, _ = link.changed() => {}, _ = settings.changed() => {} }
    };
    timeout(LONGEST_PAUSE, changed).await.ok();
}

async fn answer(controller: Arc<Controller>, question: Question, deadline: Instant) -> Result<Value, Failure> {
    match question {
        Question::Reseed => controller.services.log.reseed().await.map(|()| Value::Null),
        question => controller.services.logins.answer(controller.cluster(), question, deadline).await,
    }
}
