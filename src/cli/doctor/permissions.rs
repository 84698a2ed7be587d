//! Whether a user may use the subjects that claimward needs, judged as a server would.

use serde_json::Value;

use super::finding::{Status, Verdict};
use crate::nats::{
    AUTH_ERRORS, AUTH_REQUESTS, CONNECTS, DISCONNECTS, REPLIES_TO_SERVERS, SYSTEM_PUBLISH, SYSTEM_SUBSCRIBE,
};

/// Each entry is written as in a permission: a subject, and after a space the queue group if there is one.
pub struct Needs {
    pub publish: &'static [&'static str],
    pub subscribe: &'static [&'static str],
    /// The queue group of every subscription that names none itself.
    pub queue: Option<&'static str>,
}

pub const SYSTEM: Needs = Needs { publish: SYSTEM_PUBLISH, subscribe: SYSTEM_SUBSCRIBE, queue: None };
pub const CALLOUT: Needs =
    Needs { publish: &[REPLIES_TO_SERVERS], subscribe: &[AUTH_REQUESTS], queue: Some("claimward") };

/// Takes the claims of the user, and of its account if they could be had.
pub fn judge(user: &Value, account: Option<&Value>, needs: &Needs) -> Verdict {
    let Some((permissions, holder)) = in_force(user, account) else {
        return Verdict::unchecked(
            "the user has no permissions of its own, and its account's JWT, which may set some, could not be had",
            "put the account's JWT in preload, or start the servers",
        );
    };
    let may_reply = permissions["resp"].is_object();
    // With `resp`, a server no longer reads a missing allow list as "everything".
    let publish = Rules::of(&permissions["pub"], !may_reply);
    let subscribe = Rules::of(&permissions["sub"], true);
    let (no_publish, no_subscribe) =
        (publish.lacking(needs.publish, None), subscribe.lacking(needs.subscribe, needs.queue));

    if may_reply && no_publish == [REPLIES_TO_SERVERS] && no_subscribe.is_empty() {
        return Verdict::warn(
            "it can answer servers only through resp, which limits the number and the time of replies",
            format!("allow publishing to {REPLIES_TO_SERVERS} in {holder}"),
        );
    }
    let is_optional = |subject: &&str| [CONNECTS, DISCONNECTS, AUTH_ERRORS].contains(subject);
    if no_publish.is_empty() && !no_subscribe.is_empty() && no_subscribe.iter().all(is_optional) {
        let loss = match no_subscribe.contains(&CONNECTS) {
            true => {
                "it is not told of new connections, so a revoked user whose JWT is dated past the year 9999 is closed late"
            }
            false => "it is not told of the logins that servers refuse, so `claimward denials` lacks those",
        };
        return Verdict::warn(loss, format!("allow subscribing to {} in {holder}", no_subscribe.join(", ")));
    }
    let lacking: Vec<_> = [("publish to", no_publish), ("subscribe to", no_subscribe)]
        .into_iter()
        .filter(|(_, subjects)| !subjects.is_empty())
        .map(|(action, subjects)| format!("{action} {}", subjects.join(", ")))
        .collect();
    if !lacking.is_empty() {
        Verdict::fail(
            format!("it may not {}", lacking.join(", nor ")),
            format!("allow these subjects in {holder}, and deny no part of them"),
        )
    } else if publish.depends_on_templates(needs.publish, None)
        || subscribe.depends_on_templates(needs.subscribe, needs.queue)
    {
        Verdict::unchecked(
            format!("the outcome depends on templates in {holder}"),
            "issue the user with a key whose subjects are written out",
        )
    } else {
        Verdict::ok("it may use every subject that claimward needs")
    }
}

/// A permissions violation from a server overrides the verdict, which rests on a copy of the account that may be stale.
pub fn with_server_denial(verdict: Verdict, denial: Option<&str>) -> Verdict {
    match denial {
        Some(denial) if verdict.status != Status::Fail => Verdict::fail(
            format!("a server answered: {denial}"),
            "allow the subject in the user's JWT, its scoped signing key, or the account's default_permissions",
        ),
        _ => verdict,
    }
}

