//! One request that writes: who asks, what it turns out to concern, and how it ends.

use std::sync::Arc;

use parking_lot::Mutex;
use tracing::{info, warn};

use crate::{
    claims::AccountRef,
    clock,
    delivery::Deliverer,
    log::Log,
    logins::Author,
    model::{Action, AuditEntry, Caller, Failure, Precondition, Receipt},
    nsc::NameIndex,
};

pub struct Write {
    pub caller: Caller,
    /// The request's `?cluster=`.
    pub named_cluster: Option<String>,
    /// A push over NATS has none: beside a `full` resolver the servers have taken it already.
    pub(super) names: Option<Arc<NameIndex>>,
    pub precondition: Precondition,
    /// The same if it is about the account, until a commit has met it.
    pub(super) account_precondition: Arc<Mutex<Precondition>>,
    /// The request's `?owner=`.
    pub owner: Option<String>,
    action: Action,
    known: Mutex<Known>,
}

#[derive(Default)]
struct Known {
    account: Option<AccountRef>,
    deliverer: Option<Arc<Deliverer>>,
    detail: String,
}

impl Write {
    pub fn new(caller: Caller, action: Action, named_cluster: Option<String>) -> Self {
        let (precondition, account_precondition, known) = Default::default();
        Self { caller, named_cluster, names: None, precondition, account_precondition, owner: None, action, known }
    }

    pub fn on_condition(self, precondition: Precondition) -> Self {
        if self.action.has_the_accounts_etag() {
            self.account_precondition.lock().clone_from(&precondition);
        }
        Self { precondition, ..self }
    }

    /// For a change of a record.
    pub(super) fn author(&self) -> Author<'_> {
        Author {
            caller: &self.caller,
            precondition: &self.precondition,
            owner: self.owner.as_deref(),
            entry: self.entry(),
        }
    }

    pub fn with_names(self, names: Arc<NameIndex>) -> Self {
        Self { names: Some(names), ..self }
    }

    pub fn concerns(&self, account: impl Into<AccountRef>) {
        self.known.lock().account = Some(account.into());
    }

    pub fn is_in(&self, deliverer: &Arc<Deliverer>) {
        self.known.lock().deliverer = Some(deliverer.clone());
    }

    pub fn describe(&self, detail: String) {
        self.known.lock().detail = detail;
    }

    /// The entry to commit with the change.
    pub fn entry(&self) -> AuditEntry {
        let known = self.known.lock();
        AuditEntry {
            account: known.account,
            cluster: known.deliverer.as_ref().map(|deliverer| deliverer.cluster.name.clone()),
            ..AuditEntry::new(clock::now(), &self.caller.name, self.action).detail(&known.detail)
        }
    }

    /// Puts the outcome into the audit trail, the log and the metrics, and gives a temporary failure its receipt.
    pub fn finish<T>(&self, log: &Log, outcome: Result<T, Failure>) -> Result<T, Failure> {
        self.finish_with(log, |refusal| log.note(refusal), outcome)
    }

    /// The same, but a refusal's entry goes to `note_refusal`.
    pub fn finish_with<T>(
        &self,
        log: &Log,
        note_refusal: impl FnOnce(AuditEntry),
        outcome: Result<T, Failure>,
    ) -> Result<T, Failure> {
        let entry = self.entry();
        let AuditEntry { actor, action, cluster, .. } = &entry;
        let account = entry.account.map(tracing::field::display);
        let known = self.known.lock();
        if let Some(deliverer) = known.deliverer.as_ref().filter(|_| self.action.is_on_an_account()) {
            let metrics = &deliverer.cluster.metrics;
            match &outcome {
                Ok(_) => metrics.pushes_delivered.inc(),
                Err(failure) if failure.code.is_temporary() => metrics.pushes_undelivered.inc(),
                Err(_) => metrics.pushes_rejected.inc(),
            }
        }
        let mut failure = match outcome {
            Ok(answer) => {
                info!(actor, action, cluster, account, "delivered");
                log.note(entry.outcome("delivered"));
                return Ok(answer);
            }
            Err(failure) => failure,
        };
        if failure.code.is_temporary() {
            let unstored =
                || Box::new(Receipt { account: entry.account, cluster: cluster.clone(), ..Receipt::default() });
            if failure.receipt.get_or_insert_with(unstored).stored {
                failure.detail = format!(
                    "stored, but {}; claimward keeps trying, and the same request answers 200 once it is delivered",
                    failure.detail
                );
            }
            warn!(
                actor,
                action,
                cluster,
                account,
                code = failure.code.name(),
                detail = failure.detail,
                "not delivered"
            );
        } else {
            info!(actor, action, cluster, account, code = failure.code.name(), detail = failure.detail, "refused");
        }
        let detail = [entry.detail.as_str(), &failure.detail]
            .into_iter()
            .filter(|part| !part.is_empty())
            .collect::<Vec<_>>()
            .join(": ");
        let entry = entry.outcome(failure.code.name()).detail(detail);
        match failure.code.is_temporary() {
            true => log.note(entry),
            false => note_refusal(entry),
        }
        Err(failure)
    }
}
