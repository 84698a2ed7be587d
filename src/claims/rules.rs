//! The rules by which nats-server refuses to load an account. A server acknowledges the push of such an
//! account all the same if it has not loaded it, so they have to be checked here.

use std::{collections::HashMap, net::Ipv6Addr};

use serde_json::Value;

use super::{
    ClaimError, Jwt, Kind,
    jwt::{entries, integer, is_version_1, list, string},
    keys::Key,
    shape, subject,
    text::quote,
};

type Checked = Result<(), ClaimError>;

const MAX_INFO_BYTES: usize = 8 * 1024;

/// Expects claims whose shape has been checked.
pub fn check_account(claims: &Value) -> Checked {
    let nats = &claims["nats"];
    check_imports(list(&nats["imports"]), string(&claims["sub"]))?;
    check_additions(nats)?;
    check_signing_keys(list(&nats["signing_keys"]), is_version_1(claims))?;
    check_permissions("nats.default_permissions", &nats["default_permissions"])?;
    check_mappings(&nats["mappings"])?;
    check_authorization(&nats["authorization"])?;
    check_info("nats", nats)?;
    if nats["trace"].is_object() {
        check_literal("nats.trace.dest", string(&nats["trace"]["dest"]))?;
        require((0..=100).contains(&integer(&nats["trace"]["sampling"])), "nats.trace.sampling", "must be 0 to 100")?;
    }
    let traffic = string(&nats["cluster_traffic"]);
    require(matches!(traffic, "" | "system" | "owner"), "nats.cluster_traffic", "must be system or owner")
}

/// The rules that valid claims can come to break when valid imports and exports are added.
pub fn check_additions(nats: &Value) -> Checked {
    check_service_imports(list(&nats["imports"]))?;
    check_exports(list(&nats["exports"]))?;
    check_limits(nats)
}

fn check_imports(imports: &[Value], account: &str) -> Checked {
    for (index, import) in imports.iter().enumerate() {
        let at = &format!("nats.imports[{index}]");
        let service = is_service(at, import)?;
        let (remote, to, local) = (string(&import["subject"]), string(&import["to"]), string(&import["local_subject"]));
        require(!string(&import["account"]).is_empty(), at, "names no account to import from")?;
        require(!(service && import["allow_trace"] == true), at, "allow_trace is for stream imports")?;
        require(service || import["share"] != true, at, "share is for service imports")?;
        subject::check(at, remote)?;
        if !local.is_empty() {
            require(to.is_empty(), at, "has both to and local_subject")?;
            check_renaming(at, local, remote)?;
        }
        if !string(&import["token"]).is_empty() {
            check_activation(at, import, account, if service && !to.is_empty() { to } else { remote })?;
        }
    }
    Ok(())
}

/// Those from one account may not overlap.
fn check_service_imports(imports: &[Value]) -> Checked {
    let mut services = HashMap::<&str, Vec<String>>::new();
    for import in imports.iter().filter(|import| import["type"] == "service") {
        let (remote, to, local) = (string(&import["subject"]), string(&import["to"]), string(&import["local_subject"]));
        let own = [to, local].into_iter().find(|subject| !subject.is_empty()).unwrap_or(remote);
        let tokens = own.split('.').map(|token| if own == local && reference(token).is_some() { "*" } else { token });
        services.entry(string(&import["account"])).or_default().push(tokens.collect::<Vec<_>>().join("."));
    }
    services.values().try_for_each(|subjects| {
        check_disjoint("nats.imports", &subjects.iter().map(String::as_str).collect::<Vec<_>>())
    })
}

/// Whether service imports from different accounts overlap, which only some servers refuse.
pub fn service_imports_overlap(claims: &Value) -> bool {
    let mut imports = list(&claims["nats"]["imports"]).to_vec();
    for import in &mut imports {
        import["account"] = "one".into();
        import["token"] = Value::Null;
    }
    check_imports(&imports, "").is_err()
}

pub fn check_renaming(at: &str, local: &str, remote: &str) -> Checked {
    subject::check(at, local)?;
    let both_or_neither = subject::ends_open(local) == subject::ends_open(remote);
    require(both_or_neither, at, "subject and local_subject must both end in > or neither")?;
    let stars = subject::stars(remote);
    let references: Vec<i64> = local.split('.').filter_map(reference).collect();
    let known = references.iter().all(|&number| number <= stars as i64);
    require(known, at, "local_subject refers to a * that the subject lacks")?;
    require(
        references.len() + subject::stars(local) == stars,
        at,
        "local_subject needs one * or $n for each * of the subject",
    )
}

pub fn reference(token: &str) -> Option<i64> {
    token.strip_prefix('$')?.parse().ok()
}

