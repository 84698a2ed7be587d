//! Storing a signed account JWT while no server is connected.

use std::sync::Arc;

use super::{Accounts, Aim, push::check_against_versions};
use crate::{
    claims::AccountKey,
    clock,
    delivery::Courier,
    model::{Action, AuditEntry, Code, Failure, Push, PushOptions, Room},
};

impl Accounts {
    /// A push without its delivery, which the retries make after the next start. Says whether anything changed.
    pub async fn import(&self, named_cluster: Option<&str>, push: &Push) -> Result<bool, Failure> {
        let aim = Aim::new(self.import_target(named_cluster, push.key)?, push.key);
        let cluster = &aim.courier.cluster;
        push.trusted_issuer(&cluster.settings().config.operator)?;
        check_against_versions(cluster, &push.claims)?;

        let mut before = None;
        let entry = AuditEntry::own(clock::now(), Action::Push).detail("import");
        let account = self.commit(&aim, Some(entry), Room::Ordinary, |stored| {
            before.clone_from(&stored);
            let Some(stored) = stored else {
                let new = self.new_account(&aim, push, named_cluster.is_some())?;
                return push.apply(new, PushOptions::default(), clock::now());
            };
            let account = push.apply(stored.clone(), PushOptions::default(), clock::now())?;
            // A push says which of two JWTs of one second is the later. A file does not, and may lack a revocation.
            if account.source != stored.source && push.claims.issued_at() == stored.source_issued_at()? {
                return Err(Failure::new(Code::Stale, "the stored JWT is of the same second"));
            }
            Ok(account)
        });
        let account = account.await?;
        Ok(before != Some(account))
    }

    /// Unless a cluster is named, a known account keeps its own.
    fn import_target(&self, named_cluster: Option<&str>, key: AccountKey) -> Result<Arc<Courier>, Failure> {
        match (named_cluster, self.store.clusters_of(key)?.as_slice()) {
            (None, [bound]) => self.clusters.get(Some(bound)),
            _ => self.clusters.get(named_cluster),
        }
    }
}
