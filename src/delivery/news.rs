//! What replicas tell each other unasked. Any of it may be lost.

use serde::{Deserialize, Serialize};
use tracing::debug;

use crate::{
    claims::AccountKey,
    log::Log,
    model::{Hello, subject_token},
    nats::Session,
    protocol::{Heartbeat, Relayed},
};

pub(super) const TO_ALL: &str = "claimward.replicas.news";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum News {
    /// To all.
    Hello(Box<Hello>),
    /// To the lease holder. It `lacks` the holder's roster or list of replicas.
    Status {
        hello: Box<Hello>,
        lacks: bool,
    },
    /// From the lease holder. The list of replicas is left out while its revision stays the same.
    Heartbeat {
        hello: Box<Hello>,
        heartbeat: Heartbeat,
        revision: u64,
        replicas: Option<Vec<Relayed>>,
    },
    Delivered {
        history: String,
        account: AccountKey,
        generation: i64,
    },
}

impl News {
    pub async fn send(&self, session: &Session, to: Option<&str>) {
        let payload = serde_json::to_vec(self).expect("news has only text as keys");
        if let Err(error) = session.publish(to.map_or_else(|| TO_ALL.to_owned(), subject_of), payload.into()).await {
            debug!(%error, "news did not reach the other replicas");
        }
    }
}

pub(super) fn subject_of(replica: &str) -> String {
    format!("{TO_ALL}.{}", subject_token(replica))
}

pub(super) async fn announce_delivered(log: &Log, account: AccountKey, generation: i64) {
    if let Some((replica, session)) = log.replica().zip(log.session()) {
        News::Delivered { history: replica.progress.place().holds.history, account, generation }
            .send(&session, None)
            .await;
    }
}

/// Saves the others from waiting for this replica.
pub(super) async fn say_goodbye(log: &Log) {
    let Some(replica) = log.replica() else { return };
    replica.peers.is_leaving.store(true, std::sync::atomic::Ordering::Relaxed);
    if let Some(session) = replica.progress.session() {
        News::Hello(replica.peers.hello().into()).send(&session, None).await;
        if let Err(error) = session.flush().await {
            debug!(%error, "the other replicas will notice by themselves that this one has left");
        }
    }
}
