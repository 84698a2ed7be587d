//! What is kept of a login by an OIDC token, in order to tell later whether its issuer would still admit it.

use std::{
    num::NonZeroU32,
    sync::{
        Arc,
        atomic::{AtomicI64, Ordering},
    },
};

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{identity::ClientFacts, rules::Outcome};
use crate::model::{AuthRecord, Issuer};

/// For the claims of all open connections.
pub(super) const CLAIMS_BUDGET_BYTES: usize = 256 * 1024 * 1024;

pub(super) struct TokenLogin {
    pub issuer: String,
    /// As JSON, unless the budget is used up. The signature is not kept, so this is no credential.
    claims: Option<(String, OwnedSemaphorePermit)>,
    client: ClientFacts,
    terms: [u8; 32],
    max_connections: Option<NonZeroU32>,
    /// The latest revision of the issuer that is known to give these terms.
    revision: AtomicI64,
}

impl TokenLogin {
    pub fn new(
        name: &str,
        revision: i64,
        claims: &Value,
        client: &ClientFacts,
        outcome: &Outcome,
        budget: &Arc<Semaphore>,
    ) -> Self {
        let text = claims.to_string();
        let permit = u32::try_from(text.len()).ok().and_then(|bytes| budget.clone().try_acquire_many_owned(bytes).ok());
        Self {
            issuer: name.to_owned(),
            claims: permit.map(|permit| (text, permit)),
            client: client.clone(),
            terms: terms(outcome),
            max_connections: outcome.rule.max_connections,
            revision: revision.into(),
        }
    }

    /// `decide` says what the issuer makes of a token now. In doubt the login is not up to date.
    pub fn is_up_to_date<'a>(
        &self,
        record: &'a AuthRecord<Issuer>,
        decide: impl FnOnce(&'a Issuer, &Value, &ClientFacts) -> Option<Outcome<'a>>,
    ) -> bool {
        let Some(issuer) = &record.policy else { return false };
        if self.revision.load(Ordering::Relaxed) >= record.revision {
            return true;
        }
        let claims = self.claims.as_ref().and_then(|(text, _)| serde_json::from_str::<Value>(text).ok());
        let outcome = claims
            .filter(|claims| issuer.is_addressed_by(claims))
            .and_then(|claims| decide(issuer, &claims, &self.client));
        let is_same =
            outcome.is_some_and(|now| terms(&now) == self.terms && now.rule.allows_as_many_as(self.max_connections));
        if is_same {
            self.revision.fetch_max(record.revision, Ordering::Relaxed);
        }
        is_same
    }
}

fn terms(Outcome { issuer, subject, account, access, .. }: &Outcome) -> [u8; 32] {
    let mut terms = json!([issuer.provider.trust(), subject, account, access]);
    terms.sort_all_objects();
    Sha256::digest(terms.to_string()).into()
}
