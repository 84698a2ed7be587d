//! Creating a tenant: claim what must be unique, store it as pending, deliver it, and only then make it active.
//!
//! A crash leaves a pending account whose credentials nobody has. It is torn down at its deadline.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tracing::error;
use utoipa::ToSchema;

use super::{
    Accounts, Aim, UserAnswer, UserRequest, Write, check_label,
    claims::AUTHORITY,
    push::check_against_versions,
    unique::{Claim, Names},
    users::{Applicant, check_length, check_open},
};
use crate::{
    claims::{AccountClaims, AccountSeed, Reservation, User, text::Secret},
    clock,
    model::{
        Account, Action, AuditEntry, Code, Creation, Failure, Idempotency, Purge, Receipt, Room, Scope, Source,
        Standing, State,
    },
    store::Vault,
};

/// A creation has this long past its deadline for its last commits.
const GRACE: Duration = Duration::from_secs(2);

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

impl Accounts {
    pub async fn create(&self, write: &Write, tenant: NewTenant) -> Result<Created, Failure> {
        check_label("name", &tenant.name, 1)?;
        tenant.external_id.as_deref().map(|id| check_label("external_id", id, 1)).transpose()?;
        tenant.idempotency.as_ref().map(|(key, _)| check_label("Idempotency-Key", key, 1)).transpose()?;
        let named = tenant.cluster.as_deref().or(write.named_cluster.as_deref());
        // The identity seed is dropped here: the signing key does all that is needed, also in strict mode.
        let key = AccountSeed::generate().public();
        let courier = self.aim_in(write, key, named)?.courier;

        let unlimited = AccountClaims::unlimited(key, &tenant.name);
        let claims = unlimited.patched(&tenant.claims.unwrap_or_else(|| json!({})))?;
        if claims.differs_in_authority(&unlimited) {
            write.caller.require(Scope::Admin, AUTHORITY)?;
        }
        let applicant = tenant.user.map(Applicant::new).transpose()?;
        let vault = self.keeper.vault().await?;

        let idempotency =
            tenant.idempotency.map(|(key, request)| (Idempotency::id(write.caller.digest, &key), request));
        let names = Names { idempotency, external_id: tenant.external_id };
        let lifetime = courier.cluster.settings().config.deadline + GRACE;
        let creation = match self.claim(&names, key, &courier.cluster.name, lifetime).await? {
            Claim::Ours(creation) => creation,
            Claim::Replay(id, record) => return self.replay(write, &vault, &id, record).await,
            Claim::Exists(creation) => return self.existing(write, &creation, named).await,
        };

        write.concerns(key);
        let aim = Aim::new(courier, key);
        let mut account =
            Account::new(key, &creation.cluster, named.is_some(), Source::Claims { claims: unlimited, edited_at: 0 });
        account.external_id.clone_from(&names.external_id);
        account.overlay.standing = Standing::Pending { until: creation.until };
        let mut failure = match self.build(write, &aim, &vault, &names, (account, claims, applicant)).await {
            Ok(created) => return Ok(created),
            Err(failure) => failure,
        };
        if let Err(error) = self.tear_down(&aim).await.and(self.release(&names, key).await) {
            error!(account = %key, %error, "a failed creation will be torn down only at its deadline");
        }
        if let Some(receipt) = &mut failure.receipt {
            (receipt.stored, receipt.generation) = (false, None);
            failure.detail = format!("{}; the account was torn down, and the request can be repeated", failure.detail);
        }
        Err(failure)
    }

