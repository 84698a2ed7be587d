//! Issuers of OIDC tokens, and the rules that lead a token's claims to an account.

use std::{collections::BTreeSet, path::PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use url::{Host, Url};

use super::{AuthPolicy, AuthRecord, CalloutPolicy, Code, Denial, Failure, Reason, Record};
use crate::claims::{AccountKey, ClaimError, UnixTime, UserAccess, is_plain_token, text::quote};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Issuer {
    pub provider: Provider,
    pub audience: String,
    pub rules: Vec<Rule>,
}

/// Where an issuer's keys come from.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Provider {
    pub issuer: String,
    pub jwks_url: Option<String>,
    pub ca_file: Option<PathBuf>,
    pub bearer_token_file: Option<PathBuf>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Rule {
    pub conditions: Map<String, Value>,
    pub cluster: String,
    pub account: AccountKey,
    /// Its permissions, grants and tags may hold `{{claim}}`.
    #[serde(flatten, with = "stored_access")]
    pub access: UserAccess,
    /// Its account was deleted. It denies, so that its tokens do not fall through to a later rule's account.
    pub erased: bool,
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

impl CalloutPolicy for Issuer {
    fn connection_name(name: &str) -> String {
        format!("issuer/{name}")
    }
}

impl AuthPolicy for Issuer {
    const KIND: &str = "issuer";

    fn accounts(&self) -> BTreeSet<(String, AccountKey)> {
        self.rules.iter().map(|rule| (rule.cluster.clone(), rule.account)).collect()
    }

    fn owner(&self) -> Option<AccountKey> {
        None
    }
}

impl Issuer {
    /// Whether a token with these claims is meant for this issuer.
    pub fn is_addressed_by(&self, claims: &Value) -> bool {
        is_addressed(claims, &self.provider.issuer, &self.audience)
    }

    /// Whether a rule asks for nothing beyond what addresses a token to this issuer. At a public provider, anybody can
    /// get such a token.
    pub fn admits_everybody_by(&self, rule: &Rule) -> bool {
        let is_given = |(name, wanted): (&String, &Value)| match name.as_str() {
            "iss" => *wanted == self.provider.issuer,
            "aud" | "client_id" => *wanted == self.audience,
            _ => false,
        };
        !rule.erased && rule.conditions.iter().all(is_given)
    }

    /// The accounts, with their clusters, that such rules lead to.
    pub fn accounts_open_to_all(&self) -> impl Iterator<Item = (String, AccountKey)> {
        self.rules.iter().filter(|rule| self.admits_everybody_by(rule)).map(|rule| (rule.cluster.clone(), rule.account))
    }

    pub fn check_rules(&self) -> Result<(), ClaimError> {
        let Some(index) = self.rules.iter().filter(|rule| !rule.erased).position(|rule| self.admits_everybody_by(rule))
        else {
            return Ok(());
        };
        Err(ClaimError::Invalid(format!(
            "rules[{index}].match fits every token of the issuer; name a claim other than its iss and audience, such as sub or a group"
        )))
    }

    /// Takes over the erased rules with these conditions. Each stays ahead of every rule that was not ahead of it.
    pub fn keep_erased_rules(&mut self, earlier: &[Rule], kept: &[Map<String, Value>]) -> Result<(), ClaimError> {
        let is_known =
            |conditions: &Map<String, Value>| earlier.iter().any(|rule| rule.erased && rule.conditions == *conditions);
        if let Some(index) = kept.iter().position(|conditions| !is_known(conditions)) {
            return Err(ClaimError::Invalid(format!("erased_rules[{index}] is not one of the issuer's erased rules")));
        }
        let mut place = 0;
        for (index, erased) in
            earlier.iter().enumerate().filter(|(_, rule)| rule.erased && kept.contains(&rule.conditions))
        {
            let was_ahead =
                |rule: &&Rule| earlier[..index].iter().any(|old| !old.erased && old.conditions == rule.conditions);
            place += self.rules[place..].iter().take_while(was_ahead).count();
            self.rules.insert(place, erased.clone());
            place += 1;
        }
        Ok(())
    }
}

/// Which tokens are meant for an issuer, under the issuer's name. If its own record is damaged, this says which tokens
/// may still go on to other issuers.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct IssuerAddress {
    /// The checksum of the issuer's record, so that it counts for no other version of that.
    pub of: i64,
    /// `iss` and the audience, unless it is deleted.
    tokens: Option<(String, String)>,
    expires_at: Option<UnixTime>,
}

impl IssuerAddress {
    pub fn new(record: &AuthRecord<Issuer>, checksum: i64) -> Self {
        let tokens = record.policy.as_ref().map(|issuer| (issuer.provider.issuer.clone(), issuer.audience.clone()));
        Self { of: checksum, tokens, expires_at: record.expires_at() }
    }

    pub fn is_addressed_by(&self, claims: &Value) -> bool {
        self.tokens.as_ref().is_some_and(|(issuer, audience)| is_addressed(claims, issuer, audience))
    }
}

impl Record for IssuerAddress {
    const KIND: &str = "issuer_address";

    fn expires_at(&self) -> Option<UnixTime> {
        self.expires_at
    }
}

fn is_addressed(claims: &Value, issuer: &str, audience: &str) -> bool {
    // Some access tokens, such as Amazon Cognito's, name only the client that they were issued to.
    let audiences = match &claims["aud"] {
        Value::Null => std::slice::from_ref(&claims["client_id"]),
        Value::Array(audiences) => audiences,
        audience => std::slice::from_ref(audience),
    };
    claims["iss"] == issuer && audiences.iter().any(|one| one == audience)
}

impl Provider {
    /// The JWKS, or else the discovery document.
    pub fn first_url(&self) -> Result<Url, Failure> {
        let discovery = || format!("{}/.well-known/openid-configuration", self.issuer.trim_end_matches('/'));
        let field = if self.jwks_url.is_some() { "jwks_url" } else { "issuer, without a jwks_url," };
        key_url(&self.jwks_url.clone().unwrap_or_else(discovery)).ok_or_else(|| {
            Failure::new(
                Code::Malformed,
                format!("{field} must be an https URL, or http on loopback, without a password"),
            )
        })
    }
}

/// Whoever can change keys on their way can log in as anybody.
pub fn key_url(text: &str) -> Option<Url> {
    let url = Url::parse(text).ok().filter(|url| url.username().is_empty() && url.password().is_none())?;
    (url.scheme() == "https" || (url.scheme() == "http" && is_loopback(&url))).then_some(url)
}

pub fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        host => host == Some(Host::Domain("localhost")),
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
            match wanted {
                Value::Object(nested) if !nested.is_empty() => Self::check_conditions(nested)?,
                Value::String(_) | Value::Number(_) | Value::Bool(_) => {}
                _ => {
                    return Err(ClaimError::Invalid(format!(
                        "match: {} needs a string, a number, true, false, or an object of these",
                        quote(name)
                    )));
                }
            }
        }
        Ok(())
    }

    pub fn matches(&self, claims: &Value) -> bool {
        all_hold(&self.conditions, claims)
    }

    pub fn access_of(&self, claims: &Value) -> Result<UserAccess, Denial> {
        let value_of = |name: &str| {
            let text = match claim(claims, name) {
                Some(Value::String(text)) => text.clone(),
                Some(Value::Number(number)) => number.to_string(),
                _ => String::new(),
            };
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
    let mut fields = serde_json::json!(access);
    for name in ["permissions", "grants", "tags"] {
        if let Some(template) = fields.get_mut(name) {
            *template = fill(template, value_of)?;
        }
    }
    serde_json::from_value(fields).map_err(|error| error.to_string())
}

fn all_hold(conditions: &Map<String, Value>, claims: &Value) -> bool {
    conditions.iter().all(|(name, wanted)| {
        let holds = |found: &Value| wanted.as_object().map_or(found == wanted, |nested| all_hold(nested, found));
        claim(claims, name)
            .is_some_and(|found| found.as_array().map_or_else(|| holds(found), |members| members.iter().any(holds)))
    })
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
        Value::String(text) => {
            let mut parts = text.split("{{");
            let mut filled = parts.next().unwrap_or_default().to_owned();
            for part in parts {
                let closed = part.split_once("}}").filter(|(name, _)| !name.trim().is_empty());
                let (name, rest) =
                    closed.ok_or_else(|| format!("{} has a {{{{ without a claim and }}}}", quote(text)))?;
                filled += &(value_of(name.trim())? + rest);
            }
            Ok(filled.into())
        }
        Value::Array(items) => items.iter().map(|item| fill(item, value_of)).collect(),
        Value::Object(members) => {
            members.iter().map(|(name, value)| Ok((name.clone(), fill(value, value_of)?))).collect()
        }
        other => Ok(other.clone()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::claims::AccountSeed;

    fn rule(conditions: Value, template: Value) -> Rule {
        let conditions = conditions.as_object().unwrap().clone();
        let access = serde_json::from_value(json!({"permissions": template})).unwrap();
        Rule::check(&conditions, &access).unwrap();
        Rule { conditions, cluster: "main".into(), account: AccountSeed::generate().public(), access, erased: false }
    }

    #[test]
    fn a_rule_matches_nested_claims_and_members_of_lists() {
        let claims = json!({"groups": ["ops", "dev"], "verified": true, "level": 3, "kubernetes.io": {"namespace": "shop", "pod": {"name": "a"}}});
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
        ] {
            assert_eq!(rule(conditions.clone(), Value::Null).matches(&claims), expected, "{conditions}");
        }
    }

    #[test]
    fn a_rule_has_to_ask_for_more_than_the_issuer_and_the_audience() {
        let provider = Provider { issuer: "idp".into(), jwks_url: None, ca_file: None, bearer_token_file: None };
        for (conditions, is_refused) in [
            (json!({}), true),
            (json!({"iss": "idp"}), true),
            (json!({"iss": "idp", "aud": "nats", "client_id": "nats"}), true),
            (json!({"aud": "another"}), false),
            (json!({"client_id": "app"}), false),
            (json!({"iss": "idp", "sub": "alice"}), false),
        ] {
            let rules = vec![rule(conditions.clone(), Value::Null)];
            let issuer = Issuer { provider: provider.clone(), audience: "nats".into(), rules };
            assert_eq!(issuer.check_rules().is_err(), is_refused, "{conditions}");
        }
    }

    #[test]
    fn an_erased_rule_stays_ahead_of_every_rule_that_was_not_ahead_of_it() {
        // A capital is an erased rule.
        let rules = |names: &str| -> Vec<Rule> {
            let named = |name: char| rule(json!({"sub": name.to_ascii_lowercase()}), Value::Null);
            names.chars().map(|name| Rule { erased: name.is_uppercase(), ..named(name) }).collect()
        };
        let outline = |rules: &[Rule]| Vec::from_iter(rules.iter().map(|rule| (rule.conditions.clone(), rule.erased)));
        let provider = Provider { issuer: "idp".into(), jwks_url: None, ca_file: None, bearer_token_file: None };
        for (new, kept, expected) in [
            ("ace", "bd", Some("aBcDe")),
            ("ace", "d", Some("acDe")),
            ("ace", "", Some("ace")),
            ("eca", "bd", Some("BDeca")),
            ("axce", "bd", Some("aBDxce")),
            ("", "bd", Some("BD")),
            ("ace", "a", None),
        ] {
            let mut issuer = Issuer { provider: provider.clone(), audience: "nats".into(), rules: rules(new) };
            let kept: Vec<_> = rules(kept).into_iter().map(|rule| rule.conditions).collect();
            let outcome = issuer.keep_erased_rules(&rules("aBcDe"), &kept).map(|()| outline(&issuer.rules));
            assert_eq!(outcome.ok(), expected.map(|names| outline(&rules(names))), "{new}");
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

    #[test]
    fn keys_come_only_over_https_or_loopback() {
        for url in ["https://idp.example/keys", "http://127.0.0.1:1/keys", "http://[::1]/", "http://localhost/"] {
            assert!(key_url(url).is_some(), "{url}");
        }
        for url in [
            "http://idp.example/",
            "http://127.0.0.1.example/",
            "http://localhost@idp.example/",
            "https://a:b@idp.example/",
            "file:///keys",
        ] {
            assert!(key_url(url).is_none(), "{url}");
        }
    }
}
