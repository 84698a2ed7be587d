//! Reads logins, issuers, bans, shares, and the roles of config mode.

use crate::{
    claims::{AccountRef, Privileges},
    log::Log,
    model::{AuthPolicy, AuthRecord, Caller, Code, Failure, NamedRole, Versioned, check_auth_name},
    store::{Store, StoreError},
};

/// Records with their names, and the name to go on after.
type Page<T> = (Vec<(String, AuthRecord<T>)>, Option<String>);

pub struct Records {
    pub(super) store: Store,
    pub(super) log: Log,
}

impl Records {
    pub(super) fn record<T: AuthPolicy>(&self, name: &str) -> Result<Option<Versioned<AuthRecord<T>>>, Failure> {
        Ok(self.store.record(name)?)
    }

    /// Includes one that is deleted and still has connections.
    pub fn get<T: AuthPolicy>(&self, caller: &Caller, name: &str) -> Result<AuthRecord<T>, Failure> {
        check_auth_name(name)?;
        let record = self
            .record::<T>(name)?
            .map(|record| record.value)
            .filter(|record| !record.is_gone())
            .ok_or_else(|| not_found::<T>(name))?;
        require_clusters(caller, &record).map(|()| record)
    }

    /// `None` if there is none, or it is deleted.
    pub fn policy<T: AuthPolicy>(&self, caller: &Caller, name: &str) -> Result<Option<T>, Failure> {
        let Some(record) = self.record::<T>(name)? else { return Ok(None) };
        require_clusters(caller, &record.value).map(|()| record.value.policy)
    }

    pub fn named_role(&self, cluster: &str, account: AccountRef, name: &str) -> Result<Option<Privileges>, Failure> {
        let record = self.record::<NamedRole>(&NamedRole::id(cluster, account, name))?;
        Ok(record.and_then(|record| record.value.policy).map(|role| role.privileges))
    }

    /// Whether the record is damaged, and only a write can mend it. A replica repairs it from the log.
    pub fn is_lost<T: AuthPolicy>(&self, name: &str) -> bool {
        !self.log.repairs_damage() && matches!(self.store.record::<AuthRecord<T>>(name), Err(StoreError::Damaged(_)))
    }

    /// Those among the next `limit` that the caller may see.
    pub fn list<T: AuthPolicy>(
        &self,
        caller: &Caller,
        account: Option<AccountRef>,
        after: &str,
        limit: u32,
    ) -> Result<Page<T>, Failure> {
        let mut page = match account {
            Some(account) => self.store.owned_by::<AuthRecord<T>>(account, after, limit + 1)?,
            None => self.store.page::<AuthRecord<T>>(after, limit + 1)?,
        };
        let more = page.len() > limit as usize;
        page.truncate(limit as usize);
        let next = page.last().filter(|_| more).map(|(name, _)| name.clone());
        let visible = page
            .into_iter()
            .map(|(name, record)| (name, record.value))
            .filter(|(_, record)| !record.is_gone() && require_clusters(caller, record).is_ok());
        Ok((visible.collect(), next))
    }
}

pub(super) fn require_clusters<T: AuthPolicy>(caller: &Caller, record: &AuthRecord<T>) -> Result<(), Failure> {
    record.clusters().iter().try_for_each(|cluster| caller.require_cluster(cluster))
}

pub(super) fn not_found<T: AuthPolicy>(name: &str) -> Failure {
    Failure::new(Code::NotFound, format!("there is no {} {name}", T::KIND))
}
