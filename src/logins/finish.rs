//! Finishes a change of a login, an issuer, a ban or a role of config mode, by closing the connections that it has outdated.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tracing::{debug, warn};

use super::{
    admitted::Admitted,
    bans::Bans,
    disconnect::{Disconnector, ServerIds},
    oidc::Oidc,
    records::{Records, not_found},
};
use crate::{
    claims::{AccountKey, AccountRef, UserKey},
    clock,
    delivery::Clusters,
    log::Log,
    model::{
        AuthPolicy, AuthRecord, Ban, CalloutPolicy, Code, Credential, CredentialIndex, Failure, Issuer, Login,
        NamedRole, Receipt, Record, Search, Selector, Version, Versioned,
    },
    store::{Store, StoreError},
};

/// A connection that began this long after a change cannot have been approved under the earlier policy.
pub const COMMIT_MARGIN: Duration = Duration::from_secs(10);

const RETRY_EVERY: Duration = Duration::from_secs(2);
const PAGE: u32 = 256;

/// How far this process has come with each unfinished change, by its kind and name.
#[derive(Default)]
pub(super) struct Endings(Mutex<HashMap<String, Arc<Progress>>>);

struct Progress {
    version: Version,
    /// The change is at least this old. The wall clock may have been stepped since.
    first_try: Instant,
    finished_on: ServerIds,
}

impl Endings {
    fn progress(&self, name: &str, version: Version) -> Arc<Progress> {
        let mut endings = self.0.lock();
        if let Some(progress) = endings.get(name).filter(|progress| progress.version == version) {
            return progress.clone();
        }
        let progress = Arc::new(Progress { version, first_try: Instant::now(), finished_on: Mutex::default() });
        endings.insert(name.to_owned(), progress.clone());
        progress
    }

    fn forget(&self, name: &str, version: Version) {
        let mut endings = self.0.lock();
        if endings.get(name).is_some_and(|progress| progress.version == version) {
            endings.remove(name);
        }
    }
}

pub struct Finisher {
    pub(super) store: Store,
    pub(super) log: Log,
    pub(super) clusters: Arc<Clusters>,
    pub(super) admitted: Arc<Admitted>,
    pub(super) records: Arc<Records>,
    pub(super) oidc: Arc<Oidc>,
    pub(super) bans: Arc<Bans>,
    pub(super) disconnector: Arc<Disconnector>,
    pub(super) endings: Endings,
}

impl Finisher {
    /// Ends what a login's or issuer's earlier policy let in. The receipt has the servers that did.
    pub async fn finish<T: CalloutPolicy>(&self, name: &str) -> Result<Receipt, Failure> {
        let mut receipt = Receipt { stored: true, ..Receipt::default() };
        let Some(Versioned { version, value: record }) =
            self.records.record::<T>(name)?.filter(|record| record.value.is_unfinished())
        else {
            return Ok(Receipt { delivered: true, ..receipt });
        };
        // This is repeated while a server is absent. Later tries spare new connections, or they would keep closing the
        // clients that the new policy admits.
        let id = format!("{} {name}", T::KIND);
        let (progress, search) = (self.endings.progress(&id, version), T::search(name, record.policy.as_ref()));
        let admits_anew = record.policy.is_some() && !matches!(search, Some(Search::Banned(_)));
        let min_age =
            if admits_anew { progress.first_try.elapsed().saturating_sub(COMMIT_MARGIN) } else { Duration::ZERO };
        let mut outcome = Ok(());
        let mut by_cluster = BTreeMap::<&String, Option<Vec<AccountRef>>>::new();
        for (cluster, account) in &record.ending {
            by_cluster.entry(cluster).or_default().get_or_insert_default().push(*account);
        }
        by_cluster.extend(record.ending_anywhere.iter().map(|cluster| (cluster, None)));
        // A ban that has run out meanwhile must not close those who have come back.
        let is_over = record.policy.as_ref().and_then(T::expires_at).is_some_and(|time| time <= clock::now());
        for (cluster, accounts) in by_cluster {
            let Some(search) = search.clone().filter(|_| !is_over) else { break };
            let selector = &Selector { accounts, search };
            let ended = match self.clusters.get(Some(cluster)) {
                Err(failure) if failure.code == Code::UnknownCluster => continue,
                Err(failure) => Err(failure),
                Ok(deliverer) => {
                    self.disconnector
                        .end(&deliverer.cluster, selector, min_age, &progress.finished_on, &mut receipt)
                        .await
                }
            };
            receipt.cluster = Some(cluster.clone());
            outcome = outcome.and(ended);
        }
        if let Err(failure) = outcome {
            return Err(failure.with_receipt(receipt));
        }
        // On a conflict, the write that changed the record has kept `ending`, and closes those connections itself.
        self.log.compare_and_set(name, Some(version), record.finished(), None).await?;
        // Progress is dropped after the commit, or a concurrent try would search every server again.
        self.endings.forget(&id, version);
        Ok(Receipt { delivered: true, ..receipt })
    }

