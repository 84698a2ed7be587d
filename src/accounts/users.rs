//! Issuing users. Credentials leave only when the servers would admit them.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    admit::{check_label, check_privileges},
    commit::Committer,
    confirm::Confirmer,
    keys::ensure_key,
    locate::Locator,
    operation::Operation,
    write::Write,
};
use crate::{
    claims::{
        AccountClaims, AccountKey, AccountSeed, Credentials, Inbox, Member, NewUser, Target, UnixTime, User,
        UserAccess, UserKey, UserSeed,
    },
    clock,
    delivery::Cluster,
    log::{Log, MasterKeyProvider},
    model::{Account, Code, Failure, IssuedUser, LastRestore, Receipt, SizeLimit, State},
    store::Store,
};

/// What else a client puts in its CONNECT line: the signature, its name and its options.
const CONNECT_OVERHEAD: usize = 512;
const PAGE: u32 = 256;

pub struct UserRequest {
    pub name: String,
    pub access: UserAccess,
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
    /// With grants, the client has to use this as its inbox prefix.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub inbox_prefix: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

/// A user with its key, before it is signed.
pub(super) struct Applicant {
    request: UserRequest,
    key: UserKey,
    seed: Option<UserSeed>,
    /// It is ahead of the clock only if a clock is or was wrong.
    earliest_iat: UnixTime,
    /// For a reissue, the user as it was.
    earlier: Option<IssuedUser>,
}

impl Applicant {
    pub fn new(request: UserRequest) -> Result<Self, Failure> {
        check_label("the user's name", &request.name, 0)?;
        request.access.check().and(request.access.check_lasting_name(&request.name))?;
        let (key, seed) = request.public_key.map(|key| (key, None)).unwrap_or_else(|| {
            let seed = UserSeed::generate();
            (seed.public(), Some(seed))
        });
        Ok(Self { request, key, seed, earliest_iat: 0, earlier: None })
    }

    fn again(user: IssuedUser, expires_in: Option<Duration>) -> Result<Self, Failure> {
        let cannot = |cause| Err(Failure::new(Code::CannotReissue, format!("user {} {cause}", user.key)));
        let Some(access) = user.access.clone() else {
            return cannot("was issued by a release that did not keep its permissions; issue it with its public_key");
        };
        if expires_in.is_none() && user.expires_at.is_some_and(|time| time <= clock::now()) {
            return cannot("has expired; name expires_in");
        }
        let request = UserRequest { name: user.name.clone(), access, expires_in, public_key: Some(user.key) };
        Ok(Self { earlier: Some(user), ..Self::new(request)? })
    }

    /// What depends on the servers. The expiry is set by our clock, and enforced by theirs.
    pub fn check(&self, cluster: &Cluster, account: &AccountClaims) -> Result<(), Failure> {
        check_privileges(cluster, account, &self.request.access.privileges)?;
        self.request.expires_in.map_or(Ok(()), |lifetime| cluster.check_clocks(lifetime / 10))
    }

