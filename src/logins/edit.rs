//! Stores and deletes logins, issuers and bans. The connections that a change outdates are closed afterwards.

use std::{collections::BTreeSet, sync::Arc};

use data_encoding::BASE64URL_NOPAD;
use tokio::time::Instant;

use super::{
    bans::Bans,
    certificate,
    credential_index::{CredentialClaims, token_credential},
    oidc::Oidc,
    passwords::{self, Passwords},
    records::{Records, not_found, require_reach},
};
use crate::{
    claims::{AccountKey, TOKEN_PREFIX, UserKey, text::Secret},
    clock,
    delivery::Clusters,
    log::Log,
    model::{
        AuditEntry, AuthPolicy, AuthRecord, Ban, Caller, Code, Credential, Failure, Issuer, Login, Precondition,
        Versioned,
    },
    store::{Store, StoreError},
};

const MAX_ISSUERS: usize = 256;
const MAX_BANS: usize = 100_000;

const PAGE: u32 = 256;

/// A credential as a request gives it. It has no `Debug`.
pub enum NewCredential {
    Password(Secret),
    PasswordHash(String),
    Token,
    Nkey(UserKey),
    Certificate(String),
}

/// Who changes a record, and on what terms.
pub struct Author<'a> {
    pub caller: &'a Caller,
    pub precondition: &'a Precondition,
    pub owner: Option<&'a str>,
    pub entry: AuditEntry,
}

impl Author<'_> {
    /// The record with the policy that `edit` makes of the present one.
    pub fn change<T: AuthPolicy>(
        &self,
        name: &str,
        stored: Option<AuthRecord<T>>,
        edit: impl FnOnce(Option<&T>) -> Result<Option<T>, Failure>,
    ) -> Result<AuthRecord<T>, Failure> {
        stored.iter().try_for_each(|record| require_reach(self.caller, name, record))?;
        let holds = self.precondition.check(stored.as_ref().and_then(AuthRecord::etag).as_deref());
        let mut record = match edit(stored.as_ref().and_then(|record| record.policy.as_ref())) {
            // Before the precondition, as for another tenant's, so that the two look alike.
            Ok(None) if stored.is_none() => return Err(not_found::<T>(name)),
            policy => AuthRecord::with(stored, holds.and(policy)?, clock::now()),
        };
        if record.policy.is_some() && (self.owner.is_some() || !T::KEEPS_OWNER) {
            record.managed_by = self.owner.map(str::to_owned);
        }
        Ok(record)
    }
}

pub struct Editor {
    pub(super) store: Store,
    pub(super) log: Log,
    pub(super) clusters: Arc<Clusters>,
    pub(super) passwords: Arc<Passwords>,
    pub(super) records: Arc<Records>,
    pub(super) credentials: Arc<CredentialClaims>,
    pub(super) oidc: Arc<Oidc>,
    pub(super) bans: Arc<Bans>,
}

impl Editor {
    /// The credential as it is stored, and a generated token, which exists nowhere else.
    pub async fn prepare(
        &self,
        name: &str,
        new: NewCredential,
        deadline: Instant,
    ) -> Result<(Credential, Option<Secret>), Failure> {
        let credential = match new {
            NewCredential::Password(password) => {
                let earlier = match self
                    .records
                    .record::<Login>(name)?
                    .and_then(|record| record.value.policy)
                    .map(|login| login.credential)
                {
                    Some(Credential::Password(hash)) => Some(hash),
                    _ => None,
                };
                Credential::Password(self.passwords.hash(name, password, earlier, deadline).await?)
            }
            NewCredential::PasswordHash(hash) => {
                passwords::check_imported(hash.trim()).map(|()| Credential::Password(hash.trim().to_owned()))?
            }
            NewCredential::Nkey(key) => Credential::Nkey(key),
            NewCredential::Certificate(name) => Credential::Certificate(certificate::canonical(&name)?),
            NewCredential::Token => {
                let mut bytes = zeroize::Zeroizing::new([0; 32]);
                getrandom::fill(&mut *bytes).expect("the system gives random bytes");
                let token = Secret::new(format!("{TOKEN_PREFIX}{}", BASE64URL_NOPAD.encode(&*bytes)));
                return Ok((token_credential(&token), Some(token)));
            }
        };
        Ok((credential, None))
    }

