//! One operation on one account: a request, or a step of background work.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{
    claims::AccountKey,
    delivery::Deliverer,
    link::LinkState,
    model::{Code, Failure, Precondition},
};

/// The account, its cluster, and by when the operation has to be answered.
#[derive(Clone)]
pub(super) struct Operation {
    pub deliverer: Arc<Deliverer>,
    pub key: AccountKey,
    pub deadline: Instant,
    /// No server is asked what it holds.
    pub is_offline: bool,
    /// The token's name, if it is a request.
    pub actor: Option<String>,
    /// Checked by the request's first commit, which takes it.
    pub precondition: Arc<Mutex<Precondition>>,
}

impl Operation {
    /// Checks no caller's rights.
    pub fn new(deliverer: Arc<Deliverer>, key: AccountKey) -> Self {
        Self {
            deadline: deliverer.cluster.deadline(),
            deliverer,
            key,
            is_offline: false,
            actor: None,
            precondition: Arc::default(),
        }
    }

    /// Waits up to half the deadline for the system connection, so that checks use the running servers' versions and
    /// limits. Without it they use those last seen, and the delivery reports why there is no connection.
    pub async fn await_servers(&self) {
        let half = self.deadline - self.deadline.saturating_duration_since(Instant::now()) / 2;
        if self.deliverer.cluster.session(half).await.is_ok() {
            let all_known = |link: &LinkState| {
                link.roster.present(Instant::now()).all(|member| member.facts.is_some()).then_some(())
            };
            self.deliverer.cluster.link.wait(half.min(Instant::now() + Duration::from_millis(500)), all_known).await;
        }
    }

    /// The deadline for one delivery within the operation. Background work may run for minutes, and one silent server
    /// must not use that up.
    pub fn step_deadline(&self) -> Instant {
        self.deadline.min(self.deliverer.cluster.deadline())
    }

    pub fn refuse_if_protected(&self, what: &str) -> Result<(), Failure> {
        if !self.deliverer.cluster.is_protected(self.key) {
            return Ok(());
        }
        Err(Failure::new(
            Code::ProtectedAccount,
            format!("{} is the system, callout or replication account, so {what}", self.key),
        ))
    }
}
