//! Judges each server: whom it trusts, its version, its name and its clock.

use super::{
    finding::{Finding, Verdict},
    survey::{ClockOffset, Server, Survey},
};
use crate::{
    claims::{AccountKey, OperatorKey, trusted_keys},
    config::ClusterConfig,
    nats::{Facts, NatsError, is_at_least, unsupported},
};

/// In seconds. A callout request lives for two.
const NOTABLE_SKEW: f64 = 2.0;
const HARMFUL_SKEW: f64 = 30.0;

pub const ASK_AGAIN: &str = "see that the server is healthy and that system_permissions is ok, and run doctor again";

pub fn examine(cluster: &ClusterConfig, survey: &Survey) -> Vec<Finding> {
    let is_connected = survey.logins.iter().any(|(_, outcome)| outcome.is_ok());
    let mut findings: Vec<_> =
        survey.logins.iter().map(|(url, outcome)| login(url, outcome, is_connected).of("connection")).collect();
    findings.push(roll_call(survey).of("servers"));
    for server in &survey.servers {
        let log = cluster.replication.as_ref().map(|_| sync_interval(&server.facts).of("sync_interval"));
        findings.extend(
            examine_one(cluster, server).into_iter().chain(log).map(|finding| finding.on_server(&server.presence.name)),
        );
    }
    if let Some(own) = cluster.replication.as_ref().filter(|_| !survey.servers.is_empty()) {
        let names = survey.servers.iter().map(|server| &server.presence.name).chain(&survey.silent);
        findings.push(replica_name(&own.server_name, &names.cloned().collect::<Vec<_>>()).of("replica_name"));
    }
    for name in &survey.silent {
        let remedy = "see that it is healthy, and has routes to the cluster's other servers";
        findings.push(Verdict::unchecked("it did not answer the roll call", remedy).of("servers").on_server(name));
    }
    findings
}

fn examine_one(cluster: &ClusterConfig, server: &Server) -> Vec<Finding> {
    let common = [
        version(&server.version, cluster.callout_account().is_some()).of("version"),
        name(&server.presence.name, &server.presence.id).of("server_name"),
        clock(server.offset).of("clock"),
    ];
    let Some(operator) = &cluster.operator else { return common.into() };
    let (trust, system_account) = match &server.facts {
        Ok(facts) => {
            let (current, previous) = (&cluster.seed, &cluster.previous_seed);
            let trust = match current {
                Some(seed) => trust(&facts.trusted, seed.public(), previous.as_ref().map(|seed| seed.public())),
                None => trust_without_seed(&facts.trusted, &trusted_keys(operator.jwt.claims())),
            };
            let ours = cluster.system_account();
            (trust, system_account(facts.system_account, ours))
        }
        Err(error) => {
            let unchecked = || Verdict::unchecked(format!("VARZ failed: {error}"), ASK_AGAIN);
            (unchecked(), unchecked())
        }
    };
    [trust.of("trust"), system_account.of("system_account")].into_iter().chain(common).collect()
}

/// One server that is down is no fault of the setup, as long as another can be reached.
pub fn login(url: &str, outcome: &Result<(), NatsError>, any_connected: bool) -> Verdict {
    const REACH: &str = "start the server, or correct the cluster's url and TLS settings";
    match outcome {
        Ok(()) => Verdict::ok(format!("{url} admits the system user")),
        Err(error @ NatsError::LoginRefused(_)) => Verdict::fail(
            error.to_string(),
            "use credentials of this server's system account that are neither revoked nor expired",
        ),
        Err(error @ NatsError::UserRefused(_)) => Verdict::fail(
            error.to_string(),
            "list the user under the system account's `users` and under `auth_users` in nats.conf, and restart the server",
        ),
        Err(error) if any_connected => Verdict::warn(error.to_string(), REACH),
        Err(error) => Verdict::fail(error.to_string(), REACH),
    }
}

fn sync_interval(facts: &Result<Facts, NatsError>) -> Verdict {
    match facts {
        Ok(facts) if facts.syncs_always => Verdict::ok("JetStream has each write on disk before it acknowledges it"),
        Ok(facts) if facts.jetstream => Verdict::fail(
            "JetStream acknowledges writes before they are on disk, so a power failure can lose changes of the log",
            "set `sync_interval: always` in the server's jetstream block, and restart it",
        ),
        Ok(_) => Verdict::ok("it has no JetStream, and so no copy of the log"),
        Err(error) => Verdict::unchecked(format!("VARZ failed: {error}"), ASK_AGAIN),
    }
}

fn replica_name(own: &str, servers: &[String]) -> Verdict {
    match servers.iter().any(|name| name == own) {
        true => Verdict::ok(format!("this replica is beside {own}")),
        false => Verdict::warn(
            format!("no running server is named {own}; they are {}", servers.join(", ")),
            "start it, or set replication.server_name to the name of the server beside this replica",
        ),
    }
}

