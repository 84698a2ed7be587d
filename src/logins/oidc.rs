//! Checks an OIDC token against the issuers, and finds its rule.

use std::{sync::Arc, time::Duration};

use parking_lot::RwLock;
use serde_json::Value;
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep, timeout, timeout_at},
};
use tracing::{error, warn};

use super::{
    bans::Bans,
    identity::{ClientFacts, Identity, Lifetime, Source},
    jwks::KeySets,
    jws::Token,
    records::Records,
    rules::Rules,
    token_login::TokenLogin,
};
use crate::{
    claims::UnixTime,
    clock,
    config::{Config, IssuerFiles},
    log::Log,
    model::{AuthRecord, Denial, Failure, Issuer, IssuerAddress, Provider, Reason, issuer_identity},
    store::{RowName, Store, StoreError},
};

/// For `nbf` only: a provider's clock may be ahead.
const LEEWAY_SECONDS: UnixTime = 30;
const STALE_WAIT: Duration = Duration::from_secs(1);
const NOTE_AFTER: Duration = Duration::from_secs(2);
const FIRST_FETCH: Duration = Duration::from_secs(2);

pub struct Oidc {
    pub(super) store: Store,
    pub(super) log: Log,
    pub(super) records: Arc<Records>,
    pub(super) rules: Rules,
    pub(super) claims_budget: Arc<Semaphore>,
    pub(super) key_sets: KeySets,
    pub(super) issuer_files: RwLock<Arc<IssuerFiles>>,
}

impl Oidc {
    pub fn configure(&self, config: &Config) {
        *self.issuer_files.write() = Arc::new(config.issuer_files.clone());
        self.log_issuer_problems();
    }

    /// A denial has an identity once the token's signature is verified.
    pub(super) async fn identify(
        &self,
        cluster: &str,
        token: &str,
        client: &ClientFacts,
        bans: &Bans,
        deadline: Instant,
    ) -> Result<Identity, Denial> {
        let token = Token::read(token).map_err(|problem| Reason::InvalidToken.because(problem))?;
        let claims = &token.claims;
        let mut denial = Reason::InvalidToken.because("no issuer has its iss and its aud or, without one, client_id");
        // Several issuers may share a provider, for different audiences.
        for issuer in self.store.each::<AuthRecord<Issuer>>().map_err(Failure::from)? {
            let (name, record) = match issuer {
                Err(StoreError::Damaged(RowName::Record { id, .. })) if self.is_not_meant_for(&id, claims)? => continue,
                // A damaged one may be the token's own, with a narrower rule than those behind it.
                issuer => issuer.map_err(Failure::from)?,
            };
            let AuthRecord { policy: Some(issuer), revision, .. } = record.value else { continue };
            if !issuer.is_addressed_by(claims) {
                continue;
            }
            self.verify(&name, &issuer.provider, &token, deadline).await?;
            let subject = issuer.subject_of(claims).map_err(|denial| denial.of(&issuer_identity(&name, ""), None))?;
            let identity = issuer_identity(&name, &subject);
            let decide = || {
                let lifetime = Lifetime::default().ending_by(expiry(claims, clock::now())?);
                let Some(outcome) = self.rules.apply(&issuer, cluster, claims, client)? else { return Ok(None) };
                // A token that no rule takes is not this issuer's, and neither are its connections.
                bans.check_token(&name, &subject, claims, clock::now())?;
                Ok::<_, Denial>(Some((outcome, lifetime)))
            };
            let Some((outcome, lifetime)) = decide().map_err(|denial| denial.of(&identity, None))? else {
                denial =
                    Reason::NoRule.because(format!("no rule of issuer {name} matches the token")).of(&identity, None);
                continue;
            };
            let login = TokenLogin::new(&name, revision, claims, client, &outcome, &self.claims_budget).into();
            return Ok(Identity {
                name: identity,
                source: Source::Issuer { subject, claims: claims.clone(), rule: outcome.index, login },
                revision,
                account: outcome.account,
                access: outcome.access,
                lifetime,
                max_connections: outcome.rule.max_connections,
                certificate_sha256: None,
            });
        }
        Err(denial)
    }

