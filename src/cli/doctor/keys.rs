//! What the keys and JWTs of the configuration say by themselves.

use serde_json::Value;
use url::Url;

use super::finding::{Finding, Verdict};
use crate::{
    claims::{Operator, UnixTime},
    config::{ClusterConfig, ConfigError, MasterKey, OwnUser},
    model::rfc3339,
};

const EXPIRY_NOTICE: UnixTime = 14 * 24 * 3600;

pub fn master_key(key: Option<&Result<MasterKey, ConfigError>>) -> Verdict {
    match key {
        Some(Ok(_)) => Verdict::ok("it can be read"),
        Some(Err(error)) => Verdict::fail(error.to_string(), "restore the key that the stored secrets are sealed with"),
        None => Verdict::warn(
            "there is none, so whatever needs a stored secret is refused",
            "set master_key_file or CLAIMWARD_MASTER_KEY",
        ),
    }
}

pub fn examine(cluster: &ClusterConfig, operator: &Operator, now: UnixTime) -> Vec<Finding> {
    let renewal = "issue it again, give it to claimward and to every server, and restart the servers";
    let mut findings = vec![
        signing_key(cluster).of("signing_key"),
        system_credentials(cluster, now).of("system_credentials"),
        expiry("the operator JWT", operator.expires_at(), now, renewal).of("operator_expiry"),
        account_server_url(&operator.jwt.claims()["nats"]["account_server_url"]).of("account_server_url"),
    ];
    for push in &cluster.preload {
        // Only a warning, since after a rotation the store has a newer JWT than the file.
        let verdict = match push.trusted_issuer(operator) {
            Ok(_) => Verdict::ok(format!("account {} is signed by a key of the operator", push.key)),
            Err(failure) => Verdict::warn(
                format!("account {}: {}", push.key, failure.detail),
                "replace the file, or a claimward with an empty store cannot serve this account",
            ),
        };
        findings.push(verdict.of("preload"));
    }
    findings
}

/// A seed that the operator JWT does not list keeps the configuration from loading.
fn signing_key(cluster: &ClusterConfig) -> Verdict {
    match &cluster.seed {
        Some(seed) => Verdict::ok(format!("the operator JWT lists {}", seed.public())),
        None => Verdict::warn(
            "there is no operator seed, so revocations and whatever else needs a signature are refused",
            "set operator_seed_file or NATS_OPERATOR_SEED",
        ),
    }
}

fn system_credentials(cluster: &ClusterConfig, now: UnixTime) -> Verdict {
    const REMEDY: &str = "give claimward new credentials of a user of the system account";
    match cluster.system_user.as_ref().map(OwnUser::jwt) {
        Ok(None) => Verdict::ok("they are those of a user in nats.conf"),
        Ok(Some(user)) => {
            let what = format!("the user of account {}", user.account);
            expiry(&what, user_expiry(user.jwt.claims()), now, REMEDY)
        }
        Err(problem) => Verdict::fail(problem, REMEDY),
    }
}

pub fn user_expiry(claims: &Value) -> Option<UnixTime> {
    claims["exp"].as_i64().filter(|&time| time > 0)
}

pub fn expiry(what: &str, expires_at: Option<UnixTime>, now: UnixTime, remedy: &str) -> Verdict {
    let Some(time) = expires_at else { return Verdict::ok(format!("{what} does not expire")) };
    let when = rfc3339(time).unwrap_or_else(|| time.to_string());
    if time <= now {
        Verdict::fail(format!("{what} expired at {when}"), remedy)
    } else if time <= now.saturating_add(EXPIRY_NOTICE) {
        Verdict::warn(format!("{what} expires at {when}"), remedy)
    } else {
        Verdict::ok(format!("{what} is valid until {when}"))
    }
}

/// No part of the URL is shown.
pub fn account_server_url(url: &Value) -> Verdict {
    const REMEDY: &str = "replace that secret, and issue the operator JWT again without it; give it to `nsc push -u`";
    let Some(text) = url.as_str().filter(|text| !text.is_empty()) else {
        return Verdict::ok("the operator JWT has none");
    };
    match Url::parse(text).ok().filter(Url::has_host) {
        Some(url) if !url.username().is_empty() || url.password().is_some() => {
            Verdict::fail("it holds credentials, and the operator JWT is public", REMEDY)
        }
        Some(url) if url.query().is_some() || text.contains('@') => {
            Verdict::warn("it has a query or an @, which may hold a secret, and the operator JWT is public", REMEDY)
        }
        Some(_) => Verdict::ok("it holds no credentials"),
        None => Verdict::unchecked("it is not a URL", "read it with `nsc describe operator`, and correct it"),
    }
}