fn roll_call(survey: &Survey) -> Verdict {
    match (&survey.roll_call_error, &survey.denial) {
        (Some(NatsError::NoResponders), _) => Verdict::fail(
            "no server listens for system requests in the credentials' account, so it is not their system account",
            "use credentials of the account that the servers have as system_account",
        ),
        (Some(_), Some(denial)) => {
            Verdict::fail(format!("no server could be examined: {denial}"), "mend system_permissions first")
        }
        (Some(error), None) => Verdict::fail(format!("no server could be examined: {error}"), ASK_AGAIN),
        (None, _) if survey.servers.is_empty() => Verdict::unchecked(
            "without a connection, no server's trust, system account, version, name, clock or resolver is known",
            "mend the system user and the connection first",
        ),
        (None, _) => Verdict::ok(format!("{} answered the roll call", survey.servers.len())),
    }
}

const RESTART: &str =
    "give the server claimward's operator JWT and restart it; a reload does not change whom it trusts";

pub fn trust(trusted: &[OperatorKey], key: OperatorKey, previous: Option<OperatorKey>) -> Verdict {
    if trusted.contains(&key) {
        Verdict::ok(format!("it trusts the signing key {key}"))
    } else if previous.is_some_and(|previous| trusted.contains(&previous)) {
        Verdict::warn(
            format!("it trusts only the previous signing key, so the rotation to {key} waits for it"),
            RESTART,
        )
    } else {
        Verdict::fail(format!("it does not trust the signing key {key}"), RESTART)
    }
}

pub fn trust_without_seed(trusted: &[OperatorKey], listed: &[OperatorKey]) -> Verdict {
    let unknown: Vec<_> = listed.iter().filter(|key| !trusted.contains(key)).map(OperatorKey::as_str).collect();
    if unknown.len() == listed.len() {
        Verdict::fail("it trusts no key of the operator JWT", RESTART)
    } else if unknown.is_empty() {
        Verdict::ok("it trusts every key of the operator JWT")
    } else {
        Verdict::warn(format!("it does not trust {}, which the operator JWT lists", unknown.join(", ")), RESTART)
    }
}

pub fn system_account(theirs: Option<AccountKey>, ours: Option<AccountKey>) -> Verdict {
    match theirs {
        Some(key) if theirs == ours => Verdict::ok(format!("it is {key}, the account of the credentials")),
        Some(key) => Verdict::fail(
            format!("it is {key}, and the credentials are of another account"),
            "give every server the same system_account, and claimward a user of it",
        ),
        None => Verdict::unchecked("the server names no system account key", "set system_account on the server"),
    }
}

pub fn version(version: &str, has_callout: bool) -> Verdict {
    const UPGRADE: &str = "upgrade nats-server";
    if !is_at_least(version, &[1]) {
        return Verdict::unchecked(format!("\"{version}\" is not a version"), "run a release of nats-server");
    }
    if let Some(reason) = unsupported(version) {
        return Verdict::fail(reason, UPGRADE);
    }
    let before_2_10_28 = !is_at_least(version, &[2, 10, 28]);
    let early_2_11 = is_at_least(version, &[2, 11]) && !is_at_least(version, &[2, 11, 2]);
    let flaws = [
        (!is_at_least(version, &[2, 10, 27]), "claimward is tested with nothing older than 2.10.27"),
        (
            before_2_10_28 || early_2_11,
            "lowering an account's connection limit can break its JetStream until a restart (fixed in 2.10.28 and 2.11.2)",
        ),
        (
            before_2_10_28 && has_callout,
            "a client that names a key of auth_users skips the callout, and only the sentinel's deny lists stop it",
        ),
    ];
    match flaws.iter().filter(|(applies, _)| *applies).map(|(_, flaw)| *flaw).collect::<Vec<_>>()[..] {
        [] => Verdict::ok(format!("{version} has no bug that doctor knows of")),
        ref flaws => Verdict::warn(format!("{version}: {}", flaws.join("; ")), UPGRADE),
    }
}

/// A server without a name goes by its id.
pub fn name(name: &str, id: &str) -> Verdict {
    if name != id {
        return Verdict::ok("it has one");
    }
    Verdict::warn(
        "it has no server_name, so after a restart claimward can recognise it only by its address",
        "give each server a server_name of its own that outlasts a restart",
    )
}

pub fn clock(offset: Option<ClockOffset>) -> Verdict {
    const REMEDY: &str = "synchronise both clocks, as expiry and revocation compare their times";
    let Some(ClockOffset { at_least, at_most }) = offset else {
        return Verdict::unchecked("its reply does not tell the time", ASK_AGAIN);
    };
    // Only the skew that the round trip cannot explain is held against the server.
    let (skew, direction) = if at_least > 0.0 { (at_least, "ahead of") } else { (-at_most, "behind") };
    let detail = format!("it is {skew:.1} s {direction} this machine's");
    if skew >= HARMFUL_SKEW {
        Verdict::fail(detail, REMEDY)
    } else if skew >= NOTABLE_SKEW {
        Verdict::warn(detail, REMEDY)
    } else if at_least.abs().max(at_most.abs()) < NOTABLE_SKEW {
        Verdict::ok(format!("it is within {NOTABLE_SKEW} s of this machine's"))
    } else {
        Verdict::unchecked("its reply took too long to tell", ASK_AGAIN)
    }
}
