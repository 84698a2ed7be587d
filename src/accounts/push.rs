//! Taking a signed account JWT.

use std::sync::Arc;

use super::{Accounts, Aim, Write};
use crate::{
    claims::{AccountClaims, AccountKey},
    clock,
    delivery::{Cluster, Courier},
    log::Log,
    model::{Account, Action, AuditEntry, Code, Failure, Push, PushOptions, Receipt, Room, Scope, check_validity},
};

impl Accounts {
    pub async fn push(
        &self,
        write: &Write,
        key: AccountKey,
        text: &str,
        options: PushOptions,
    ) -> Result<Receipt, Failure> {
        write.concerns(key);
        let bound = match write.named_cluster.clone().map_or_else(|| self.cluster_of(&write.caller, key, None), Ok) {
            Err(failure) if failure.code == Code::NotFound => None,
            cluster => Some(cluster?),
        };
        let aim = self.aim_in(write, key, bound.as_deref())?;
        let cluster = &aim.courier.cluster;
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
        let issuer = push.trusted_issuer(&cluster.settings().config.operator)?;

        aim.await_servers().await;
        check_against_versions(cluster, &push.claims)?;
        let distrusting = cluster.link.read(|link| link.roster.distrusting(issuer));
        if !distrusting.is_empty() {
            let detail = format!(
                "the JWT is signed by {issuer}, which these servers will trust only after a restart with the new operator JWT: {}",
                distrusting.join(", ")
            );
            return Err(Failure::new(Code::SigningKeyUntrusted, detail));
        }

        let explicit = write.named_cluster.is_some();
        let account = self.commit(&aim, Some(write.entry()), Room::Ordinary, |stored| {
            push.apply(stored.map_or_else(|| self.new_account(&aim, &push, explicit), Ok)?, options, clock::now())
        });
        let account = account.await?;
        let mut receipt = aim.deliver(&account).await?;
        receipt.warnings = self.warnings(&aim, &account, &push.claims).await?;
        Ok(receipt)
    }

    /// Stores a JWT from the configuration, unless the cluster has its account. The retries deliver it.
    pub async fn preload(&self, log: &Log, courier: &Arc<Courier>, push: &Push) -> Result<(), Failure> {
        let aim = Aim::new(courier.clone(), push.key);
        let cluster = &aim.courier.cluster;
        // No guard of our own user here: lookups of the system account must work even if the credentials are wrong.
        let entry = AuditEntry::own(clock::now(), Action::Preload).on(&cluster.name, Some(push.key));
        let preloaded = log.update_account(cluster.id(push.key), Some(entry), |stored| {
            stored.map(Ok).unwrap_or_else(|| {
                let settings = cluster.settings();
                push.trusted_issuer(&settings.config.operator)?;
                let mut account =
                    push.apply(self.new_account(&aim, push, true)?, PushOptions::default(), clock::now())?;
                account.render(&cluster.signing(&settings), Room::Ordinary).map(|()| account)
            })
        });
        preloaded.await.map(|_| courier.retry_soon())
    }

    pub(super) fn new_account(&self, aim: &Aim, push: &Push, explicit: bool) -> Result<Account, Failure> {
        let cluster = &aim.courier.cluster;
        // A key that is a tenant elsewhere would become a way into this cluster's system account.
        let is_shared_with = |other: &String| {
            cluster.is_system_account(aim.key)
                && self.clusters.get(Some(other)).map_or(true, |other| other.cluster.is_system_account(aim.key))
        };
        if self.store.clusters_of(aim.key)?.iter().any(|other| *other != cluster.name && !is_shared_with(other)) {
            let detail =
                format!("account {} is bound to another cluster than {}; do not name one", aim.key, cluster.name);
            return Err(Failure::new(Code::BoundElsewhere, detail));
        }
        Ok(Account::new(aim.key, &cluster.name, explicit, push.source()))
    }
}

/// The rules that depend on the server: on its clock, and on its version.
pub(super) fn check_against_versions(cluster: &Cluster, claims: &AccountClaims) -> Result<(), Failure> {
    // Readings of a server's clock lag by a second or so, which must not refuse an `nbf` of now.
    for (server, time) in cluster.server_clocks().into_iter().filter(|(_, time)| time.abs_diff(clock::now()) > 2) {
        check_validity(claims, time)
            .map_err(|failure| Failure { detail: format!("by the clock of server {server}, {failure}"), ..failure })?;
    }
    let all_allow_it = cluster.link.read(|link| {
        let mut servers = link.roster.members().filter_map(|member| member.facts.as_ref()).peekable();
        servers.peek().is_some() && servers.all(|facts| facts.allows_overlapping_service_imports())
    });
    if !all_allow_it && claims.service_imports_overlap() {
        let detail = "nats.imports: service imports from different accounts overlap, and not every server is known to allow that";
        return Err(Failure::new(Code::InvalidClaims, detail));
    }
    Ok(())
}
