//! Making and withdrawing shares: first the share's record, then a half in each account.
//!
//! Only the request that made a share adds its halves. Everything else only removes, so neither a crash nor a restore
//! brings a share back.

use std::sync::Arc;

use serde::Serialize;
use tokio::{sync::Mutex, time::timeout_at};
use tracing::warn;
use utoipa::ToSchema;

use super::{
    admit::check_against_versions,
    commit::Committer,
    locate::Locator,
    managed::Managed,
    operation::Operation,
    share_settling::{CANNOT_REPORT, ShareSettler},
    users::check_open,
    write::Write,
};
use crate::{
    claims::{AccountKey, ShareHalf, ShareTerms},
    clock,
    log::Log,
    logins::Records,
    model::{AuthPolicy, AuthRecord, Caller, Code, Failure, Receipt, Share, SizeLimit, check_auth_name},
    store::Store,
};

#[derive(Serialize, ToSchema)]
#[schema(as = Share)]
pub struct ShareView {
    pub name: String,
    /// `active`; `pending` until every server has it; `broken` if claims that were pushed past claimward clash with it;
    /// or `deleting`, with no other fields.
    pub state: &'static str,
    #[serde(flatten)]
    pub terms: Option<ShareTerms>,
    pub cluster: Option<String>,
    /// Why it is broken.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
    #[serde(flatten)]
    pub managed: Managed,
}

pub struct Shares {
    pub(super) store: Store,
    pub(super) log: Log,
    pub(super) records: Arc<Records>,
    pub(super) locator: Arc<Locator>,
    pub(super) committer: Arc<Committer>,
    pub(super) settler: Arc<ShareSettler>,
    /// Held from checking a share until its halves are stored, as a cycle may run through any accounts.
    pub(super) adding: Mutex<()>,
}

impl Shares {
    pub fn get(&self, caller: &Caller, name: &str) -> Result<ShareView, Failure> {
        self.view((name.to_owned(), self.records.get(caller, name)?))
    }

    /// A page in order of name, and the name to go on after.
    pub fn list(
        &self,
        caller: &Caller,
        account: Option<AccountKey>,
        after: &str,
        limit: u32,
    ) -> Result<(Vec<ShareView>, Option<String>), Failure> {
        let (mut page, next) = self.records.list::<Share>(caller, None, after, limit)?;
        let is_in = |share: &Share| account.is_none_or(|key| [share.terms.from, share.terms.to].contains(&key));
        page.retain(|(_, record)| record.policy.as_ref().map_or(account.is_none(), is_in));
        Ok((page.into_iter().map(|share| self.view(share)).collect::<Result<_, _>>()?, next))
    }

    pub async fn put(&self, write: &Write, name: &str, terms: ShareTerms) -> Result<Receipt, Failure> {
        check_auth_name(name)?;
        write.describe(format!("share {name} with {}", terms.to));
        terms.check()?;
        let (importer, exporter) = (self.locator.begin(write, terms.to)?, self.locator.begin(write, terms.from)?);
        if importer.deliverer.cluster.name != exporter.deliverer.cluster.name {
            return Err(Failure::new(Code::BoundElsewhere, "the two accounts are in different clusters"));
        }
        let ops = [exporter, importer];
        for op in &ops {
            op.refuse_if_protected("it takes no part in a share")?;
            check_open(&self.locator.stored(&op.deliverer.cluster.name, op.key)?)?;
        }
        let share = self.store_share(write, name, &terms, &ops).await?;
        let receipt = self.settler.settle(name).await?;
        match self.records.policy::<Share>(&write.caller, name)? == Some(share) {
            true => Ok(receipt),
            false => Err(overtaken()),
        }
    }

    pub async fn delete(&self, write: &Write, name: &str) -> Result<Receipt, Failure> {
        check_auth_name(name)?;
        write.describe(format!("share {name}"));
        let mut entry = write.entry();
        if let Some(Share { cluster, terms, .. }) = self.records.policy(&write.caller, name)? {
            write.concerns(terms.from);
            entry = entry.on(&cluster, Some(terms.from.into()));
        }
        self.log.update(name, Some(entry), |stored| write.author().change::<Share>(name, stored, |_| Ok(None))).await?;
        self.settler.settle(name).await
    }

