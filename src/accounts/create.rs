//! Creating a tenant: claim what must be unique, store it as pending, deliver it, and only then make it active.
//!
//! A crash leaves a pending account whose credentials nobody has. It is torn down at its deadline. The
//! activation is the last step that can fail, so that no active account is left whose credentials nobody got.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::sleep;
use tracing::{debug, error, info};
use utoipa::ToSchema;

use super::{
    admit::{AUTHORITY, check_against_versions, check_label},
    capacity::Capacity,
    claiming::GRACE,
    commit::Committer,
    confirm::Confirmer,
    locate::Locator,
    names::AccountNames,
    operation::Operation,
    tear_down::Cleanup,
    unique::{Claim, CreationIds, UniqueIds},
    users::{Applicant, UserAnswer, UserRequest, Users, await_replicas, check_length, check_open},
    warnings::Warnings,
    write::Write,
};
use crate::{
    claims::{AccountClaims, AccountSeed, Reservation, User, text::Secret},
    clock,
    delivery::Clusters,
    log::{Log, MasterKeyProvider},
    model::{
        Account, Action, AuditEntry, Code, Creation, Failure, Idempotency, IssuedUser, Lifecycle, Purge, Receipt,
        Scope, SizeLimit, Source, State, rfc3339,
    },
    store::{Store, Vault},
};

const WITHDRAW_AGAIN_AFTER: Duration = Duration::from_millis(500);

pub struct NewTenant {
    pub name: String,
    pub cluster: Option<String>,
    pub external_id: Option<String>,
    pub claims: Option<Value>,
    pub user: Option<UserRequest>,
    /// The `Idempotency-Key`, and a digest of the request.
    pub idempotency: Option<(String, String)>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Created {
    #[serde(flatten)]
    pub receipt: Receipt,
    pub name: String,
    pub external_id: Option<String>,
    pub state: State,
    /// False if the external id already had this account.
    pub created: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<UserAnswer>,
}

pub struct Tenants {
    pub(super) store: Store,
    pub(super) log: Log,
    pub(super) clusters: Arc<Clusters>,
    pub(super) master_keys: Arc<MasterKeyProvider>,
    pub(super) locator: Arc<Locator>,
    pub(super) committer: Arc<Committer>,
    pub(super) confirmer: Arc<Confirmer>,
    pub(super) capacity: Arc<Capacity>,
    pub(super) warnings: Arc<Warnings>,
    pub(super) names: Arc<AccountNames>,
    pub(super) cleanup: Arc<Cleanup>,
    pub(super) unique_ids: Arc<UniqueIds>,
    pub(super) users: Arc<Users>,
}

impl Tenants {
    pub async fn create(self: &Arc<Self>, write: &Write, tenant: NewTenant) -> Result<Created, Failure> {
        check_label("name", &tenant.name, 1)?;
        tenant.external_id.as_deref().map(|id| check_label("external_id", id, 1)).transpose()?;
        tenant.idempotency.as_ref().map(|(key, _)| check_label("Idempotency-Key", key, 1)).transpose()?;
        let named = tenant.cluster.as_deref().or(write.named_cluster.as_deref());
        // The identity seed is dropped here: the signing key does all that is needed, also in strict mode.
        let key = AccountSeed::generate().public();
        let deliverer = self.locator.begin_in(write, key, named)?.deliverer;

        let unlimited = AccountClaims::unlimited(key, &tenant.name);
        let claims = unlimited.patched(&tenant.claims.unwrap_or_else(|| json!({})))?;
        if claims.differs_in_authority(&unlimited) {
            write.caller.require(Scope::Admin, AUTHORITY)?;
        }
        let applicant = tenant.user.map(Applicant::new).transpose()?;
        let vault = self.master_keys.vault().await?;

        let idempotency =
            tenant.idempotency.map(|(key, request)| (Idempotency::id(write.caller.digest, &key), request));
        let names = CreationIds { idempotency, external_id: tenant.external_id };
        let lifetime = deliverer.cluster.settings().config.deadline + GRACE;
        let creation = match self.unique_ids.claim(&names, key, &deliverer.cluster.name, lifetime).await? {
            Claim::Ours(creation) => creation,
            Claim::Replay(id, record) => return self.replay(write, &vault, &id, record).await,
            Claim::Exists(creation) => return self.existing(write, &creation, named).await,
        };

        write.concerns(key);
        let op = Operation { actor: Some(write.caller.name.clone()), ..Operation::new(deliverer, key) };
        let mut account =
            Account::new(key, &creation.cluster, named.is_some(), Source::Claims { claims: unlimited, edited_at: 0 });
        (account.external_id, account.managed_by) = (names.external_id.clone(), write.owner.clone());
        account.overlay.lifecycle = Lifecycle::Pending { until: creation.until };
        let (created, failure) = match self.build(write, &op, &vault, &names, (account, claims, applicant)).await {
            Err(failure) => (None, failure),
            Ok(created) => match self.activate(&op).await {
                Ok(()) => return Ok(created),
                Err(failure) => (Some(created), failure),
            },
        };
        // An activation whose commit timed out may still be stored. The tear-down is a compare-and-set of the same
        // record, so only one of the two succeeds.
        let fate = match (self.cleanup.tear_down(&op).await, created) {
            (Ok(Some(State::Active)), Some(created)) => return Ok(created),
            (Ok(_), _) => {
                if let Err(error) = self.unique_ids.release(&names, key).await {
                    error!(account = %key, %error, "a tenant's creation failed, and its external_id and idempotency key stay taken until its deadline");
                }
                "the account was torn down"
            }
            (Err(error), None) => {
                error!(account = %key, %error, "a tenant's creation failed, and it will be deleted only after its deadline");
                "the account will be torn down"
            }
            (Err(error), Some(created)) => {
                error!(account = %key, %error, "a failed creation may be active; it will be deleted when the log answers");
                tokio::spawn(self.clone().keep_withdrawing(op, names, created));
                "the account will be deleted unless a repeat finds it first"
            }
        };
        // A 4xx needs no advice to repeat the request.
        if !failure.code.is_temporary() {
            return Err(failure);
        }
        let receipt = failure.receipt.map(|receipt| Receipt { stored: false, generation: None, ..*receipt }.into());
        let detail = format!("{}; {fate}, and the request can be repeated", failure.detail);
        Err(Failure { detail, receipt, ..failure })
    }

