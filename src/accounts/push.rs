//! Taking a signed account JWT: from a request, the configuration or an import.

use std::sync::Arc;

use super::{
    admit::check_against_versions, commit::Committer, confirm::Confirmer, locate::Locator, names::AccountNames,
    operation::Operation, unique::UniqueIds, warnings::Warnings, write::Write,
};
use crate::{
    claims::AccountKey,
    clock,
    delivery::{Clusters, Deliverer},
    log::Log,
    model::{Account, Action, AuditEntry, Code, Failure, Push, PushOptions, Receipt, Scope, SizeLimit, State},
    store::Store,
};

pub struct Pushes {
    pub(super) store: Store,
    pub(super) clusters: Arc<Clusters>,
    pub(super) locator: Arc<Locator>,
    pub(super) committer: Arc<Committer>,
    pub(super) confirmer: Arc<Confirmer>,
    pub(super) warnings: Arc<Warnings>,
    pub(super) names: Arc<AccountNames>,
    pub(super) unique_ids: Arc<UniqueIds>,
}

impl Pushes {
    pub async fn push(
        &self,
        write: &Write,
        key: AccountKey,
        text: &str,
        options: PushOptions,
    ) -> Result<Receipt, Failure> {
        write.concerns(key);
        let bound =
            match write.named_cluster.clone().map_or_else(|| self.locator.cluster_of(&write.caller, key, None), Ok) {
                Err(failure) if failure.code == Code::NotFound => None,
                cluster => Some(cluster?),
            };
        let op = self.locator.begin_in(write, key, bound.as_deref())?;
        let cluster = &op.deliverer.cluster;
        if options.force || options.restore {
            write.caller.require(Scope::Admin, "force or restore")?;
            write.describe(
                [(options.force, "force"), (options.restore, "restore")]
                    .iter()
                    .filter(|(on, _)| *on)
                    .map(|(_, name)| *name)
                    .collect::<Vec<_>>()
                    .join(", "),
            );
        }
        let push = Push::read(text)?;
        if push.key != key {
            return Err(Failure::new(
                Code::WrongSubject,
                format!("the JWT is for account {}, and the path names {key}", push.key),
            ));
        }
        let issuer = push.trusted_issuer(cluster.settings().config.operator()?)?;

        if push.claims.role_keys().next().is_some() || !push.claims.shares().is_empty() {
            cluster.log.require_current_format().await?;
        }
        op.await_servers().await;
        check_against_versions(cluster, &push.claims)?;
        let distrusting = cluster.link.read(|link| link.roster.distrusting(issuer));
        if !distrusting.is_empty() {
            let detail = format!(
                "the JWT is signed by {issuer}, which these servers will trust only after a restart with the new operator JWT: {}",
                distrusting.join(", ")
            );
            return Err(Failure::new(Code::SigningKeyUntrusted, detail));
        }

        let (explicit, name) = (write.named_cluster.is_some(), push.claims.name());
        // A deleted account has given up its name.
        let is_restored = options.restore
            && self.locator.stored(&cluster.name, key).is_ok_and(|account| account.state() == State::Deleted);
        let name = self.names.new_name(&op, name)?.or(is_restored.then_some(name));
        let account = self.committer.commit(&op, Some(write.entry()), SizeLimit::KeepReserve, |stored| {
            push.apply(stored.map_or_else(|| self.new_account(&op, &push, explicit), Ok)?, options, clock::now())
        });
        let account = self.names.commit_as(write, &op, name, Box::pin(account)).await?;
        let mut receipt = self.confirmer.deliver(&op, &account).await?;
        receipt.warnings.extend(self.warnings.warnings(&op, &account, &push.claims).await?);
        let ignored =
            |role| format!("role {role} is not as in this JWT, and a push does not change it; edit or delete the role");
        receipt.warnings.extend(account.roles_differing_in(&push.claims)?.into_iter().map(ignored));
        if options.restore {
            let reclaimed = self.unique_ids.reclaim_external_id(&account).await;
            let warning = reclaimed.map_err(|failure| failure.with_receipt(Receipt::stored(&account)))?;
            receipt.warnings.extend(warning);
        }
        Ok(receipt)
    }

    /// Stores a JWT from the configuration, unless the cluster has its account. The retries deliver it.
    pub async fn preload(&self, log: &Log, deliverer: &Arc<Deliverer>, push: &Push) -> Result<(), Failure> {
        let op = Operation::new(deliverer.clone(), push.key);
        let cluster = &op.deliverer.cluster;
        // No guard of our own user here: lookups of the system account must work even if the credentials are wrong.
        let entry = AuditEntry::own(clock::now(), Action::Preload).on(&cluster.name, Some(push.key.into()));
        let preloaded = log.update_account(cluster.id(push.key), Some(entry), |stored| {
            stored.map(Ok).unwrap_or_else(|| {
                let settings = cluster.settings();
                push.trusted_issuer(settings.config.operator()?)?;
                let new = self.new_account(&op, push, true)?;
                self.names.check_name(&op, push.claims.name())?;
                let mut account = push.apply(new, PushOptions::default(), clock::now())?;
                account.render(&cluster.signing(&settings)?, SizeLimit::KeepReserve).map(|()| account)
            })
        });
        preloaded.await.map(|_| deliverer.retry_soon())
    }

    /// A push without its delivery, which the retries make after the next start. Says whether anything changed.
    pub async fn import(&self, named_cluster: Option<&str>, push: &Push) -> Result<bool, Failure> {
        let op =
            Operation { is_offline: true, ..Operation::new(self.import_target(named_cluster, push.key)?, push.key) };
        let cluster = &op.deliverer.cluster;
        push.trusted_issuer(cluster.settings().config.operator()?)?;
        check_against_versions(cluster, &push.claims)?;

        let mut before = None;
        let entry = AuditEntry::own(clock::now(), Action::Push).detail("import");
        let account = self.committer.commit(&op, Some(entry), SizeLimit::KeepReserve, |stored| {
            before.clone_from(&stored);
            let Some(stored) = stored else {
                let new = self.new_account(&op, push, named_cluster.is_some())?;
                self.names.check_name(&op, push.claims.name())?;
                return push.apply(new, PushOptions::default(), clock::now());
            };
            let account = push.apply(stored.clone(), PushOptions::default(), clock::now())?;
            if push.claims.name() != stored.served.name {
                self.names.check_name(&op, push.claims.name())?;
            }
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
    fn import_target(&self, named_cluster: Option<&str>, key: AccountKey) -> Result<Arc<Deliverer>, Failure> {
        match (named_cluster, self.store.clusters_of(key)?.as_slice()) {
            (None, [bound]) => self.clusters.get(Some(bound)),
            _ => self.clusters.get(named_cluster),
        }
    }

    /// The caller checks its name.
    fn new_account(&self, op: &Operation, push: &Push, explicit: bool) -> Result<Account, Failure> {
        let cluster = &op.deliverer.cluster;
        // A key that is a tenant elsewhere would become a way into this cluster's system account.
        let is_shared_with = |other: &String| {
            cluster.is_system_account(op.key)
                && self.clusters.get(Some(other)).map_or(true, |other| other.cluster.is_system_account(op.key))
        };
        if self.store.clusters_of(op.key)?.iter().any(|other| *other != cluster.name && !is_shared_with(other)) {
            let detail =
                format!("account {} is bound to another cluster than {}; do not name one", op.key, cluster.name);
            return Err(Failure::new(Code::BoundElsewhere, detail));
        }
        let mut account = Account::new(op.key, &cluster.name, explicit, push.source());
        account.take_roles_and_shares(&push.claims);
        Ok(account)
    }
}
