//! What the configuration asks of a cluster, and how far its record has followed.

use std::{sync::Arc, time::Duration};

use data_encoding::HEXLOWER;
use sha2::{Digest, Sha256};

use crate::{
    claims::{AccountKey, OperatorSeed},
    config::{Callout, ClusterConfig, Replication},
    lookup::{LookupService, RotationSigner, Withholding},
    model::{ClusterRecord, ClusterUrl},
    nats::{Endpoint, Role},
    protocol::Timeouts,
};

/// Taken off the deadline once for writing the answer, and thrice for a server's absence, so that a write that has
/// waited for a dead server sees it become absent, at the lease holder too.
pub(super) const MARGIN: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub struct Settings {
    pub config: Arc<ClusterConfig>,
    pub record: ClusterRecord,
    /// The stored record fails its checksum, so `record` is made from the configuration.
    pub is_record_damaged: bool,
    /// The seed of the key that the latest rotation replaces, if we have it.
    pub previous_seed: Option<OperatorSeed>,
}

/// Where to connect and how, or why that is not possible. `None` for a connection that the cluster has no use for.
pub(super) type Target = Option<Result<(ClusterUrl, Endpoint), String>>;

impl Settings {
    pub fn endpoint(&self) -> Result<Endpoint, String> {
        if self.is_record_damaged {
            return Err("the cluster's record is damaged, so it is not known where its accounts belong".into());
        }
        Ok(Endpoint { user: self.config.system_user.clone()?, tls: self.config.tls.clone(), role: Role::System })
    }

    pub(super) fn target(&self, role: Role) -> Target {
        let user = match role {
            Role::System => return Some(self.endpoint().map(|endpoint| (self.record.url.clone(), endpoint))),
            Role::Callout => &self.config.callout.as_ref()?.user,
            Role::Replica => &self.config.replication.as_ref()?.user,
        };
        let endpoint = Endpoint { user: user.clone(), tls: self.config.tls.clone(), role };
        Some(Ok((self.record.url.clone(), endpoint)))
    }

    /// Tells whether two replicas would make the same of the cluster's record and of the log.
    pub fn configuration(&self) -> String {
        let config = &self.config;
        let (key, callout) =
            (config.seed.as_ref().map(|seed| seed.public()), config.callout.as_ref().map(Callout::subject));
        let log = config.replication.as_ref().map(|own| (own.replicas, own.max_bytes));
        let settings = serde_json::json!([self.operator_jwt(), key, callout, log]);
        HEXLOWER.encode(&Sha256::digest(settings.to_string())[..16])
    }

    fn operator_jwt(&self) -> Option<&str> {
        self.config.operator.as_ref().map(|operator| operator.jwt.token())
    }

    pub fn system_accounts(&self) -> impl Iterator<Item = AccountKey> + use<> {
        let named = self.config.operator.as_ref().and_then(|operator| operator.system_account);
        [self.config.system_account(), named, self.record.system_account].into_iter().flatten()
    }

    /// The accounts that claimward itself depends on.
    pub fn protected(&self) -> impl Iterator<Item = AccountKey> + use<> {
        let (callout, replication) = (self.config.callout.as_ref(), self.config.replication.as_ref());
        let others = [
            self.record.callout_account,
            callout.and_then(Callout::account),
            replication.and_then(Replication::account),
        ];
        self.system_accounts().chain(others.into_iter().flatten())
    }

    pub(super) fn timeouts(&self) -> Timeouts {
        let ClusterConfig { deadline, forget_after, .. } = *self.config;
        Timeouts { deadline, absent_after: deadline.saturating_sub(3 * MARGIN), forget_after }
    }

    pub(super) fn configure(&self, lookup: &LookupService) {
        let Some(operator) = &self.config.operator else { return };
        let is_rotating = self.record.is_rotating();
        let seed =
            self.config.seed.clone().filter(|seed| is_rotating || self.record.signing_key != Some(seed.public()));
        let seeds = self.previous_seed.iter().chain(&self.config.seed);
        lookup.withhold_by(Withholding {
            protected: self.protected().collect(),
            seeds: seeds.filter(|seed| operator.trusts(seed.public())).cloned().collect(),
        });
        lookup.configure(
            operator.jwt.token(),
            seed.map(|seed| RotationSigner { operator: operator.clone(), seed, is_rotating }),
        );
    }
}
