//! Whether a new import leads back to its own account.

use std::collections::HashSet;

use serde_json::Value;

use super::{
    AccountClaims, AccountKey, ShareTerms,
    imports::{imported_subject, local_subject},
    jwt::{list, string},
    subject::intersect,
};

/// Servers refuse an import behind which the chain is this long.
const MAX_DEPTH: usize = 32;

/// Reads one of an import's two subjects.
type Side = fn(&Value) -> String;

impl ShareTerms {
    /// `claims_of` gives an account's claims, without an earlier share of this name.
    pub fn forms_cycle<E>(
        &self,
        mut claims_of: impl FnMut(AccountKey) -> Result<Option<AccountClaims>, E>,
    ) -> Result<bool, E> {
        let (new, remote): (_, Side) = (self.import(), |import| imported_subject(import).to_owned());
        // Messages go from one import's remote subject to the next one's local subject. A server follows the local
        // subjects, and refuses an import for what it finds that way.
        let by_servers: Side = if new["type"] == "service" { remote } else { local_subject };
        for (leaving, entering) in [(remote, local_subject as Side), (local_subject, by_servers)] {
            let (mut pending, mut seen) = (vec![(self.from, leaving(&new), 1)], HashSet::new());
            while let Some((account, subject, depth)) = pending.pop() {
                if account == self.to || depth >= MAX_DEPTH {
                    return Ok(true);
                }
                if !seen.insert((account, subject.clone())) {
                    continue;
                }
                let Some(claims) = claims_of(account)? else { continue };
                let imports = list(&claims.json()["nats"]["imports"]).iter();
                let next = imports.filter(|next| next["type"] == new["type"] && intersect(&entering(next), &subject));
                pending.extend(
                    next.filter_map(|next| Some((string(&next["account"]).parse().ok()?, leaving(next), depth + 1))),
                );
            }
        }
        Ok(false)
    }
}
