//! Imports and exports between accounts: which imports carry messages, and what an edit of exports keeps.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use serde_json::Value;

use super::{
    AccountClaims, AccountKey, ClaimError, MAX_JWT_BYTES, UnixTime,
    jwt::{self, entries, integer, list, string},
    merge_patch, rules,
    share::is_marked,
    subject::{Tree, intersect},
    text::quote,
};

/// How many exports an edit may have, times the earlier ones that have revocations.
const MAX_PAIRS: usize = 1_000_000;

impl AccountClaims {
    /// A sentence for each import that carries nothing. `exporter` gives the served claims of an account.
    pub fn dead_imports<E>(
        &self,
        mut exporter: impl FnMut(AccountKey) -> Result<Option<Self>, E>,
        system_account: impl Fn(AccountKey) -> bool,
        now: UnixTime,
    ) -> Result<Vec<String>, E> {
        let mut by_exporter = BTreeMap::<&str, Vec<(usize, &Value)>>::new();
        for (index, import) in list(&self.json()["nats"]["imports"]).iter().enumerate() {
            by_exporter.entry(string(&import["account"])).or_default().push((index, import));
        }
        let mut dead = BTreeMap::new();
        for (account, imports) in by_exporter {
            let key = account.parse().ok();
            let claims = key.map(&mut exporter).transpose()?.flatten();
            let (exports, mut streams) = (claims.as_ref().map(Exports::of), HashSet::new());
            for (index, import) in imports {
                let subject = imported_subject(import);
                let problem = match &exports {
                    None => Some("the cluster has no such account"),
                    Some(_) if import["type"] == "stream" && !streams.insert(subject) => {
                        Some("an earlier import has the same subject, and servers take only that")
                    }
                    // Servers add exports of their own to the system account.
                    Some(exports)
                        if subject.starts_with('$')
                            && key.is_some_and(&system_account)
                            && exports.covering(import).is_none() =>
                    {
                        None
                    }
                    Some(exports) => exports.refusal_of(import, string(&self.json()["sub"]), now),
                };
                dead.extend(problem.map(|problem| {
                    let (subject, account) = (quote(subject), quote(account));
                    (index, format!("nats.imports[{index}], {subject} from {account}, carries nothing: {problem}"))
                }));
            }
        }
        Ok(dead.into_values().collect())
    }

    /// Gives each export the revocations of those in `before` that it replaces, with its own as a merge patch on
    /// them. A list is replaced whole, so an edit that leaves them out would let revoked importers back in.
    /// Says whether the edit lifts or lowers one.
    pub fn keep_export_revocations(&mut self, before: &Self) -> Result<bool, ClaimError> {
        let has_revocations = |export: &&Value| entries(&export["revocations"]).next().is_some();
        let earlier: Vec<&Value> = list(&before.json()["nats"]["exports"]).iter().filter(has_revocations).collect();
        let (exports, mut lifts, mut copied) = (self.exports_mut(), false, 0);
        let too_many = || ClaimError::invalid("nats.exports", "too many have revocations to carry over; push a JWT");
        if exports.len() * earlier.len() > MAX_PAIRS {
            return Err(too_many());
        }
        for export in exports {
            let mut kept = serde_json::Map::new();
            let is_replaced = |old: &&&Value| {
                old["type"] == export["type"] && intersect(string(&old["subject"]), string(&export["subject"]))
            };
            for (importer, time) in earlier.iter().filter(is_replaced).flat_map(|old| entries(&old["revocations"])) {
                let latest = kept.get(importer).map_or(i64::MIN, integer).max(integer(time));
                kept.insert(importer.clone(), latest.into());
                copied += importer.len() + 1;
                if copied > MAX_JWT_BYTES {
                    return Err(too_many());
                }
            }
            if kept.is_empty() {
                continue;
            }
            let mut revocations = Value::Object(kept.clone());
            if let Some(own) = export.get("revocations") {
                merge_patch(&mut revocations, own);
            }
            lifts |= kept.iter().any(|(importer, time)| revocations[importer].as_i64() < time.as_i64());
            export["revocations"] = revocations;
        }
        Ok(lifts)
    }

    /// The exported services that take several replies, each with its `response_type`.
    pub fn response_types(&self) -> BTreeSet<(&str, &str)> {
        let exports = list(&self.json()["nats"]["exports"]).iter();
        let types = exports.map(|export| (string(&export["subject"]), string(&export["response_type"])));
        types.filter(|(_, kind)| !matches!(*kind, "" | "Singleton")).collect()
    }

