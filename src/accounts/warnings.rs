//! What a receipt says beside its 200: the parts of the claims that the cluster does not or cannot provide.

use std::sync::Arc;

use super::{
    admit::{ignored_settings, oldest_release},
    capacity::Capacity,
    operation::Operation,
};
use crate::{
    claims::{AccountClaims, text::quote},
    clock,
    model::{Account, Failure, State},
    nats::Facts,
    store::{AccountFilter, Store},
};

/// JetStream keeps no more copies of a stream.
const MAX_REPLICAS: usize = 5;

pub(super) struct Warnings {
    pub store: Store,
    pub capacity: Arc<Capacity>,
}

impl Warnings {
    /// Mostly the same request was sent twice.
    pub async fn name_is_ambiguous(&self, new: &Account) -> Result<Option<String>, Failure> {
        let (clusters, name) = (Some(vec![new.cluster.clone()]), Some(new.served.name.clone()));
        let filter = AccountFilter { clusters, name, state: Some(State::Active), limit: 1, ..Default::default() };
        let other = self.store.list_accounts(filter).await?.0.into_iter().find(|other| other.key != new.key);
        Ok(other
            .map(|other| format!("account {} has this name too, so commands need a key or an external id", other.key)))
    }

    pub async fn warnings(
        &self,
        op: &Operation,
        account: &Account,
        claims: &AccountClaims,
    ) -> Result<Vec<String>, Failure> {
        let (cluster, mut warnings) = (&op.deliverer.cluster, Vec::new());
        if account.state() == State::Suspended {
            warnings.push("the account is suspended, and admits nobody until it is resumed".into());
        }
        for limit in claims.closed_limits() {
            warnings.push(format!(
                "nats.limits.{limit} is 0, missing, below -1 or past 32 bits, which allows none; -1 is unlimited"
            ));
        }
        let oldest = oldest_release(cluster);
        warnings.extend(claims.dropped_mappings(None, oldest));
        warnings.extend(ignored_settings(cluster, claims));
        let exporter = |key| match self.store.served_jwt(&cluster.name, key)? {
            Some(jwt) => Ok::<_, Failure>(Some(AccountClaims::of_stored(&jwt)?)),
            None => Ok(None),
        };
        // The change is delivered, and another account's damaged record must not make it look otherwise.
        let dead = claims.dead_imports(exporter, |key| cluster.is_system_account(key), clock::now());
        warnings.extend(dead.unwrap_or_else(|failure| vec![format!("the imports could not be checked: {failure}")]));
        if cluster.settings().record.callout_account == Some(op.key) {
            warnings.extend(crate::logins::callout_problems(&self.store, cluster)?);
        }
        if claims.uses_jetstream() {
            let servers: Vec<(String, Facts)> = cluster.link.read(|link| {
                let known = link.roster.members().filter_map(|it| Some((it.name.clone(), it.facts.clone()?)));
                known.filter(|(_, facts)| facts.jetstream).collect()
            });
            warnings.extend(jetstream_warnings(account, claims, &servers));
            warnings.extend(self.capacity.storage_warning(op, claims).await?);
        }
        Ok(warnings)
    }
}

/// `servers` are those that run JetStream.
fn jetstream_warnings(account: &Account, claims: &AccountClaims, servers: &[(String, Facts)]) -> Vec<String> {
    if servers.is_empty() {
        return vec!["the account has JetStream limits, and no server runs JetStream".into()];
    }
    let most = servers.len().min(MAX_REPLICAS);
    let unusable = claims.tier_names().filter(|tier| !(1..=most).any(|replicas| *tier == format!("R{replicas}")));
    let mut warnings: Vec<String> = unusable
        .map(|tier| {
            let (tier, servers) = (quote(tier), servers.len());
            format!(
                "nats.limits.tiered_limits[{tier}]: no stream can use this tier; with JetStream on {servers} of the \
                 servers, the highest is R{most}"
            )
        })
        .collect();

    let old = servers.iter().filter(|(_, facts)| !facts.spares_internal_clients());
    let old: Vec<&str> = old.map(|(name, _)| name.as_str()).collect();
    if account.served.renewed && !old.is_empty() {
        warnings.push(format!(
            "the account had expired, and a server before 2.10.28 or 2.11.2 that ran at that time keeps its streams \
             dead; restart {}",
            old.join(", ")
        ));
    }
    if claims.connection_limit("conn").is_some() && !old.is_empty() {
        warnings.push(format!(
            "nats.limits.conn: at each change of the account, a server before 2.10.28 or 2.11.2 counts streams and \
             consumers against it, and those over it stay dead until a restart; leave room for them, or upgrade {}",
            old.join(", ")
        ));
    }
    warnings
}
