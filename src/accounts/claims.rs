//! Editing an account's claims.

use serde_json::Value;

use super::{Accounts, Write, push::check_against_versions};
use crate::{
    claims::{AccountClaims, AccountKey},
    clock,
    model::{Code, Failure, Receipt, Room, Scope},
};

pub enum ClaimsEdit {
    /// A merge patch on the source's claims.
    Patch(Value),
    /// A merge patch on an unlimited account of the same name.
    Replace(Value),
}

pub(super) const AUTHORITY: &str = "a change to signing_keys, authorization or revocations";

impl Accounts {
    /// `generations` is the request's `If-Match`.
    pub async fn edit_claims(
        &self,
        write: &Write,
        key: AccountKey,
        edit: ClaimsEdit,
        generations: Option<Vec<i64>>,
    ) -> Result<Receipt, Failure> {
        let aim = self.aim(write, key)?;
        aim.await_servers().await;
        let budget = self.budget(&aim).await?;
        let account = self.edit(&aim, Some(write.entry()), Room::Ordinary, |account| {
            account.require_not_deleted()?;
            if generations.as_ref().is_some_and(|expected| !expected.contains(&account.generation)) {
                let detail =
                    format!("the account is at generation {}; read it again, and send that ETag", account.generation);
                return Err(Failure::new(Code::PreconditionFailed, detail));
            }
            let source = account.source_claims()?;
            let claims = match &edit {
                ClaimsEdit::Patch(patch) => source.patched(patch)?,
                ClaimsEdit::Replace(claims) => AccountClaims::unlimited(key, source.name()).patched(claims)?,
            };
            check_against_versions(&aim.courier.cluster, &claims)?;
            budget.as_ref().map(|budget| budget.check(source.reservation(), claims.reservation())).transpose()?;
            if account.replace_claims(claims, clock::now())? {
                write.caller.require(Scope::Admin, AUTHORITY)?;
            }
            account.check_validity(clock::now())
        });
        let account = account.await?;
        drop(budget);
        let mut receipt = aim.deliver(&account).await?;
        receipt.warnings = self.warnings(&aim, &account, &account.source_claims()?).await?;
        Ok(receipt)
    }
}