    /// Stores the account as pending, delivers it, and signs its first user.
    async fn build(
        &self,
        write: &Write,
        op: &Operation,
        vault: &Vault,
        names: &CreationIds,
        (mut account, claims, applicant): (Account, AccountClaims, Option<Applicant>),
    ) -> Result<Created, Failure> {
        let (cluster, signing_key) = (&op.deliverer.cluster, AccountSeed::generate());
        self.names.check_name(op, claims.name())?;
        account.replace_claims(claims.clone(), clock::now())?;
        account.check_validity(clock::now())?;
        account.add_own_key(signing_key.public(), vault.seal(&account.seal_context(), &signing_key.expose()), None)?;
        let held = [account.unlocked_claims(claims.clone())];
        let sign = || applicant.as_ref().map(|user| user.sign(&account, &signing_key, &held, clock::now())).transpose();
        let trial = sign()?;

        account.clone().render(&cluster.signing(&cluster.settings())?, SizeLimit::KeepReserve)?;
        cluster.session(op.deadline).await?;
        check_against_versions(cluster, &claims)?;
        applicant.iter().try_for_each(|applicant| applicant.check(cluster, &claims))?;
        trial.iter().try_for_each(|(user, _)| check_length(cluster, user))?;
        let budget = if claims.uses_jetstream() { self.capacity.budget(op).await? } else { None };
        budget.as_ref().map(|budget| budget.check(Reservation::default(), claims.reservation())).transpose()?;
        let commit = self.committer.commit(op, Some(write.entry()), SizeLimit::KeepReserve, |_| Ok(account.clone()));
        let account = self.names.commit_as(write, op, Some(claims.name()), Box::pin(commit)).await?;
        drop(budget);

        let mut receipt = self.confirmer.deliver(op, &account).await?;
        receipt.warnings.extend(self.warnings.warnings(op, &account, &claims).await?);
        receipt.warnings.extend(self.warnings.name_is_ambiguous(&account).await?);
        await_replicas(cluster).await.map_err(|failure| failure.with_receipt(Receipt::stored(&account)))?;
        // The user is signed last, or the waits above would use up its lifetime.
        let (user, record) = sign()?.unzip();
        if let Some(record) = record {
            self.users.record_user(write, record).await?;
        }
        let created = Created {
            receipt,
            name: account.served.name,
            external_id: account.external_id,
            state: State::Active,
            created: true,
            user,
        };
        if let Some((id, _)) = &names.idempotency {
            let answer = Secret::new(serde_json::to_string(&created).map_err(crate::store::StoreError::from)?);
            let answer = vault.seal(&Idempotency::seal_context(id), &answer);
            let keep_answer = |stored: Option<Idempotency>| match stored {
                Some(record) if record.creation.account == op.key => {
                    Ok(Idempotency { answer: Some(answer.clone()), ..record })
                }
                _ => Err(too_late()),
            };
            self.log.update(id, None, keep_answer).await?;
        }
        Ok(created)
    }

    async fn activate(&self, op: &Operation) -> Result<(), Failure> {
        let activated = self.committer.edit(op, None, SizeLimit::Full, |account| match account.overlay.lifecycle {
            Lifecycle::Pending { until } if clock::now() < until => {
                account.overlay.lifecycle = Lifecycle::Active;
                Ok(())
            }
            _ => Err(too_late()),
        });
        activated.await.map(drop)
    }

