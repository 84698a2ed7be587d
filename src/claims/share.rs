//! A share in the claims of its two accounts: a private export with a signing key of its own, and an import whose
//! token that key has signed. The key's seed is dropped at once, so there is no second token, and removing the key
//! voids the first.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::{
    AccountClaims, AccountKey, AccountSeed, ClaimError, UnixTime,
    imports::{imported_subject, local_subject},
    jwt::{self, list, string},
    rules,
    subject::{self, Tree},
    text::quote,
    values::remove,
};

/// It marks a share's entries, so that they are told from an account's own in a JWT that comes back.
const MARK: &str = "claimward share";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ShareTerms {
    /// The account that publishes the stream, or answers the service.
    #[schema(value_type = String)]
    pub from: AccountKey,
    /// The account that gets to use it.
    #[schema(value_type = String)]
    pub to: AccountKey,
    pub kind: ShareKind,
    pub subject: String,
    /// The subject in `to`, if it is another. It needs the same wildcards.
    #[serde(rename = "as")]
    pub local_subject: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum ShareKind {
    Stream,
    Service,
}

/// What one of the two accounts has of a share.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ShareHalf {
    pub terms: ShareTerms,
    pub signer: AccountKey,
    /// Only the importer has it.
    pub token: Option<String>,
}

/// By the share's name.
pub type ShareHalves = BTreeMap<String, ShareHalf>;

impl ShareTerms {
    pub fn check(&self) -> Result<(), ClaimError> {
        if self.from == self.to {
            return Err(ClaimError::invalid("to", "is the same account as from"));
        }
        subject::check_strictly(&self.subject).map_err(|problem| ClaimError::invalid("subject", problem))?;
        let Some(local) = &self.local_subject else { return Ok(()) };
        subject::check_strictly(local).map_err(|problem| ClaimError::invalid("as", problem))?;
        rules::check_renaming("as", local, &self.subject)
    }

    /// The exporter's half and the importer's.
    pub fn sign(&self, now: UnixTime) -> [ShareHalf; 2] {
        let seed = AccountSeed::generate();
        let nats = json!({
            "subject": self.subject, "kind": self.kind, "issuer_account": self.from, "type": "activation", "version": 2,
        });
        let token = jwt::sign(&json!({"name": MARK, "sub": self.to, "nats": nats}), &seed, now);
        [None, Some(token)].map(|token| ShareHalf { terms: self.clone(), signer: seed.public(), token })
    }

    pub(super) fn import(&self) -> Value {
        let mut import = json!({"account": self.from, "type": self.kind, "subject": self.subject});
        self.local_subject.iter().for_each(|local| import["local_subject"] = local.as_str().into());
        import
    }
}

impl AccountClaims {
    /// Fails if a share clashes with an export, an import or a limit.
    pub fn with_shares(&self, shares: &[(&String, &ShareHalf)]) -> Result<Self, ClaimError> {
        let (imported, exported): (Vec<_>, Vec<_>) = shares.iter().copied().partition(|(_, half)| half.token.is_some());
        let mut claims = self.clone();
        for kind in [ShareKind::Stream, ShareKind::Service] {
            let of_kind = |(_, half): &&(&String, &ShareHalf)| half.terms.kind == kind;
            claims.add_exports(kind, exported.iter().filter(of_kind).map(|(name, half)| (*name, &half.terms)))?;
            claims.add_imports(kind, imported.iter().filter(of_kind).copied().collect())?;
        }
        for field in ["/nats/exports", "/nats/imports"] {
            // The account's own entries stay first, and in their order.
            claims
                .0
                .pointer_mut(field)
                .and_then(Value::as_array_mut)
                .into_iter()
                .for_each(|it| it.sort_by_cached_key(name_in));
        }
        claims.extend("signing_keys", exported.iter().map(|(name, half)| half.signing_key(name)));
        // The tokens were verified when they came, and to do so at every change would cost more than all the rest.
        rules::check_additions(&claims.0["nats"]).map(|()| claims)
    }

    pub fn remove_shares(&mut self) {
        for field in ["signing_keys", "exports", "imports"] {
            if list(&self.0["nats"][field]).iter().any(is_marked)
                && let Value::Array(entries) = &mut self.0["nats"][field]
            {
                entries.retain(|entry| !is_marked(entry));
                if entries.is_empty() {
                    remove(&mut self.0["nats"], [field]);
                }
            }
        }
    }

    /// The subject of an import that uses a share's token for more than was shared. Servers would take `a.>` for `a.*`.
    pub fn import_beyond_its_share(&self) -> Option<&str> {
        let is_beyond = |import: &&Value| {
            jwt::payload(string(&import["token"])).is_ok_and(|token| {
                token["name"] == MARK && !subject::covers(string(&token["nats"]["subject"]), imported_subject(import))
            })
        };
        list(&self.0["nats"]["imports"]).iter().find(is_beyond).map(imported_subject)
    }

    /// The halves that `with_shares` has put into these claims.
    pub fn shares(&self) -> ShareHalves {
        let marked = |field| list(&self.0["nats"][field]).iter().filter(|entry| is_marked(entry));
        let exported = marked("signing_keys").filter_map(|key| {
            let terms = serde_json::from_str(string(&key["description"])).ok()?;
            Some((name_in(key)?, ShareHalf { terms, signer: rules::signing_key(key).parse().ok()?, token: None }))
        });
        let imported = marked("imports").filter_map(|import| {
            let terms = json!({
                "from": import["account"], "to": self.0["sub"], "kind": import["type"], "subject": import["subject"],
                "as": import["local_subject"],
            });
            let token = string(&import["token"]);
            let signer = string(&jwt::payload(token).ok()?["iss"]).parse().ok()?;
            Some((
                name_in(import)?,
                ShareHalf { terms: serde_json::from_value(terms).ok()?, signer, token: Some(token.into()) },
            ))
        });
        exported.chain(imported).collect()
    }