    /// The same for an issuer that has been put. Its rules may now take tokens that went on to a later issuer.
    pub async fn finish_issuer(&self, name: &str) -> Result<Receipt, Failure> {
        let audience = self.records.record::<Issuer>(name)?.and_then(|it| it.value.policy).map(|it| it.audience);
        let is_behind =
            |(other, issuer): &(String, Issuer)| other.as_str() > name && Some(&issuer.audience) == audience.as_ref();
        let behind: Vec<String> =
            self.oidc.sharing_tokens_with(name)?.into_iter().filter(is_behind).map(|it| it.0).collect();
        for other in &behind {
            let mark = |stored: Option<AuthRecord<Issuer>>| {
                let mut record = stored.ok_or_else(|| not_found::<Issuer>(other))?;
                record.mark_ending(Issuer::outdated(record.policy.as_ref(), None));
                Ok(AuthRecord { revision: record.revision + 1, changed_at: clock::now(), ..record })
            };
            self.log.update(other, None, mark).await?;
        }
        let others = join_all(behind.iter().map(|other| self.finish::<Issuer>(other)));
        let (own, others) = tokio::join!(self.finish::<Issuer>(name), others);
        others.into_iter().try_fold(own?, |own, other| other.map(|_| own))
    }

    /// To be called once a revocation of the key is committed. A login's connections have the server's one-time key
    /// as their user, so the revocation itself does not reach them.
    pub async fn end_nkey(&self, account: AccountKey, key: UserKey) -> Result<(), Failure> {
        let credential = Credential::Nkey(key);
        let index = credential.index_id().map(|id| self.store.record::<CredentialIndex>(&id)).transpose()?.flatten();
        let Some(name) = index.map(|index| index.value.login) else { return Ok(()) };
        let is_theirs = |record: &AuthRecord<Login>| {
            record.policy.as_ref().is_some_and(|login| login.account == account && login.credential == credential)
        };
        let Some(record) = self.records.record::<Login>(&name)?.map(|record| record.value).filter(is_theirs) else {
            return Ok(());
        };
        let mark = |stored: Option<AuthRecord<Login>>| {
            let mut record = stored.unwrap_or_else(|| record.clone());
            record.ending.extend(record.policy.iter().flat_map(Login::accounts));
            // A new revision, so that servers that an unfinished change has searched are searched again.
            Ok(AuthRecord { revision: record.revision + 1, changed_at: clock::now(), ..record })
        };
        self.log.update(&name, None, mark).await?;
        self.finish::<Login>(&name).await.map(drop)
    }

    /// Finishes what a 503 or a crash has left. It never returns, and may be dropped at any point.
    pub async fn run(&self) {
        tokio::join!(
            self.keep_finishing(),
            self.oidc.keep_noting_addresses(),
            self.bans.keep_reading(),
            self.admitted.keep_forgetting(&self.clusters),
            async {
                while let Err(error) = self.end_match_all_rules().await {
                    debug!(%error, "rules that fit every token have not been looked for yet");
                    sleep(RETRY_EVERY).await;
                }
            }
        );
    }

    /// Earlier releases admitted by a rule that fits every token. This runs at each start, since among replicas one of
    /// those may have gone on until now.
    async fn end_match_all_rules(&self) -> Result<(), Failure> {
        let accounts = |record: &AuthRecord<Issuer>| {
            record.policy.iter().flat_map(Issuer::accounts_open_to_all).collect::<Vec<_>>()
        };
        self.log.catch_up().await?;
        for issuer in self.store.each::<AuthRecord<Issuer>>()? {
            let (name, record) = match issuer {
                // The write that replaces it closes all of its connections.
                Err(StoreError::Damaged(_)) if !self.log.repairs_damage() => continue,
                issuer => issuer?,
            };
            if accounts(&record.value).is_empty() {
                continue;
            }
            let mark = |stored: Option<AuthRecord<Issuer>>| {
                let mut record = stored.unwrap_or_else(|| record.value.clone());
                record.mark_ending(accounts(&record));
                Ok(record)
            };
            self.log.update(&name, None, mark).await?;
        }
        Ok(())
    }

    async fn keep_finishing(&self) {
        loop {
            self.log.wait_while(|| self.is_idle() == Ok(true)).await;
            sleep(RETRY_EVERY).await;
            if !self.log.leads() {
                continue;
            }
            let (logins, issuers, bans, roles) = tokio::join!(
                self.finish_all::<Login>(),
                self.finish_all::<Issuer>(),
                self.finish_all::<Ban>(),
                self.finish_all::<NamedRole>()
            );
            if let Err(error) = logins.and(issuers).and(bans).and(roles) {
                warn!(%error, "connections of a ban, or of a changed login, issuer or role, may still be open; will try again");
            }
        }
    }

    fn is_idle(&self) -> Result<bool, StoreError> {
        Ok(!self.store.has_unfinished_records::<AuthRecord<Login>>()?
            && !self.store.has_unfinished_records::<AuthRecord<Issuer>>()?
            && !self.store.has_unfinished_records::<AuthRecord<NamedRole>>()?
            && !self.store.has_unfinished_records::<AuthRecord<Ban>>()?)
    }

    async fn finish_all<T: CalloutPolicy>(&self) -> Result<(), Failure> {
        let (mut after, mut outcome) = (String::new(), Ok(()));
        loop {
            let page = self.store.unfinished_records::<AuthRecord<T>>(&after, PAGE)?;
            let Some((last, _)) = page.last() else { return outcome };
            after = last.clone();
            // The request that made a change gets the first try.
            let due = page.iter().filter(|(_, record)| (clock::now() - record.value.changed_at).abs() >= 2);
            for finished in join_all(due.map(|(name, _)| self.finish::<T>(name))).await {
                outcome = outcome.and(finished.map(drop));
            }
        }
    }
}