    /// Stores what `edit` makes of the present login, and returns that. `credential` is the one that it brings, if any.
    pub async fn change_login(
        &self,
        author: Author<'_>,
        name: &str,
        credential: Option<&Credential>,
        edit: impl Fn(Option<&Login>) -> Result<Login, Failure>,
    ) -> Result<Login, Failure> {
        // Tried first, so that a request that is refused claims no credential.
        author.change(name, self.records.record(name)?.map(|found| found.value), |present| edit(present).map(Some))?;
        if let Some(credential) = credential {
            self.credentials.claim(name, credential).await?;
        }
        let (replaced, stored) = self.set(author, name, |present| edit(present).map(Some)).await?;
        self.credentials.release(name, replaced).await?;
        stored.ok_or_else(|| not_found::<Login>(name))
    }

    pub async fn delete_login(&self, author: Author<'_>, name: &str) -> Result<(), Failure> {
        let (replaced, _) = self.set::<Login>(author, name, |_| Ok(None)).await?;
        self.credentials.release(name, replaced).await
    }

    /// Returns a warning if no usable key can be fetched. A provider that is down must not keep rules from tightening.
    pub async fn put_issuer(&self, author: Author<'_>, name: &str, issuer: Issuer) -> Result<Option<String>, Failure> {
        let mut others = 0;
        for issuer in self.store.each::<AuthRecord<Issuer>>()? {
            others += match issuer {
                Ok((other, record)) => usize::from(other != name && record.value.policy.is_some()),
                // A damaged issuer admits nobody, so it does not count towards the limit.
                Err(StoreError::Damaged(_)) => 0,
                Err(error) => return Err(error.into()),
            };
        }
        if others >= MAX_ISSUERS {
            return Err(Failure::new(
                Code::TooLarge,
                format!("there may be {MAX_ISSUERS} issuers; give one of them more rules"),
            ));
        }
        self.set(author, name, |_| Ok(Some(issuer.clone()))).await?;
        Ok(self.oidc.first_fetch(name, &issuer).await)
    }

    pub async fn delete_issuer(&self, author: Author<'_>, name: &str) -> Result<(), Failure> {
        self.set::<Issuer>(author, name, |_| Ok(None)).await.map(|_| self.oidc.forget_keys(name))
    }

    /// `edit` gets the present ban. Returns the one that is stored.
    pub async fn put_ban(
        &self,
        author: Author<'_>,
        name: &str,
        edit: impl Fn(Option<&Ban>) -> Ban,
    ) -> Result<Ban, Failure> {
        let is_new = !self.records.is_lost::<Ban>(name) && self.records.policy::<Ban>(author.caller, name)?.is_none();
        if is_new && self.bans.count_in_force(clock::now())? >= MAX_BANS {
            return Err(Failure::new(
                Code::TooLarge,
                format!("there may be {MAX_BANS} bans; delete those whose tokens or certificates have expired"),
            ));
        }
        let (_, stored) = self.set(author, name, |present| Ok(Some(edit(present)))).await?;
        stored.ok_or_else(|| not_found::<Ban>(name))
    }

    /// For the kinds that need nothing more. `None` deletes it.
    pub async fn replace<T: AuthPolicy>(&self, author: Author<'_>, id: &str, policy: Option<T>) -> Result<(), Failure> {
        self.set(author, id, |_| Ok(policy.clone())).await.map(drop)
    }