    /// Refuses a user that a server with any of the `held` claims would turn away.
    pub fn sign(
        &self,
        account: &Account,
        signing_key: &AccountSeed,
        held: &[AccountClaims],
        now: UnixTime,
    ) -> Result<(UserAnswer, IssuedUser), Failure> {
        let (UserRequest { name, access, expires_in, .. }, key) = (&self.request, self.key);
        let role = access.role.as_deref().map(|role| account.role(role)).transpose()?;
        let warnings = role.map(|role| access.check_against(role, Member::User(name))).transpose()?.unwrap_or_default();
        let expires_at = expires_in.map(|lifetime| now + lifetime.as_secs_f64().ceil() as UnixTime);
        let expires_at = expires_at.or(self.earlier.as_ref().and_then(|user| user.expires_at));
        let (issued_at, inbox) = (now.max(self.earliest_iat), Inbox::of(key.as_str()));
        let permissions = &access.permissions(&inbox)?;
        let jwt =
            NewUser { key, account: account.key.into(), name, permissions, expires_at }.sign(signing_key, issued_at);
        let user = User::read(&jwt)?;
        if let Some(reason) = held.iter().find_map(|claims| claims.refusal_of(&user, true)) {
            return Err(not_admitted(reason));
        }
        let answer = UserAnswer {
            key,
            creds: self.seed.as_ref().map(|seed| Credentials::file(&jwt, seed).to_string()),
            jwt,
            inbox_prefix: role.unwrap_or(&access.privileges).inbox_prefix(&inbox),
            warnings,
        };
        let record = IssuedUser {
            account: account.key,
            key,
            issuer: signing_key.public(),
            name: name.clone(),
            issued_at,
            expires_at,
            earlier: Vec::new(),
            access: Some(access.clone()),
            key_made_at: self.seed.as_ref().map(|_| now),
            revoked_until: None,
        };
        Ok((answer, record))
    }
}

fn not_admitted(reason: impl std::fmt::Display) -> Failure {
    Failure::new(Code::InvalidClaims, format!("the account would not admit this user: {reason}"))
}

/// A server closes a client whose CONNECT line is too long.
pub(super) fn check_length(cluster: &Cluster, user: &UserAnswer) -> Result<(), Failure> {
    let limit = cluster
        .link
        .read(|link| link.roster.members().filter_map(|member| Some(member.facts.as_ref()?.max_control_line)).min());
    match limit.map(|limit| limit.saturating_sub(CONNECT_OVERHEAD)).filter(|&size_limit| user.jwt.len() > size_limit) {
        None => Ok(()),
        Some(size_limit) => Err(Failure::new(
            Code::TooLarge,
            format!(
                "the user's JWT would have {} bytes, and the servers' max_control_line leaves room for {size_limit}; give it a role, or raise that",
                user.jwt.len()
            ),
        )),
    }
}

pub struct Users {
    pub(super) store: Store,
    pub(super) log: Log,
    pub(super) master_keys: Arc<MasterKeyProvider>,
    pub(super) locator: Arc<Locator>,
    pub(super) committer: Arc<Committer>,
    pub(super) confirmer: Arc<Confirmer>,
}

impl Users {
    pub async fn issue_user(
        &self,
        write: &Write,
        key: AccountKey,
        request: UserRequest,
    ) -> Result<UserAnswer, Failure> {
        let op = self.locator.begin(write, key)?;
        op.refuse_if_protected("no user is issued in it")?;
        self.issue(write, &op, Applicant::new(request)?).await
    }

    /// A JWT for the same key and with the same access, by the present signing key. The earlier ones stay valid.
    pub async fn reissue_user(
        &self,
        write: &Write,
        key: AccountKey,
        user: UserKey,
        expires_in: Option<Duration>,
    ) -> Result<UserAnswer, Failure> {
        let op = self.locator.begin(write, key)?;
        write.describe(user.to_string());
        op.refuse_if_protected("no user is issued in it")?;
        let (account, record) =
            (self.locator.stored(&op.deliverer.cluster.name, key)?, issued_user(&self.store, key, user)?);
        check_open(&account).and(refuse_revoked(&record, &account))?;
        let restored_at = self.store.record::<LastRestore>(&account.cluster)?.map(|restore| restore.value.at);
        if account.may_have_lost_revocation_of(&record, restored_at) {
            let detail = format!(
                "user {user} had stopped working before a restore, so it may have been revoked; if not, issue it with its public_key"
            );
            return Err(Failure::new(Code::CannotReissue, detail));
        }
        self.issue(write, &op, Applicant::again(record, expires_in)?).await
    }