fn check_activation(at: &str, import: &Value, account: &str, imported: &str) -> Checked {
    let at = &format!("{at}.token");
    let activation = Jwt::verify(string(&import["token"])).map_err(|error| ClaimError::invalid(at, error))?;
    require(activation.kind() == Kind::Activation, at, "is not an activation JWT")?;
    require(activation.issuer().starts_with(['A', 'O']), at, "is not signed by an account or operator")?;
    let (claims, exporter) = (activation.claims(), string(&import["account"]));
    shape::check_activation(claims, at)?;
    match string(&if activation.is_version_1() { claims } else { &claims["nats"] }["issuer_account"]) {
        "" => {}
        named => check_key::<'A'>(at, named)?,
    }
    let from_exporter = activation.issuer() == exporter || activation.issuer_account() == exporter;
    require(from_exporter, at, "was not issued by the account that is imported from")?;
    require(claims["sub"] == account, at, "was issued for another account")?;
    let kind = &claims["nats"][if activation.is_version_1() { "type" } else { "kind" }];
    require(*kind == import["type"], at, "is for the other type of import")?;
    let granted = string(&claims["nats"]["subject"]);
    subject::check(at, granted)?;
    require(subject::contains(granted, imported), at, "was issued for another subject")
}

fn check_exports(exports: &[Value]) -> Checked {
    let (mut services, mut streams) = (Vec::new(), Vec::new());
    for (index, export) in exports.iter().enumerate() {
        let at = &format!("nats.exports[{index}]");
        let exported = string(&export["subject"]);
        let (response, threshold) = (string(&export["response_type"]), integer(&export["response_threshold"]));
        let latency = &export["service_latency"];
        if is_service(at, export)? {
            let known = matches!(response, "" | "Singleton" | "Stream" | "Chunked");
            require(known, at, "response_type must be Singleton, Stream or Chunked")?;
            require(threshold >= 0, at, "response_threshold is negative")?;
            services.push(exported);
        } else {
            let plain = response.is_empty() && threshold == 0 && latency.is_null() && export["allow_trace"] != true;
            require(plain, at, "response_type, response_threshold, service_latency and allow_trace are for services")?;
            streams.push(exported);
        }
        if latency.is_object() {
            let sampled = match &latency["sampling"] {
                Value::String(word) => word.eq_ignore_ascii_case("headers"),
                rate => (0..=100).contains(&integer(rate)),
            };
            require(sampled, at, "service_latency.sampling must be 1 to 100, or headers")?;
            check_literal(at, string(&latency["results"]))?;
        }
        subject::check(at, exported)?;
        let position = integer(&export["account_token_position"]);
        let token =
            usize::try_from(position).ok().and_then(|position| exported.split('.').nth(position.checked_sub(1)?));
        require(position == 0 || token == Some("*"), at, "account_token_position must point at a * of the subject")?;
        check_info(at, export)?;
    }
    check_disjoint("nats.exports", &services)?;
    check_disjoint("nats.exports", &streams)
}

fn check_limits(nats: &Value) -> Checked {
    let limits = &nats["limits"];
    for kind in ["imports", "exports"] {
        let (count, limit) = (list(&nats[kind]).len() as i64, integer(&limits[kind]));
        let problem = format!("is {limit}, and the account has {count}; a missing limit is 0, and -1 is unlimited");
        require(limit == -1 || count <= limit, &format!("nats.limits.{kind}"), &problem)?;
    }
    if limits["exports"] != -1 && limits["wildcards"] != true {
        let literal = !list(&nats["exports"]).iter().any(|export| subject::has_wildcards(string(&export["subject"])));
        require(literal, "nats.limits.wildcards", "is false, and an export has a wildcard")?;
    }
    require(
        entries(&limits["tiered_limits"]).all(|(tier, _)| !tier.is_empty()),
        "nats.limits.tiered_limits",
        "a tier has no name",
    )
}

fn check_signing_keys(keys: &[Value], version_1: bool) -> Checked {
    keys.iter().enumerate().filter(|(_, key)| version_1 || !key.is_null()).try_for_each(|(index, key)| {
        let at = &format!("nats.signing_keys[{index}]");
        require(key.is_string() || !version_1, at, "must be a string in a JWT of version 1")?;
        require(key.is_string() || key["kind"] == "user_scope", at, "kind must be user_scope")?;
        // A server reads a template's numbers as floats first, and these then round to 2^63.
        let mut numbers = entries(&key["template"]).chain(entries(&key["template"]["resp"]));
        let all_fit = numbers.all(|(_, number)| integer(number).unsigned_abs() < (1 << 63) - 512);
        require(all_fit, at, "a number in its template is too large for servers; -1 is unlimited")?;
        check_key::<'A'>(at, signing_key(key))
    })
}

/// A signing key is a string or, when scoped, an object.
pub fn signing_key(entry: &Value) -> &str {
    entry.as_str().unwrap_or_else(|| string(&entry["key"]))
}

pub fn check_permissions(at: &str, permissions: &Value) -> Checked {
    for (action, rule) in [("pub", "allow"), ("pub", "deny"), ("sub", "allow"), ("sub", "deny")] {
        let at = &format!("{at}.{action}.{rule}");
        for entry in list(&permissions[action][rule]).iter().map(string) {
            match entry.split_once(' ') {
                Some((subject, queue)) if action == "sub" => {
                    subject::check(at, subject).and(subject::check(at, queue))?
                }
                _ => subject::check(at, entry)?,
            }
        }
    }
    Ok(())
}

