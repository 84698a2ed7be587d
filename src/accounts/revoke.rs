//! Taking access away, and giving it back. None of it waits for the servers before it is stored.

use super::{Accounts, Write};
use crate::{
    claims::{AccountKey, FOREVER, Target, UnixTime, User},
    clock,
    model::{Code, Failure, Idempotency, Purge, Receipt, Room, Standing, Versioned, rfc3339},
};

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
            (Target::Everyone, _) => (before.unwrap_or_else(clock::now), Room::All),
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
        aim.deliver(&account).await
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
        aim.deliver(&self.edit(&aim, Some(write.entry()), Room::All, |account| account.suspend()).await?).await
    }

    pub async fn resume(&self, write: &Write, key: AccountKey) -> Result<Receipt, Failure> {
        let aim = self.aim(write, key)?;
        aim.deliver(&self.edit(&aim, Some(write.entry()), Room::All, |account| account.resume(clock::now())).await?)
            .await
    }

    pub async fn delete(&self, write: &Write, key: AccountKey, purge: bool) -> Result<Receipt, Failure> {
        let aim = self.aim(write, key)?;
        aim.refuse_if_protected("it cannot be deleted")?;
        let _purging = self.purging.mark(key);
        let step = if purge { Purge::Asked } else { Purge::NotAsked };
        let account = self.edit(&aim, Some(write.entry()), Room::All, |account| {
            account.delete(step);
            Ok(())
        });
        let account = account.await?;
        self.erase_answers(key).await.map_err(|failure| failure.with_receipt(Receipt::stored(&account)))?;
        match account.overlay.standing {
            Standing::Deleted { purge: Purge::Asked, .. } if purge => self.purge(aim, &account).await,
            _ => aim.deliver(&account).await,
        }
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
