//! Waits until the servers enforce a stored account.

use std::sync::Arc;

use super::{enforcement::Enforcer, operation::Operation};
use crate::{
    delivery::Need,
    model::{Account, Failure, Receipt},
    store::Store,
};

pub(super) struct Confirmer {
    pub store: Store,
    pub enforcer: Arc<Enforcer>,
}

impl Confirmer {
    /// Succeeds when every server enforces the account, for connections that were open before too.
    pub async fn deliver(&self, op: &Operation, account: &Account) -> Result<Receipt, Failure> {
        self.deliver_to(op, account, Need::of(account)).await
    }

    /// Every answer that rests on a delivery comes through here, so no 200 leaves a connection under the earlier claims.
    async fn deliver_to(&self, op: &Operation, account: &Account, need: Need) -> Result<Receipt, Failure> {
        let mut receipt = op.deliverer.deliver(account, need, op.deadline).await?;
        let cluster = &op.deliverer.cluster;
        receipt.warnings.extend(cluster.signing(&cluster.settings())?.size_warning(account));
        // Boxed, as every use case would carry it on the stack.
        let enforced = Box::pin(self.enforcer.enforce(op, account, &receipt)).await;
        also(receipt, enforced)
    }

    /// Delivers an account that the request has not changed. If every server has confirmed it before, one that is
    /// absent now does not fail the request.
    pub async fn confirm_unchanged(&self, op: &Operation, account: &Account) -> Result<Receipt, Failure> {
        if !self.is_settled(account)? {
            self.store.flush_lazy_writes().await?;
        }
        self.deliver_to(op, account, if self.is_settled(account)? { Need::Acknowledgement } else { Need::of(account) })
            .await
    }

    /// For an answer that rests on the stored account, of which a server or a connection may lack a change.
    pub async fn confirm_unless_settled(&self, op: &Operation, account: &Account) -> Result<(), Failure> {
        if !self.is_settled(account)? {
            self.confirm_unchanged(op, account).await?;
        }
        Ok(())
    }

    pub fn is_settled(&self, account: &Account) -> Result<bool, Failure> {
        is_enforced(&self.store, account)
    }
}

/// Whether every server has confirmed the account, and no enforcement is left.
pub(super) fn is_enforced(store: &Store, account: &Account) -> Result<bool, Failure> {
    Ok(account.enforcement.is_none() && store.pending_delivery(&account.cluster, account.key)?.is_none())
}

/// Turns a delivery's receipt into a failure if the step that had to follow it has failed.
pub(super) fn also(receipt: Receipt, step: Result<(), Failure>) -> Result<Receipt, Failure> {
    match step {
        Ok(()) => Ok(receipt),
        Err(failure) => Err(failure.with_receipt(Receipt { delivered: false, ..receipt })),
    }
}
