//! Taking access away, and giving it back. None of it waits for the servers before it is stored.

use super::{Accounts, Aim, Write};
use crate::{
    claims::{AccountKey, FOREVER, Target, UnixTime, User},
    clock,
    model::{
        Account, Action, AuditEntry, Code, Failure, Idempotency, IssuedUser, Purge, Receipt, Room, State, Versioned,
        rfc3339,
    },
};

const PAGE: u32 = 256;

impl Accounts {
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
        let aim = self.aim(write, key)?;
        let (until, room) = match (target, before) {
            (Target::User(_), _) => (before.unwrap_or(FOREVER), Room::Ordinary),
            (Target::Everyone, Some(time)) if time > clock::now() => {
                let detail = "\"*\" with a future time would also revoke users that are yet to be issued; suspend the account instead";
                return Err(Failure::new(Code::Malformed, detail));
            }
            (Target::Everyone, Some(time)) => (time, Room::All),
            (Target::Everyone, None) => (self.latest_issue(&aim).await?, Room::All),
        };
        let mut is_new = false;
        let account = self.edit(&aim, Some(write.entry()), room, |account| {
            is_new = account.overlay.revocations.get(&target) < Some(&until);
            account.revoke(target, until)
        });
        let account = account.await?;
        if is_new {
            aim.courier.cluster.metrics.revocations.inc();
        }
        let end_login = async {
            match target {
                Target::User(user) => self.logins.end_nkey(key, user).await,
                Target::Everyone => Ok(()),
            }
        };
        let (delivered, ended) = tokio::join!(aim.deliver(&account), end_login);
        let mut receipt = also(delivered?, ended)?;
        if let Some(time) = rfc3339(until).filter(|_| target == Target::Everyone && until > clock::now() + 2) {
            receipt.warnings.push(format!(
                "a clock is or was wrong, so \"*\" has to reach until {time}; users issued elsewhere before then are revoked too"
            ));
        }
        Ok(receipt)
    }

    /// The latest `iat` that a user may have by now. After a step back of the clock, that lies ahead.
    async fn latest_issue(&self, aim: &Aim) -> Result<UnixTime, Failure> {
        // The slowest, so that one server with a wrong clock cannot revoke the users of the year to come.
        let by_servers = aim.courier.cluster.server_clocks().into_iter().map(|(_, time)| time).min();
        let (mut latest, mut after) = (by_servers.unwrap_or(0), String::new());
        loop {
            let page = self.store.owned_by::<IssuedUser>(aim.key, &after, PAGE)?;
            let Some((last, _)) = page.last() else { return Ok(latest.max(clock::now())) };
            after.clone_from(last);
            latest = page.iter().map(|(_, user)| user.value.issued_at).fold(latest, UnixTime::max);
            tokio::task::yield_now().await;
        }
    }

    pub async fn revoke_jwt(&self, write: &Write, text: &str) -> Result<Receipt, Failure> {
        let user = User::read(text)?;
        self.revoke(write, user.account, Target::User(user.key), None).await
    }

    pub async fn lift(&self, write: &Write, key: AccountKey, target: Target) -> Result<Receipt, Failure> {
        write.describe(target.to_string());
        let aim = self.aim(write, key)?;
        let mut lifted = false;
        let account = self
            .edit(&aim, Some(write.entry()), Room::All, |account| account.lift(target).map(|found| lifted = found))
            .await?;
        let mut receipt = aim.deliver(&account).await?;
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

    pub async fn suspend(&self, write: &Write, key: AccountKey) -> Result<Receipt, Failure> {
        let aim = self.aim(write, key)?;
        aim.refuse_if_protected("it cannot be suspended")?;
        let _finishing = self.finishing.mark(key);
        let account = self.edit(&aim, Some(write.entry()), Room::All, |account| account.suspend()).await?;
        self.finish_lock_out(&aim, &account).await
    }

    pub async fn resume(&self, write: &Write, key: AccountKey) -> Result<Receipt, Failure> {
        let aim = self.aim(write, key)?;
        aim.deliver(&self.edit(&aim, Some(write.entry()), Room::All, |account| account.resume(clock::now())).await?)
            .await
    }

    pub async fn delete(&self, write: &Write, key: AccountKey, purge: bool) -> Result<Receipt, Failure> {
        let aim = self.aim(write, key)?;
        aim.refuse_if_protected("it cannot be deleted")?;
        let _finishing = self.finishing.mark(key);
        let step = if purge { Purge::Asked } else { Purge::NotAsked };
        let account = self.edit(&aim, Some(write.entry()), Room::All, |account| {
            account.delete(step);
            Ok(())
        });
        let account = account.await?;
        let receipt = self.finish_lock_out(&aim, &account).await?;
        if purge { self.purge(aim, receipt).await } else { Ok(receipt) }
    }

    /// Delivers a lock-out, and closes the connections that it misses: a server does not check a login that the
    /// callout has already approved. A deleted account's logins and kept answers go too.
    pub(super) async fn finish_lock_out(&self, aim: &Aim, account: &Account) -> Result<Receipt, Failure> {
        if !account.overlay.ending {
            return aim.deliver(account).await;
        }
        let cluster = &aim.courier.cluster;
        let end_callout_connections = async {
            let has_callout = cluster.settings().config.callout.is_some();
            if has_callout { self.logins.end_account(cluster, aim.key).await } else { Ok(()) }
        };
        let erase = async {
            if account.state() == State::Deleted {
                let entry = AuditEntry::own(clock::now(), Action::Delete).on(&cluster.name, Some(aim.key));
                self.erase_answers(aim.key).await.and(self.logins.erase_account(aim.key, &entry).await)?;
            }
            Ok(())
        };
        let (delivered, ended, erased) = tokio::join!(aim.deliver(account), end_callout_connections, erase);
        // Without a callout nothing of this waits for the servers, and the retries see to the delivery.
        let mut finished = ended.and(erased);
        if finished.is_ok() {
            let done = self.edit(aim, None, Room::All, |current| {
                // Otherwise it may have been resumed and locked again, which needs a sweep of its own.
                current.overlay.ending &=
                    (current.generation, current.state()) != (account.generation, account.state());
                Ok(())
            });
            finished = done.await.map(drop);
        }
        also(delivered?, finished)
    }

    /// An answer that is kept for a replay holds a user's seed.
    pub(super) async fn erase_answers(&self, key: AccountKey) -> Result<(), Failure> {
        for (id, Versioned { version, value }) in self.store.owned_by::<Idempotency>(key, "", 1)? {
            if value.answer.is_some() {
                // A conflict means that the key was taken over, which replaced the answer.
                self.log.compare_and_set(&id, Some(version), Idempotency { answer: None, ..value }, None).await?;
            }
        }
        Ok(())
    }
}

/// A delivery counts only together with the step that goes with it.
fn also(receipt: Receipt, step: Result<(), Failure>) -> Result<Receipt, Failure> {
    match step {
        Ok(()) => Ok(receipt),
        Err(failure) => Err(failure.with_receipt(Receipt { delivered: false, ..receipt })),
    }
}
