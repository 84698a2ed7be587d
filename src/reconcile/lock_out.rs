//! Locks the accounts out on the cluster that they have left, where their users' credentials would still work.

use futures_util::future::join_all;
use tracing::info;

use super::controller::Controller;
use crate::{
    claims::AccountKey,
    clock,
    delivery::{OldServers, Replicas},
    model::{Action, AuditEntry, Code, Failure, Moved},
    nats::{DialTarget, connect_to_any},
};

const BATCH: u32 = 32;

impl Controller {
    /// Does nothing unless a move asks for it. After a failure or a crash it starts over, which is harmless.
    pub(super) async fn lock_out(&self) -> Result<(), Failure> {
        let Some(moved) = self.cluster().settings().record.moved.clone() else { return Ok(()) };
        let Some(servers) = moved.locking_out else { return Ok(()) };
        // A replica that has not moved yet would go on delivering to the old cluster.
        if !self.services.log.leads() || !Replicas::of(self.cluster()).agree() {
            return Ok(());
        }
        let outcome = self.lock_out_all(&moved, servers).await;
        *self.lock_out_error.lock() = outcome.as_ref().err().map(ToString::to_string);
        outcome?;
        info!(cluster = self.cluster().name, old = %moved.from, "every account is locked out on the old cluster");
        let entry = AuditEntry::own(clock::now(), Action::Move).on(&self.cluster().name, None).outcome("delivered");
        let finish = |record: &mut crate::model::ClusterRecord| {
            record
                .moved
                .iter_mut()
                .filter(|current| current.code == moved.code)
                .for_each(|current| current.locking_out = None);
            Ok(())
        };
        self.update_record(Some(entry.detail(format!("locked out on {}", moved.from))), finish).await
    }

    async fn lock_out_all(&self, moved: &Moved, expected: usize) -> Result<(), Failure> {
        let cluster = self.cluster();
        let failure = |detail: String| Failure::new(Code::Undelivered, detail);
        let endpoint = cluster.settings().endpoint().map_err(failure)?;
        let old =
            connect_to_any(moved.from.servers().map(DialTarget::to).collect(), &endpoint, |_| async { true }).await?;
        // The old name may have been pointed at the new cluster since.
        if cluster.session(cluster.deadline()).await?.reaches(&old.server().server_id).await? {
            return Err(failure("the old URL now leads to the new cluster".into()));
        }
        let old = OldServers::discover(old).await?;
        let servers = old.roster.members().count();
        if servers < expected {
            return Err(failure(format!("{servers} of its {expected} servers answer")));
        }
        // A `full` resolver would acknowledge a JWT that it does not trust, and go on with the one it has loaded.
        let signer = cluster.signing(&cluster.settings())?.seed.map(|seed| seed.public());
        if !signer.is_some_and(|key| old.roster.distrusting(key).is_empty()) {
            return Err(failure("not all of its servers trust the operator signing key".into()));
        }

        let (mut after, mut outcome) = (0, Ok(()));
        loop {
            if cluster.settings().record.moved.as_ref() != Some(moved) {
                return Err(failure("it was called off".into()));
            }
            let batch = self.services.store.changed_after(&cluster.name, after, BATCH).await?;
            let Some(last) = batch.last() else { return outcome };
            after = last.version;
            let tenants = batch.iter().map(|account| account.value).filter(|&key| !cluster.is_protected(key));
            for locked in join_all(tenants.map(|key| self.lock_out_one(&old, key))).await {
                match locked {
                    Err(failure) if failure.code.is_temporary() => return Err(failure),
                    // One that cannot be signed must not leave the others open.
                    locked => outcome = outcome.and(locked),
                }
            }
        }
    }

    async fn lock_out_one(&self, old: &OldServers, key: AccountKey) -> Result<(), Failure> {
        let (cluster, settings) = (self.cluster(), self.cluster().settings());
        let deliver = async {
            let locked = cluster.current(key)?.locked_out(&cluster.signing(&settings)?)?;
            old.deliver(&locked, cluster.deadline()).await
        };
        deliver.await.map_err(|failure| Failure::new(failure.code, format!("account {key}: {failure}")))
    }
}
