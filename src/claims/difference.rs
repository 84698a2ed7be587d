//! What changes from one JSON value to another.

use serde_json::{Map, Value};

/// The merge patch that makes `to` of `from`, or `None` if they are the same. A null counts as a field that is left out.
pub fn merge_difference(from: &Value, to: &Value) -> Option<Value> {
    let (Value::Object(old), Value::Object(new)) = (from, to) else { return (from != to).then(|| to.clone()) };
    let names = old.keys().chain(new.keys().filter(|name| !old.contains_key(*name)));
    let patch: Map<_, _> =
        names.filter_map(|name| Some((name.clone(), merge_difference(&from[name], &to[name])?))).collect();
    (!patch.is_empty()).then(|| patch.into())
}

/// The dotted path of each field that a merge patch sets or removes.
pub fn changed_paths(patch: &Value) -> Vec<String> {
    let mut paths = Vec::new();
    for (name, value) in patch.as_object().into_iter().flatten() {
        match changed_paths(value) {
            inner if inner.is_empty() => paths.push(name.clone()),
            inner => paths.extend(inner.iter().map(|path| format!("{name}.{path}"))),
        }
    }
    paths
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::claims::merge_patch;

    #[test]
    fn a_difference_leads_from_any_value_to_any_other_and_names_its_fields() {
        let values = [
            json!({}),
            json!({"a": 1}),
            json!({"a": {}}),
            json!({"a": {"b": [1], "c": 2}}),
            json!({"a": {"b": [2]}, "d": "x"}),
        ];
        for (from, to) in values.iter().flat_map(|from| values.iter().map(move |to| (from, to))) {
            let mut patched = from.clone();
            merge_difference(from, to).inspect(|patch| merge_patch(&mut patched, patch));
            assert_eq!((&patched, merge_difference(from, to).is_none()), (to, from == to));
        }
        assert_eq!(changed_paths(&merge_difference(&values[3], &values[4]).unwrap()), ["a.b", "a.c", "d"]);
    }
}
