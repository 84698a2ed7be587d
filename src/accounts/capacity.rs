//! What servers acknowledge and then do not provide: storage that a single server lacks, and limits left at 0.

use super::{Accounts, Aim};
use crate::{
    claims::{AccountClaims, Reservation},
    model::{Account, Code, Failure, State},
    nats::Standalone,
};

/// A single server adds up its accounts' JetStream limits. One that does not fit connects, and has a dead JetStream.
pub(super) struct Budget<'a> {
    server: Standalone,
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

impl Accounts {
    /// `None` unless the cluster is one server with JetStream. Nobody else reserves storage until it is dropped.
    pub(super) async fn budget(&self, aim: &Aim) -> Result<Option<Budget<'_>>, Failure> {
        let cluster = &aim.courier.cluster;
        let Some(server) =
            cluster.link.read(|link| link.roster.members().find_map(|member| member.facts.as_ref()?.standalone))
        else {
            return Ok(None);
        };
        let turn = self.reserving.lock().await;
        Ok(Some(Budget { server, others: self.store.reserved_besides(&cluster.name, aim.key).await?, _turn: turn }))
    }

    pub(super) async fn warnings(
        &self,
        aim: &Aim,
        account: &Account,
        claims: &AccountClaims,
    ) -> Result<Vec<String>, Failure> {
        let mut warnings = Vec::new();
        if account.state() == State::Suspended {
            warnings.push("the account is suspended, and admits nobody until it is resumed".into());
        }
        for limit in claims.closed_limits() {
            warnings.push(format!(
                "nats.limits.{limit} is 0, missing, below -1 or past 32 bits, which allows none; -1 is unlimited"
            ));
        }
        if aim.courier.cluster.settings().record.callout_account == Some(aim.key) {
            warnings.extend(crate::logins::callout_problems(&self.store, &aim.courier.cluster)?);
        }
        if claims.uses_jetstream() {
            if !aim.courier.cluster.link.read(|link| {
                link.roster.members().any(|member| member.facts.as_ref().is_some_and(|facts| facts.jetstream))
            }) {
                warnings.push("the account has JetStream limits, and no server runs JetStream".into());
            }
            if let Some(mut budget) = self.budget(aim).await? {
                // The streams may be this account's own.
                budget.server.reserved_by_streams = Reservation::default();
                warnings.extend(
                    budget.check(Reservation::default(), claims.reservation()).err().map(|failure| failure.detail),
                );
            }
        }
        Ok(warnings)
    }
}