/// The permissions that a server applies, and where they are set.
fn in_force<'a>(user: &'a Value, account: Option<&'a Value>) -> Option<(&'a Value, &'static str)> {
    let own = (&user["nats"], "the user's JWT");
    // A server refuses a scoped key's user that has permissions of its own, so these are the ones.
    let Some(account) = account else { return sets_any(own.0).then_some(own) };
    let mut signing_keys = account["nats"]["signing_keys"].as_array().into_iter().flatten();
    let scope = signing_keys.rfind(|key| key.is_object() && key["key"] == user["iss"]);
    let given = scope.map_or(own, |scope| (&scope["template"], "the scoped signing key's template"));
    Some(if sets_any(given.0) {
        given
    } else {
        (&account["nats"]["default_permissions"], "the account's default_permissions")
    })
}

fn sets_any(permissions: &Value) -> bool {
    let has_entries = |rules: &Value| !entries(&rules["allow"]).is_empty() || !entries(&rules["deny"]).is_empty();
    has_entries(&permissions["pub"]) || has_entries(&permissions["sub"]) || permissions["resp"].is_object()
}

fn entries(list: &Value) -> Vec<&str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str).collect()
}

struct Rules<'a> {
    allow: Vec<&'a str>,
    deny: Vec<&'a str>,
}

impl<'a> Rules<'a> {
    fn of(rules: &'a Value, open_by_default: bool) -> Self {
        let mut allow = entries(&rules["allow"]);
        if allow.is_empty() && open_by_default {
            allow.push(">");
        }
        Self { allow, deny: entries(&rules["deny"]) }
    }

    /// The needs that are unmet whatever the templates expand to.
    fn lacking(&self, needs: &[&'static str], queue: Option<&str>) -> Vec<&'static str> {
        let is_lacking = |need: &&str| {
            let may_be_allowed =
                self.allow.iter().any(|entry| is_template(entry) || applies(entry, need, queue, covers));
            !may_be_allowed
                || self.deny.iter().any(|entry| !is_template(entry) && applies(entry, need, queue, overlaps))
        };
        needs.iter().copied().filter(is_lacking).collect()
    }

    fn depends_on_templates(&self, needs: &[&str], queue: Option<&str>) -> bool {
        let is_plainly_allowed = |need: &&str| self.allow.iter().any(|entry| applies(entry, need, queue, covers));
        self.deny.iter().any(|entry| is_template(entry)) || !needs.iter().all(is_plainly_allowed)
    }
}

fn is_template(entry: &str) -> bool {
    entry.contains("{{")
}

/// An entry that names a queue group says nothing about subscriptions outside it.
fn applies(entry: &str, need: &str, queue: Option<&str>, relation: fn(&str, &str) -> bool) -> bool {
    let (need, queue) = need.split_once(' ').map_or((need, queue), |(subject, queue)| (subject, Some(queue)));
    match entry.split_once(' ') {
        Some((subject, group)) => relation(subject, need) && queue.is_some_and(|queue| covers(group.trim(), queue)),
        None => relation(entry, need),
    }
}

/// Whether `outer` matches every subject that `inner` matches.
fn covers(outer: &str, inner: &str) -> bool {
    let mut inner = inner.split('.');
    for token in outer.split('.') {
        match (token, inner.next()) {
            (">", Some(_)) => return true,
            (_, None | Some(">")) => return false,
            (token, Some(other)) if token != "*" && token != other => return false,
            _ => {}
        }
    }
    inner.next().is_none()
}

/// Whether some subject matches both.
fn overlaps(one: &str, other: &str) -> bool {
    let mut other = other.split('.');
    for token in one.split('.') {
        match (token, other.next()) {
            (_, None) => return false,
            (">", _) | (_, Some(">")) => return true,
            (token, Some(other)) if token != "*" && other != "*" && token != other => return false,
            _ => {}
        }
    }
    other.next().is_none()
}
