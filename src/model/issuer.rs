//! Issuers of OIDC tokens.

use std::{
    collections::{BTreeSet, HashMap},
    path::PathBuf,
};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use url::{Host, Url};

use super::{
    AuthPolicy, AuthRecord, CalloutPolicy, Code, Denial, Failure, Location, Reason, Record, Rule, RuleAccount, Search,
    rule::claim_text,
};
use crate::claims::{AccountRef, ClaimError, UnixTime, text::quote};

/// It becomes part of a connection's name.
pub const MAX_SUBJECT_BYTES: usize = 1024;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Issuer {
    pub provider: Provider,
    pub audience: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub subject_claim: Option<String>,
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

impl CalloutPolicy for Issuer {
    fn search(name: &str, _: Option<&Self>) -> Option<Search> {
        Some(Search::Issuer(name.to_owned()))
    }
}

impl AuthPolicy for Issuer {
    const KIND: &str = "issuer";

    fn accounts(&self) -> BTreeSet<(String, AccountRef)> {
        self.rules.iter().filter_map(|rule| Some((rule.cluster.clone(), rule.account.named()?))).collect()
    }

    fn clusters(&self) -> BTreeSet<String> {
        self.rules.iter().map(|rule| rule.cluster.clone()).collect()
    }

    /// A rule's connections are up to date if the rule is still there, and only rules that were ahead of it, and so
    /// did not match, are ahead of it now.
    fn outdated(before: Option<&Self>, after: Option<&Self>) -> Vec<Location> {
        let Some(before) = before else { return Vec::new() };
        let after = after.filter(|after| after.takes_tokens_like(before));
        let first_with: HashMap<String, usize> =
            before.rules.iter().enumerate().rev().map(|(index, rule)| (rule.test(), index)).collect();
        let (mut kept, mut latest_ahead) = (BTreeSet::new(), None);
        for rule in after.iter().flat_map(|after| &after.rules) {
            let Some(&index) = first_with.get(&rule.test()) else { break };
            if latest_ahead < Some(index) && rule.gives_all_of(&before.rules[index]) {
                kept.insert(index);
            }
            latest_ahead = latest_ahead.max(Some(index));
        }
        let outdated = before.rules.iter().enumerate().filter(|(index, _)| !kept.contains(index));
        outdated.map(|(_, rule)| rule.location()).collect()
    }

    fn owner(&self) -> Option<AccountRef> {
        None
    }
}

impl Issuer {
    pub fn subject_claim(&self) -> &str {
        self.subject_claim.as_deref().unwrap_or("sub")
    }

    /// It is empty for a token without a `sub`. A claim that the issuer names has to be there.
    pub fn subject_of(&self, claims: &Value) -> Result<String, Denial> {
        let subject = claim_text(claims, self.subject_claim()).unwrap_or_default();
        if subject.len() > MAX_SUBJECT_BYTES || (subject.is_empty() && self.subject_claim.is_some()) {
            let name = quote(self.subject_claim());
            return Err(
                Reason::UnsafeClaim.because(format!("its claim {name} is no text of 1 to {MAX_SUBJECT_BYTES} bytes"))
            );
        }
        Ok(subject)
    }

    /// Whether it has only what releases without identities know. Those would ignore the rest, and admit more.
    pub fn has_only_plain_rules(&self) -> bool {
        let is_plain =
            |rule: &Rule| rule.when.is_none() && rule.max_connections.is_none() && rule.account.named().is_some();
        self.subject_claim.is_none() && self.rules.iter().all(is_plain)
    }

    fn takes_tokens_like(&self, other: &Self) -> bool {
        self.provider.trust() == other.provider.trust()
            && self.audience == other.audience
            && self.subject_claim() == other.subject_claim()
    }

    /// Whether a token with these claims is meant for this issuer.
    pub fn is_addressed_by(&self, claims: &Value) -> bool {
        is_addressed(claims, &self.provider.issuer, &self.audience)
    }

    /// Whether a rule asks for nothing beyond what addresses a token to this issuer. At a public provider, anybody can
    /// get such a token.
    pub fn admits_everybody_by(&self, rule: &Rule) -> bool {
        let given = self.given_claims();
        let picks_tenant = matches!(&rule.account, RuleAccount::ExternalId(id) if id.claim().is_some_and(|name| given.get(name).is_none()));
        !rule.erased && rule.when.is_none() && !picks_tenant && rule.matches(&given)
    }

    /// The claims that address a token to this issuer.
    pub fn given_claims(&self) -> Value {
        serde_json::json!({"iss": self.provider.issuer, "aud": self.audience, "client_id": self.audience})
    }

    /// The accounts, with their clusters, that such rules lead to.
    pub fn accounts_open_to_all(&self) -> impl Iterator<Item = Location> {
        self.rules.iter().filter(|rule| self.admits_everybody_by(rule)).map(Rule::location)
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
            |conditions: &Map<String, Value>| earlier.iter().any(|rule| rule.erased && rule.as_erased() == *conditions);
        if let Some(index) = kept.iter().position(|conditions| !is_known(conditions)) {
            return Err(ClaimError::Invalid(format!("erased_rules[{index}] is not one of the issuer's erased rules")));
        }
        let mut place = 0;
        for (index, erased) in
            earlier.iter().enumerate().filter(|(_, rule)| rule.erased && kept.contains(&rule.as_erased()))
        {
            let was_ahead = |rule: &&Rule| earlier[..index].iter().any(|old| !old.erased && old.test() == rule.test());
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
    /// What decides whose signatures count.
    pub fn trust(&self) -> (&str, Option<&str>, Option<&PathBuf>) {
        (&self.issuer, self.jwks_url.as_deref(), self.ca_file.as_ref())
    }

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

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{claims::AccountSeed, model::rule::tests::rule};

    fn issuer(rules: Vec<Rule>) -> Issuer {
        let provider = Provider { issuer: "idp".into(), jwks_url: None, ca_file: None, bearer_token_file: None };
        Issuer { provider, audience: "nats".into(), subject_claim: None, rules }
    }

    #[test]
    fn an_edit_outdates_only_the_rules_that_it_may_change_the_outcome_of() {
        let accounts = [(); 4].map(|()| AccountSeed::generate().public());
        // A digit sets the rule's max_connections.
        let of = |names: &str| {
            let rule = |word: &str| Rule {
                account: RuleAccount::Named(accounts[usize::from(word.as_bytes()[0] - b'a')].into()),
                max_connections: word[1..].parse().ok(),
                ..rule(json!({"team": word[..1]}), Value::Null)
            };
            issuer(names.split_whitespace().map(rule).collect())
        };
        let outdated = |after: Option<Issuer>| -> String {
            let found = Issuer::outdated(Some(&of("a b c5")), after.as_ref());
            "abcd"
                .chars()
                .zip(accounts)
                .filter(|(_, key)| found.contains(&("main".into(), Some((*key).into()))))
                .map(|it| it.0)
                .collect()
        };
        for (after, expected) in [
            ("a b c5 d", ""),
            ("a c5", "b"),
            ("a d b c5", "bc"),
            ("b a c5", "a"),
            ("a b c", ""),
            ("a b c6", ""),
            ("a9 b c4", "ac"),
        ] {
            assert_eq!(outdated(Some(of(after))), expected, "{after}");
        }
        assert_eq!(outdated(None), "abc");
        assert_eq!(outdated(Some(Issuer { subject_claim: Some("email".into()), ..of("a b c5") })), "abc");
        assert_eq!(outdated(Some(Issuer { audience: "other".into(), ..of("a b c5") })), "abc");
    }

    #[test]
    fn a_rule_has_to_ask_for_more_than_the_issuer_and_the_audience() {
        for (conditions, is_refused) in [
            (json!({}), true),
            (json!({"iss": "idp"}), true),
            (json!({"iss": "idp", "aud": "nats", "client_id": "nats"}), true),
            (json!({"aud": ["another", "nats"]}), true),
            (json!({"aud": "another"}), false),
            (json!({"client_id": "app"}), false),
            (json!({"iss": "idp", "sub": "alice"}), false),
        ] {
            let rules = vec![rule(conditions.clone(), Value::Null)];
            assert_eq!(issuer(rules).check_rules().is_err(), is_refused, "{conditions}");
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
        for (new, kept, expected) in [
            ("ace", "bd", Some("aBcDe")),
            ("ace", "d", Some("acDe")),
            ("ace", "", Some("ace")),
            ("eca", "bd", Some("BDeca")),
            ("axce", "bd", Some("aBDxce")),
            ("", "bd", Some("BD")),
            ("ace", "a", None),
        ] {
            let mut issuer = issuer(rules(new));
            let kept: Vec<_> = rules(kept).into_iter().map(|rule| rule.conditions).collect();
            let outcome = issuer.keep_erased_rules(&rules("aBcDe"), &kept).map(|()| outline(&issuer.rules));
            assert_eq!(outcome.ok(), expected.map(|names| outline(&rules(names))), "{new}");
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
