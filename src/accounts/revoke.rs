//! Revoking users, and lifting that. A revocation is stored also while no server can be reached.

use std::sync::Arc;

use futures_util::future::try_join_all;
use tokio::time::timeout_at;

use super::{
    commit::Committer,
    compaction::Compactor,
    confirm::{Confirmer, also},
    locate::Locator,
    operation::Operation,
    revocation_batches::{RevocationBatches, Stored},
    users::each_user,
    write::Write,
};
use crate::{
    claims::{AccountKey, FAR_FUTURE, FOREVER, Target, UnixTime, User, UserKey},
    clock,
    logins::Logins,
    model::{Account, Code, Failure, IssuedUser, Outcome, Receipt, SizeLimit, rfc3339},
    nats::NatsError,
    store::Store,
};

pub struct Revoker {
    pub(super) store: Store,
    pub(super) logins: Arc<Logins>,
    pub(super) locator: Arc<Locator>,
    pub(super) committer: Arc<Committer>,
    pub(super) confirmer: Arc<Confirmer>,
    pub(super) compactor: Arc<Compactor>,
    pub(super) batches: RevocationBatches,
}

impl Revoker {
    /// Without `before`, a user is revoked for all time, and `*` until now.
    pub async fn revoke(
        &self,
        write: &Write,
        key: AccountKey,
        target: Target,
        before: Option<UnixTime>,
    ) -> Result<Receipt, Failure> {
        write.describe(
            before.and_then(rfc3339).map_or_else(|| target.to_string(), |time| format!("{target} before {time}")),
        );
        let op = self.locator.begin(write, key)?;
        let until = match (target, before) {
            (Target::Everyone, Some(time)) if time > clock::now() => {
                let detail = "\"*\" with a future time would also revoke users that are yet to be issued; suspend the account instead";
                return Err(Failure::new(Code::Malformed, detail));
            }
            (_, Some(time)) => time,
            (Target::User(_), None) => FAR_FUTURE,
            (Target::Everyone, None) => self.latest_issue(&op).await?,
        };
        let Stored { account, delivery } = Box::pin(self.batches.store(write, &op, target, until)).await?;
        let end_login = async {
            match target {
                Target::User(user) => self.logins.finisher.end_nkey(key, user).await,
                Target::Everyone => Ok(()),
            }
        };
        let (delivered, ended) = tokio::join!(delivery, end_login);
        let mut receipt = also(delivered?, ended)?;
        if let (Target::User(user), None) = (target, before) {
            match is_far_dated(&op, &account, user).await {
                Ok(true) => return Box::pin(self.revoke(write, key, target, Some(FOREVER))).await,
                looked => receipt = also(receipt, looked.map(drop))?,
            }
        }
        if (target, before) == (Target::Everyone, None) {
            match Box::pin(self.revoke_postdated(write, &op, &account, until, &receipt)).await {
                Ok(Some(later)) => receipt = later,
                outcome => receipt = also(receipt, outcome.map(drop))?,
            }
            // What could be read is revoked by now. The user of a damaged record may be dated later.
            let checked = self.store.check_owned_by::<IssuedUser>(key).await.map_err(|error| {
                let detail =
                    format!("a user may be dated later than the revocation, as {error}; or name a time in `before`");
                Failure { detail, ..error.into() }
            });
            receipt = also(receipt, checked)?;
        }
        if let Some(time) = rfc3339(until).filter(|_| target == Target::Everyone && until > clock::now() + 2) {
            receipt.warnings.push(format!(
                "a clock is or was wrong, so \"*\" has to reach until {time}; users issued elsewhere before then are revoked too"
            ));
        }
        Ok(receipt)
    }