    async fn issue(&self, write: &Write, op: &Operation, mut applicant: Applicant) -> Result<UserAnswer, Failure> {
        write.describe(applicant.key.to_string());
        let (key, cluster, vault) = (op.key, &op.deliverer.cluster, self.master_keys.vault().await?);
        let role = applicant.request.access.role.clone();

        check_open(&self.locator.stored(&cluster.name, key)?)?;
        let (delivered, receipt) = self.with_own_key(write, op, role.as_deref()).await?;
        await_replicas(cluster).await.map_err(nothing_issued)?;

        // A revocation covers its whole second.
        let mut account = self.locator.stored(&cluster.name, key)?;
        if account.served_claims()?.revoked_until(applicant.key) == Some(clock::now()) {
            clock::next_second().await;
            account = self.locator.stored(&cluster.name, key)?;
        }
        check_open(&account)?;
        if account.overlay.dropped.contains_key(&Target::User(applicant.key)) {
            return Err(not_admitted("the account's own claims revoke it"));
        }
        applicant.earlier.iter().try_for_each(|user| refuse_revoked(user, &account))?;
        // `*` lies ahead only after a clock was wrong, and must not revoke the new user. Its `iat` must not go back
        // either, or a revocation up to the recorded `iat` would miss this key's earlier JWTs.
        let after_everyone = account.overlay.revocations.get(&Target::Everyone).map(|time| time.saturating_add(1));
        let earlier = self.store.record::<IssuedUser>(&IssuedUser::id(key, applicant.key))?;
        applicant.earliest_iat = after_everyone.max(earlier.map(|user| user.value.issued_at)).unwrap_or(0);
        // If the key has been rotated meanwhile, the new one may not be delivered yet.
        let has_changed = || Failure::new(Code::Overloaded, "the account's signing key changed meanwhile; try again");
        let sealed =
            account.own_seed(role.as_deref()).filter(|&seed| delivered.own_seed(role.as_deref()) == Some(seed));
        let sealed = sealed.ok_or_else(has_changed)?;
        let signing_key = AccountSeed::read(&vault.open(&account.seal_context(), sealed)?)?;
        let held = [delivered.served_claims()?, account.served_claims()?];
        let (mut answer, record) = applicant.sign(&account, &signing_key, &held, clock::now())?;
        check_length(cluster, &answer).and(applicant.check(cluster, &held[1]))?;
        answer.warnings.extend(receipt.warnings);
        self.record_user(write, record).await.map(|()| answer)
    }

    /// The account as the servers have confirmed it, with a signing key of claimward's.
    pub(super) async fn with_own_key(
        &self,
        write: &Write,
        op: &Operation,
        role: Option<&str>,
    ) -> Result<(Account, Receipt), Failure> {
        let (mut account, vault) =
            (self.locator.stored(&op.deliverer.cluster.name, op.key)?, self.master_keys.vault().await?);
        if account.own_seed(role).is_none() {
            let entry = write.entry().detail("added claimward's signing key");
            let with_key = self.committer.edit(op, Some(entry), SizeLimit::KeepReserve, |account| {
                account.require_not_deleted().and(account.check_validity(clock::now()))?;
                ensure_key(account, role, &vault)
            });
            account = with_key.await?;
        }
        let receipt = self.confirmer.confirm_unchanged(op, &account).await.map_err(nothing_issued)?;
        Ok((account, receipt))
    }

    pub(super) async fn record_user(&self, write: &Write, user: IssuedUser) -> Result<(), Failure> {
        let entry = write.entry().detail(format!("user {}", user.key));
        let merge = |stored: Option<IssuedUser>| match stored {
            Some(stored) if stored.revoked_until >= Some(user.issued_at) => Err(not_admitted("it would be revoked")),
            stored => Ok(user.clone().merged_with(stored)),
        };
        self.log.update(&IssuedUser::id(user.account, user.key), Some(entry), merge).await.map(drop)
    }
}

pub(super) fn issued_user(store: &Store, account: AccountKey, user: UserKey) -> Result<IssuedUser, Failure> {
    let missing =
        || Failure::new(Code::NotFound, format!("claimward has no record of user {user} in account {account}"));
    Ok(store.record::<IssuedUser>(&IssuedUser::id(account, user))?.ok_or_else(missing)?.value)
}

/// Shows each of the users that were issued in an account, but for damaged ones.
pub(super) async fn each_user(
    store: &Store,
    account: AccountKey,
    mut see: impl FnMut(&IssuedUser),
) -> Result<(), Failure> {
    let mut after = String::new();
    while let page @ [.., (last, _)] = &store.owned_by::<IssuedUser>(account, &after, PAGE)?[..] {
        page.iter().for_each(|(_, user)| see(&user.value));
        after.clone_from(last);
        tokio::task::yield_now().await;
    }
    Ok(())
}

fn refuse_revoked(user: &IssuedUser, account: &Account) -> Result<(), Failure> {
    if user.revoked_in(&account.served_claims()?) < Some(user.issued_at) {
        return Ok(());
    }
    Err(Failure::new(Code::Revoked, format!("user {} is revoked; issue a new user, or lift the revocation", user.key)))
}

/// Waits until the other replicas have applied the account. Call it before the commit that makes credentials valid: a
/// failure after that would leave valid credentials that nobody has received.
pub(super) async fn await_replicas(cluster: &Cluster) -> Result<(), Failure> {
    crate::delivery::Replicas::of(cluster).await_applied(cluster.deadline()).await.map(drop)
}

/// Rewords the failure of a delivery that had to precede the request's own write, which is therefore not stored.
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
