//! A change to each field of the claims, and what it does to a client and a leaf node that are connected.
//!
//! `@self`, `@partner`, `@stranger`, `@signer`, `@user` and `@token` stand for a row's own keys and activation.

use self::{Effect::*, Who::*};
use crate::callout::harness::*;

pub struct Row {
    /// Laid over an unlimited account.
    pub before: Value,
    pub change: Value,
    pub effect: Effect,
    /// Another account's `nats`, if the row needs one.
    pub partner: Value,
    /// The `nats` of the user that the client and the leaf node connect as.
    pub user: Value,
}

#[derive(Clone)]
pub enum Effect {
    /// 422, with these words.
    Refused(&'static str),
    /// The server holds the new JWT, and both connections stay.
    Nothing,
    /// Both connections are gone at the 200.
    Closes,
    /// The server closes both by a timer.
    ClosesSoon,
    ClosesLeaf,
    Stops(Probe),
    Starts(Probe),
}

#[derive(Clone)]
pub enum Probe {
    /// A message from the first reaches the second, each with the subject that it sees.
    Message((Who, &'static str), (Who, &'static str)),
    /// The actor's message of 100 bytes is taken.
    LargeMessage,
    /// The actor's second reply reaches the partner.
    SecondReply,
    LatencyReport,
    /// The partner's service is told which user calls it.
    CallerShown,
    /// The partner's trace of a message to this subject goes on into the account.
    TracedAcross(&'static str),
    /// A message that asks to be traced is reported to the account's `trace` subject.
    TraceReport,
    /// The callout's request for the next login is sealed.
    SealedCallout,
    /// A stream with these settings is made.
    Stream(Value),
    Consumer(Value),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Who {
    /// The client, and then a client of the leaf node.
    Actor,
    /// A user of the same account, with permissions of its own.
    Peer,
    Partner,
}

pub fn rows(version: Version) -> Vec<Row> {
    [
        identity(),
        limits(version),
        jetstream(version),
        imports(version),
        exports(version),
        signing_keys(),
        permissions(),
        routing(version),
    ]
    .into_iter()
    .flatten()
    .collect()
}

fn identity() -> Vec<Row> {
    let by_name = json!({"pub": {"allow": ["{{account-name()}}.>", "sync"]}});
    let by_tag = json!({"pub": {"allow": ["{{account-tag(region)}}.>", "sync"]}});
    let in_region = merged(scope(json!({"template": by_tag})), json!({"tags": ["region:east"]}));
    vec![
        top(json!({"aud": "all"}), Nothing),
        top(json!({"name": "renamed"}), Nothing),
        top(json!({"tags": ["a"]}), Nothing),
        top(json!({"iat": 1, "iss": "@signer", "jti": "mine"}), Nothing),
        top(json!({"exp": "@soon"}), ClosesSoon),
        top(json!({"nbf": now() + 3600}), Refused("nbf")),
        top(json!({"sub": "@stranger"}), Refused("sub")),
        top(json!({"type": "account"}), Refused("type")),
        row(json!({}), json!({"type": "user"}), Refused("nats.type")),
        row(json!({}), json!({"version": 3}), Refused("nats.version")),
        row(json!({}), json!({"description": "new", "info_url": "https://example.com"}), Nothing),
        Row { change: json!({"name": "renamed"}), ..row(scope(json!({"template": by_name})), json!({}), Closes) }
            .scoped(),
        row(in_region.clone(), json!({"tags": ["region:west"]}), Closes).scoped(),
        row(in_region, json!({"tags": ["region:east", "plan:gold"]}), Nothing).scoped(),
    ]
}

fn limits(version: Version) -> Vec<Row> {
    let limit = |limits: Value, effect| row(json!({}), json!({"limits": limits}), effect);
    let sharing = json!({"exports": [stream("a.*")], "imports": [import(stream("news"))], "limits": {"exports": 5}});
    let refused = |limits: Value, words| row(sharing.clone(), json!({"limits": limits}), Refused(words));
    let bearer = merged(unlimited_user(), json!({"bearer_token": true}));
    vec![
        limit(json!({"subs": 1}), ClosesSoon),
        limit(json!({"payload": 64}), by_version(version, Refused("leaf nodes"), Stops(Probe::LargeMessage))),
        limit(json!({"payload": 64, "leaf": 0}), ClosesLeaf),
        limit(json!({"data": 1024}), Refused("nats.limits.data")),
        limit(json!({"conn": 0}), Closes),
        limit(json!({"leaf": 0}), ClosesLeaf),
        limit(json!({"conn": 10, "leaf": 1}), Nothing),
        Row { user: bearer, ..limit(json!({"disallow_bearer": true}), Closes) },
        refused(json!({"imports": 0}), "nats.limits.imports"),
        refused(json!({"exports": 0}), "nats.limits.exports"),
        refused(json!({"wildcards": false}), "nats.limits.wildcards"),
    ]
}

fn jetstream(version: Version) -> Vec<Row> {
    let roomy = json!({"mem_storage": MIB / 4, "disk_storage": MIB / 4, "streams": -1, "consumer": -1});
    let stream = |storage: &str| Probe::Stream(json!({"storage": storage, "max_bytes": 4096}));
    let cases = [
        (json!({"mem_storage": 1024}), stream("memory")),
        (json!({"disk_storage": 1024}), stream("file")),
        (json!({"mem_max_stream_bytes": 1024}), stream("memory")),
        (json!({"disk_max_stream_bytes": 1024}), stream("file")),
        (json!({"streams": 1}), stream("memory")),
        (json!({"max_bytes_required": true}), Probe::Stream(json!({"storage": "memory"}))),
        (json!({"consumer": 1}), Probe::Consumer(json!({}))),
        (json!({"max_ack_pending": 10}), Probe::Consumer(json!({"max_ack_pending": 100}))),
    ];
    let flat = |limits: &Value| json!({"limits": limits});
    let tiered = |limits: &Value| json!({"limits": {"tiered_limits": {"R1": limits}}});
    let mut rows = vec![row(tiered(&roomy), flat(&json!({"streams": 1})), Refused("beside tiered_limits"))];
    for (limits, probe) in cases {
        rows.push(row(flat(&roomy), flat(&limits), Stops(probe.clone())));
        let on_2_10 = if limits["streams"] == 1 { Refused("2.12.5") } else { Stops(probe.clone()) };
        rows.push(row(tiered(&roomy), tiered(&limits), by_version(version, on_2_10, Stops(probe))));
    }
    rows
}

fn imports(version: Version) -> Vec<Row> {
    let exports = json!({"exports": [stream("news"), merged(stream("paid"), json!({"token_req": true})), service()]});
    let edit = |before: Value, change: Value, effect| {
        let (before, after) = (import(before.clone()), merged(import(before), change));
        Row { partner: exports.clone(), ..row(json!({"imports": [before]}), json!({"imports": [after]}), effect) }
    };
    let hears = |sent, heard| Probe::Message((Partner, sent), (Actor, heard));
    let calls = |sent| Probe::Message((Actor, sent), (Partner, "help"));
    vec![
        edit(stream("news"), json!({"subject": "other"}), Stops(hears("news", "news"))),
        edit(stream("news"), json!({"account": "@stranger"}), Stops(hears("news", "news"))),
        edit(stream("news"), json!({"type": "service"}), Stops(hears("news", "news"))),
        edit(stream("news"), json!({"to": "far"}), Starts(hears("news", "far.news"))),
        edit(stream("paid"), json!({"token": "@token"}), Starts(hears("paid", "paid"))),
        edit(service(), json!({"local_subject": "ask"}), Stops(calls("help"))),
        edit(service(), json!({"local_subject": "ask"}), Starts(calls("ask"))),
        edit(service(), json!({"share": true}), Starts(Probe::CallerShown)),
        edit(stream("news"), json!({"name": "named", "allow_trace": true}), traced(version, "news")),
    ]
}

fn exports(version: Version) -> Vec<Row> {
    let edit = |before: Value, imported: Value, change: Value, effect| Row {
        partner: json!({"imports": [merged(imported, json!({"account": "@self"}))]}),
        ..row(json!({"exports": [before]}), json!({"exports": [merged(before.clone(), change)]}), effect)
    };
    let stops = |subject| Stops(Probe::Message((Actor, subject), (Partner, subject)));
    let news = |change| edit(stream("news.*"), stream("news.a"), change, stops("news.a"));
    let help = |change, effect| edit(service(), service(), change, effect);
    let (paid, token) = (merged(stream("paid"), json!({"token_req": true})), json!({"token": "@token"}));
    let described = json!({"name": "n", "description": "d", "info_url": "https://example.com", "advertise": true});
    vec![
        news(json!({"subject": "other"})),
        news(json!({"type": "service"})),
        news(json!({"token_req": true})),
        news(json!({"account_token_position": 2})),
        edit(paid, merged(stream("paid"), token), json!({"revocations": {"@partner": now() + 60}}), stops("paid")),
        help(json!({"token_req": true}), Stops(Probe::Message((Partner, "help"), (Actor, "help")))),
        help(json!({"response_type": "Stream"}), Starts(Probe::SecondReply)),
        help(json!({"response_threshold": 1_000_000}), Refused("response_threshold")),
        help(json!({"service_latency": {"sampling": 100, "results": "latency"}}), Starts(Probe::LatencyReport)),
        help(described, Nothing),
        help(json!({"allow_trace": true}), traced(version, "help")),
    ]
}

fn signing_keys() -> Vec<Row> {
    let edit = |change: Value, effect| row(scope(json!({})), scope(change), effect).scoped();
    let templates = [
        json!({"pub": {"allow": ["a"]}}),
        json!({"pub": {"deny": ["a"]}}),
        json!({"sub": {"allow": ["a"]}}),
        json!({"sub": {"deny": ["a"]}}),
        json!({"resp": {"max": 1, "ttl": 1_000_000}}),
        json!({"subs": 100}),
        json!({"payload": 1000}),
        json!({"src": ["192.0.2.0/24"]}),
        json!({"times": [{"start": "08:00:00", "end": "08:00:01"}]}),
        json!({"times_location": "UTC"}),
        json!({"bearer_token": true}),
        json!({"allowed_connection_types": ["MQTT"]}),
    ];
    let mut rows = vec![
        row(json!({}), json!({"signing_keys": []}), Closes),
        row(json!({}), json!({"revocations": {"@user": now() + 60}}), Closes),
        edit(json!({"key": "@stranger"}), Closes),
        edit(json!({"role": "other", "description": "new"}), Closes),
        edit(json!({"kind": "other"}), Refused("kind")),
        edit(json!({"template": {"pub": {"allow": []}}}), Refused("empty list")),
        edit(json!({"template": {"data": 1024}}), Refused("template.data")),
        edit(json!({"template": {"proxy_required": true}}), Refused("proxy_required")),
    ];
    rows.extend(templates.map(|template| edit(json!({"template": template}), Closes)));
    rows
}

fn permissions() -> Vec<Row> {
    let defaults = |permissions: Value| json!({"default_permissions": permissions});
    let edit = |permissions: Value, effect| row(json!({}), defaults(permissions), effect);
    let (sends, hears) = (Probe::Message((Actor, "a"), (Peer, "a")), Probe::Message((Peer, "a"), (Actor, "a")));
    let own = merged(unlimited_user(), json!({"pub": {"deny": ["b"]}}));
    let callout = |more: Value| json!({"authorization": merged(json!({"auth_users": ["@user"]}), more)});
    vec![
        edit(json!({"pub": {"deny": ["a"]}}), Stops(sends.clone())),
        edit(json!({"pub": {"allow": ["sync"]}}), Stops(sends.clone())),
        edit(json!({"sub": {"deny": ["a"]}}), Stops(hears.clone())),
        edit(json!({"sub": {"allow": ["sync"]}}), Stops(hears)),
        edit(json!({"resp": {"max": 1, "ttl": 1_000_000_000}, "pub": {"allow": ["sync"]}}), Stops(sends.clone())),
        row(defaults(json!({"pub": {"deny": ["a"]}})), defaults(Value::Null), Starts(sends)),
        Row { user: own, ..edit(json!({"pub": {"deny": ["a"]}}), Nothing) },
        edit(json!({"sub": {"allow": []}}), Refused("empty list")),
        edit(json!({"pub": {"deny": ["a.>.b"]}}), Refused("not a subject")),
        row(json!({}), json!({"authorization": {"auth_users": [Key::user().public()]}}), Closes),
        row(json!({}), callout(json!({})), Nothing),
        row(callout(json!({})), callout(json!({"allowed_accounts": ["@stranger"]})), Nothing),
        row(
            callout(json!({})),
            callout(json!({"xkey": nkeys::XKey::new().public_key()})),
            Starts(Probe::SealedCallout),
        ),
    ]
}

fn routing(version: Version) -> Vec<Row> {
    let to = |destination: Value| json!({"mappings": {"a": [merged(json!({"subject": "b"}), destination)]}});
    let edit = |destination: Value, effect| row(to(json!({})), to(destination), effect);
    let arrives_as = |subject| Probe::Message((Actor, "a"), (Peer, subject));
    let since_2_11 = |effect| by_version(version, Refused("2.11"), effect);
    vec![
        edit(json!({"subject": "c"}), Starts(arrives_as("c"))),
        edit(json!({"weight": 1}), Starts(arrives_as("a"))),
        edit(json!({"cluster": "elsewhere"}), Stops(arrives_as("b"))),
        edit(json!({"subject": "c.$1"}), Refused("nats.mappings[\"a\"]")),
        row(to(json!({})), json!({"mappings": null}), Stops(arrives_as("b"))),
        row(json!({}), json!({"trace": {"dest": "traces", "sampling": 100}}), since_2_11(Starts(Probe::TraceReport))),
        // A single server replicates nothing, so `fields` has a test of its own for the effect.
        row(json!({}), json!({"cluster_traffic": "owner"}), since_2_11(Nothing)),
    ]
}

fn by_version(version: Version, oldest: Effect, newest: Effect) -> Effect {
    if matches!(version, Version::Oldest) { oldest } else { newest }
}

/// 2.10 traces nothing.
fn traced(version: Version, subject: &'static str) -> Effect {
    by_version(version, Nothing, Starts(Probe::TracedAcross(subject)))
}

impl Row {
    /// A scoped key's user has no limits of its own.
    fn scoped(self) -> Self {
        Self { user: json!({}), ..self }
    }
}

fn row(before: Value, change: Value, effect: Effect) -> Row {
    let (before, change) = (json!({"nats": before}), json!({"nats": change}));
    Row { before, change, effect, partner: Value::Null, user: unlimited_user() }
}

fn top(change: Value, effect: Effect) -> Row {
    Row { change, ..row(json!({}), json!({}), effect) }
}

pub fn unlimited_user() -> Value {
    json!({"subs": -1, "data": -1, "payload": -1})
}

fn scope(fields: Value) -> Value {
    json!({"signing_keys": [merged(json!({"kind": "user_scope", "key": "@signer", "role": "app"}), fields)]})
}

fn stream(subject: &str) -> Value {
    json!({"subject": subject, "type": "stream"})
}

fn service() -> Value {
    json!({"subject": "help", "type": "service"})
}

fn import(what: Value) -> Value {
    merged(what, json!({"account": "@partner"}))
}
