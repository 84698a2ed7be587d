//! Issuers of OIDC tokens, and the rules that lead a token's claims to an account.

use std::{collections::BTreeSet, path::PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use url::{Host, Url};

use super::{Code, Denial, Failure, Reason, Terms};
use crate::claims::{AccountKey, ClaimError, Permissions, text::quote};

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
    /// Permissions that may hold `{{claim}}`.
    pub template: Value,
    /// Its account was deleted. It denies, so that its tokens do not fall through to a later rule's account.
    pub erased: bool,
}

impl Terms for Issuer {
    const KIND: &str = "issuer";

    fn connection_name(name: &str) -> String {
        format!("issuer/{name}")
    }

    fn places(&self) -> BTreeSet<(String, AccountKey)> {
        self.rules.iter().map(|rule| (rule.cluster.clone(), rule.account)).collect()
    }

    fn owner(&self) -> Option<AccountKey> {
        None
    }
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
    /// Refuses a rule that could never apply, or whose permissions would not be valid once filled in.
    pub fn check(conditions: &Map<String, Value>, template: &Value) -> Result<(), ClaimError> {
        for (name, wanted) in conditions {
            match wanted {
                Value::Object(nested) if !nested.is_empty() => Self::check(nested, &Value::Null)?,
                Value::String(_) | Value::Number(_) | Value::Bool(_) => {}
                _ => {
                    return Err(ClaimError::Invalid(format!(
                        "match: {} needs a string, a number, true, false, or an object of these",
                        quote(name)
                    )));
                }
            }
        }
        Permissions::check(fill(template, &|_| Ok("x".into())).map_err(ClaimError::Invalid)?).map(drop)
    }

    pub fn matches(&self, claims: &Value) -> bool {
        all_hold(&self.conditions, claims)
    }

    pub fn permissions(&self, claims: &Value) -> Result<Permissions, Denial> {
        let value_of = |name: &str| {
            let text = match claim(claims, name) {
                Some(Value::String(text)) => text.clone(),
                Some(Value::Number(number)) => number.to_string(),
                _ => String::new(),
            };
            // Each of these would let a token's holder pick other subjects. `$` starts the servers' own.
            let is_unsafe = |c: char| matches!(c, '.' | '*' | '>') || c.is_whitespace() || c.is_control();
            match text.is_empty() || text.len() > 256 || text.starts_with('$') || text.contains(is_unsafe) {
                true => Err(format!("the claim {} is missing, or is not one plain token of a subject", quote(name))),
                false => Ok(text),
            }
        };
        let filled = fill(&self.template, &value_of).map_err(|problem| Reason::UnsafeClaim.because(problem))?;
        Permissions::check(filled).map_err(|_| Reason::UnsafeClaim.because("the filled-in permissions are not valid"))
    }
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
                let (name, rest) = closed
                    .ok_or_else(|| format!("permissions: {} has a {{{{ without a claim and }}}}", quote(text)))?;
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
        Rule::check(&conditions, &template).unwrap();
        Rule { conditions, cluster: "main".into(), account: AccountSeed::generate().public(), template, erased: false }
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
    fn a_claim_is_put_into_permissions_only_as_one_plain_token() {
        let rule = rule(json!({}), json!({"pub": {"allow": ["{{ team }}.{{org.id}}.>"]}}));
        let filled = |team: Value| {
            rule.permissions(&json!({"team": team, "org": {"id": 7}})).map(|permissions| json!(permissions))
        };
        assert_eq!(filled(json!("{{org")), Ok(json!({"pub": {"allow": ["{{org.7.>"]}})));
        for team in [
            json!("a.b"),
            json!("*"),
            json!("a>"),
            json!("a b"),
            json!("a\u{A0}"),
            json!("$JS"),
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