    /// The accounts with which these claims share something that `before` did not.
    pub fn new_importers_since(&self, before: &Self) -> BTreeSet<AccountKey> {
        let earlier =
            HashSet::<&str>::from_iter(list(&before.0["nats"]["signing_keys"]).iter().map(rules::signing_key));
        let is_new = |key: &&Value| is_marked(key) && !earlier.contains(rules::signing_key(key));
        let new = list(&self.0["nats"]["signing_keys"]).iter().filter(is_new);
        new.filter_map(|key| Some(serde_json::from_str::<ShareTerms>(string(&key["description"])).ok()?.to)).collect()
    }

    fn add_exports<'a>(
        &mut self,
        kind: ShareKind,
        shares: impl Iterator<Item = (&'a String, &'a ShareTerms)>,
    ) -> Result<(), ClaimError> {
        let (kind, before) = (json!(kind), list(&self.0["nats"]["exports"]));
        let mut subjects = Vec::from_iter(before.iter().map(|export| string(&export["subject"])));
        let (mut tree, mut added, mut covered) = (Tree::of(&[]), Vec::new(), HashSet::new());
        (0..before.len()).filter(|&at| before[at]["type"] == kind).for_each(|at| tree.insert(subjects[at], at));
        for (name, ShareTerms { subject: shared, .. }) in shares {
            let overlapping = tree.intersecting(shared);
            // Others may be able to import what the account exports by itself.
            if let Some(own) = overlapping.iter().filter_map(|&at| before.get(at)).find(|export| !is_marked(export)) {
                return Err(clash(shared, "export", string(&own["subject"])));
            }
            // Servers refuse an export within another. The wider one serves both, as each token names its own subject.
            if !overlapping.iter().any(|&at| subject::covers(subjects[at], shared)) {
                covered.extend(overlapping.into_iter().filter(|&at| subject::covers(shared, subjects[at])));
                tree.insert(shared, subjects.len());
                subjects.push(shared);
                added.push(
                    json!({"name": format!("{MARK} {name}"), "subject": shared, "type": kind, "token_req": true}),
                );
            }
        }
        self.extend("exports", added.into_iter());
        if let Some(Value::Array(exports)) = self.0.pointer_mut("/nats/exports") {
            let mut positions = 0..;
            exports.retain(|_| positions.next().is_some_and(|at| !covered.contains(&at)));
        }
        Ok(())
    }

    fn add_imports(&mut self, kind: ShareKind, shares: Vec<(&String, &ShareHalf)>) -> Result<(), ClaimError> {
        if shares.is_empty() {
            return Ok(());
        }
        let (kind, added) = (json!(kind), Vec::from_iter(shares.iter().map(|(name, half)| half.import(name))));
        let before = list(&self.0["nats"]["imports"]).iter().filter(|import| import["type"] == kind);
        let all = Vec::from_iter(before.chain(&added).map(|import| (import, local_subject(import))));
        let (mut tree, mut sources) = (Tree::of(&[]), HashSet::new());
        for (at, (import, local)) in all.iter().enumerate() {
            let (is_added, remote) = (at + added.len() >= all.len(), imported_subject(import));
            if is_added && let Some(&other) = tree.intersecting(local).first() {
                return Err(clash(local, "import", &all[other].1));
            }
            // Of two such imports a server takes only the first.
            if !sources.insert((string(&import["account"]), remote)) && is_added {
                return Err(clash(remote, "import", remote));
            }
            tree.insert(local, at);
        }
        self.extend("imports", added.into_iter());
        Ok(())
    }

    fn extend(&mut self, field: &str, added: impl ExactSizeIterator<Item = Value>) {
        if added.len() > 0 {
            match &mut self.0["nats"][field] {
                Value::Array(entries) => entries.extend(added),
                none => *none = added.collect(),
            }
        }
    }
}

impl ShareHalf {
    /// Only a scoped key has room for a mark.
    fn signing_key(&self, name: &str) -> Value {
        json!({
            "kind": "user_scope",
            "key": self.signer,
            "role": format!("{MARK} {name}"),
            "description": json!(self.terms).to_string(),
            "template": {"pub": {"deny": [">"]}, "sub": {"deny": [">"]}},
        })
    }

    fn import(&self, name: &str) -> Value {
        let mut import = self.terms.import();
        (import["name"], import["token"]) = (format!("{MARK} {name}").into(), json!(self.token));
        import
    }
}

fn name_in(entry: &Value) -> Option<String> {
    let label = entry["role"].as_str().or(entry["name"].as_str())?;
    Some(label.strip_prefix(MARK)?.strip_prefix(' ')?.to_owned())
}

pub(super) fn is_marked(entry: &Value) -> bool {
    name_in(entry).is_some()
}

fn clash(shared: &str, what: &str, other: &str) -> ClaimError {
    ClaimError::Invalid(format!("{} overlaps the account's {what} of {}", quote(shared), quote(other)))
}
