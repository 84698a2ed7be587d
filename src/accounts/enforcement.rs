//! Does what servers leave undone after a change of an account's claims: closes the connections that the change does
//! not reach, and has importers applied again.

use std::{sync::Arc, time::Duration};

use futures_util::{
    StreamExt, TryStreamExt,
    future::{join_all, try_join_all},
    stream,
};
use tokio::time::timeout_at;
use tracing::info;

use super::{locate::not_found, operation::Operation};
use crate::{
    claims::{AccountClaims, AccountKey},
    clock,
    config::OwnUser,
    delivery::Need,
    link::LinkState,
    log::{KeyedMutex, Log},
    logins::{COMMIT_MARGIN, Logins},
    model::{
        Account, Code, Enforcement, Failure, OpenConnection, Outcome, Receipt, ServerOutcome, Versioned,
        check_validity, over_the_limits,
    },
    nats::{Facts, NatsError, Session},
    store::Store,
};

const ACCOUNTS_AT_ONCE: usize = 16;

pub(super) struct Enforcer {
    store: Store,
    log: Log,
    logins: Arc<Logins>,
    turns: KeyedMutex,
}

impl Enforcer {
    pub fn new(store: Store, log: Log, logins: Arc<Logins>) -> Self {
        Self { store, log, logins, turns: KeyedMutex::default() }
    }

    /// Enforces the claims on the servers that have confirmed the account, whose clients now come back under the new claims.
    /// The enforcement is finished only by a receipt that says delivered.
    pub async fn enforce(&self, op: &Operation, account: &Account, receipt: &Receipt) -> Result<(), Failure> {
        let Some(asked) = &account.enforcement else { return Ok(()) };
        let cluster = &op.deliverer.cluster;
        let unfinished = |cause: &dyn std::fmt::Display| {
            let detail = format!("open connections may still be under the earlier claims ({cause})");
            Failure::new(Code::Undelivered, detail)
        };
        let _turn = timeout_at(op.deadline, self.turns.lock(op.key)).await;
        let _turn = _turn.map_err(|_| unfinished(&"an earlier request is still closing them"))?;
        // The task that held the lock may have done all or part of it. If the stored enforcement is a later change's,
        // that change's request finishes it.
        let mut enforcement = match self.stored(op, op.key)?.ok_or_else(|| not_found(op.key))?.enforcement {
            None => return Ok(()),
            Some(left) if left.generation == asked.generation => left,
            Some(_) => asked.clone(),
        };
        let servers: Vec<_> = receipt.servers.iter().filter(|server| server.outcome == Outcome::Confirmed).collect();
        let session = cluster.session(op.step_deadline()).await?;
        let claims = &account.served_claims()?;
        let mut done = Vec::new();
        let pass = Pass { op, session: &session, enforcement: &enforcement, claims };
        let closed = timeout_at(op.deadline, pass.close_connections(&servers, &mut done)).await;
        let closed = closed.unwrap_or_else(|_| Err(NatsError::Timeout.to_string()));
        let has_importers =
            (enforcement.concerns_every_importer() || !enforcement.new_importers.is_empty()) && receipt.delivered;
        if closed.is_err() || has_importers || !receipt.delivered {
            // So that the next try spares the clients that have come back, and the importers that are done.
            enforcement.done_on.retain(|id| cluster.link.read(|link| link.roster.knows(id)));
            enforcement.done_on.extend(done);
            if receipt.delivered && enforcement.delivered_at.is_none() {
                enforcement.delivered_at = Some((self.store.position()?, clock::now()));
            }
            self.note(op, enforcement.generation, Some(&enforcement)).await?;
        }
        closed.map_err(|cause| unfinished(&cause))?;
        if receipt.delivered && cluster.settings().config.callout.is_some() {
            // Later tries spare the clients that were admitted under the new role.
            let age = Duration::from_secs(clock::now().saturating_sub(account.served.since).try_into().unwrap_or(0));
            for role in &enforcement.roles {
                self.logins.disconnector.end_role(cluster, op.key, role, age.saturating_sub(COMMIT_MARGIN)).await?;
            }
        }
        let pass = Pass { op, session: &session, enforcement: &enforcement, claims };
        if has_importers {
            timeout_at(op.deadline, self.renew_importers(&pass, &servers)).await.map_err(|_| {
                Failure::new(Code::Undelivered, "the accounts that import from it are not updated yet")
            })??;
        }
        if receipt.delivered {
            self.note(op, enforcement.generation, None).await?;
        }
        Ok(())
    }

