//! A resource's spec in one form, whether a document or the server has it, so that the two can be compared. Pure.

use serde_json::{Value, json};

use super::documents::Kind;
use crate::{
    accounts::check_label,
    claims::{AccountClaims, AccountKey, ShareTerms, UnixTime, UserKey, merge_difference, merge_patch},
    cli::Error,
    http::api::read_issuer,
    logins::{canonical_certificate, check_password_hash},
    model::{
        BanTarget, check_account_name, parse_duration, parse_time, read_access, read_privileges, rfc3339, sha256_hex,
    },
};

/// In a login's form, each stands for its kind of credential.
pub const CREDENTIALS: [&str; 4] = ["password_hash", "token", "nkey", "certificate"];

/// From what the API shows.
pub fn of_view(kind: Kind, view: &Value) -> Result<Value, Error> {
    let pick =
        |names: &[&str]| Value::Object(names.iter().map(|&name| (name.to_owned(), view[name].clone())).collect());
    Ok(without_nulls(match kind {
        Kind::Account => of_claims(serde_json::from_value(view["own_claims"].clone())?),
        Kind::Role => json!(read_privileges(view.clone())?),
        Kind::Share => pick(&["from", "to", "kind", "subject", "as"]),
        Kind::Login => {
            let mut login = pick(&["account", "cluster", "nkey", "certificate", "session", "max_connections"]);
            (login["password_hash"], login["token"]) =
                (view["password_hash_sha256"].clone(), json!((view["method"] == "token").then_some(true)));
            merge_patch(&mut login, &json!(read_access(view.clone())?));
            login
        }
        Kind::Issuer => pick(&[
            "issuer",
            "audience",
            "subject_claim",
            "jwks_url",
            "ca_file",
            "bearer_token_file",
            "rules",
            "erased_rules",
        ]),
        Kind::Ban => pick(&["issuer", "subject", "certificate_sha256", "reason", "expires_at"]),
    }))
}

pub fn of_account(external_id: &str, key: AccountKey, spec: &Value) -> Result<Value, Error> {
    let name = spec["name"].as_str().unwrap_or(external_id);
    let mut claims = AccountClaims::unlimited(key, name)
        .patched(spec.get("claims").filter(|it| it.is_object()).unwrap_or(&json!({})))?;
    check_label("name", claims.name(), 1).and_then(|()| check_account_name(claims.name()))?;
    if !claims.revocations().is_empty() || claims.take_export_revocations().iter().any(|it| !it.is_null()) {
        return Err("nats.revocations: a file holds none, so that no edit of it lifts one; use `users revoke`".into());
    }
    Ok(without_nulls(of_claims(claims.without_overlay([]))))
}

/// An account's claims as a merge patch on those that a new one has.
pub fn claims_patch(key: AccountKey, spec: &Value) -> Value {
    let default = of_claims(AccountClaims::unlimited(key, ""));
    merge_difference(&default["claims"], &spec["claims"]).unwrap_or_else(|| json!({}))
}

pub fn of_role(spec: &Value) -> Result<Value, Error> {
    let role = read_privileges(spec.clone())?;
    role.check_as_role()?;
    Ok(without_nulls(json!(role)))
}

pub fn of_share(spec: &Value) -> Result<Value, Error> {
    let terms: ShareTerms =
        serde_json::from_value(spec.clone()).map_err(|_| "from and to must be accounts with an operator")?;
    terms.check()?;
    Ok(without_nulls(json!(terms)))
}

/// Without a credential it keeps the one that it has.
pub fn of_login(spec: &Value, present: Option<&Value>) -> Result<Value, Error> {
    let access = read_access(spec.clone())?;
    access.check()?;
    let text = |field: &str| spec[field].as_str().map(str::trim);
    text("password_hash").map(check_password_hash).transpose()?;
    let session = text("session").map(parse_duration).transpose().map_err(|problem| format!("session: {problem}"))?;
    let mut login = without_nulls(json!({
        "account": text("account").ok_or("account is missing")?, "cluster": spec["cluster"],
        "password_hash": text("password_hash").map(sha256_hex), "token": (spec["token"] == true).then_some(true),
        "nkey": text("nkey").map(str::parse::<UserKey>).transpose().map_err(|problem| format!("nkey: {problem}"))?,
        "certificate": text("certificate").map(canonical_certificate).transpose()?,
        "session": session.map(|session| format!("{}s", session.as_secs_f64().ceil())), "max_connections": spec["max_connections"],
    }));
    merge_patch(&mut login, &json!(access));
    if spec["max_connections"].as_i64().is_some_and(|max| !(1..=u32::MAX.into()).contains(&max)) {
        return Err("max_connections: must be at least 1".into());
    }
    let advice = "give it a password_hash, nkey or certificate, or make it first with `logins set`";
    match (CREDENTIALS.iter().filter(|name| login.get(name).is_some()).count(), present) {
        (2.., _) => Err("a login has only one of password_hash, token, nkey and certificate".into()),
        (0, None) => Err(format!("this login does not exist, so {advice}").into()),
        (0, Some(present)) => {
            CREDENTIALS.iter().for_each(|&name| login[name] = present[name].clone());
            Ok(without_nulls(login))
        }
        _ if login["token"] == true && present.is_none_or(|present| present["token"] != true) => {
            Err(format!("token: apply hands out no secret, so {advice}").into())
        }
        _ => Ok(login),
    }
}

