//! Whether each server asks claimward for accounts.
//!
//! A lookup over NATS is seen by doctor itself. One over HTTP reaches only the running claimward, so for a URL
//! resolver its verdict is the only one there is.

use std::net::SocketAddr;

use super::{
    finding::{Finding, Status, Verdict},
    servers::ASK_AGAIN,
    service::Writes,
    survey::Server,
};
use crate::nats::NatsError;

/// Where a URL resolver of this cluster has to point.
pub struct ResolverPath<'a> {
    pub listener: SocketAddr,
    pub cluster: &'a str,
    pub is_default: bool,
}

impl ResolverPath<'_> {
    fn url(&self) -> String {
        match self.is_default && self.has_mem() {
            true => format!("http://{}/jwt/v1/accounts/", self.listener),
            false => format!("http://{}/clusters/{}/jwt/v1/accounts/", self.listener, self.cluster),
        }
    }

    fn has_mem(&self) -> bool {
        self.cluster.to_ascii_lowercase().contains("mem")
    }
}

pub fn examine(path: &ResolverPath, servers: &[Server], writes: &Writes) -> Vec<Finding> {
    let judge = |server: &Server| {
        let name = &server.presence.name;
        resolver(name, &server.looks_up_over_nats, writes, &path.url()).of("resolver").on_server(name)
    };
    let mut findings: Vec<_> = servers.iter().map(judge).collect();
    let all_wired = !findings.is_empty() && findings.iter().all(|finding| finding.verdict.status == Status::Ok);
    findings.push(resolver_url(path, all_wired).of("resolver_url"));
    findings.push(writability(writes).of("writes"));
    if servers.iter().any(|server| server.looks_up_over_nats == Ok(true)) {
        let note = Verdict::warn(
            "under a full or cache resolver, a JWT that is pushed straight to the servers is in force until claimward \
             has pushed its own again; that moment is outside claimward's promise",
            "push through claimward and keep other system users from pushing, or move to the URL resolver",
        );
        findings.push(note.of("direct_pushes"));
    }
    findings
}

pub fn resolver(server: &str, looks_up_over_nats: &Result<bool, NatsError>, writes: &Writes, url: &str) -> Verdict {
    match (writes, looks_up_over_nats) {
        (_, Ok(true)) => Verdict::ok("it has a full or cache resolver, and looks accounts up over NATS"),
        (Writes::NotWired { server: unwired, .. }, _) if unwired == server => Verdict::fail(
            "it does not ask claimward for accounts: its resolver is MEMORY, a URL that points elsewhere, or a URL \
             with \"mem\" in it, which it reads as MEMORY",
            format!("set resolver: URL(\"{url}\"), with no \"mem\" in host or path, or use a full or cache resolver"),
        ),
        (_, Err(error)) => Verdict::unchecked(format!("the probe failed: {error}"), ASK_AGAIN),
        (Writes::Possible, Ok(false)) => {
            Verdict::ok("it has a URL resolver, and the running claimward has seen it ask for an account")
        }
        (Writes::NotWired { .. } | Writes::Refused(_), Ok(false)) => Verdict::unchecked(
            "the running claimward tells only the first reason why it cannot write",
            "mend writes first",
        ),
        (Writes::Unknown(reason), Ok(false)) => Verdict::unchecked(
            format!(
                "no lookup came over NATS, and only claimward can tell its own URL from another or from MEMORY; {reason}"
            ),
            "start claimward with this configuration, and run doctor again",
        ),
    }
}

pub fn resolver_url(path: &ResolverPath, all_wired: bool) -> Verdict {
    if !path.has_mem() {
        return Verdict::ok(format!("a URL resolver can use {}", path.url()));
    }
    let detail = format!("the path /clusters/{}/ has \"mem\" in it, so a server reads its URL as MEMORY", path.cluster);
    if path.is_default {
        Verdict::warn(detail, format!("keep to the short URL, {}", path.url()))
    } else if all_wired {
        Verdict::warn(detail, "keep the resolver that the servers have now")
    } else {
        Verdict::fail(detail, "give the cluster another name, or use a full or cache resolver")
    }
}

pub fn writability(writes: &Writes) -> Verdict {
    match writes {
        Writes::Possible => Verdict::ok("the running claimward can write to this cluster"),
        Writes::NotWired { reason, .. } | Writes::Refused(reason) => Verdict::fail(
            format!("the running claimward cannot write: {reason}"),
            "mend this cluster's other faults; if there are none, read claimward's log",
        ),
        Writes::Unknown(reason) => Verdict::unchecked(reason, "start claimward with this configuration"),
    }
}
