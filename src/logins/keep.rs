//! Storing and deleting logins and issuers. [`Logins::finish`] then ends what earlier terms let in.

use std::time::Duration;

use data_encoding::BASE64URL_NOPAD;
use tokio::time::{Instant, timeout};

use super::{Logins, admit::token_credential, certificate, passwords};
use crate::{
    claims::{AccountKey, UnixTime, UserKey, text::Secret},
    clock,
    model::{
        AuditEntry, Caller, Code, Credential, CredentialIndex, Failure, Gate, Issuer, Login, Terms, Versioned,
        check_gate_name,
    },
};

const MAX_ISSUERS: usize = 256;

/// How long a login's write may take after it has claimed its credential.
const CLAIM_SECONDS: UnixTime = 30;
const FIRST_FETCH: Duration = Duration::from_secs(2);
const PAGE: u32 = 256;

/// Gates with their names, and the name to go on after.
type Page<T> = (Vec<(String, Gate<T>)>, Option<String>);

/// A credential as a request gives it. It has no `Debug`.
pub enum NewCredential {
    Password(Secret),
    PasswordHash(String),
    Token,
    Nkey(UserKey),
    Certificate(String),
}

impl Logins {
    pub(super) fn gate<T: Terms>(&self, name: &str) -> Result<Option<Versioned<Gate<T>>>, Failure> {
        Ok(self.store.record(name)?)
    }

    /// Includes one that is deleted and still has connections.
    pub fn get<T: Terms>(&self, caller: &Caller, name: &str) -> Result<Gate<T>, Failure> {
        check_gate_name(name)?;
        let gate = self
            .gate::<T>(name)?
            .map(|gate| gate.value)
            .filter(|gate| !gate.is_gone())
            .ok_or_else(|| not_found::<T>(name))?;
        require_clusters(caller, &gate).map(|()| gate)
    }

    /// Those among the next `limit` that the caller may see.
    pub fn list<T: Terms>(
        &self,
        caller: &Caller,
        account: Option<AccountKey>,
        after: &str,
        limit: u32,
    ) -> Result<Page<T>, Failure> {
        let mut page = match account {
            Some(account) => self.store.owned_by::<Gate<T>>(account, after, limit + 1)?,
            None => self.store.page::<Gate<T>>(after, limit + 1)?,
        };
        let more = page.len() > limit as usize;
        page.truncate(limit as usize);
        let next = page.last().filter(|_| more).map(|(name, _)| name.clone());
        let visible = page
            .into_iter()
            .map(|(name, gate)| (name, gate.value))
            .filter(|(_, gate)| !gate.is_gone() && require_clusters(caller, gate).is_ok());
        Ok((visible.collect(), next))
    }

