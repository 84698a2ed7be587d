//! Finishes what a request began and a crash or a 503 cut short.

use std::{sync::Arc, time::Duration};

use tokio::time::sleep;
use tracing::{info, warn};

use super::{Accounts, Aim};
use crate::{
    clock,
    delivery::Courier,
    model::{Failure, State},
};

const PERIOD: Duration = Duration::from_secs(1);
const AFTER_FAILURE: Duration = Duration::from_secs(5);
const PAGE: u32 = 256;

impl Accounts {
    /// Never returns, and may be dropped at any point.
    pub async fn keep_up(&self, courier: &Arc<Courier>) {
        // Apart, because a purge waits for servers and a tear-down must not.
        tokio::join!(self.keep_finishing(courier, State::Pending), self.keep_finishing(courier, State::Deleted));
    }

    async fn keep_finishing(&self, courier: &Arc<Courier>, state: State) {
        loop {
            sleep(PERIOD).await;
            if let Err(error) = self.finish_all(courier, state).await {
                warn!(cluster = courier.cluster.name, %error, "a tear-down or purge is unfinished; will try again");
                sleep(AFTER_FAILURE).await;
            }
        }
    }

    async fn finish_all(&self, courier: &Arc<Courier>, state: State) -> Result<(), Failure> {
        let (name, mut outcome) = (&courier.cluster.name, Ok(()));
        for key in self.store.unfinished(name, clock::now(), PAGE)? {
            let (aim, account) = (Aim::new(courier.clone(), key), self.stored(name, key)?);
            if account.state() != state || account.unfinished_from().is_none() || self.purging.is_wanted(key) {
                continue;
            }
            let finished = if state == State::Pending {
                self.tear_down(&aim).await
            } else {
                self.purge(aim, &account).await.map(drop)
            };
            outcome = outcome
                .and(finished.inspect(|()| info!(cluster = name, account = %key, "finished a tear-down or purge")));
        }
        outcome
    }
}
