//! API tokens that are made through the API: making, deleting and recognising them.

use std::{collections::BTreeSet, sync::Arc};

use data_encoding::BASE64URL_NOPAD;
use tracing::warn;

use super::{locate::Locator, write::Write};
use crate::{
    claims::{AccountRef, UnixTime, text::Secret},
    clock,
    delivery::{Clusters, ConfigMode},
    log::Log,
    logins::Logins,
    model::{ApiToken, AuditEntry, AuthRecord, Caller, Code, Failure, Scope, TokenUse, check_auth_name, sha256_hex},
    store::Store,
};

const MAX_ACCOUNTS: usize = 256;
const TENANT_SCOPES: [Scope; 3] = [Scope::Read, Scope::Issue, Scope::Revoke];

/// A use is stored only if the last that was stored is older than this.
const USE_PRECISION: UnixTime = 60;

pub struct TokenRequest {
    pub scopes: Vec<Scope>,
    pub accounts: Option<BTreeSet<AccountRef>>,
    /// Of accounts in nats.conf, where several clusters could have them.
    pub cluster: Option<String>,
    pub expires_at: Option<UnixTime>,
}

pub struct Tokens {
    pub(super) store: Store,
    pub(super) log: Log,
    pub(super) clusters: Arc<Clusters>,
    pub(super) logins: Arc<Logins>,
    pub(super) locator: Arc<Locator>,
    /// The names of the tokens whose use is being stored.
    pub(super) noting: parking_lot::Mutex<BTreeSet<String>>,
}

impl Tokens {
    /// Returns the token, which exists nowhere else. `configured` are those of the configuration.
    pub async fn put(
        &self,
        write: &Write,
        name: &str,
        request: TokenRequest,
        configured: &[Caller],
    ) -> Result<Secret, Failure> {
        check_auth_name(name)?;
        write.describe(format!("token {name}"));
        let TokenRequest { scopes, accounts, cluster, expires_at } = request;
        if name == AuditEntry::OWN_ACTOR || configured.iter().any(|token| token.name == name) {
            return Err(Failure::new(
                Code::NameTaken,
                "the audit trail knows another actor by this name; choose another",
            ));
        } else if scopes.is_empty() {
            return Err(Failure::new(Code::Malformed, "scopes: name at least one"));
        } else if accounts.is_some() && !scopes.iter().all(|scope| TENANT_SCOPES.contains(scope)) {
            let detail = "scopes: a token that is limited to accounts can have read, issue and revoke";
            return Err(Failure::new(Code::Malformed, detail));
        }
        let clusters = match &accounts {
            Some(accounts) => Some(self.clusters_of(&write.caller, accounts, cluster.as_deref()).await?),
            None if cluster.is_some() => {
                return Err(Failure::new(Code::Malformed, "cluster: is for use with accounts"));
            }
            None => write.caller.clusters.clone(),
        };
        self.log.require_current_format().await?;
        let mut secret = zeroize::Zeroizing::new([0; 32]);
        getrandom::fill(&mut *secret).expect("the system gives random bytes");
        let token = Secret::new(ApiToken::text(name, &Secret::new(BASE64URL_NOPAD.encode(&*secret))));
        let created_by = write.caller.name.clone();
        let stored = ApiToken { sha256: sha256_hex(&token), scopes, clusters, accounts, expires_at, created_by };
        self.logins.editor.replace(write.author(), name, Some(stored)).await.map(|()| token)
    }

    pub async fn delete(&self, write: &Write, name: &str) -> Result<(), Failure> {
        check_auth_name(name)?;
        write.describe(format!("token {name}"));
        self.logins.editor.replace::<ApiToken>(write.author(), name, None).await
    }

    /// By this store, which a replica has to bring up to date first.
    pub fn recognise(&self, token: &str) -> Result<Option<Caller>, Failure> {
        let Some(name) = ApiToken::name_in(token) else { return Ok(None) };
        let record = self.store.record::<AuthRecord<ApiToken>>(name)?;
        Ok(record.and_then(|record| record.value.policy?.caller(token, clock::now())))
    }

    pub fn last_use(&self, name: &str, record: &AuthRecord<ApiToken>) -> Result<Option<UnixTime>, Failure> {
        let stored = self.store.record::<TokenUse>(name)?.map(|found| found.value);
        Ok(stored.filter(|used| Some(&used.etag) == record.etag().as_ref()).map(|used| used.at))
    }

    /// A failure is logged, since a full disk must not keep a token from reading.
    pub async fn note_use(&self, name: &str) {
        if !self.noting.lock().insert(name.to_owned()) {
            return;
        }
        if let Err(error) = self.store_use(name).await {
            warn!(token = name, %error, "a token's last use could not be stored");
        }
        self.noting.lock().remove(name);
    }

    async fn store_use(&self, name: &str) -> Result<(), Failure> {
        let Some(record) = self.store.record::<AuthRecord<ApiToken>>(name)?.map(|found| found.value) else {
            return Ok(());
        };
        let is_due =
            self.last_use(name, &record)?.is_none_or(|at| clock::now().abs_diff(at) >= USE_PRECISION.unsigned_abs());
        if let Some(etag) = record.etag().filter(|_| is_due) {
            self.log.update(name, None, |_| Ok(TokenUse { etag: etag.clone(), at: clock::now() })).await?;
        }
        Ok(())
    }

    /// Refuses an account that does not exist, or is claimward's own.
    async fn clusters_of(
        &self,
        caller: &Caller,
        accounts: &BTreeSet<AccountRef>,
        named: Option<&str>,
    ) -> Result<Vec<String>, Failure> {
        if !(1..=MAX_ACCOUNTS).contains(&accounts.len()) {
            return Err(Failure::new(
                Code::Malformed,
                format!("accounts: name 1 to {MAX_ACCOUNTS}, or leave it out for all"),
            ));
        }
        let mut clusters = BTreeSet::new();
        for &account in accounts {
            let deliverer = match self.clusters.of_name(caller, account, named)? {
                Some(deliverer) => deliverer,
                None => {
                    let stored =
                        self.locator.visible(caller, account.key().ok_or_else(Failure::needs_operator)?, named)?;
                    stored.require_not_deleted()?;
                    self.clusters.get(Some(&stored.cluster))?
                }
            };
            let cluster = &deliverer.cluster;
            if let Some(servers) = ConfigMode::of(cluster) {
                servers.check_account(account, cluster.deadline()).await?;
            }
            if cluster.is_protected(account) {
                let detail = format!("{account} is the system, callout or replication account, so it is no tenant's");
                return Err(Failure::new(Code::ProtectedAccount, detail));
            }
            clusters.insert(cluster.name.clone());
        }
        Ok(clusters.into_iter().collect())
    }
}