    /// Stores what is left of a generation's enforcement, unless a later change has brought its own.
    async fn note(&self, op: &Operation, generation: i64, left: Option<&Enforcement>) -> Result<(), Failure> {
        let noted = self.log.update_account(op.deliverer.cluster.id(op.key), None, |stored| {
            let mut account = stored.ok_or_else(|| not_found(op.key))?;
            if account.enforcement.as_ref().is_some_and(|stored| stored.generation == generation) {
                account.enforcement = left.cloned();
            }
            Ok(account)
        });
        noted.await.map(drop)
    }

    /// Has the servers apply the loaded accounts again whose imports from this one are not as its exports now say.
    async fn renew_importers(&self, pass: &Pass<'_>, servers: &[&ServerOutcome]) -> Result<(), Failure> {
        let mut candidates = pass.enforcement.new_importers.clone();
        if pass.enforcement.concerns_every_importer() {
            let loaded = try_join_all(servers.iter().map(|server| pass.session.loaded_accounts(&server.id))).await?;
            candidates = loaded.into_iter().flatten().collect();
        }
        let mut importers = Vec::new();
        for key in candidates {
            tokio::task::yield_now().await;
            // An account whose record cannot be read gets a 503 of its own.
            let stored = self.stored(pass.op, key).ok().flatten();
            importers.extend(stored.filter(|other| other.imports.contains(&pass.op.key)).map(|other| other.key));
        }
        let renewals = stream::iter(importers).map(|importer| async move {
            self.renew(pass, servers, importer).await.map_err(|failure| {
                Failure::new(Code::Undelivered, format!("importer {importer} is not updated yet ({failure})"))
            })
        });
        // One importer's failure keeps no other from being updated.
        renewals.buffer_unordered(ACCOUNTS_AT_ONCE).collect::<Vec<_>>().await.into_iter().collect()
    }

    /// Does not run the importer's own enforcement: two accounts that import from each other would deadlock on each
    /// other's lock.
    async fn renew(
        &self,
        &Pass { op, session, enforcement, claims: exporter }: &Pass<'_>,
        servers: &[&ServerOutcome],
        key: AccountKey,
    ) -> Result<(), Failure> {
        let cluster = &op.deliverer.cluster;
        let Versioned { version, value: mut importer } =
            self.store.account(&cluster.name, key)?.ok_or_else(|| not_found(key))?;
        if enforcement.delivered_at.is_some_and(|(position, time)| version > position && importer.served.since > time) {
            return match self.store.pending_delivery(&cluster.name, key)? {
                Some(_) => op.deliverer.deliver(&importer, Need::of(&importer), op.step_deadline()).await.map(drop),
                None => Ok(()),
            };
        }
        let claims = importer.served_claims()?;
        if !claims.imported_accounts().contains(&op.key) || check_validity(&claims, clock::now()).is_err() {
            return Ok(());
        }
        let has_old_types = enforcement.response_types && claims.imports_service_of(op.key);
        let asked = servers.iter().map(|server| session.has_refused_imports(&server.id, key));
        if !has_old_types && !try_join_all(asked).await?.contains(&true) {
            return Ok(());
        }
        // A server skips a JWT that it has, unless it refused an import of it. A directory skips it even then.
        if has_old_types || cluster.link.read(LinkState::has_directories) {
            let signed = self.log.update_account(cluster.id(key), None, |stored| {
                let mut importer = stored.ok_or_else(|| not_found(key))?;
                importer.sign_again(&cluster.signing(&cluster.settings())?).map(|()| importer)
            });
            match signed.await {
                Ok(updated) => importer = updated.account,
                Err(failure) if failure.code.is_temporary() => return Err(failure),
                // It exports nothing, and its resume starts another enforcement.
                Err(_) if exporter.is_locked_out() => return Ok(()),
                Err(failure) => {
                    // A JWT that is pushed in the second of the exporter's delivery would not count as later.
                    if enforcement.delivered_at.is_some_and(|(_, time)| time == clock::now()) {
                        clock::next_second().await;
                    }
                    let detail = format!("push a newer JWT of it, as claimward cannot sign it: {failure}");
                    return Err(Failure { detail, ..failure });
                }
            }
        }
        op.deliverer.deliver(&importer, Need::of(&importer), op.step_deadline()).await.map(drop)
    }