fn check_mappings(mappings: &Value) -> Checked {
    for (from, destinations) in entries(mappings) {
        let at = &format!("nats.mappings[{}]", quote(from));
        subject::check(at, from)?;
        let mut totals = HashMap::<&str, i64>::new();
        for destination in list(destinations) {
            subject::check(at, string(&destination["subject"]))?;
            let weight = integer(&destination["weight"]);
            require((0..=100).contains(&weight), at, "a weight must be 1 to 100")?;
            let total = totals.entry(string(&destination["cluster"])).or_default();
            *total += if weight == 0 { 100 } else { weight };
            require(*total <= 100, at, "the weights add up to more than 100; a missing one counts as 100")?;
        }
    }
    Ok(())
}

fn check_authorization(authorization: &Value) -> Checked {
    let at = "nats.authorization";
    let (users, accounts) = (list(&authorization["auth_users"]), list(&authorization["allowed_accounts"]));
    require(accounts.is_empty() || !users.is_empty(), at, "has allowed_accounts and no auth_users")?;
    users.iter().try_for_each(|user| check_key::<'U'>(at, string(user)))?;
    if accounts != ["*"] {
        accounts.iter().try_for_each(|account| check_key::<'A'>(at, string(account)))?;
    }
    match string(&authorization["xkey"]) {
        "" => Ok(()),
        xkey => check_key::<'X'>(at, xkey),
    }
}

fn check_info(at: &str, holder: &Value) -> Checked {
    let link = string(&holder["info_url"]);
    let short = string(&holder["description"]).len().max(link.len()) <= MAX_INFO_BYTES;
    require(short, at, "description and info_url may have 8192 bytes each")?;
    require(link.is_empty() || is_url(link), at, "info_url must be a URL with a scheme and a host")
}

/// As Go reads one. The url crate follows browsers, which mend what Go refuses and refuse what it takes.
fn is_url(link: &str) -> bool {
    let (link, fragment) = link.split_once('#').unwrap_or((link, ""));
    let Some((scheme, rest)) = link.split('?').next().and_then(|link| link.split_once("://")) else { return false };
    let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
    let (user, address) = authority.rsplit_once('@').unwrap_or(("", authority));
    let (host, port) = address.rsplit_once(':').filter(|_| !address.ends_with(']')).unwrap_or((address, ""));

    let is_made_of = |text: &str, marks: &str| text.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c));
    let is_host = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        Some(address) => address.parse::<Ipv6Addr>().is_ok(),
        None => {
            let ascii: String = host.chars().filter(char::is_ascii).collect();
            !host.is_empty() && is_made_of(&ascii, "-._~!$&'()*+,;=]<>\"%") && escapes_are(host, |byte| byte > 0x7F)
        }
    };
    is_host
        && scheme.starts_with(|c: char| c.is_ascii_alphabetic())
        && is_made_of(scheme, "+-.")
        && is_made_of(user, "-._~!$&'()*+,;=:@%")
        && port.bytes().all(|byte| byte.is_ascii_digit())
        && [user, path, fragment].iter().all(|part| escapes_are(part, |_| true))
        && !link.contains(|c: char| c.is_ascii_control())
}

/// Whether each `%` stands for a byte, and one that is allowed.
fn escapes_are(text: &str, allowed: impl Fn(u8) -> bool) -> bool {
    let byte = |rest: &str| u8::from_str_radix(rest.get(..2).filter(|digits| !digits.starts_with('+'))?, 16).ok();
    text.split('%').skip(1).all(|rest| byte(rest).is_some_and(&allowed))
}

fn is_service(at: &str, entry: &Value) -> Result<bool, ClaimError> {
    match string(&entry["type"]) {
        "service" => Ok(true),
        "stream" => Ok(false),
        _ => Err(ClaimError::invalid(at, "type must be stream or service")),
    }
}

fn check_disjoint(at: &str, subjects: &[&str]) -> Checked {
    match subject::overlap(at, subjects)? {
        Some((outer, inner)) => Err(ClaimError::invalid(at, format!("{} overlaps {}", quote(outer), quote(inner)))),
        None => Ok(()),
    }
}

fn check_literal(at: &str, literal: &str) -> Checked {
    subject::check(at, literal)?;
    require(!subject::has_wildcards(literal), at, "a subject to publish on cannot have a wildcard")
}

fn check_key<const ROLE: char>(at: &str, key: &str) -> Checked {
    key.parse::<Key<ROLE>>().map(drop).map_err(|error| ClaimError::invalid(at, error))
}

fn require(holds: bool, at: &str, problem: &str) -> Checked {
    if holds { Ok(()) } else { Err(ClaimError::invalid(at, problem)) }
}
