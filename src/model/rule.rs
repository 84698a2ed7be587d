//! An issuer's rules, which lead a token's claims to an account.

use std::num::NonZeroU32;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{Denial, Location, Reason};
use crate::claims::{AccountRef, ClaimError, UserAccess, is_plain_token, text::quote};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Rule {
    pub conditions: Map<String, Value>,
    /// A CEL expression that has to hold too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub when: Option<String>,
    pub cluster: String,
    #[serde(flatten)]
    pub account: RuleAccount,
    /// Its permissions, grants and tags may hold `{{claim}}`.
    #[serde(flatten, with = "stored_access")]
    pub access: UserAccess,
    /// For each identity.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_connections: Option<NonZeroU32>,
    /// Its account was deleted. It denies, so that its tokens do not fall through to a later rule's account.
    pub erased: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum RuleAccount {
    #[serde(rename = "account")]
    Named(AccountRef),
    #[serde(rename = "account_external_id")]
    ExternalId(ExternalIdTemplate),
}

impl RuleAccount {
    pub fn named(&self) -> Option<AccountRef> {
        match self {
            Self::Named(account) => Some(*account),
            Self::ExternalId(_) => None,
        }
    }
}

/// An external id with at most one `{{claim}}`. With two, different tokens could make the same id.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ExternalIdTemplate(String);

impl ExternalIdTemplate {
    pub fn new(text: String) -> Result<Self, ClaimError> {
        let problem = match fill_text(&text, &|_| Ok(String::new())) {
            Err(problem) => problem,
            Ok(_) if text.matches("{{").count() > 1 => "it may have one {{claim}}".into(),
            Ok(_) if !(1..=256).contains(&text.len()) => "it must have 1 to 256 bytes".into(),
            Ok(_) => return Ok(Self(text)),
        };
        Err(ClaimError::Invalid(format!("account_external_id: {problem}")))
    }

    pub fn claim(&self) -> Option<&str> {
        Some(self.0.split_once("{{")?.1.split_once("}}")?.0.trim())
    }

    /// An id is only ever compared, so any text will do.
    pub fn filled(&self, claims: &Value) -> Result<String, Denial> {
        let value_of = |name: &str| {
            let missing = || format!("the claim {}, which picks the account, is missing or is no text", quote(name));
            claim_text(claims, name).filter(|text| !text.is_empty()).ok_or_else(missing)
        };
        fill_text(&self.0, &value_of).map_err(|problem| Reason::UnsafeClaim.because(problem))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// A stored rule calls its permissions `template`.
mod stored_access {
    use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};
    use serde_json::{Value, json};

    use crate::claims::UserAccess;

    pub fn serialize<S: Serializer>(access: &UserAccess, to: S) -> Result<S::Ok, S::Error> {
        renamed(json!(access), "permissions", "template").serialize(to)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<UserAccess, D::Error> {
        serde_json::from_value(renamed(Value::deserialize(from)?, "template", "permissions")).map_err(D::Error::custom)
    }

    fn renamed(mut fields: Value, from: &str, to: &str) -> Value {
        if let Some(value) = fields.as_object_mut().and_then(|fields| fields.shift_remove(from)) {
            fields[to] = value;
        }
        fields
    }
}

impl Rule {
    /// Refuses a rule that could never apply, or that would not be valid once filled in.
    pub fn check(conditions: &Map<String, Value>, access: &UserAccess) -> Result<(), ClaimError> {
        Self::check_conditions(conditions).and_then(|()| Self::sample_of(access)?.check())
    }

    /// With a made-up value for each claim.
    pub fn sample_of(access: &UserAccess) -> Result<UserAccess, ClaimError> {
        fill_access(access, &|_| Ok("x".into())).map_err(ClaimError::Invalid)
    }

    fn check_conditions(conditions: &Map<String, Value>) -> Result<(), ClaimError> {
        for (name, wanted) in conditions {
            for wanted in members(wanted).iter().chain(members(wanted).is_empty().then_some(&Value::Null)) {
                match wanted {
                    Value::Object(nested) if !nested.is_empty() => Self::check_conditions(nested)?,
                    Value::String(_) | Value::Number(_) | Value::Bool(_) => {}
                    _ => {
                        let known = "a string, a number, true, false, or an object or a list of these";
                        return Err(ClaimError::Invalid(format!("match: {} needs {known}", quote(name))));
                    }
                }
            }
        }
        Ok(())
    }

    pub fn location(&self) -> Location {
        (self.cluster.clone(), self.account.named())
    }

    /// Rules with the same test match the same logins.
    pub(super) fn test(&self) -> String {
        let mut test = json!([self.cluster, self.conditions, self.when]);
        test.sort_all_objects();
        test.to_string()
    }

    /// How the API shows it among `erased_rules`.
    pub fn as_erased(&self) -> Map<String, Value> {
        let when = self.when.iter().map(|when| ("$when".to_owned(), when.as_str().into()));
        self.conditions.clone().into_iter().chain(when).collect()
    }

    /// Whether a connection that the earlier rule admitted is still as this one would have it.
    pub(super) fn gives_all_of(&self, earlier: &Self) -> bool {
        (&self.account, &self.access, self.erased) == (&earlier.account, &earlier.access, earlier.erased)
            && self.allows_as_many_as(earlier.max_connections)
    }

    pub fn allows_as_many_as(&self, max_connections: Option<NonZeroU32>) -> bool {
        self.max_connections.is_none_or(|own| max_connections.is_some_and(|other| own >= other))
    }

    /// Goes by `match` alone.
    pub fn matches(&self, claims: &Value) -> bool {
        all_hold(&self.conditions, claims)
    }

    pub fn access_of(&self, claims: &Value) -> Result<UserAccess, Denial> {
        let value_of = |name: &str| {
            let text = claim_text(claims, name).unwrap_or_default();
            match is_plain_token(&text) {
                true => Ok(text),
                false => Err(format!("the claim {} is missing, or is not one plain token of a subject", quote(name))),
            }
        };
        let filled = fill_access(&self.access, &value_of).map_err(|problem| Reason::UnsafeClaim.because(problem))?;
        filled
            .check()
            .map_err(|_| Reason::UnsafeClaim.because("the filled-in permissions, grants or tags are not valid"))?;
        Ok(filled)
    }
}

fn fill_access(access: &UserAccess, value_of: &dyn Fn(&str) -> Result<String, String>) -> Result<UserAccess, String> {
    // A token's holder picks neither its role nor its networks.
    let mut fields = json!(access);
    for name in ["permissions", "grants", "tags"] {
        if let Some(template) = fields.get_mut(name) {
            *template = fill(template, value_of)?;
        }
    }
    serde_json::from_value(fields).map_err(|error| error.to_string())
}

fn all_hold(conditions: &Map<String, Value>, claims: &Value) -> bool {
    conditions.iter().all(|(path, wanted)| {
        let is_wanted = |found: &Value| {
            members(wanted).iter().any(|one| one.as_object().map_or(found == one, |nested| all_hold(nested, found)))
        };
        has(claims, path, &is_wanted)
    })
}

/// Whether a dotted path leads to a wanted value. A list on the way stands for each of its members.
fn has(claims: &Value, path: &str, is_wanted: &dyn Fn(&Value) -> bool) -> bool {
    let below = |(dot, _): (usize, &str)| {
        claims
            .get(&path[..dot])
            .is_some_and(|found| members(found).iter().any(|one| has(one, &path[dot + 1..], is_wanted)))
    };
    claims.get(path).map_or_else(|| path.match_indices('.').any(below), |found| members(found).iter().any(is_wanted))
}

fn members(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

/// A claim that is a string or a number.
pub fn claim_text(claims: &Value, path: &str) -> Option<String> {
    match claim(claims, path)? {
        Value::String(text) => Some(text.clone()),
        Value::Number(number) => Some(number.to_string()),
        _ => None,
    }
}

/// Follows a dotted path. A name may itself have dots, as `kubernetes.io` does.
fn claim<'a>(claims: &'a Value, path: &str) -> Option<&'a Value> {
    claims
        .get(path)
        .or_else(|| path.match_indices('.').find_map(|(dot, _)| claim(claims.get(&path[..dot])?, &path[dot + 1..])))
}

/// Replaces each `{{name}}` in the strings of a template. What is put in is not looked at again.
fn fill(template: &Value, value_of: &dyn Fn(&str) -> Result<String, String>) -> Result<Value, String> {
    match template {
        Value::String(text) => fill_text(text, value_of).map(Value::String),
        Value::Array(items) => items.iter().map(|item| fill(item, value_of)).collect(),
        Value::Object(members) => {
            members.iter().map(|(name, value)| Ok((name.clone(), fill(value, value_of)?))).collect()
        }
        other => Ok(other.clone()),
    }
}

fn fill_text(text: &str, value_of: &dyn Fn(&str) -> Result<String, String>) -> Result<String, String> {
    let mut parts = text.split("{{");
    let mut filled = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let closed = part.split_once("}}").filter(|(name, _)| !name.trim().is_empty());
        let (name, rest) = closed.ok_or_else(|| format!("{} has a {{{{ without a claim and }}}}", quote(text)))?;
        filled += &(value_of(name.trim())? + rest);
    }
    Ok(filled)
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::claims::AccountSeed;

    pub fn rule(conditions: Value, template: Value) -> Rule {
        let conditions = conditions.as_object().unwrap().clone();
        let access = serde_json::from_value(json!({"permissions": template})).unwrap();
        Rule::check(&conditions, &access).unwrap();
        let account = RuleAccount::Named(AccountSeed::generate().public().into());
        Rule { conditions, when: None, cluster: "main".into(), account, access, max_connections: None, erased: false }
    }

    #[test]
    fn a_rule_matches_nested_claims_and_members_of_lists() {
        let claims = json!({"groups": ["ops", "dev"], "verified": true, "level": 3,
            "orgs": [{"id": "a", "roles": ["user"]}, {"id": "b", "roles": ["user", "admin"]}], "kubernetes.io": {"namespace": "shop", "pod": {"name": "a"}}});
        for (conditions, expected) in [
            (json!({}), true),
            (json!({"groups": "dev", "verified": true, "level": 3}), true),
            (json!({"kubernetes.io.pod.name": "a"}), true),
            (json!({"kubernetes.io": {"namespace": "shop"}}), true),
            (json!({"groups": "de"}), false),
            (json!({"groups": "dev", "level": 4}), false),
            (json!({"verified": "true"}), false),
            (json!({"kubernetes.io": {"namespace": "other"}}), false),
            (json!({"missing": false}), false),
            (json!({"level": [2, 3], "groups": ["sales", "ops"]}), true),
            (json!({"groups": ["sales", "legal"]}), false),
            (json!({"orgs.id": "b"}), true),
            (json!({"orgs": {"id": "b", "roles": "admin"}}), true),
            (json!({"orgs": {"id": "a", "roles": "admin"}}), false),
            (json!({"orgs": [{"id": "c"}, {"id": "a"}]}), true),
        ] {
            assert_eq!(rule(conditions.clone(), Value::Null).matches(&claims), expected, "{conditions}");
        }
    }

    #[test]
    fn a_claim_is_put_into_permissions_only_as_one_plain_token() {
        let rule = rule(json!({}), json!({"pub": {"allow": ["{{ team }}.{{org.id}}.>"]}}));
        let filled = |team: Value| {
            rule.access_of(&json!({"team": team, "org": {"id": 7}})).map(|access| access.privileges.permissions)
        };
        assert_eq!(filled(json!("{{org")), Ok(json!({"pub": {"allow": ["{{org.7.>"]}})));
        for team in [
            json!("a.b"),
            json!("*"),
            json!("a>"),
            json!("a b"),
            json!("a\u{A0}"),
            json!("$JS"),
            json!("_INBOX_PRIVATE"),
            json!(""),
            json!(["a"]),
            json!(1.5),
            Value::Null,
        ] {
            assert_eq!(filled(team.clone()).unwrap_err().reason, Reason::UnsafeClaim, "{team}");
        }
    }
}