    fn stored(&self, op: &Operation, key: AccountKey) -> Result<Option<Account>, Failure> {
        Ok(self.store.account(&op.deliverer.cluster.name, key)?.map(|found| found.value))
    }
}

/// One pass over the servers. An error names its server.
struct Pass<'a> {
    op: &'a Operation,
    session: &'a Session,
    enforcement: &'a Enforcement,
    claims: &'a AccountClaims,
}

impl Pass<'_> {
    /// Adds the ids of the servers on which it is done.
    async fn close_connections(&self, servers: &[&ServerOutcome], done: &mut Vec<String>) -> Result<(), String> {
        let on = |server: &ServerOutcome, error: NatsError| format!("{}: {error}", server.name);
        // All are listed before any is closed, or a client that moves to another server would be closed twice.
        let lists = try_join_all(
            servers.iter().map(|server| async move { self.list(&server.id).await.map_err(|error| on(server, error)) }),
        );
        let (mut outdated, staying): (Vec<_>, Vec<_>) = lists.await?.into_iter().unzip();
        if self.enforcement.limits {
            let open = staying.iter().enumerate().flat_map(|(at, open)| open.iter().map(move |one| (at, one)));
            for (at, connection) in over_the_limits(open.collect(), self.claims, |one| self.is_own(one)) {
                outdated[at].push(connection.id);
            }
        }
        let kicks = servers.iter().zip(outdated).map(|(server, ids)| async move {
            let (cluster, account, connections) = (&self.op.deliverer.cluster.name, self.op.key, ids.len());
            self.session.kick_each(&server.id, ids).await.map_err(|error| on(server, error))?;
            if connections > 0 {
                info!(cluster, server = server.name, %account, connections, "closed connections that servers left open after a change");
            }
            Ok::<_, String>(server.id.clone())
        });
        let outcomes = join_all(kicks).await;
        done.extend(outcomes.iter().flatten().cloned());
        outcomes.into_iter().try_for_each(|outcome| outcome.map(drop))
    }

    /// The ids of the outdated connections, and the account's other connections.
    async fn list(&self, server: &str) -> Result<(Vec<u64>, Vec<OpenConnection>), NatsError> {
        let (enforcement, key, is_due) = (self.enforcement, self.op.key, !self.enforcement.done_on.contains(server));
        let open = match enforcement.limits || (is_due && enforcement.needs_connections()) {
            true => self.session.connections(server, key).await?,
            false => Vec::new(),
        };
        let updates_defaults = self.updates_default_permissions(server);
        let (mut outdated, staying): (Vec<_>, Vec<_>) = open.into_iter().partition(|one| {
            is_due && !self.is_own(one) && enforcement.is_outdated(one, self.claims, updates_defaults)
        });
        if is_due && !enforcement.placements.is_empty() {
            let mut lost = self.session.loaded_accounts(server).await?;
            lost.retain(|&other| other != key && enforcement.has_lost(other, self.claims));
            let mut lists = stream::iter(lost)
                .map(|other| self.session.connections(server, other))
                .buffer_unordered(ACCOUNTS_AT_ONCE);
            while let Some(open) = lists.try_next().await? {
                outdated.extend(open.into_iter().filter(|one| one.may_be_from_callout() && !self.is_own(one)));
            }
        }
        Ok((outdated.iter().map(|connection| connection.id).collect(), staying))
    }

    /// Every replica connects with the same users.
    fn is_own(&self, connection: &OpenConnection) -> bool {
        let settings = self.op.deliverer.cluster.settings();
        settings
            .config
            .own_users()
            .filter_map(OwnUser::jwt)
            .any(|own| connection.account == own.account && connection.key == Some(own.key))
    }

    fn updates_default_permissions(&self, server: &str) -> bool {
        self.op.deliverer.cluster.link.read(|link| {
            let facts = link.roster.members().find(|member| member.id == server).and_then(|it| it.facts.as_ref());
            facts.is_some_and(Facts::updates_default_permissions)
        })
    }
}
