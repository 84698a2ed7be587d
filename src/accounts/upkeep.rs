//! Finishes what a request began and a crash or a 503 cut short.

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, stream};
use tokio::time::sleep;
use tracing::{info, warn};

use super::{Accounts, Aim};
use crate::{
    clock,
    delivery::Courier,
    model::{Failure, Purge, Standing, State},
};

const PERIOD: Duration = Duration::from_secs(1);
const AFTER_FAILURE: Duration = Duration::from_secs(5);
const AT_ONCE: usize = 8;
const PAGE: u32 = 256;

impl Accounts {
    /// Never returns, and may be dropped at any point.
    pub async fn keep_up(&self, courier: &Arc<Courier>) {
        // Apart, because the rest waits for servers and a tear-down must not.
        tokio::join!(self.keep_finishing(courier, true), self.keep_finishing(courier, false));
    }

    async fn keep_finishing(&self, courier: &Arc<Courier>, pending: bool) {
        loop {
            sleep(PERIOD).await;
            if self.log.leads()
                && let Err(error) = self.finish_all(courier, pending).await
            {
                warn!(cluster = courier.cluster.name, %error, "a tear-down, lock-out or purge is unfinished; will try again");
                sleep(AFTER_FAILURE).await;
            }
        }
    }

    async fn finish_all(&self, courier: &Arc<Courier>, pending: bool) -> Result<(), Failure> {
        let keys = self.store.unfinished(&courier.cluster.name, clock::now(), PAGE)?;
        let outcomes = stream::iter(keys)
            .map(|key| self.finish(Aim::new(courier.clone(), key), pending))
            .buffer_unordered(AT_ONCE);
        outcomes.fold(Ok(()), async |so_far, outcome| so_far.and(outcome)).await
    }

    async fn finish(&self, aim: Aim, pending: bool) -> Result<(), Failure> {
        let (cluster, key) = (aim.courier.cluster.name.clone(), aim.key);
        let account = self.stored(&cluster, key)?;
        if (account.state() == State::Pending) != pending
            || account.unfinished_from().is_none()
            || self.finishing.is_wanted(key)
        {
            return Ok(());
        }
        if pending {
            self.tear_down(&aim).await?;
        } else {
            let receipt = self.finish_lock_out(&aim, &account).await?;
            if matches!(account.overlay.standing, Standing::Deleted { purge: Purge::Asked, .. }) {
                self.purge(aim, receipt).await?;
            }
        }
        info!(cluster, account = %key, "finished a tear-down, lock-out or purge");
        Ok(())
    }
}
