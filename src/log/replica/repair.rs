//! Replaces a damaged row of the store with the log's entry, or without a log with another replica's row.

use std::time::Duration;

use futures_util::StreamExt;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout, timeout_at};
use tracing::{debug, warn};

use super::progress::Progress;
use crate::{
    model::{Change, Code, Entry, Failure, HistoryVersion, RawRecord, Version},
    nats::Session,
    store::{RowName, Store},
};

const REQUESTS: &str = "claimward.replicas.row";
const RETRY_AFTER: Duration = Duration::from_secs(2);

/// Only a replica that holds just the same changes answers.
#[derive(Serialize, Deserialize)]
struct Request {
    row: RowName,
    holds: HistoryVersion,
}

#[derive(Clone, Copy)]
pub struct Repairer<'a> {
    pub(super) store: &'a Store,
    pub(super) progress: &'a Progress,
}

impl Repairer<'_> {
    /// Never returns.
    pub async fn run(self) {
        loop {
            timeout(RETRY_AFTER, self.store.damage_found()).await.ok();
            for row in self.store.damaged() {
                match self.repair(&row).await {
                    Ok(()) => warn!(record = %row, "repaired a damaged record"),
                    Err(error) => debug!(record = %row, %error, "a damaged record is not repaired yet"),
                }
            }
        }
    }

    async fn repair(&self, row: &RowName) -> Result<(), Failure> {
        let (version, change) = if self.progress.is_current_since(None) {
            self.read_from_log(row).await?
        } else {
            self.ask_replicas(row).await?
        };
        Ok(self.store.repair(row.clone(), change, version).await?)
    }

    async fn read_from_log(&self, row: &RowName) -> Result<(Version, Change), Failure> {
        let subject = match row {
            RowName::Account { key, cluster } => Entry::account_subject(cluster, key.parse()?),
            RowName::Record { kind, id } => RawRecord::subject(kind, id),
        };
        // The barrier shows that the leader who answers has not been cut off.
        self.progress.catch_up().await?;
        let log = self.progress.state.borrow().current_since(None)?.clone();
        let (version, entry) =
            log.last_message(&subject).await?.ok_or_else(|| unavailable("the log has no such entry"))?;
        // A later entry than those applied has to come the usual way, which notes that servers lack it.
        let mark = HistoryVersion { history: log.header.history.clone(), version };
        self.progress.await_applied(&mark, self.progress.step_deadline()).await?;
        Ok((version, entry.change))
    }

    async fn ask_replicas(&self, row: &RowName) -> Result<(Version, Change), Failure> {
        let mut replies = self.progress.session().ok_or_else(|| unavailable("not connected to NATS"))?.inbox();
        let request = Request { row: row.clone(), holds: self.store.log_position()?.holds };
        replies.request(REQUESTS.to_owned(), serde_json::json!(request).to_string()).await?;
        let reply = timeout_at(Instant::now() + RETRY_AFTER, replies.next()).await;
        let reply = reply.map_err(|_| unavailable("no replica with the same changes has answered"))??;
        serde_json::from_slice(&reply).map_err(|_| unavailable("a replica's answer cannot be read"))
    }

    pub(super) async fn serve(self, session: &Session) {
        let Ok(mut requests) = session.listen(REQUESTS).await else { return };
        while let Some(message) = requests.next().await {
            let answer = async {
                let request: Request =
                    serde_json::from_slice(&message.payload).map_err(|_| unavailable("it cannot be read"))?;
                // In this order, so that the row is not from after the changes that are compared.
                let found = self.store.change_named(&request.row)?;
                if found.is_some() && self.store.log_position()?.holds == request.holds {
                    session.reply(&message, serde_json::json!(found).to_string().into()).await?;
                }
                Ok::<_, Failure>(())
            };
            if let Err(error) = answer.await {
                warn!(%error, "a replica's request for a record was not answered");
            }
        }
    }
}

fn unavailable(cause: &str) -> Failure {
    Failure::new(Code::StoreUnavailable, cause)
}
