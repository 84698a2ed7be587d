//! Keeps accounts' names safe for nsc, and unique beside a `full` resolver.

use std::pin::Pin;

use tokio::time::timeout;
use tracing::warn;

use super::{
    claiming::{GRACE, end_claim, keep_claiming},
    operation::Operation,
    write::Write,
};
use crate::{
    log::Log,
    model::{Account, Code, Failure, NameClaim, check_account_name},
    nsc,
    store::Store,
};

pub(super) struct AccountNames {
    pub store: Store,
    pub log: Log,
}

impl AccountNames {
    /// Checks a name that a request gives an account, and returns it if it is new. An account may keep the name that it
    /// has, whatever that is.
    pub fn new_name<'a>(&self, op: &Operation, name: &'a str) -> Result<Option<&'a str>, Failure> {
        let stored = self.store.account(&op.deliverer.cluster.name, op.key)?;
        if stored.is_some_and(|stored| stored.value.served.name == name) {
            return Ok(None);
        }
        self.check_name(op, name).map(|()| Some(name))
    }

    /// nsc must not take the name for a path, or for a protected account's.
    pub fn check_name(&self, op: &Operation, name: &str) -> Result<(), Failure> {
        let cluster = &op.deliverer.cluster;
        if cluster.is_protected(op.key) {
            return Ok(());
        }
        check_account_name(name)?;
        for key in cluster.settings().protected() {
            self.store.account(&cluster.name, key)?.map(|other| nsc::check_apart(name, &other.value)).transpose()?;
        }
        Ok(())
    }

    /// Runs the commit that gives the account a name. A `full` resolver gives nsc every account, and nsc stores them by
    /// name, so there the name is claimed first. The commit is boxed, as its copies here would not fit on a thread's
    /// stack.
    pub async fn commit_as(
        &self,
        write: &Write,
        op: &Operation,
        name: Option<&str>,
        commit: Pin<Box<impl Future<Output = Result<Account, Failure>>>>,
    ) -> Result<Account, Failure> {
        let cluster = &op.deliverer.cluster;
        let servers_answer_pulls =
            cluster.link.read(|link| link.has_directories() && link.roster.has_full_resolver != Some(false));
        let index = write.names.as_ref().filter(|_| servers_answer_pulls && !cluster.is_protected(op.key));
        let id = name.and_then(|name| nsc::claim_id(&cluster.name, name));
        let (Some(index), Some(name), Some(id)) = (index, name, &id) else { return commit.await };

        // The first check may have to build the index, which should not use up the claim's time.
        index.check_free(cluster, op.key, name).await?;
        let time_limit = cluster.settings().config.deadline;
        let try_claim = |creation, now| async move {
            let (version, earlier) = self.store.record::<NameClaim>(id)?.map(|it| (it.version, it.value)).unzip();
            let is_free = earlier.is_none_or(|earlier| earlier.creation.until <= now);
            Ok((is_free && self.log.compare_and_set(id, version, NameClaim { creation }, None).await?).then_some(()))
        };
        keep_claiming(&self.log, "this name", (op.key, &cluster.name), time_limit + GRACE, op.deadline, try_claim)
            .await?;
        let checked = async {
            index.check_free(cluster, op.key, name).await?;
            commit.await
        };
        let late = || Failure::new(Code::Overloaded, "the account was not stored in time; try again");
        let outcome = timeout(time_limit, checked).await.map_err(|_| late())?;
        // A commit that is in doubt may yet be made, so its claim has to run out.
        if !outcome.as_ref().is_err_and(|failure| failure.code == Code::NoQuorum)
            && let Err(error) = end_claim::<NameClaim>(&self.store, &self.log, id, op.key).await
        {
            warn!(account = %op.key, %error, "a failed write keeps an account name reserved until its deadline");
        }
        outcome
    }
}