    /// Removes a deleted account's logins and rules. Ending the account's connections is the caller's job.
    pub async fn erase_account(&self, account: AccountKey, entry: &AuditEntry) -> Result<(), Failure> {
        loop {
            let page = self.store.owned_by::<AuthRecord<Login>>(account, "", PAGE)?;
            if page.is_empty() {
                break;
            }
            let erase = |(name, Versioned { version, value: record }): (String, Versioned<AuthRecord<Login>>)| async move {
                let (login, ending) = (record.policy.clone(), record.ending.clone());
                let erased = AuthRecord { ending, ..AuthRecord::with(Some(record), None, clock::now()) };
                self.log
                    .compare_and_set(&name, Some(version), erased, Some(entry.clone().detail(format!("login {name}"))))
                    .await?;
                self.credentials.release(&name, login).await
            };
            futures_util::future::try_join_all(page.into_iter().map(erase)).await?;
        }
        // On a single node a damaged login or issuer never admits anybody again: a write replaces it whole, and a restore
        // deletes it. A replica gets it back from the log, so there the deletion is finished only after that.
        let mut outcome = Ok(());
        let comes_back = self.log.repairs_damage();
        if comes_back {
            outcome = self.store.check_owned_by::<AuthRecord<Login>>(account).await;
        }
        for issuer in self.store.each::<AuthRecord<Issuer>>()? {
            let (name, record) = match issuer {
                Ok(issuer) => issuer,
                Err(StoreError::Damaged(_)) if !comes_back => continue,
                Err(error) => {
                    outcome = Err(error);
                    continue;
                }
            };
            if record
                .value
                .policy
                .iter()
                .flat_map(|issuer| &issuer.rules)
                .any(|rule| rule.account.named() == Some(account.into()) && !rule.erased)
            {
                let without = |stored: Option<AuthRecord<Issuer>>| {
                    let mut record = stored.unwrap_or_else(|| record.value.clone());
                    for rule in record
                        .policy
                        .iter_mut()
                        .flat_map(|issuer| &mut issuer.rules)
                        .filter(|rule| rule.account.named() == Some(account.into()))
                    {
                        (rule.erased, rule.access) = (true, Default::default());
                    }
                    Ok(AuthRecord { revision: record.revision + 1, ..record })
                };
                self.log.update(&name, Some(entry.clone().detail(format!("rules of issuer {name}"))), without).await?;
            }
        }
        Ok(outcome?)
    }

    /// Returns the policy before and after.
    async fn set<T: AuthPolicy>(
        &self,
        author: Author<'_>,
        name: &str,
        edit: impl Fn(Option<&T>) -> Result<Option<T>, Failure>,
    ) -> Result<(Option<T>, Option<T>), Failure> {
        // Whose it was is not known any more, so no tenant may take it.
        if self.records.is_lost::<T>(name) && !author.caller.is_tenant() && author.precondition.is_none() {
            let policy = edit(None)?;
            if self.replace_damaged(author.caller, name, policy.clone(), author.entry.clone()).await? {
                return Ok((None, policy));
            }
        }
        let mut replaced = None;
        let edit = |stored: Option<AuthRecord<T>>| {
            replaced = stored.as_ref().and_then(|record| record.policy.clone());
            author.change(name, stored, &edit)
        };
        let stored = self.log.update(name, Some(author.entry.clone()), edit).await?;
        Ok((replaced, stored.policy))
    }

    /// The damaged record no longer says which accounts have its connections, so all are searched. False if another
    /// write came first.
    async fn replace_damaged<T: AuthPolicy>(
        &self,
        caller: &Caller,
        name: &str,
        policy: Option<T>,
        entry: AuditEntry,
    ) -> Result<bool, Failure> {
        let version = self.store.unchecked_version::<AuthRecord<T>>(name)?;
        let ending_anywhere = BTreeSet::from_iter(self.clusters.names());
        ending_anywhere.iter().try_for_each(|cluster| caller.require_cluster(cluster))?;
        // The revision must differ from every earlier one, or a login check in progress would miss the change. Each of
        // those took a commit, so the store's position is above them all.
        let revision = self.store.position()? + 1;
        let record = AuthRecord { policy, revision, ending_anywhere, ..AuthRecord::with(None, None, clock::now()) };
        Ok(self.records.is_lost::<T>(name) && self.log.compare_and_set(name, version, record, Some(entry)).await?)
    }
}
