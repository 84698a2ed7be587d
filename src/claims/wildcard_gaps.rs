//! A fault of nats-server from 2.10.22 until 2.11.12 and 2.12.4. In a list of permissions, a last `*` misses a token with
//! which a longer entry goes on: beside `a.b.c`, `a.*` does not match `a.b`. That holds for denials too.

use std::collections::BTreeSet;

use serde_json::Value;

use super::jwt::{list, string};

/// Subscriptions themselves are checked by other code, but the messages for a wildcard subscription are not.
const AFFECTED: [(&str, &str); 3] = [("pub", "allow"), ("pub", "deny"), ("sub", "deny")];

/// Adds what such servers would miss. It is implied by what is there, so it changes nothing for the others.
pub(super) fn close_gaps(permissions: &mut Value) {
    for (action, rule) in AFFECTED {
        let missing = gaps(&permissions[action][rule]);
        if !missing.is_empty()
            && let Value::Array(entries) = &mut permissions[action][rule]
        {
            entries.extend(missing.into_iter().map(Value::from));
        }
    }
}

/// The name of each list that has a gap, with a subject in that.
pub(super) fn lists_with_gaps(permissions: &Value) -> impl Iterator<Item = (String, String)> {
    AFFECTED
        .into_iter()
        .filter_map(|(action, rule)| Some((format!("{action}.{rule}"), gaps(&permissions[action][rule]).pop_first()?)))
}

/// Whether such a server misses that this entry of the list has the subject.
pub(super) fn is_missed(entries: &Value, entry: &str, subject: &str) -> bool {
    let last = subject.rsplit('.').next().unwrap_or_default();
    let Some(start) = entry.strip_suffix('*').filter(|start| start.is_empty() || start.ends_with('.')) else {
        return false;
    };
    list(entries).iter().any(|other| string(other).starts_with(&format!("{start}{last}.")))
}

fn gaps(entries: &Value) -> BTreeSet<String> {
    let written = || list(entries).iter().map(string).filter(|entry| !entry.contains(' '));
    let mut gaps = BTreeSet::new();
    if !written().any(|entry| entry.ends_with('*')) {
        return gaps;
    }
    let all: Vec<Vec<&str>> = written().map(|entry| entry.split('.').collect()).collect();
    let is_wildcard = |token: &str| matches!(token, "*" | ">");
    let may_be_same = |(one, other): (&&str, &&str)| {
        one == other || (!is_wildcard(one) && !is_wildcard(other) && (one.contains("{{") || other.contains("{{")))
    };
    for entry in &all {
        let Some((&"*", start)) = entry.split_last() else { continue };
        for longer in all.iter().filter(|other| other.len() > entry.len() && !is_wildcard(other[start.len()])) {
            if start.iter().zip(longer).all(may_be_same) {
                gaps.insert([start, &[longer[start.len()]]].concat().join("."));
            }
        }
    }
    written().for_each(|entry| _ = gaps.remove(entry));
    gaps
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_gap_is_the_subject_at_which_a_longer_entry_passes_a_last_wildcard() {
        for (entries, expected) in [
            (json!(["a.*", "a.b.c", "a.d.>", "x.y.z"]), vec!["a.b", "a.d"]),
            (json!(["*", "a.b"]), vec!["a"]),
            (json!(["a.*", "a.b.c", "a.b"]), vec![]),
            (json!(["a.*", "a.*.c", "*.b.c", "a.b"]), vec![]),
            (json!(["{{name()}}.*", "a.{{tag(t)}}.c"]), vec!["{{name()}}.{{tag(t)}}"]),
        ] {
            assert_eq!(Vec::from_iter(gaps(&entries)), expected, "{entries}");
        }
    }
}