    /// For a creation that was answered with a 503 while its activation was in doubt. No creation starts while the log
    /// does not answer, so there are no more of these than there were writes under way.
    async fn keep_withdrawing(self: Arc<Self>, op: Operation, names: CreationIds, created: Created) {
        let unused = (created.receipt.generation, usize::from(created.user.is_some()));
        // The answer holds a user's seed, which must not stay in memory while this retries.
        drop(created);
        while let Err(error) = self.withdraw(&op, &names, unused).await {
            debug!(account = %op.key, %error, "a failed creation is not withdrawn yet");
            sleep(WITHDRAW_AGAIN_AFTER).await;
        }
    }

    /// Deletes the account, unless somebody has been told of it or has used it since.
    async fn withdraw(
        &self,
        op: &Operation,
        names: &CreationIds,
        (generation, first_users): (Option<i64>, usize),
    ) -> Result<(), Failure> {
        self.log.catch_up().await?;
        if self.cleanup.tear_down(op).await? != Some(State::Active) {
            return self.unique_ids.release(names, op.key).await;
        }
        let is_unchanged = |account: &Account| Some(account.generation) == generation;
        if is_unchanged(&self.locator.stored(&op.deliverer.cluster.name, op.key)?)
            && self.store.owned_by::<IssuedUser>(op.key, "", 2)?.len() <= first_users
            && self.unique_ids.take_back(names, op.key).await?
        {
            let entry = AuditEntry::own(clock::now(), Action::TearDown).detail("its creation was answered with a 503");
            let deleted = self.committer.edit(op, Some(entry), SizeLimit::Full, |account| {
                if is_unchanged(account) {
                    account.delete(Purge::NotAsked);
                }
                Ok(())
            });
            deleted.await?;
            op.deliverer.retry_soon();
        } else {
            info!(account = %op.key, "an account whose creation was answered with a 503 has been found since, and stays");
        }
        Ok(())
    }

    async fn replay(&self, write: &Write, vault: &Vault, id: &str, record: Idempotency) -> Result<Created, Failure> {
        write.describe("replayed".into());
        let Creation { account: key, cluster, .. } = &record.creation;
        write.concerns(*key);
        write.caller.require_cluster(cluster)?;
        let account = self.locator.stored(cluster, *key)?;
        if account.state() == State::Deleted {
            // This request's `mark_reported` may have made the deletion's compare-and-set fail, which would leave the
            // seed stored.
            self.cleanup.erase_answers(*key).await?;
        }
        check_open(&account)?;
        let lost = || {
            Failure::new(
                Code::NoMasterKey,
                format!("account {key} was created, and its answer was lost with an earlier master key"),
            )
        };
        let answer = vault.open(&Idempotency::seal_context(id), &record.answer.ok_or_else(lost)?)?;
        // The parser's message could quote a seed.
        let created: Created = serde_json::from_str(&answer)
            .map_err(|_| Failure::new(Code::StoreUnavailable, "the stored answer is damaged"))?;
        self.confirmer.confirm_unless_settled(&self.locator.begin_in(write, *key, Some(cluster))?, &account).await?;
        let Some(user) = created.user.as_ref().map(|user| User::read(&user.jwt)).transpose()? else {
            return Ok(created);
        };
        if let Some(reason) = account.served_claims()?.refusal_of(&user, true) {
            let detail =
                format!("account {key} was created, and no longer admits its first user ({reason}); issue another");
            return Err(Failure::new(Code::InvalidClaims, detail));
        }
        // The servers enforce the expiry, by their own clocks.
        let by_servers = self.clusters.get(Some(cluster))?.cluster.server_clocks().into_iter().map(|(_, time)| time);
        let now = by_servers.fold(clock::now(), i64::max);
        if let Some(time) = user.jwt.claims()["exp"].as_i64().filter(|&time| time <= now).and_then(rfc3339) {
            let detail = format!("account {key} was created, and its first user expired at {time}; issue another");
            return Err(Failure::new(Code::Expired, detail));
        }
        Ok(created)
    }

    async fn existing(&self, write: &Write, creation: &Creation, named: Option<&str>) -> Result<Created, Failure> {
        if named.is_some_and(|name| name != creation.cluster) || !write.caller.reaches(&creation.cluster) {
            return Err(Failure::new(Code::BoundElsewhere, "this external_id has an account in another cluster"));
        }
        write.concerns(creation.account);
        write.describe("its external_id was known".into());
        let op = self.locator.begin_in(write, creation.account, Some(&creation.cluster))?;
        let account = self.locator.stored(&creation.cluster, creation.account)?;
        let receipt = self.confirmer.confirm_unchanged(&op, &account).await?;
        Ok(Created {
            receipt,
            state: account.state(),
            name: account.served.name,
            external_id: account.external_id,
            created: false,
            user: None,
        })
    }
}

fn too_late() -> Failure {
    Failure::new(Code::Undelivered, "the creation did not finish within its deadline, or was cut short; try again")
}
