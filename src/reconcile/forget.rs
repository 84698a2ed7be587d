//! An administrator's word that an absent server is gone.

use tokio::time::Instant;

use super::{ClusterStatus, Reconciler};
use crate::{
    accounts::Write,
    claims::text::quote,
    model::{Code, Failure},
};

impl Reconciler {
    /// Takes an absent server off the roster. One that answers again is back on it.
    pub async fn forget_server(&self, write: &Write, name: &str, server: &str) -> Result<ClusterStatus, Failure> {
        let steward = self.steward_for(write, name)?;
        write.describe(quote(server));
        let is_named = |member: &crate::nats::Member| member.name == server || member.id == server;
        steward.cluster().link.update(|link| {
            match link.roster.forget(Instant::now(), |member, _| is_named(member)).is_empty() {
                false => Ok(()),
                true if link.roster.members().any(is_named) => Err(Failure::new(
                    Code::ServerPresent,
                    "this server has answered within the deadline, so it cannot be forgotten",
                )),
                true => Err(Failure::new(Code::NotFound, format!("the roster has no server {}", quote(server)))),
            }
        })?;
        steward.courier.retry_soon();
        if !steward.courier.save_roster().await {
            return Err(Failure::new(
                Code::StoreUnavailable,
                "the server is forgotten only until a restart, as the store failed",
            ));
        }
        steward.courier.share_roster().await?;
        self.status(name).await
    }
}
