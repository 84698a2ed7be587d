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
    roles::Roles,
    warnings::Warnings,
    write::Write,
};
use crate::{
    claims::AccountKey,
    clock,
    log::MasterKeyProvider,
    model::{Account, ClaimsEdit, Code, Editable, Edited, Failure, Receipt, Scope, SizeLimit},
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
    pub(super) roles: Arc<Roles>,
}

impl ClaimEdits {
    pub async fn edit_claims(&self, write: &Write, key: AccountKey, edit: ClaimsEdit) -> Result<Receipt, Failure> {
        let op = self.locator.begin(write, key)?;
        op.await_servers().await;
        let name = edit.body().get("name").map(|name| name.as_str().unwrap_or_default());
        let vault = self.vault_for_logins(&op, edit.body()).await;
        self.commit(write, &op, name, |account| {
            account.managed_by = write.owner.clone().or(account.managed_by.take());
            let edited = account.edit_claims_once(&edit, write.precondition.names_a_state(), clock::now())?;
            if let Some(vault) = vault.as_ref().filter(|_| edited.withdrew_own_key) {
                ensure_key(account, None, vault)?;
            }
            Ok(edited)
        })
        .await
    }

    /// Brings back the claims and roles of an earlier generation, as a new one.
    pub async fn roll_back(&self, write: &Write, key: AccountKey, generation: i64) -> Result<Receipt, Failure> {
        write.describe(format!("to generation {generation}"));
        let op = self.locator.begin(write, key)?;
        op.await_servers().await;
        let read = self.locator.stored(&op.deliverer.cluster.name, key)?;
        let (Editable { claims, roles }, mut warnings) = read.as_of(generation)?;
        for (name, role) in roles.iter().filter(|(name, role)| read.overlay.roles.get(*name) != Some(role)) {
            warnings.extend(self.roles.check(&op.deliverer.cluster, &read, name, role).await?);
        }
        self.commit(write, &op, Some(claims.name()), |account| {
            // Revocations may come and go meanwhile. An edit would not have been checked.
            if account.source != read.source || account.overlay.roles != read.overlay.roles {
                return Err(Failure::new(Code::Stale, "the account has just been edited; read its history again"));
            }
            let earlier = account.source_claims()?.with_exports(&account.removed_exports);
            let mut claims = claims.clone().with_revocations_of(&earlier);
            claims.add_export_revocations_of(&earlier)?;
            account.note_removed_exports(&earlier, &claims)?;
            let changes_authority = account.replace_claims(claims, clock::now())?;
            roles.iter().try_for_each(|(name, role)| account.put_role(name, role.clone()))?;
            Ok(Edited { changes_authority, warnings: warnings.clone(), ..Edited::default() })
        })
        .await
    }

    /// `name` is the one that the edit gives the account, if it names one.
    async fn commit(
        &self,
        write: &Write,
        op: &Operation,
        name: Option<&str>,
        edit: impl Fn(&mut Account) -> Result<Edited, Failure>,
    ) -> Result<Receipt, Failure> {
        let name = name.map(|name| self.names.new_name(op, name)).transpose()?.flatten();
        let (budget, mut warnings) = (self.capacity.budget(op).await?, Vec::new());
        let account = self.committer.edit(op, Some(write.entry()), SizeLimit::KeepReserve, |account| {
            account.require_not_deleted()?;
            let before = account.source_claims()?.reservation();
            let edited = edit(account)?;
            let claims = account.source_claims()?;
            check_against_versions(&op.deliverer.cluster, &claims)?;
            budget.as_ref().map(|budget| budget.check(before, claims.reservation())).transpose()?;
            if edited.changes_authority {
                write.caller.require(Scope::Admin, AUTHORITY)?;
            }
            warnings = edited.warnings;
            account.check_validity(clock::now())
        });
        let account = self.names.commit_as(write, op, name, Box::pin(account)).await?;
        drop(budget);
        let mut receipt = self.confirmer.deliver(op, &account).await?;
        warnings.extend(self.warnings.warnings(op, &account, &account.source_claims()?).await?);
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