    async fn build(
        &self,
        write: &Write,
        aim: &Aim,
        vault: &Vault,
        names: &Names,
        (mut account, claims, applicant): (Account, AccountClaims, Option<Applicant>),
    ) -> Result<Created, Failure> {
        let (cluster, signing_key) = (&aim.courier.cluster, AccountSeed::generate());
        account.replace_claims(claims.clone(), clock::now())?;
        account.check_validity(clock::now())?;
        account.add_own_key(signing_key.public(), vault.seal(&account.seal_context(), &signing_key.expose()));
        let held = [account.unlocked_claims(claims.clone())];
        let user = applicant
            .as_ref()
            .map(|applicant| applicant.sign(aim.key, &signing_key, &held, clock::now()))
            .transpose()?;

        account.clone().render(&cluster.signing(&cluster.settings()), Room::Ordinary)?;
        cluster.session(aim.deadline).await?;
        check_against_versions(cluster, &claims)?;
        applicant.iter().try_for_each(|applicant| applicant.check_clocks(cluster))?;
        user.iter().try_for_each(|(user, _)| check_length(cluster, user))?;
        let budget = if claims.uses_jetstream() { self.budget(aim).await? } else { None };
        budget.as_ref().map(|budget| budget.check(Reservation::default(), claims.reservation())).transpose()?;
        let account = self.commit(aim, Some(write.entry()), Room::Ordinary, |_| Ok(account.clone())).await?;
        drop(budget);

        let mut receipt = aim.deliver(&account).await?;
        receipt.warnings = self.warnings(aim, &account, &claims).await?;
        let (user, record) = user.unzip();
        if let Some(record) = record {
            self.record_user(write, record).await?;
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
                Some(record) if record.creation.account == aim.key => {
                    Ok(Idempotency { answer: Some(answer.clone()), ..record })
                }
                _ => Err(too_late()),
            };
            self.log.update(id, None, keep_answer).await?;
        }
        let activated = self.edit(aim, None, Room::All, |account| match account.overlay.standing {
            Standing::Pending { until } if clock::now() < until => {
                account.overlay.standing = Standing::Active;
                Ok(())
            }
            _ => Err(too_late()),
        });
        activated.await.map(|_| created)
    }

    /// Locks out a pending account and erases its seeds. Nobody has connected, so it has no streams to purge.
    pub(super) async fn tear_down(&self, aim: &Aim) -> Result<(), Failure> {
        let torn_down = self.edit(aim, Some(AuditEntry::own(clock::now(), Action::TearDown)), Room::All, |account| {
            if account.state() == State::Pending {
                account.delete(Purge::Done);
            }
            Ok(())
        });
        match torn_down.await {
            Ok(account) if account.state() == State::Deleted => {
                aim.courier.retry_soon();
                self.erase_answers(aim.key).await
            }
            Err(failure) if failure.code != Code::NotFound => Err(failure),
            _ => Ok(()),
        }
    }

    async fn replay(&self, write: &Write, vault: &Vault, id: &str, record: Idempotency) -> Result<Created, Failure> {
        write.describe("replayed".into());
        let Creation { account: key, cluster, .. } = &record.creation;
        write.concerns(*key);
        write.caller.require_cluster(cluster)?;
        let account = self.stored(cluster, *key)?;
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
        if let Some(user) = &created.user
            && let Some(reason) = account.served_claims()?.refusal_of(&User::read(&user.jwt)?, true)
        {
            let detail =
                format!("account {key} was created, and no longer admits its first user ({reason}); issue another");
            return Err(Failure::new(Code::InvalidClaims, detail));
        }
        self.confirm_if_owed(&self.aim_in(write, *key, Some(cluster))?, &account).await?;
        Ok(created)
    }

    async fn existing(&self, write: &Write, creation: &Creation, named: Option<&str>) -> Result<Created, Failure> {
        if named.is_some_and(|name| name != creation.cluster) || !write.caller.reaches(&creation.cluster) {
            return Err(Failure::new(Code::BoundElsewhere, "this external_id has an account in another cluster"));
        }
        write.concerns(creation.account);
        write.describe("its external_id was known".into());
        let aim = self.aim_in(write, creation.account, Some(&creation.cluster))?;
        let account = self.stored(&creation.cluster, creation.account)?;
        let receipt = self.confirm_unchanged(&aim, &account).await?;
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
