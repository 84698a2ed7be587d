//! The use cases on accounts: push, create, edit, issue, revoke, and read.

mod capacity;
mod claims;
mod create;
mod gates;
mod import;
mod purge;
mod push;
mod read;
mod revoke;
mod unique;
mod upkeep;
mod users;
mod write;

use std::sync::Arc;

use tokio::time::Instant;

pub use claims::ClaimsEdit;
pub use create::{Created, NewTenant};
pub use gates::{LoginRequest, RuleRequest};
pub use read::{AccountView, RevocationView, UserView};
pub use users::{UserAnswer, UserRequest};
pub use write::Write;

use crate::{
    claims::AccountKey,
    delivery::{Clusters, Courier, Need},
    log::{Keeper, Log, Turns},
    logins::Logins,
    model::{Account, AuditEntry, Caller, Code, Failure, Receipt, Room, Scope},
    store::Store,
};

pub struct Accounts {
    store: Store,
    log: Log,
    clusters: Arc<Clusters>,
    keeper: Arc<Keeper>,
    logins: Arc<Logins>,
    /// Held from checking a single server's free storage until the reservation is committed.
    reserving: tokio::sync::Mutex<()>,
    /// Marks the accounts whose lock-out or purge somebody is finishing.
    finishing: Turns,
}

/// One account that a write is aimed at, and by when the write has to be answered.
struct Aim {
    courier: Arc<Courier>,
    key: AccountKey,
    deadline: Instant,
}

impl Aim {
    fn new(courier: Arc<Courier>, key: AccountKey) -> Self {
        Self { deadline: courier.cluster.deadline(), courier, key }
    }

    /// Gives a connection that is just being made half the time, so that checks can go by the running servers.
    /// Without one they go by the servers last seen, and the delivery reports why there is none.
    async fn await_servers(&self) {
        let half = self.deadline - self.deadline.saturating_duration_since(Instant::now()) / 2;
        if self.courier.cluster.session(half).await.is_ok() {
            let all_known = |link: &crate::nats::LinkState| {
                link.roster.present(Instant::now()).all(|member| member.facts.is_some()).then_some(())
            };
            self.courier
                .cluster
                .link
                .wait(half.min(Instant::now() + std::time::Duration::from_millis(500)), all_known)
                .await;
        }
    }

    fn refuse_if_protected(&self, what: &str) -> Result<(), Failure> {
        if !self.courier.cluster.is_protected(self.key) {
            return Ok(());
        }
        Err(Failure::new(
            Code::ProtectedAccount,
            format!("{} is the system, callout or replication account, so {what}", self.key),
        ))
    }

    async fn deliver(&self, account: &Account) -> Result<Receipt, Failure> {
        self.courier.deliver(account, Need::of(account), self.deadline).await
    }
}

impl Accounts {
    pub fn new(store: Store, log: Log, clusters: Arc<Clusters>, keeper: Arc<Keeper>, logins: Arc<Logins>) -> Self {
        Self {
            store,
            log,
            clusters,
            keeper,
            logins,
            reserving: tokio::sync::Mutex::default(),
            finishing: Turns::default(),
        }
    }

    /// The cluster in which the caller may see a stored account.
    fn cluster_of(&self, caller: &Caller, key: AccountKey, named: Option<&str>) -> Result<String, Failure> {
        let mut bound = self.store.clusters_of(key)?;
        if let Some(name) = named {
            caller.require_cluster(name)?;
            if !bound.iter().any(|cluster| cluster == name) {
                self.clusters.get(named)?;
                return Err(not_found(key));
            }
            return Ok(name.to_owned());
        }
        if bound.len() > 1 {
            // A system account of several clusters.
            bound.retain(|cluster| caller.reaches(cluster));
            let default = self.clusters.get(None).ok().map(|courier| courier.cluster.name.clone());
            match default.filter(|default| bound.contains(default)) {
                Some(default) => return Ok(default),
                None if bound.len() > 1 => {
                    return Err(Failure::new(Code::Malformed, "several clusters have this account; add ?cluster="));
                }
                None => {}
            }
        }
        let cluster = bound.pop().ok_or_else(|| not_found(key))?;
        caller.require_cluster(&cluster).map(|()| cluster)
    }

