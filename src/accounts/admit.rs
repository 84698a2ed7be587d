//! Refuses new claims that servers would acknowledge and not enforce. What an account already has is only warned of,
//! so that it never stands in the way of another change.

use std::collections::HashSet;

use crate::{
    claims::{AccountClaims, Privileges, Release, text::quote},
    clock,
    config::OwnUser,
    delivery::Cluster,
    model::{Account, Code, Failure, Source, check_validity},
    nats::Facts,
};

/// The first tokens of the subjects that claimward's own users need.
const OWN_SUBJECTS: &[&str] = &["$SYS", "$JS", "_INBOX", "claimward"];

/// `before` is the source that the account's present one replaces.
pub(super) fn check_new_source(cluster: &Cluster, account: &Account, before: Option<&Source>) -> Result<(), Failure> {
    let (claims, oldest) = (account.source_claims()?, oldest_release(cluster));
    let before = before.map(|source| account.claims_in(source)).transpose()?;
    let mut problems = claims.dropped_mappings(before.as_ref(), oldest);
    // Other producers write some of these without meaning them, and what they sign cannot be mended here.
    if matches!(account.source, Source::Claims { .. }) {
        let earlier: HashSet<String> = before.iter().flat_map(|before| ignored_settings(cluster, before)).collect();
        problems.extend(ignored_settings(cluster, &claims).into_iter().filter(|problem| !earlier.contains(problem)));
    }
    let beyond = claims.import_beyond_its_share();
    problems.extend(beyond.map(|subject| format!("nats.imports: {} is more than was shared", quote(subject))));
    if let Some(problem) = problems.into_iter().next() {
        return Err(Failure::new(Code::InvalidClaims, problem));
    }
    account.refuse_broken_shares(|_| true)?;
    before.map_or(Ok(()), |before| check_own_users(cluster, account, &before, &claims))
}

/// Refuses a limit that some server would not enforce.
pub(super) fn check_privileges(
    cluster: &Cluster,
    account: &AccountClaims,
    privileges: &Privileges,
) -> Result<(), Failure> {
    let takes_leaf_nodes = account.connection_limit("leaf") != Some(0);
    if !(takes_leaf_nodes && privileges.limits_payload_of_leaf_nodes() && any_server(cluster, ignores_leaf_payload)) {
        return Ok(());
    }
    let detail = "limits.payload does not bind leaf nodes before nats-server 2.11.16 and 2.12.7; leave them out of connection_types";
    Err(Failure::new(Code::InvalidClaims, detail))
}

fn ignores_leaf_payload(facts: &Facts) -> bool {
    facts.takes_leaf_nodes && !facts.limits_leaf_payload()
}

fn any_server(cluster: &Cluster, wanted: fn(&Facts) -> bool) -> bool {
    cluster.link.read(|link| link.roster.members().filter_map(|member| member.facts.as_ref()).any(wanted))
}

/// The settings that servers ignore, including those that depend on an old server's configuration.
pub(super) fn ignored_settings(cluster: &Cluster, claims: &AccountClaims) -> Vec<String> {
    let mut found = claims.ignored_settings(oldest_release(cluster));
    if any_server(cluster, Facts::has_wildcard_gaps) {
        found.extend(claims.wildcard_gaps());
    }
    if any_server(cluster, ignores_leaf_payload) {
        found.extend(claims.payload_limit_on_leaf_nodes());
    }
    if any_server(cluster, |facts| !facts.limits_streams_in_a_tier()) {
        found.extend(claims.stream_limit_in_a_tier());
    }
    found
}

fn check_own_users(
    cluster: &Cluster,
    account: &Account,
    before: &AccountClaims,
    claims: &AccountClaims,
) -> Result<(), Failure> {
    let (settings, defaults) = (cluster.settings(), claims.default_permissions());
    if defaults == before.default_permissions() || !defaults.may_restrict(OWN_SUBJECTS) {
        return Ok(());
    }
    let mut own = settings.config.own_users().filter_map(OwnUser::jwt).filter(|own| own.account == account.key);
    match own.find(|own| !claims.scope_has_permissions(own.issuer).unwrap_or_else(|| own.has_permissions())) {
        None => Ok(()),
        Some(own) => Err(Failure::new(
            Code::ProtectedAccount,
            format!("these default_permissions would bind claimward's own user, {}; give it its own first", own.key),
        )),
    }
}

/// While no server is known, that is the oldest one that is supported.
pub(super) fn oldest_release(cluster: &Cluster) -> Release {
    cluster.link.read(|link| {
        let known = link.roster.members().filter_map(|member| member.facts.as_ref());
        known.map(Facts::release).min().unwrap_or(Release::V2_10)
    })
}

/// The rules that depend on the server: on its clock, and on its version.
pub(super) fn check_against_versions(cluster: &Cluster, claims: &AccountClaims) -> Result<(), Failure> {
    // Readings of a server's clock lag by a second or so, which must not refuse an `nbf` of now.
    for (server, time) in cluster.server_clocks().into_iter().filter(|(_, time)| time.abs_diff(clock::now()) > 2) {
        check_validity(claims, time)
            .map_err(|failure| Failure { detail: format!("by the clock of server {server}, {failure}"), ..failure })?;
    }
    let all_allow_it = cluster.link.read(|link| {
        let mut servers = link.roster.members().filter_map(|member| member.facts.as_ref()).peekable();
        servers.peek().is_some() && servers.all(|facts| facts.allows_overlapping_service_imports())
    });
    if !all_allow_it && claims.service_imports_overlap() {
        let detail = "nats.imports: service imports from different accounts overlap, and not every server is known to allow that";
        return Err(Failure::new(Code::InvalidClaims, detail));
    }
    Ok(())
}

/// Names go into JWTs, lists and servers' logs.
pub fn check_label(field: &str, label: &str, shortest: usize) -> Result<(), Failure> {
    if (shortest..=256).contains(&label.len()) && !label.contains(char::is_control) {
        return Ok(());
    }
    Err(Failure::new(Code::Malformed, format!("{field} must have {shortest} to 256 bytes, and no control characters")))
}

pub(super) const AUTHORITY: &str = "a change to signing_keys, authorization or revocations";
