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
        require_reach(caller, name, &record).map(|()| record)
    }

    /// `None` if there is none, or it is deleted.
    pub fn policy<T: AuthPolicy>(&self, caller: &Caller, name: &str) -> Result<Option<T>, Failure> {
        let Some(record) = self.record::<T>(name)? else { return Ok(None) };
        require_reach(caller, name, &record.value).map(|()| record.value.policy)
    }

    /// Whether a tenant cannot have the name, as it is another's or was until lately.
    pub fn is_taken<T: AuthPolicy>(&self, caller: &Caller, name: &str) -> Result<bool, Failure> {
        Ok(self.record::<T>(name)?.is_some_and(|record| !record.value.is_within(caller)))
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
        // A tenant's pages are made of its own, or `next` would show another's name.
        let mut page = Vec::new();
        match account.map(|account| [account].into()).or_else(|| caller.accounts.clone()) {
            None => page = self.store.page::<AuthRecord<T>>(after, limit + 1)?,
            Some(accounts) => {
                for account in accounts {
                    page.extend(self.store.owned_by::<AuthRecord<T>>(account, after, limit + 1)?);
                    page.sort_by(|one, other| one.0.cmp(&other.0));
                    page.truncate(limit as usize + 1);
                }
            }
        }
        let more = page.len() > limit as usize;
        page.truncate(limit as usize);
        let next = page.last().filter(|_| more).map(|(name, _)| name.clone());
        let visible = page
            .into_iter()
            .map(|(name, record)| (name, record.value))
            .filter(|(name, record)| !record.is_gone() && require_reach(caller, name, record).is_ok());
        Ok((visible.collect(), next))
    }
}

/// To a tenant, another's record does not exist.
pub(super) fn require_reach<T: AuthPolicy>(caller: &Caller, name: &str, record: &AuthRecord<T>) -> Result<(), Failure> {
    if !record.is_within(caller) {
        return Err(not_found::<T>(name));
    }
    record.clusters().iter().try_for_each(|cluster| caller.require_cluster(cluster))
}

pub(super) fn not_found<T: AuthPolicy>(name: &str) -> Failure {
    Failure::new(Code::NotFound, format!("there is no {} {name}", T::KIND))
}