    /// Whether an import that `before` refused may be allowed by these claims, other than that of a new share.
    pub fn may_export_more_than(&self, before: &Self) -> bool {
        // A lock-out has no exports, so its end brings back those of the shares too.
        let was_locked_out = before.is_locked_out();
        let counts = |entry: &&Value| was_locked_out || !is_marked(entry);
        let [(exports, earlier_exports), (keys, earlier_keys)] = ["exports", "signing_keys"].map(|field| {
            let [ours, earlier] =
                [self, before].map(|it| Vec::from_iter(list(&it.json()["nats"][field]).iter().filter(counts)));
            (ours, earlier)
        });
        let takes_tokens = exports.iter().any(|export| export["token_req"] == true);
        (!exports.is_empty() && exports != earlier_exports) || (takes_tokens && keys != earlier_keys)
    }

    pub fn imports_service_of(&self, exporter: AccountKey) -> bool {
        let mut imports = list(&self.json()["nats"]["imports"]).iter();
        imports.any(|import| import["type"] == "service" && import["account"] == exporter.as_str())
    }
}

/// One account's exports, to be found by subject.
struct Exports<'a> {
    claims: &'a AccountClaims,
    by_kind: [(&'static str, Vec<&'a Value>, Tree<'a>); 2],
}

impl<'a> Exports<'a> {
    fn of(claims: &'a AccountClaims) -> Self {
        let by_kind = ["stream", "service"].map(|kind| {
            let all = list(&claims.json()["nats"]["exports"]).iter();
            let exports: Vec<&Value> = all.filter(|export| export["type"] == kind).collect();
            let tree = Tree::of(&exports.iter().map(|export| string(&export["subject"])).collect::<Vec<_>>());
            (kind, exports, tree)
        });
        Self { claims, by_kind }
    }

    fn covering(&self, import: &'a Value) -> Option<&'a Value> {
        let (_, exports, tree) = self.by_kind.iter().find(|(kind, ..)| import["type"] == *kind)?;
        tree.containing(imported_subject(import), &mut 0).next().map(|index| exports[index])
    }

    fn refusal_of(&self, import: &'a Value, importer: &str, now: UnixTime) -> Option<&'static str> {
        if self.claims.is_locked_out() {
            return Some("that account is suspended or deleted");
        }
        let Some(export) = self.covering(import) else { return Some("that account has no such export") };
        if let Ok(position @ 1..) = usize::try_from(integer(&export["account_token_position"])) {
            let is_own = imported_subject(import).split('.').nth(position - 1) == Some(importer);
            return (!is_own).then_some("the export needs the importer's key at its account_token_position");
        }
        if export["token_req"] != true {
            return None;
        }
        let Ok(token) = jwt::payload(string(&import["token"])) else {
            return Some("the export needs a token, and it has none");
        };
        let (exporter, issuer) = (self.claims.json(), string(&token["iss"]));
        let is_signer = |key: &Value| rules::signing_key(key) == issuer;
        let revoked_until = ["*", importer].iter().filter_map(|whom| export["revocations"][whom].as_i64()).max();
        if exporter["sub"] != issuer && !list(&exporter["nats"]["signing_keys"]).iter().any(is_signer) {
            Some("its token is signed by a key that the exporter does not list")
        } else if jwt::expiry(&token).is_some_and(|time| time <= now) || integer(&token["nbf"]) > now {
            Some("its token has expired, or is not valid yet")
        } else if revoked_until >= Some(integer(&token["iat"])) {
            Some("the export revokes its token")
        } else {
            None
        }
    }
}

/// In the older form of a service import, `to` is the exporter's subject.
pub(super) fn imported_subject(import: &Value) -> &str {
    match string(&import["to"]) {
        to if import["type"] == "service" && !to.is_empty() => to,
        _ => string(&import["subject"]),
    }
}

/// What the importer's clients use, with a `*` for each reference to one.
pub(super) fn local_subject(import: &Value) -> String {
    match (string(&import["local_subject"]), string(&import["to"]), string(&import["subject"])) {
        ("", prefix, subject) if import["type"] == "stream" && !prefix.is_empty() => format!("{prefix}.{subject}"),
        ("", _, subject) => subject.to_owned(),
        (local, ..) => {
            let tokens = local.split('.').map(|token| if rules::reference(token).is_some() { "*" } else { token });
            tokens.collect::<Vec<_>>().join(".")
        }
    }
}
