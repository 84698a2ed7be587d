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

/// In one message, which then has about 4 KiB.
const MAX_ANNOUNCED: usize = 64;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum News {
    /// To all.
    Hello(Box<Hello>),
    /// To the lease holder. It `lacks` the holder's roster or list of replicas.
    Status { hello: Box<Hello>, lacks: bool },
    /// From the lease holder. The list of replicas is left out while its revision stays the same.
    Heartbeat { hello: Box<Hello>, heartbeat: Heartbeat, revision: u64, replicas: Option<Vec<Relayed>> },
    /// Every server has this generation of the account, and those of `more`.
    Delivered {
        history: String,
        account: AccountKey,
        generation: i64,
        #[serde(default)]
        more: Vec<(AccountKey, i64)>,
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

/// Tells the other replicas of deliveries. Those that end together share a message.
#[derive(Default)]
pub(super) struct Announcer {
    /// The deliveries that are ending, each with its history.
    waiting: parking_lot::Mutex<Vec<(String, (AccountKey, i64))>>,
    sending: tokio::sync::Mutex<()>,
}

impl Announcer {
    /// Returns when the news is on its way, so that it is ahead of the request's answer.
    pub async fn announce(&self, log: &Log, delivered: impl IntoIterator<Item = (AccountKey, i64)>) {
        let Some((replica, session)) = log.replica().zip(log.session()) else { return };
        let history = replica.progress.place().holds.history;
        self.waiting.lock().extend(delivered.into_iter().map(|delivery| (history.clone(), delivery)));
        tokio::task::yield_now().await;
        let _turn = self.sending.lock().await;
        let waiting = std::mem::take(&mut *self.waiting.lock());
        // A generation means nothing in another history.
        let waiting =
            Vec::from_iter(waiting.into_iter().filter(|(of, _)| *of == history).map(|(_, delivery)| delivery));
        for (&(account, generation), more) in waiting.chunks(MAX_ANNOUNCED).filter_map(<[_]>::split_first) {
            let (history, more) = (history.clone(), more.to_vec());
            News::Delivered { history, account, generation, more }.send(&session, None).await;
        }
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