    /// The credential as it is stored, and a generated token, which exists nowhere else.
    pub async fn prepare(
        &self,
        name: &str,
        new: NewCredential,
        deadline: Instant,
    ) -> Result<(Credential, Option<Secret>), Failure> {
        let credential = match new {
            NewCredential::Password(password) => {
                let earlier =
                    match self.gate::<Login>(name)?.and_then(|gate| gate.value.terms).map(|login| login.credential) {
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
                // The prefix lets secret scanners know it.
                let token = Secret::new(format!("cwt_{}", BASE64URL_NOPAD.encode(&*bytes)));
                return Ok((token_credential(&token), Some(token)));
            }
        };
        Ok((credential, None))
    }

    pub async fn put_login(&self, caller: &Caller, name: &str, login: Login, entry: AuditEntry) -> Result<(), Failure> {
        self.gate::<Login>(name)?.map(|gate| require_clusters(caller, &gate.value)).transpose()?;
        let credential = login.credential.clone();
        self.claim(name, &credential).await?;
        let replaced = self.set(caller, name, Some(login), entry).await?;
        self.release(name, replaced).await
    }

    pub async fn delete_login(&self, caller: &Caller, name: &str, entry: AuditEntry) -> Result<(), Failure> {
        let replaced = self.set::<Login>(caller, name, None, entry).await?;
        self.release(name, replaced).await
    }

    /// Returns a warning if the keys cannot be fetched. A provider that is down must not keep rules from tightening.
    pub async fn put_issuer(
        &self,
        caller: &Caller,
        name: &str,
        issuer: Issuer,
        entry: AuditEntry,
    ) -> Result<Option<String>, Failure> {
        let others = self
            .store
            .all::<Gate<Issuer>>()?
            .into_iter()
            .filter(|(other, gate)| other != name && gate.value.terms.is_some());
        if others.count() >= MAX_ISSUERS {
            return Err(Failure::new(
                Code::TooLarge,
                format!("there may be {MAX_ISSUERS} issuers; give one of them more rules"),
            ));
        }
        self.set(caller, name, Some(issuer.clone()), entry).await?;
        let Some(fetch) = self.key_sets.of(name, &issuer.provider).refresh() else { return Ok(None) };
        let problem = match timeout(FIRST_FETCH, fetch).await {
            Ok(fetched) => fetched.unwrap_or_else(|error| Err(error.to_string())).err(),
            Err(_) => Some("they did not come within 2 s".into()),
        };
        Ok(problem
            .map(|problem| format!("the issuer's keys could not be fetched, so its tokens may be denied: {problem}")))
    }

    pub fn check_provider(&self, provider: &crate::model::Provider) -> Result<(), Failure> {
        provider.first_url().and(self.check_files(provider))
    }

    pub async fn delete_issuer(&self, caller: &Caller, name: &str, entry: AuditEntry) -> Result<(), Failure> {
        self.set::<Issuer>(caller, name, None, entry).await.map(|_| self.key_sets.forget(name))
    }

    /// Removes a deleted account's logins and rules. Ending the account's connections is the caller's job.
    pub async fn erase_account(&self, account: AccountKey, entry: &AuditEntry) -> Result<(), Failure> {
        loop {
            let page = self.store.owned_by::<Gate<Login>>(account, "", PAGE)?;
            if page.is_empty() {
                break;
            }
            let erase = |(name, Versioned { version, value: gate }): (String, Versioned<Gate<Login>>)| async move {
                let (login, ending) = (gate.terms.clone(), gate.ending.clone());
                let erased = Gate { ending, ..Gate::with(Some(gate), None, clock::now()) };
                self.log
                    .compare_and_set(&name, Some(version), erased, Some(entry.clone().detail(format!("login {name}"))))
                    .await?;
                self.release(&name, login).await
            };
            futures_util::future::try_join_all(page.into_iter().map(erase)).await?;
        }
        for (name, gate) in self.store.all::<Gate<Issuer>>()? {
            if gate
                .value
                .terms
                .iter()
                .flat_map(|issuer| &issuer.rules)
                .any(|rule| rule.account == account && !rule.erased)
            {
                let without = |stored: Option<Gate<Issuer>>| {
                    let mut gate = stored.unwrap_or_else(|| gate.value.clone());
                    for rule in gate
                        .terms
                        .iter_mut()
                        .flat_map(|issuer| &mut issuer.rules)
                        .filter(|rule| rule.account == account)
                    {
                        (rule.erased, rule.template) = (true, Default::default());
                    }
                    Ok(Gate { revision: gate.revision + 1, ..gate })
                };
                self.log.update(&name, Some(entry.clone().detail(format!("rules of issuer {name}"))), without).await?;
            }
        }
        Ok(())
    }

    /// Returns the terms that were replaced.
    async fn set<T: Terms>(
        &self,
        caller: &Caller,
        name: &str,
        terms: Option<T>,
        entry: AuditEntry,
    ) -> Result<Option<T>, Failure> {
        check_gate_name(name)?;
        let mut replaced = None;
        let edit = |stored: Option<Gate<T>>| {
            match &stored {
                Some(gate) => require_clusters(caller, gate)?,
                None if terms.is_none() => return Err(not_found::<T>(name)),
                _ => {}
            }
            replaced = stored.as_ref().and_then(|gate| gate.terms.clone());
            Ok(Gate::with(stored, terms.clone(), clock::now()))
        };
        self.log.update(name, Some(entry), edit).await?;
        Ok(replaced)
    }

    /// A credential without a name must lead to one login only.
    async fn claim(&self, name: &str, credential: &Credential) -> Result<(), Failure> {
        let Some(id) = credential.index_id() else { return Ok(()) };
        let claim = |stored: Option<CredentialIndex>| {
            if let Some(index) = stored.filter(|index| index.login != name)
                && self.is_held(&index, credential)?
            {
                return Err(Failure::new(
                    Code::CredentialInUse,
                    "another login has this nkey or certificate; delete or change that one first",
                ));
            }
            let login_version = self.gate::<Login>(name)?.map(|gate| gate.version);
            Ok(CredentialIndex {
                login: name.to_owned(),
                login_version,
                until: clock::now() + CLAIM_SECONDS,
                expires_at: None,
            })
        };
        self.log.update(&id, None, claim).await.map(drop)
    }

    /// Lets the index entry of a replaced credential expire. One that a crash leaves behind leads nowhere.
    async fn release(&self, name: &str, replaced: Option<Login>) -> Result<(), Failure> {
        let Some((id, login)) = replaced.and_then(|login| Some((login.credential.index_id()?, login))) else {
            return Ok(());
        };
        if let Some(Versioned { version, value: index }) = self.store.record::<CredentialIndex>(&id)?
            && index.login == name
            && !self.is_held(&index, &login.credential)?
        {
            self.log
                .compare_and_set(&id, Some(version), CredentialIndex { expires_at: Some(clock::now()), ..index }, None)
                .await?;
        }
        Ok(())
    }

    fn is_held(&self, index: &CredentialIndex, credential: &Credential) -> Result<bool, Failure> {
        let (version, gate) = self.gate::<Login>(&index.login)?.map(|gate| (gate.version, gate.value)).unzip();
        let is_coming = version == index.login_version && clock::now() < index.until;
        Ok(is_coming || gate.and_then(|gate| gate.terms).is_some_and(|login| login.credential == *credential))
    }
}

fn require_clusters<T: Terms>(caller: &Caller, gate: &Gate<T>) -> Result<(), Failure> {
    gate.clusters().iter().try_for_each(|cluster| caller.require_cluster(cluster))
}

fn not_found<T: Terms>(name: &str) -> Failure {
    Failure::new(Code::NotFound, format!("there is no {} {name}", T::KIND))
}