/// The rules of deleted accounts go on denying, unless the spec lists those to keep or brings such a rule back.
pub fn of_issuer(spec: &Value, present: Option<&Value>) -> Result<Value, Error> {
    let (issuer, mut shown) = read_issuer(spec)?;
    let present = present.unwrap_or(&Value::Null);
    let earlier =
        present.get("rules").and_then(|_| read_issuer(present).ok()).map(|(it, _)| it.rules).unwrap_or_default();
    let is_back = |erased: &Value| {
        let has_it = |rules: &[crate::model::Rule]| rules.iter().any(|rule| json!(rule.as_erased()) == *erased);
        has_it(&issuer.rules) && !has_it(&earlier)
    };
    let erased = spec.get("erased_rules").unwrap_or(&present["erased_rules"]).as_array().into_iter().flatten();
    let kept = Vec::from_iter(erased.filter(|erased| spec.get("erased_rules").is_some() || !is_back(erased)));
    shown["erased_rules"] = json!((!kept.is_empty()).then_some(kept));
    Ok(without_nulls(shown))
}

/// `since` is when the present ban was made, from which an `expires_in` counts.
pub fn of_ban(spec: &Value, present: Option<(&Value, UnixTime)>, now: UnixTime) -> Result<Value, Error> {
    let text = |field: &str| spec[field].as_str();
    let certificate =
        match (text("issuer"), text("subject"), text("certificate_sha256").map(BanTarget::certificate).transpose()?) {
            (Some(_), Some(subject), None) if !subject.is_empty() => None,
            (None, None, Some(BanTarget::Certificate(sha256))) => Some(sha256),
            _ => return Err("a ban needs issuer and subject, or else certificate_sha256".into()),
        };
    text("reason").map(|reason| check_label("reason", reason, 0)).transpose()?;
    let mut ban = json!({"issuer": spec["issuer"], "subject": spec["subject"], "certificate_sha256": certificate, "reason": spec["reason"]});
    let expires_at = match (text("expires_in"), text("expires_at")) {
        (Some(_), Some(_)) => return Err("expires_at: give this or expires_in, not both".into()),
        (None, time) => time.map(parse_time).transpose().map_err(|problem| format!("expires_at: {problem}"))?,
        (Some(lifetime), None) => {
            /// Between working out the end here, and the commit.
            const SLACK: u64 = 60;
            let lifetime =
                parse_duration(lifetime).map_err(|problem| format!("expires_in: {problem}"))?.as_secs() as UnixTime;
            let ends = |(present, since): (&Value, UnixTime)| {
                let end = parse_time(present["expires_at"].as_str()?).ok()?;
                let is_the_same = ban.as_object()?.iter().all(|(name, value)| present[name] == *value);
                (is_the_same && end.abs_diff(since + lifetime) <= SLACK).then_some(end)
            };
            present.and_then(ends).or(Some(now + lifetime + 1))
        }
    };
    ban["expires_at"] = json!(expires_at.and_then(rfc3339));
    Ok(without_nulls(ban))
}

/// Each value that differs, with its path. Lists of mappings are compared item by item.
pub fn differences<'a>(path: &str, before: &'a Value, after: &'a Value) -> Vec<(String, &'a Value, &'a Value)> {
    let has_mappings = |value: &Value| value.as_array().is_some_and(|items| items.iter().any(Value::is_object));
    let names = |value: &'a Value| value.as_object().into_iter().flatten().map(|(name, _)| name);
    let mut found = Vec::new();
    if before == after {
        return found;
    } else if [before, after].iter().all(|it| it.is_object() || it.is_null()) {
        for name in names(before).chain(names(after).filter(|name| before.get(name).is_none())) {
            found.extend(differences(&super::yaml::join(path, name), &before[name], &after[name]));
        }
    } else if [before, after].iter().all(|it| has_mappings(it) || it.is_null()) {
        let length = |value: &Value| value.as_array().map_or(0, Vec::len);
        (0..length(before).max(length(after)))
            .for_each(|n| found.extend(differences(&format!("{path}[{n}]"), &before[n], &after[n])));
    }
    if found.is_empty() { vec![(path.to_owned(), before, after)] } else { found }
}

fn of_claims(mut claims: AccountClaims) -> Value {
    claims.take_export_revocations();
    let mut spec = json!({"claims": claims.json()});
    merge_patch(&mut spec, &json!({"claims": {"sub": null, "nats": {"type": null, "version": null}}}));
    spec
}

fn without_nulls(value: Value) -> Value {
    match value {
        Value::Array(items) => items.into_iter().map(without_nulls).collect(),
        Value::Object(fields) => Value::Object(
            fields.into_iter().filter(|(_, it)| !it.is_null()).map(|(name, it)| (name, without_nulls(it))).collect(),
        ),
        other => other,
    }
}
