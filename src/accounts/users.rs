//! Issuing users. Credentials leave only when the servers would admit them.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::sleep;
use utoipa::ToSchema;

use super::{Accounts, Aim, Write, check_label};
use crate::{
    claims::{
        AccountClaims, AccountKey, AccountSeed, Credentials, NewUser, Permissions, Target, UnixTime, User, UserKey,
        UserSeed,
    },
    clock,
    delivery::Cluster,
    model::{Account, Code, Failure, IssuedUser, Receipt, Room, State},
};

/// What else a client puts in its CONNECT line: the signature, its name and its options.
const CONNECT_OVERHEAD: usize = 512;

pub struct UserRequest {
    pub name: String,
    pub permissions: Permissions,
    pub expires_in: Option<Duration>,
    pub public_key: Option<UserKey>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct UserAnswer {
    #[schema(value_type = String)]
    pub key: UserKey,
    pub jwt: String,
    /// A creds file. It is not kept, and is left out if the caller brought the key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub creds: Option<String>,
}

/// A user with its key, before it is signed.
pub(super) struct Applicant {
    request: UserRequest,
    key: UserKey,
    seed: Option<UserSeed>,
    /// It is ahead of the clock only if a clock is or was wrong.
    earliest_iat: UnixTime,
}

impl Applicant {
    pub fn new(request: UserRequest) -> Result<Self, Failure> {
        check_label("the user's name", &request.name, 0)?;
        let (key, seed) = request.public_key.map(|key| (key, None)).unwrap_or_else(|| {
            let seed = UserSeed::generate();
            (seed.public(), Some(seed))
        });
        Ok(Self { request, key, seed, earliest_iat: 0 })
    }

    /// The expiry is set by our clock, and enforced by the servers'.
    pub fn check_clocks(&self, cluster: &Cluster) -> Result<(), Failure> {
        self.request.expires_in.map_or(Ok(()), |lifetime| cluster.check_clocks(lifetime / 10))
    }

    /// Refuses a user that a server with any of the `held` claims would turn away.
    pub fn sign(
        &self,
        account: AccountKey,
        signing_key: &AccountSeed,
        held: &[AccountClaims],
        now: UnixTime,
    ) -> Result<(UserAnswer, IssuedUser), Failure> {
        let UserRequest { name, permissions, expires_in, .. } = &self.request;
        let expires_at = expires_in.map(|lifetime| now + lifetime.as_secs_f64().ceil() as UnixTime);
        let issued_at = now.max(self.earliest_iat);
        let jwt = NewUser { key: self.key, account, name, permissions, expires_at }.sign(signing_key, issued_at);
        let user = User::read(&jwt)?;
        if let Some(reason) = held.iter().find_map(|claims| claims.refusal_of(&user, true)) {
            return Err(Failure::new(Code::InvalidClaims, format!("the account would not admit this user: {reason}")));
        }
        let answer = UserAnswer {
            key: self.key,
            creds: self.seed.as_ref().map(|seed| Credentials::file(&jwt, seed).to_string()),
            jwt,
        };
        Ok((
            answer,
            IssuedUser {
                account,
                key: self.key,
                issuer: signing_key.public(),
                name: name.clone(),
                issued_at,
                expires_at,
            },
        ))
    }
}

/// A server closes a client whose CONNECT line is too long.
pub(super) fn check_length(cluster: &Cluster, user: &UserAnswer) -> Result<(), Failure> {
    let limit = cluster
        .link
        .read(|link| link.roster.members().filter_map(|member| Some(member.facts.as_ref()?.max_control_line)).min());
    match limit.map(|limit| limit.saturating_sub(CONNECT_OVERHEAD)).filter(|&room| user.jwt.len() > room) {
        None => Ok(()),
        Some(room) => Err(Failure::new(
            Code::TooLarge,
            format!(
                "the user's JWT would have {} bytes, and the servers' max_control_line leaves room for {room}; use fewer permissions, or raise it",
                user.jwt.len()
            ),
        )),
    }
}

impl Accounts {
    pub async fn issue_user(
        &self,
        write: &Write,
        key: AccountKey,
        request: UserRequest,
    ) -> Result<UserAnswer, Failure> {
        let aim = self.aim(write, key)?;
        aim.refuse_if_protected("no user is issued in it")?;
        let mut applicant = Applicant::new(request)?;
        write.describe(applicant.key.to_string());
        let (cluster, vault) = (&aim.courier.cluster, self.keeper.vault().await?);

        check_open(&self.stored(&cluster.name, key)?)?;
        let (delivered, _) = self.with_own_key(write, &aim).await?;

        // A revocation covers its whole second.
        let mut account = self.stored(&cluster.name, key)?;
        if account.served_claims()?.revoked_until(applicant.key) == Some(clock::now()) {
            sleep(Duration::from_secs(1) - Duration::from_nanos(clock::precise_now().subsec_nanos().into())).await;
            account = self.stored(&cluster.name, key)?;
        }
        check_open(&account)?;
        // No request can put `*` in the future. And the record of this key has to go on covering its earlier JWTs.
        let after_everyone = account.overlay.revocations.get(&Target::Everyone).map(|time| time.saturating_add(1));
        let earlier = self.store.record::<IssuedUser>(&IssuedUser::id(key, applicant.key))?;
        applicant.earliest_iat = after_everyone.max(earlier.map(|user| user.value.issued_at)).unwrap_or(0);
        let sealed = account
            .own_seed()
            .ok_or_else(|| Failure::new(Code::Overloaded, "the account changed meanwhile; try again"))?;
        let signing_key = AccountSeed::read(&vault.open(&account.seal_context(), sealed)?)?;
        let held = [delivered.served_claims()?, account.served_claims()?];
        let (answer, record) = applicant.sign(key, &signing_key, &held, clock::now())?;
        check_length(cluster, &answer).and(applicant.check_clocks(cluster))?;
        self.record_user(write, record).await.map(|()| answer)
    }