    /// `ops` are the exporter's and the importer's.
    async fn store_share(
        &self,
        write: &Write,
        name: &str,
        terms: &ShareTerms,
        ops: &[Operation; 2],
    ) -> Result<Share, Failure> {
        let cluster = &ops[0].deliverer.cluster;
        self.log.require_current_format().await?;
        ops[0].await_servers().await;
        for op in ops {
            Box::pin(op.deliverer.adopt_before_changing(op.key)).await?;
        }
        let _turn = timeout_at(ops[0].deadline, self.adding.lock()).await;
        let _turn = _turn.map_err(|_| Failure::new(Code::Overloaded, "too many shares are being made; try again"))?;
        let mark = |stored, share: &Share| {
            let mut record = write.author().change(name, stored, |_| Ok(Some(share.clone())))?;
            record.ending.extend(share.accounts());
            Ok(record)
        };
        if let Some(share) = self.records.policy::<Share>(&write.caller, name)?.filter(|share| share.terms == *terms)
            && self.settler.is_whole(name, &share)? == Some(true)
        {
            for op in ops {
                self.locator.stored(&cluster.name, op.key)?.refuse_broken_shares(|other| other == name)?;
            }
            // It may get an owner.
            let keep =
                |present: Option<&Share>| present.filter(|it| **it == share).cloned().map(Some).ok_or_else(overtaken);
            self.log.update(name, Some(write.entry()), |stored| write.author().change(name, stored, keep)).await?;
            return Ok(share);
        }
        let halves = terms.sign(clock::now());
        let share = Share::of(&cluster.name, &halves[0]);
        self.try_out(name, ops, &halves)?;

        self.log.update(name, Some(write.entry()), |stored| mark(stored, &share)).await?;
        for (op, half) in ops.iter().zip(&halves) {
            let added = self.committer.edit(op, None, SizeLimit::KeepReserve, |account| {
                if self.records.policy::<Share>(&write.caller, name)?.as_ref() != Some(&share) {
                    return Err(overtaken());
                }
                check_open(account).and_then(|()| account.add_share(name, half))
            });
            if let Err(failure) = added.await {
                if let Err(error) = self.settler.withdraw_unless_whole(name).await {
                    warn!(share = name, %error, "half of a share is left; will try again");
                }
                return Err(Failure { detail: format!("the share was not made, as {failure}"), ..failure });
            }
        }
        Ok(share)
    }

    /// Refuses a share that either account or the servers would not take, before anything is stored.
    fn try_out(&self, name: &str, ops: &[Operation; 2], halves: &[ShareHalf; 2]) -> Result<(), Failure> {
        let cluster = &ops[0].deliverer.cluster;
        for (op, half) in ops.iter().zip(halves) {
            let mut account = self.locator.stored(&cluster.name, op.key)?;
            account.add_share(name, half)?;
            let claims = cluster.render(account, SizeLimit::KeepReserve)?.served_claims()?;
            if op.key == half.terms.to && claims.revokes_beyond_the_calendar() {
                return Err(Failure::new(Code::ShareConflict, CANNOT_REPORT));
            }
            check_against_versions(cluster, &claims)?;
        }
        let claims_of = |key| {
            let Some(mut account) = self.store.account(&cluster.name, key)?.map(|found| found.value) else {
                return Ok::<_, Failure>(None);
            };
            account.overlay.shares.halves.remove(name);
            Ok(Some(account.unlocked_claims(account.source_claims()?)))
        };
        if halves[0].terms.forms_cycle(claims_of)? {
            let detail = "this subject would lead back to the account that imports it; give it another with \"as\"";
            return Err(Failure::new(Code::ShareConflict, detail));
        }
        Ok(())
    }

    fn view(&self, (name, record): (String, AuthRecord<Share>)) -> Result<ShareView, Failure> {
        let managed = Managed::of(&record);
        let Some(share) = record.policy else {
            return Ok(ShareView { name, state: "deleting", terms: None, cluster: None, problem: None, managed });
        };
        let mut problem = None;
        for key in [share.terms.from, share.terms.to] {
            let account = self.store.account(&share.cluster, key)?;
            let refusal = account.and_then(|it| it.value.refuse_broken_shares(|other| other == name).err());
            problem = problem.or(refusal.map(|failure| failure.detail));
        }
        let state = match (&problem, record.ending.is_empty()) {
            (Some(_), _) => "broken",
            (None, true) => "active",
            (None, false) => "pending",
        };
        Ok(ShareView { name, state, terms: Some(share.terms), cluster: Some(share.cluster), problem, managed })
    }
}

fn overtaken() -> Failure {
    Failure::new(Code::Stale, "the share or one of its accounts was changed meanwhile; try again")
}
