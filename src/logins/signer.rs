//! How an approval is signed and addressed. This is where a login differs between the two modes.

use std::{collections::BTreeMap, sync::OnceLock};

use super::identity::Identity;
use crate::{
    claims::{AccountSeed, Inbox, NewUser, Permissions, Privileges},
    clock,
    log::MasterKeyProvider,
    model::{Account, Denial, Failure, Reason, Sealed},
    nats::{AUTH_REQUESTS, REPLIES_TO_SERVERS},
};

pub(super) enum Signer {
    /// With an operator, the key that signs picks the account and the role. Each is opened once, since that costs as
    /// much as the signatures do.
    AccountKeys { seal_context: String, by_role: BTreeMap<Option<String>, (Sealed, OnceLock<AccountSeed>)> },
    /// Without one, the callout's issuer signs, and the JWT names the account and spells the role out.
    Issuer { seed: AccountSeed, is_for_callout_account: bool },
}

impl Signer {
    /// Until the account `is_delivered`, a server may lack the key that a rotation has just made.
    pub fn of(account: &Account, is_delivered: bool) -> Self {
        let seed_of = |role: Option<&String>| {
            let name = role.map(String::as_str);
            let sealed = account.own_seed(name).filter(|_| is_delivered).or_else(|| account.oldest_seed(name))?;
            Some((role.cloned(), (sealed.clone(), OnceLock::new())))
        };
        let by_role = account.overlay.roles.keys().map(Some).chain([None]).filter_map(seed_of).collect();
        Self::AccountKeys { seal_context: account.seal_context(), by_role }
    }

    /// What the JWT has to say. `privileges` are those of the identity's role, if it has one.
    pub fn permissions(&self, identity: &Identity, privileges: &Privileges) -> Result<Permissions, Failure> {
        let Identity { access, name, .. } = identity;
        let permissions = match self {
            Self::Issuer { .. } if access.role.is_some() => access.permissions_under(privileges, name)?,
            _ => access.permissions(&Inbox::of(name))?,
        };
        Ok(match self {
            // It would read others' passwords, or answer for claimward.
            Self::Issuer { is_for_callout_account: true, .. } => {
                permissions.denying(&[AUTH_REQUESTS, REPLIES_TO_SERVERS])
            }
            _ => permissions,
        })
    }

    pub fn sign(
        &self,
        user: &NewUser,
        role: &Option<String>,
        master_keys: &MasterKeyProvider,
    ) -> Result<String, Denial> {
        let (seal_context, by_role) = match self {
            Self::Issuer { seed, .. } => return Ok(user.sign_for_named_account(seed, clock::now())),
            Self::AccountKeys { seal_context, by_role } => (seal_context, by_role),
        };
        let vault = master_keys.opener()?;
        let (sealed, opened) = by_role.get(role).ok_or_else(|| {
            Reason::Internal.because(format!("account {} has lost its seed; put one of its logins again", user.account))
        })?;
        let seed = match opened.get() {
            Some(seed) => seed,
            None => {
                let seed = AccountSeed::read(&vault.open(seal_context, sealed)?).map_err(Failure::from)?;
                opened.get_or_init(|| seed)
            }
        };
        Ok(user.sign(seed, clock::now()))
    }
}
