//! Listing and rotating the signing keys that claimward keeps for an account.

use std::{collections::HashMap, sync::Arc, time::Duration};

use serde::Serialize;
use utoipa::ToSchema;

use super::{
    commit::Committer, confirm::Confirmer, locate::Locator, operation::Operation, users::each_user, write::Write,
};
use crate::{
    claims::{AccountKey, AccountSeed, UnixTime},
    clock,
    log::{Log, MasterKeyProvider},
    model::{Account, Action, AuditEntry, Caller, Failure, Receipt, Sealed, SizeLimit, rfc3339},
    store::{Store, Vault},
};

#[derive(Serialize, ToSchema)]
#[schema(as = SigningKey)]
pub struct KeyView {
    #[schema(value_type = String)]
    pub key: AccountKey,
    /// `claimward` for one that issues users here, `share` for one that signed a share's token, `source` for one in the
    /// account's own claims.
    pub origin: &'static str,
    pub role: Option<String>,
    pub share: Option<String>,
    /// `active`, or `retiring` after a rotation.
    pub state: &'static str,
    pub retires_at: Option<String>,
    /// The users whose latest working JWT it has signed. Null unless its origin is `claimward`.
    pub live_users: Option<u64>,
}

#[derive(Serialize, ToSchema)]
pub struct Rotated {
    #[serde(flatten)]
    pub receipt: Receipt,
    /// The key that signs from now on.
    #[schema(value_type = String)]
    pub key: AccountKey,
    pub role: Option<String>,
    /// By when the earlier keys are retired.
    pub retires_at: Option<String>,
}

pub struct SigningKeys {
    pub(super) store: Store,
    pub(super) log: Log,
    pub(super) master_keys: Arc<MasterKeyProvider>,
    pub(super) locator: Arc<Locator>,
    pub(super) committer: Arc<Committer>,
    pub(super) confirmer: Arc<Confirmer>,
}

impl SigningKeys {
    pub async fn list(&self, caller: &Caller, key: AccountKey, cluster: Option<&str>) -> Result<Vec<KeyView>, Failure> {
        let account = self.locator.visible(caller, key, cluster)?;
        let (claims, now) = (account.unlocked_claims(account.source_claims()?), clock::now());
        let mut live = HashMap::<AccountKey, u64>::new();
        each_user(&self.store, key, |user| {
            user.working_jwts(&claims, now).last().into_iter().for_each(|jwt| *live.entry(jwt.issuer).or_default() += 1)
        })
        .await?;
        let view = |(key, role): (AccountKey, Option<&str>)| {
            let own = account.overlay.own_keys.iter().find(|own| own.key == key);
            let share = account.overlay.shares.halves.iter().find(|(_, half)| half.signer == key);
            let retires_at = own.and_then(|own| own.retires_at);
            KeyView {
                key,
                origin: own.map(|_| "claimward").or(share.map(|_| "share")).unwrap_or("source"),
                role: role.filter(|_| share.is_none()).map(str::to_owned),
                share: share.map(|(name, _)| name.clone()),
                state: if retires_at.is_some() { "retiring" } else { "active" },
                retires_at: retires_at.and_then(rfc3339),
                live_users: own.map(|_| live.get(&key).copied().unwrap_or(0)),
            }
        };
        Ok(claims.signing_keys().map(view).collect())
    }

    pub async fn rotate(
        &self,
        write: &Write,
        key: AccountKey,
        role: Option<String>,
        grace: Duration,
    ) -> Result<Rotated, Failure> {
        let op = self.locator.begin(write, key)?;
        let whose = role.as_ref().map(|role| format!("role {role}, ")).unwrap_or_default();
        write.describe(format!("{whose}grace {}", humantime::format_duration(grace)));
        op.refuse_if_protected("claimward keeps no signing key of it")?;
        let vault = self.master_keys.vault().await?;
        self.log.require_current_format().await?;
        let (seed, retires_at) = (AccountSeed::generate(), clock::now() + grace.as_secs_f64().ceil() as UnixTime);
        // Retiring keys is the way out of a full JWT, so it may use the reserve.
        let account = self.committer.edit(&op, Some(write.entry()), SizeLimit::Full, |account| {
            account.rotate_key((seed.public(), seal(account, &seed, &vault)), role.as_deref(), retires_at)?;
            account.retire_due_keys(if grace.is_zero() { retires_at } else { clock::now() });
            account.check_validity(clock::now())
        });
        let account = account.await?;
        let mut receipt = self.confirmer.deliver(&op, &account).await?;
        let (others, foreign) = (account.overlay.roles.len(), account.foreign_keys()?);
        if let Some(first) = foreign.first().filter(|_| role.is_none()) {
            receipt.warnings.push(format!(
                "{} signing keys in the account's own claims stay, such as {first}; to retire one, patch it out of signing_keys",
                foreign.len()
            ));
        }
        if role.is_none() && others > 0 && grace.is_zero() {
            receipt
                .warnings
                .push(format!("the keys of the account's {others} roles stay; rotate each that may have leaked"));
        }
        Ok(Rotated { receipt, key: seed.public(), role, retires_at: rfc3339(retires_at) })
    }

    /// The retries deliver it.
    pub(super) async fn retire_due(&self, op: &Operation) -> Result<(), Failure> {
        // A clock that has jumped ahead would end every grace at once.
        op.deliverer.cluster.check_clocks(Duration::from_secs(60))?;
        let entry = AuditEntry::own(clock::now(), Action::RetireKey);
        let retired = self.committer.edit(op, Some(entry), SizeLimit::Full, |account| {
            account.retire_due_keys(clock::now());
            Ok(())
        });
        retired.await.map(|_| op.deliverer.retry_soon())
    }
}

/// Gives the account a key that signs for the role, or for users without one, unless it has one.
pub(super) fn ensure_key(account: &mut Account, role: Option<&str>, vault: &Vault) -> Result<(), Failure> {
    role.map(|name| account.role(name)).transpose()?;
    if account.own_seed(role).is_some() {
        return Ok(());
    }
    let seed = AccountSeed::generate();
    account.add_own_key(seed.public(), seal(account, &seed, vault), role)
}

fn seal(account: &Account, seed: &AccountSeed, vault: &Vault) -> Sealed {
    vault.seal(&account.seal_context(), &seed.expose())
}
