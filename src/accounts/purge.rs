//! Removing a deleted account's streams, and then its claim on storage.

use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::time::{sleep, timeout_at};

use super::{Accounts, Aim};
use crate::{
    claims::AccountKey,
    delivery::Cluster,
    model::{Account, Code, Failure, Purge, Receipt, Room, Standing},
    nats::NatsError,
};

const POLL: Duration = Duration::from_millis(100);

impl Accounts {
    /// Comes after the lock-out is delivered, or a client could make a new stream. Removing the streams and delivering
    /// the zeroed limits have a deadline each.
    pub(super) async fn purge(&self, aim: Aim, locked_out: Receipt) -> Result<Receipt, Failure> {
        let finish = async {
            let _turn = self.finishing.take(aim.key).await;
            // Whoever had the turn may have finished, and the account may since have been restored.
            let is_asked =
                |account: &Account| matches!(account.overlay.standing, Standing::Deleted { purge: Purge::Asked, .. });
            if is_asked(&self.stored(&aim.courier.cluster.name, aim.key)?) {
                // Another replica may have finished too, and the restored account may have new streams.
                let is_still_asked = || async {
                    self.log.catch_up().await?;
                    Ok(is_asked(&self.stored(&aim.courier.cluster.name, aim.key)?))
                };
                remove_streams(&aim.courier.cluster, aim.key, is_still_asked).await?;
            }
            // Last the limits: without them a server would keep the files, and no longer list the streams.
            let done = self.edit(&aim, None, Room::All, |account| {
                if is_asked(account) {
                    account.delete(Purge::Done);
                }
                Ok(())
            });
            done.await
        };
        let purged =
            finish.await.map_err(|failure| failure.with_receipt(Receipt { delivered: false, ..locked_out }))?;
        Aim::new(aim.courier, aim.key).deliver(&purged).await
    }
}

async fn remove_streams<F: Future<Output = Result<bool, Failure>>>(
    cluster: &Cluster,
    key: AccountKey,
    is_asked: impl Fn() -> F,
) -> Result<(), Failure> {
    let (deadline, mut obstacle) = (cluster.deadline(), NatsError::Timeout.to_string());
    let keep_trying = async {
        loop {
            let left = async { if is_asked().await? { ask_and_count(cluster, key).await } else { Ok(0) } };
            match left.await {
                Ok(0) => return,
                Ok(streams) => obstacle = format!("{streams} are left"),
                Err(failure) => obstacle = failure.detail,
            }
            sleep(POLL).await;
        }
    };
    let outcome = timeout_at(deadline, keep_trying).await;
    outcome.map_err(|_| {
        Failure::new(
            Code::Undelivered,
            format!("the account is locked out, and its streams are not gone yet ({obstacle})"),
        )
    })
}

/// How many streams, or replicas of them, are left.
async fn ask_and_count(cluster: &Cluster, key: AccountKey) -> Result<usize, Failure> {
    let session = cluster.session(cluster.deadline()).await?;
    let (mut servers, expected) = cluster.link.read(|link| (link.reachable(), link.roster.members().count()));
    if servers.len() < expected {
        return Err(Failure::new(Code::Undelivered, "not every server answers"));
    }
    servers.retain(|server| server.facts.as_ref().is_some_and(|facts| facts.jetstream));
    if !servers.is_empty() {
        session.purge_streams(key).await?;
    }
    Ok(try_join_all(servers.iter().map(|server| session.stream_count(&server.id, key))).await?.into_iter().sum())
}
