//! Storage that a single server lacks. It acknowledges the account all the same.

use super::operation::Operation;
use crate::{
    claims::{AccountClaims, Reservation},
    model::{Code, Failure},
    nats::StandaloneStorage,
    store::Store,
};

/// A single server adds up its accounts' JetStream limits. One that does not fit connects, and has a dead JetStream.
pub(super) struct Budget<'a> {
    server: StandaloneStorage,
    /// Counted in the store, as the server counts only the accounts that it has loaded so far.
    others: Reservation,
    _turn: tokio::sync::MutexGuard<'a, ()>,
}

impl Budget<'_> {
    /// Refuses a reservation that grows, and does not fit.
    pub fn check(&self, before: Reservation, wanted: Reservation) -> Result<(), Failure> {
        for limit in ["mem_storage", "disk_storage"] {
            let of = |bytes: Reservation| if limit == "mem_storage" { bytes.memory } else { bytes.disk };
            let taken = of(self.others).max(of(self.server.reserved_by_streams).saturating_sub(of(before)));
            let free = of(self.server.capacity).saturating_sub(taken).max(0);
            if of(wanted) > of(before) && of(wanted) > free {
                let detail = format!(
                    "{limit} of {} bytes does not fit: the server has {free} that no other account reserves, and JetStream \
                     would not work for this one; lower the limit, purge deleted accounts, or give the server more",
                    of(wanted)
                );
                return Err(Failure::new(Code::InsufficientResources, detail));
            }
        }
        Ok(())
    }
}

pub(super) struct Capacity {
    pub store: Store,
    /// Held from checking a single server's free storage until the reservation is committed.
    pub reserving: tokio::sync::Mutex<()>,
}

impl Capacity {
    /// `None` unless the cluster is one server with JetStream. Nobody else reserves storage until it is dropped.
    pub async fn budget(&self, op: &Operation) -> Result<Option<Budget<'_>>, Failure> {
        let cluster = &op.deliverer.cluster;
        let Some(server) =
            cluster.link.read(|link| link.roster.members().find_map(|member| member.facts.as_ref()?.standalone))
        else {
            return Ok(None);
        };
        let turn = self.reserving.lock().await;
        Ok(Some(Budget { server, others: self.store.reserved_besides(&cluster.name, op.key).await?, _turn: turn }))
    }

    /// For limits that were stored without a check, as a pushed JWT's are.
    pub async fn storage_warning(&self, op: &Operation, claims: &AccountClaims) -> Result<Option<String>, Failure> {
        let Some(mut budget) = self.budget(op).await? else { return Ok(None) };
        // The streams may be this account's own.
        budget.server.reserved_by_streams = Reservation::default();
        Ok(budget.check(Reservation::default(), claims.reservation()).err().map(|failure| failure.detail))
    }
}