    /// Of an issuer's logins, each with a value, returns the values of those for which `is_up_to_date` is as wanted.
    pub(super) async fn select<T>(
        &self,
        cluster: &str,
        issuer: &str,
        logins: Vec<(T, Arc<TokenLogin>)>,
        is_up_to_date: bool,
    ) -> Result<Vec<T>, Failure> {
        let (record, mut selected) = (self.records.record::<Issuer>(issuer)?.map(|record| record.value), Vec::new());
        let ahead = self.sharing_tokens_with(issuer)?.into_iter().filter(|(name, _)| name.as_str() < issuer);
        let ahead: Vec<Issuer> = ahead.map(|(_, other)| other).collect();
        for (value, login) in logins {
            tokio::task::coop::consume_budget().await;
            let decide = |issuer, claims: &_, client: &_| {
                let lets_it_pass = |other| matches!(self.rules.apply(other, cluster, claims, client), Ok(None));
                let others = ahead.iter().filter(|other| other.is_addressed_by(claims));
                self.rules
                    .apply(issuer, cluster, claims, client)
                    .ok()
                    .flatten()
                    .filter(|_| others.clone().all(lets_it_pass))
            };
            let is_kept =
                login.issuer == issuer && record.as_ref().is_some_and(|record| login.is_up_to_date(record, decide));
            selected.extend((is_kept == is_up_to_date).then_some(value));
        }
        Ok(selected)
    }

    /// The other issuers with its `iss`. A token goes to the first by name that has a rule for it.
    pub(super) fn sharing_tokens_with(&self, name: &str) -> Result<Vec<(String, Issuer)>, Failure> {
        // A damaged one admits nobody.
        let intact = self
            .store
            .each::<AuthRecord<Issuer>>()?
            .into_iter()
            .filter(|it| !matches!(it, Err(StoreError::Damaged(_))));
        let all =
            intact.collect::<Result<Vec<_>, _>>()?.into_iter().filter_map(|(name, it)| Some((name, it.value.policy?)));
        let (own, others): (Vec<_>, Vec<_>) = all.partition(|(other, _)| other == name);
        let is_alike = |other: &Issuer| own.iter().any(|(_, own)| own.provider.issuer == other.provider.issuer);
        Ok(others.into_iter().filter(|(_, other)| is_alike(other)).collect())
    }

    /// Whether a rule of some issuer may ask for the client's address.
    pub(super) fn goes_by_address(&self) -> Result<bool, Failure> {
        let issuers =
            self.store.each::<AuthRecord<Issuer>>()?.into_iter().flatten().filter_map(|(_, it)| it.value.policy);
        Ok(issuers.flat_map(|issuer| issuer.rules).filter_map(|rule| rule.when).any(|when| when.contains("address")))
    }

    /// Whether a token is known to be for another issuer than this damaged one.
    fn is_not_meant_for(&self, name: &str, claims: &Value) -> Result<bool, Failure> {
        let Some(address) = self.store.record::<IssuerAddress>(name)? else { return Ok(false) };
        let is_current = self.store.checksums::<AuthRecord<Issuer>>()?.get(name) == Some(&address.value.of);
        Ok(is_current && !address.value.is_addressed_by(claims))
    }

    /// Returns only on a replica, which needs no addresses since it repairs a damaged issuer.
    pub(super) async fn keep_noting_addresses(&self) {
        let mut changes = self.log.changes();
        while !self.log.repairs_damage() {
            // Changes that come together share a pass.
            sleep(NOTE_AFTER).await;
            changes.mark_unchanged();
            match self.note_addresses().await {
                Ok(()) => drop(changes.changed().await),
                Err(error) => warn!(%error, "which tokens an issuer takes is not noted yet; will try again"),
            }
        }
    }

    async fn note_addresses(&self) -> Result<(), Failure> {
        // The checksums are read first, so an address is never of an earlier record than it says.
        for (name, checksum) in self.store.checksums::<AuthRecord<Issuer>>()? {
            match self.store.record::<IssuerAddress>(&name) {
                Ok(Some(address)) if address.value.of == checksum => continue,
                Ok(_) | Err(StoreError::Damaged(_)) => {}
                Err(error) => return Err(error.into()),
            }
            if !self.records.is_lost::<Issuer>(&name)
                && let Some(record) = self.records.record::<Issuer>(&name)?
            {
                let version = self.store.unchecked_version::<IssuerAddress>(&name)?;
                self.log.compare_and_set(&name, version, IssuerAddress::new(&record.value, checksum), None).await?;
            }
        }
        Ok(())
    }