    /// The account as the servers have confirmed it, with a signing key of claimward's.
    pub(super) async fn with_own_key(&self, write: &Write, aim: &Aim) -> Result<(Account, Receipt), Failure> {
        let (mut account, vault) = (self.stored(&aim.courier.cluster.name, aim.key)?, self.keeper.vault().await?);
        if account.own_seed().is_none() {
            let entry = write.entry().detail("added claimward's signing key");
            let with_key = self.edit(aim, Some(entry), Room::Ordinary, |account| {
                account.require_not_deleted().and(account.check_validity(clock::now()))?;
                if account.own_seed().is_none() {
                    let seed = AccountSeed::generate();
                    account.add_own_key(seed.public(), vault.seal(&account.seal_context(), &seed.expose()));
                }
                Ok(())
            });
            account = with_key.await?;
        }
        let receipt = self.confirm_unchanged(aim, &account).await.map_err(nothing_issued)?;
        Ok((account, receipt))
    }

    pub(super) async fn record_user(&self, write: &Write, user: IssuedUser) -> Result<(), Failure> {
        let entry = write.entry().detail(format!("user {}", user.key));
        self.log.update(&IssuedUser::id(user.account, user.key), Some(entry), |_| Ok(user.clone())).await.map(drop)
    }
}

/// For a delivery that had to come first. What the request itself asked for is not stored.
pub(super) fn nothing_issued(mut failure: Failure) -> Failure {
    failure.receipt.iter_mut().for_each(|receipt| receipt.stored = false);
    Failure { detail: format!("nothing was issued, as {}", failure.detail), ..failure }
}

pub(super) fn check_open(account: &Account) -> Result<(), Failure> {
    account.require_not_deleted()?;
    match account.state() {
        State::Suspended => Err(Failure::new(
            Code::Suspended,
            "the account is suspended, so a new user could not connect; resume it first",
        )),
        State::Pending => Err(Failure::new(Code::Overloaded, "the account is still being created; try again")),
        State::Active | State::Deleted => account.check_validity(clock::now()),
    }
}
