//! Commits a change of an account, together with the JWT that follows from it.

use super::{admit::check_new_source, locate::not_found, operation::Operation};
use crate::{
    log::{AccountId, Log},
    model::{Account, AuditEntry, Code, Failure, SizeLimit},
    store::Store,
};

pub(super) struct Committer {
    pub store: Store,
    pub log: Log,
}

impl Committer {
    /// Commits an edit of a stored account, with the JWT that follows from it.
    pub async fn edit(
        &self,
        op: &Operation,
        entries: impl IntoIterator<Item = AuditEntry>,
        size_limit: SizeLimit,
        mut edit: impl FnMut(&mut Account) -> Result<(), Failure>,
    ) -> Result<Account, Failure> {
        self.commit(op, entries, size_limit, |stored| {
            let mut account = stored.ok_or_else(|| not_found(op.key))?;
            edit(&mut account).map(|()| account)
        })
        .await
    }

    pub async fn commit(
        &self,
        op: &Operation,
        entries: impl IntoIterator<Item = AuditEntry>,
        size_limit: SizeLimit,
        mut edit: impl FnMut(Option<Account>) -> Result<Account, Failure>,
    ) -> Result<Account, Failure> {
        let cluster = &op.deliverer.cluster;
        let entries = Vec::from_iter(entries.into_iter().map(|entry| entry.on(&cluster.name, Some(op.key.into()))));
        // The servers may hold later JWTs than the store, so they are read first. If that fails, a protected account is
        // written all the same: its push may be what lets claimward connect.
        let unread =
            Box::pin(op.deliverer.adopt_before_changing(op.key)).await.err().filter(|_| !cluster.is_protected(op.key));
        let id = cluster.id(op.key);
        let id = AccountId { actor: op.actor.as_deref().unwrap_or(id.actor), ..id };
        let updated = self.log.update_account(id, entries, |stored| {
            op.precondition.lock().check(stored.as_ref().map(Account::etag).as_deref())?;
            let before = stored.as_ref().map(|account| account.source.clone());
            let unchecked = stored.as_ref().filter(|_| unread.is_some() || op.is_offline).cloned();
            let mut account = edit(stored)?;
            if let Some(earlier) = &unchecked {
                self.check_unread(&account, earlier, unread.as_ref())?;
            }
            if before.as_ref() != Some(&account.source) {
                check_new_source(cluster, &account, before.as_ref())?;
                // A JWT that was pulled has copies of the revocations, which must not stay for ever.
                if !account.overlay.own_keys.is_empty() && !account.source_claims()?.revocations().is_empty() {
                    account.overlay.review_at = Some(0);
                }
            }
            let mut account = cluster.render(account, size_limit)?;
            if let Some(earlier) = &unchecked {
                account.keep_watermarks_of(earlier, self.store.pending_delivery(&cluster.name, op.key)?.is_none())?;
            }
            Ok(account)
        });
        let updated = Box::pin(updated).await?;
        std::mem::take(&mut *op.precondition.lock());
        if updated.account.generation != updated.replaced && updated.account.is_signed_again() {
            cluster.metrics.resigned.inc();
        }
        Ok(updated.account)
    }

    /// Refuses a change that would make the servers' JWTs look outdated, while those may be later than the store's.
    /// `cause` is why they could not be read. An import has none, as it never tries.
    fn check_unread(&self, account: &Account, earlier: &Account, cause: Option<&Failure>) -> Result<(), Failure> {
        let replaces_a_backups = account.source != earlier.source && self.store.is_restored(&account.cluster);
        match cause {
            Some(cause) if replaces_a_backups || account.relaxes(earlier)? || account.is_edited_from(earlier) => {
                let detail =
                    format!("nothing was stored, as the servers may hold later changes than the store: {cause}");
                Err(Failure::new(cause.code, detail))
            }
            None if replaces_a_backups => Err(Failure::new(
                Code::ClusterUnavailable,
                "the store is restored, and the servers may hold later denials; start claimward, and import with --url",
            )),
            _ => Ok(()),
        }
    }
}