    /// Returns a warning if no usable key of a new issuer can be fetched.
    pub(super) async fn first_fetch(&self, name: &str, issuer: &Issuer) -> Option<String> {
        let files = self.issuer_files.read().clone();
        let fetch = self.key_sets.of(name, &issuer.provider).refresh(files)?;
        let problem = match timeout(FIRST_FETCH, fetch).await {
            Ok(fetched) => fetched.unwrap_or_else(|error| Err(error.to_string())).err(),
            Err(_) => Some("they did not come within 2 s".into()),
        };
        problem.map(|problem| format!("the issuer's keys could not be loaded, so its tokens may be denied: {problem}"))
    }

    pub(super) fn forget_keys(&self, name: &str) {
        self.key_sets.forget(name);
    }

    pub fn check_provider(&self, provider: &Provider) -> Result<(), Failure> {
        self.issuer_files.read().check(provider)
    }

    /// Why a stored issuer would be refused if it were put now. Each of these makes it deny tokens.
    pub fn problems_of(&self, issuer: &Issuer) -> Vec<String> {
        let checks = [self.check_provider(&issuer.provider), issuer.check_rules().map_err(Failure::from)];
        checks.into_iter().filter_map(|check| Some(check.err()?.detail)).collect()
    }

    pub(super) fn log_issuer_problems(&self) {
        let issuers = match self.store.each::<AuthRecord<Issuer>>() {
            Ok(issuers) => issuers,
            Err(error) => return error!(%error, "the issuers could not be read"),
        };
        for found in issuers {
            let (issuer, record) = match found {
                Ok(found) => found,
                Err(error) => {
                    error!(%error, "an issuer cannot be read, and denies tokens until it is put or deleted");
                    continue;
                }
            };
            for problem in record.value.policy.iter().flat_map(|policy| self.problems_of(policy)) {
                error!(issuer, problem, "an issuer denies tokens until it or the configuration is corrected");
            }
        }
    }

    async fn verify(
        &self,
        name: &str,
        provider: &Provider,
        token: &Token<'_>,
        deadline: Instant,
    ) -> Result<(), Denial> {
        let unavailable = |cause: &dyn std::fmt::Display| {
            Reason::KeysUnavailable.because(format!("the keys of issuer {name}: {cause}"))
        };
        let files = self.issuer_files.read().clone();
        files.check(provider).map_err(|failure| unavailable(&failure))?;
        let set = self.key_sets.of(name, provider);
        if set.is_stale()
            && let Some(fetch) = set.refresh(files.clone())
        {
            // If the provider is down or slow, which the fetch logs, the keys at hand have to do.
            timeout_at(deadline.min(Instant::now() + STALE_WAIT), fetch).await.ok();
        }
        let mut is_right = token.verify(&set.current());
        // The provider may have a new key.
        if is_right.is_none() {
            let crowded = || Reason::Overloaded.because(format!("too many logins wait for the keys of issuer {name}"));
            let fetch = set.refresh(files).ok_or_else(crowded)?;
            let fetched = timeout_at(deadline, fetch).await.map_err(|_| unavailable(&"they did not come in time"))?;
            fetched.map_err(|error| unavailable(&error))?.map_err(|error| unavailable(&error))?;
            is_right = token.verify(&set.current());
        }
        match is_right {
            Some(true) => Ok(()),
            Some(false) => Err(Reason::InvalidToken.because("its signature is wrong")),
            None => Err(Reason::UnknownSigner.because(format!("no key of issuer {name} has signed it"))),
        }
    }
}

/// The `exp` of a token that is valid now.
fn expiry(claims: &Value, now: UnixTime) -> Result<UnixTime, Denial> {
    let time = |name: &str| {
        let invalid = || Reason::InvalidToken.because(format!("its {name} is missing or is not a number"));
        claims[name].as_f64().map(|seconds| seconds as UnixTime).ok_or_else(invalid)
    };
    if !claims["nbf"].is_null() && time("nbf")? > now + LEEWAY_SECONDS {
        return Err(Reason::NotYetValid.because("it is not valid yet"));
    }
    Some(time("exp")?).filter(|&expiry| expiry > now).ok_or_else(|| Reason::Expired.because("it has expired"))
}
