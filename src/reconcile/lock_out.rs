//! Locks the accounts out on the cluster that they have left, where their users' credentials would still work.

use std::{collections::HashSet, time::Duration};

use futures_util::future::{join_all, try_join_all};
use tokio::time::{Instant, timeout, timeout_at};
use tracing::info;

use super::Steward;
use crate::{
    claims::AccountKey,
    clock,
    model::{Action, AuditEntry, Code, Failure, Moved, Outcome},
    nats::{Ack, NatsError, Presence, Route, Session, connect_to_any},
};

const BATCH: u32 = 32;
const ROLL_CALL: Duration = Duration::from_millis(500);

impl Steward {
    /// Does nothing unless a move asks for it. After a failure or a crash it starts over, which is harmless.
    pub(super) async fn lock_out(&self) -> Result<(), Failure> {
        let Some(moved) = self.cluster().settings().record.moved.clone() else { return Ok(()) };
        let Some(servers) = moved.locking_out else { return Ok(()) };
        // A replica that has not moved yet would go on delivering to the old cluster.
        if !self.parts.log.leads() || !self.cluster().replicas_agree() {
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
        let old = connect_to_any(moved.from.servers().map(Route::to).collect(), &endpoint, |_| async { true }).await?;
        // The old name may have been pointed at the new cluster since.
        if cluster.session(cluster.deadline()).await?.reaches(&old.server().server_id).await? {
            return Err(failure("the old URL now leads to the new cluster".into()));
        }
        let servers = roll_call(&old).await?;
        if servers.len() < expected {
            return Err(failure(format!("{} of its {expected} servers answer", servers.len())));
        }
        // A `full` resolver would acknowledge a JWT that it does not trust, and go on with the one it has loaded.
        let signer = cluster.signing(&cluster.settings()).seed.map(|seed| seed.public());
        let facts = try_join_all(servers.iter().map(|server| old.facts(server))).await?;
        if !facts.iter().all(|facts| signer.is_some_and(|key| facts.trusted.contains(&key))) {
            return Err(failure("not all of its servers trust the operator signing key".into()));
        }

        let (mut after, mut outcome) = (0, Ok(()));
        loop {
            if cluster.settings().record.moved.as_ref() != Some(moved) {
                return Err(failure("it was called off".into()));
            }
            let batch = self.parts.store.not_signed_by(&cluster.name, None, after, BATCH).await?;
            let Some(last) = batch.last() else { return outcome };
            after = last.version;
            let tenants = batch.iter().map(|account| account.value).filter(|&key| !cluster.is_protected(key));
            for locked in join_all(tenants.map(|key| self.lock_out_one(&old, &servers, key))).await {
                match locked {
                    Err(failure) if failure.code.is_temporary() => return Err(failure),
                    // One that cannot be signed must not leave the others open.
                    locked => outcome = outcome.and(locked),
                }
            }
        }
    }

    async fn lock_out_one(&self, old: &Session, servers: &HashSet<String>, key: AccountKey) -> Result<(), Failure> {
        let (cluster, settings) = (self.cluster(), self.cluster().settings());
        let confirm = async {
            let Some(account) = self.parts.store.account(&cluster.name, key)? else { return Ok(()) };
            let jwt = account.value.locked_jwt(&cluster.signing(&settings))?;
            let (mut replies, mut unconfirmed) = (old.inbox(), servers.clone());
            replies.push(key, &jwt).await?;
            while !unconfirmed.is_empty() {
                let ack = Ack::read(&replies.next().await?, key);
                match (ack.server, ack.outcome) {
                    (Some(server), Outcome::Confirmed) if ack.cache_skipped => {
                        // A cache replaces its file only for an account that it has loaded, or else has no file.
                        old.load(&server, key).await?;
                        match old.read_back(&server, key).await? {
                            Some(_) => replies.push(key, &jwt).await?,
                            None => drop(unconfirmed.remove(&server)),
                        }
                    }
                    (Some(server), Outcome::Confirmed) => drop(unconfirmed.remove(&server)),
                    _ => return Err(Failure::new(Code::Undelivered, ack.reason.unwrap_or_default())),
                }
            }
            let loaded = try_join_all(servers.iter().map(|server| old.read_back(server, key))).await?;
            match loaded.into_iter().flatten().all(|loaded| loaded.may_be(&jwt)) {
                true => Ok(()),
                false => Err(Failure::new(Code::Undelivered, "a server holds another JWT")),
            }
        };
        let outcome =
            timeout(settings.config.deadline, confirm).await.unwrap_or_else(|_| Err(NatsError::Timeout.into()));
        outcome.map_err(|failure| Failure::new(failure.code, format!("account {key}: {failure}")))
    }
}

async fn roll_call(session: &Session) -> Result<HashSet<String>, NatsError> {
    let (mut replies, mut servers, end) = (session.inbox(), HashSet::new(), Instant::now() + ROLL_CALL);
    replies.roll_call().await?;
    while let Ok(reply) = timeout_at(end, replies.next()).await {
        servers.extend(Presence::read(&reply?).map(|presence| presence.id));
    }
    Ok(servers)
}