    /// A server compares only `iat` with a revocation of `*`, so it keeps a connected user whose JWT is dated ahead.
    /// Revokes the key of each, and returns the receipt of that if there were any.
    async fn revoke_postdated(
        &self,
        write: &Write,
        op: &Operation,
        account: &Account,
        until: UnixTime,
        receipt: &Receipt,
    ) -> Result<Option<Receipt>, Failure> {
        let cluster = &op.deliverer.cluster;
        if account.only_claimward_signs(&account.source_claims()?, cluster.settings().config.operator()?) {
            return Ok(None);
        }
        let postdated = async || {
            let session = cluster.session(op.deadline).await?;
            let confirmed = receipt.servers.iter().filter(|server| server.outcome == Outcome::Confirmed);
            let lists = try_join_all(confirmed.map(|server| session.connections(&server.id, op.key)));
            let open = timeout_at(op.deadline, lists).await.unwrap_or(Err(NatsError::Timeout))?;
            Ok::<_, Failure>(account.users_missed_by(until, open.iter().flatten()))
        };
        let missed = postdated().await?;
        if missed.is_empty() {
            return Ok(None);
        }
        let entry = write.entry().detail(format!("{} connected users whose JWTs are dated ahead", missed.len()));
        let revoked = self.committer.edit(op, Some(entry), SizeLimit::Full, |account| {
            missed.iter().try_for_each(|(&user, &time)| account.revoke(Target::User(user), time))
        });
        let receipt = self.confirmer.deliver(op, &revoked.await?).await?;
        // Where a server hides a bearer's JWT, the key that it shows is whatever name the client has sent.
        match postdated().await?.keys().find(|user| missed.contains_key(user)) {
            None => Ok(Some(receipt)),
            Some(user) => Err(Failure::new(
                Code::Undelivered,
                format!("a client that shows as {user} is still connected; remove its signing key from the account"),
            )),
        }
    }

    /// The latest `iat` that a user may have by now. After a step back of the clock, that lies ahead.
    async fn latest_issue(&self, op: &Operation) -> Result<UnixTime, Failure> {
        // The slowest, so that one server with a wrong clock cannot revoke the users of the year to come.
        let by_servers = op.deliverer.cluster.server_clocks().into_iter().map(|(_, time)| time).min();
        let mut latest = by_servers.unwrap_or(0);
        each_user(&self.store, op.key, |user| latest = latest.max(user.issued_at)).await?;
        Ok(latest.max(clock::now()))
    }

    pub async fn revoke_jwt(&self, write: &Write, text: &str) -> Result<Receipt, Failure> {
        let user = User::read(text)?;
        self.revoke(write, user.account, Target::User(user.key), (user.jwt.issued_at() > FAR_FUTURE).then_some(FOREVER))
            .await
    }

    pub async fn lift(&self, write: &Write, key: AccountKey, target: Target) -> Result<Receipt, Failure> {
        write.describe(target.to_string());
        let op = self.locator.begin(write, key)?;
        let mut lifted = false;
        let account = self
            .committer
            .edit(&op, Some(write.entry()), SizeLimit::Full, |account| account.lift(target).map(|found| lifted = found))
            .await?;
        if let Target::User(user) = target {
            lifted |= self.compactor.unmark(&op, user).await?;
        }
        let mut receipt = self.confirmer.deliver(&op, &account).await?;
        if !lifted {
            receipt.warnings.push(format!("{target} had no revocation to lift"));
        }
        if let Target::User(user) = target
            && account.unlocked_claims(account.source_claims()?).revoked_until(user).is_some()
        {
            receipt.warnings.push("\"*\" or the account's own claims still revoke this user's earlier JWTs".into());
        }
        Ok(receipt)
    }
}

/// A revocation ends with the year 9999, so that servers can show the account. That misses a JWT with a later date.
async fn is_far_dated(op: &Operation, account: &Account, user: UserKey) -> Result<bool, Failure> {
    let cluster = &op.deliverer.cluster;
    let only_we_sign = account.only_claimward_signs(&account.source_claims()?, cluster.settings().config.operator()?);
    if only_we_sign || account.served_claims()?.revoked_until(user) > Some(FAR_FUTURE) {
        return Ok(false);
    }
    let (session, servers) = (cluster.session(op.deadline).await?, cluster.link.read(|link| link.reachable()));
    let seen = try_join_all(servers.iter().map(|server| session.has_far_dated(&server.id, op.key, user)));
    Ok(timeout_at(op.deadline, seen).await.unwrap_or(Err(NatsError::Timeout))?.contains(&true))
}
