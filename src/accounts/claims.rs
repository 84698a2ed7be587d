//! Editing an account's claims.

use std::sync::Arc;

use serde_json::Value;

use super::{
    admit::{AUTHORITY, check_against_versions},
    capacity::Capacity,
    commit::Committer,
    confirm::Confirmer,
    keys::ensure_key,
    locate::Locator,
    names::AccountNames,
    operation::Operation,
    warnings::Warnings,
    write::Write,
};
use crate::{
    claims::AccountKey,
    clock,
    log::MasterKeyProvider,
    model::{ClaimsEdit, Code, Failure, Receipt, Scope, SizeLimit},
    store::Vault,
};

pub struct ClaimEdits {
    pub(super) master_keys: Arc<MasterKeyProvider>,
    pub(super) locator: Arc<Locator>,
    pub(super) committer: Arc<Committer>,
    pub(super) confirmer: Arc<Confirmer>,
    pub(super) capacity: Arc<Capacity>,
    pub(super) warnings: Arc<Warnings>,
    pub(super) names: Arc<AccountNames>,
}

impl ClaimEdits {
    /// `generations` is the request's `If-Match`.
    pub async fn edit_claims(
        &self,
        write: &Write,
        key: AccountKey,
        edit: ClaimsEdit,
        generations: Option<Vec<i64>>,
    ) -> Result<Receipt, Failure> {
        let op = self.locator.begin(write, key)?;
        op.await_servers().await;
        let name = edit.body().get("name").map(|name| self.names.new_name(&op, name.as_str().unwrap_or_default()));
        let name = name.transpose()?.flatten();
        let vault = self.vault_for_logins(&op, edit.body()).await;
        let (budget, mut warnings) = (self.capacity.budget(&op).await?, Vec::new());
        let account = self.committer.edit(&op, Some(write.entry()), SizeLimit::KeepReserve, |account| {
            account.require_not_deleted()?;
            if generations.as_ref().is_some_and(|expected| !expected.contains(&account.generation)) {
                let detail =
                    format!("the account is at generation {}; read it again, and send that ETag", account.generation);
                return Err(Failure::new(Code::PreconditionFailed, detail));
            }
            let before = account.source_claims()?.reservation();
            let edited = account.edit_claims_once(&edit, generations.is_some(), clock::now())?;
            let claims = account.source_claims()?;
            check_against_versions(&op.deliverer.cluster, &claims)?;
            budget.as_ref().map(|budget| budget.check(before, claims.reservation())).transpose()?;
            if edited.changes_authority {
                write.caller.require(Scope::Admin, AUTHORITY)?;
            }
            if let Some(vault) = vault.as_ref().filter(|_| edited.withdrew_own_key) {
                ensure_key(account, None, vault)?;
            }
            warnings = edited.warnings;
            account.check_validity(clock::now())
        });
        let account = self.names.commit_as(write, &op, name, Box::pin(account)).await?;
        drop(budget);
        let mut receipt = self.confirmer.deliver(&op, &account).await?;
        warnings.extend(self.warnings.warnings(&op, &account, &account.source_claims()?).await?);
        receipt.warnings.extend(warnings);
        Ok(receipt)
    }

    /// Logins need a key of claimward's at all times, so with a callout a withdrawn one is replaced in the same
    /// commit. Without the master key it is withdrawn all the same, and the callout says why it denies them.
    async fn vault_for_logins(&self, op: &Operation, body: &Value) -> Option<Vault> {
        let has_callout = op.deliverer.cluster.settings().config.callout.is_some();
        if !has_callout || body["nats"].get("signing_keys").is_none() {
            return None;
        }
        self.master_keys.vault().await.ok()
    }
}