    /// Finds the stored account that a write is for, and checks that the caller may write to it.
    fn aim(&self, write: &Write, key: AccountKey) -> Result<Aim, Failure> {
        write.concerns(key);
        let cluster = self.cluster_of(&write.caller, key, write.named_cluster.as_deref())?;
        self.aim_in(write, key, Some(&cluster))
    }

    fn aim_in(&self, write: &Write, key: AccountKey, cluster: Option<&str>) -> Result<Aim, Failure> {
        cluster.map(|name| write.caller.require_cluster(name)).transpose()?;
        let courier = self.clusters.get(cluster)?;
        write.caller.require_cluster(&courier.cluster.name)?;
        write.is_in(&courier);
        if courier.cluster.is_protected(key) {
            write.caller.require(Scope::Admin, "a write to the system, callout or replication account")?;
        }
        Ok(Aim::new(courier, key))
    }

    /// Commits an edit of a stored account, with the JWT that follows from it.
    async fn edit(
        &self,
        aim: &Aim,
        entry: Option<AuditEntry>,
        room: Room,
        mut edit: impl FnMut(&mut Account) -> Result<(), Failure>,
    ) -> Result<Account, Failure> {
        self.commit(aim, entry, room, |stored| {
            let mut account = stored.ok_or_else(|| not_found(aim.key))?;
            edit(&mut account).map(|()| account)
        })
        .await
    }

    async fn commit(
        &self,
        aim: &Aim,
        entry: Option<AuditEntry>,
        room: Room,
        mut edit: impl FnMut(Option<Account>) -> Result<Account, Failure>,
    ) -> Result<Account, Failure> {
        let cluster = &aim.courier.cluster;
        let entry = entry.map(|entry| entry.on(&cluster.name, Some(aim.key)));
        let updated =
            self.log.update_account(cluster.id(aim.key), entry, |stored| cluster.render(edit(stored)?, room)).await?;
        if updated.account.generation != updated.replaced && updated.account.is_signed_again() {
            cluster.metrics.resigned.inc();
        }
        Ok(updated.account)
    }

    /// Delivers an account that the request has not changed. An absent server has confirmed one that is not owed.
    async fn confirm_unchanged(&self, aim: &Aim, account: &Account) -> Result<Receipt, Failure> {
        let is_owed = || Ok::<_, Failure>(self.store.owed(&account.cluster, account.key)?.is_some());
        if is_owed()? {
            self.store.settle().await?;
        }
        aim.courier
            .deliver(account, if is_owed()? { Need::of(account) } else { Need::Acknowledgement }, aim.deadline)
            .await
    }

    /// For an answer that rests on the stored account, of which a server may lack a change.
    async fn confirm_if_owed(&self, aim: &Aim, account: &Account) -> Result<(), Failure> {
        if self.store.owed(&account.cluster, account.key)?.is_some() {
            self.confirm_unchanged(aim, account).await?;
        }
        Ok(())
    }

    fn stored(&self, cluster: &str, key: AccountKey) -> Result<Account, Failure> {
        Ok(self.store.account(cluster, key)?.ok_or_else(|| not_found(key))?.value)
    }
}

fn not_found(key: AccountKey) -> Failure {
    Failure::new(Code::NotFound, format!("there is no account {key}"))
}

/// Names go into JWTs, lists and servers' logs.
fn check_label(field: &str, label: &str, shortest: usize) -> Result<(), Failure> {
    if (shortest..=256).contains(&label.len()) && !label.contains(char::is_control) {
        return Ok(());
    }
    Err(Failure::new(Code::Malformed, format!("{field} must have {shortest} to 256 bytes, and no control characters")))
}
