//! Helpers for the JSON of claims.

use serde_json::Value;

pub(super) fn remove<'a>(object: &mut Value, names: impl IntoIterator<Item = &'a str>) {
    if let Value::Object(members) = object {
        for name in names {
            members.shift_remove(name);
        }
    }
}

/// Whether a server reads this as the zero value of its type.
pub(super) fn is_blank(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.is_empty(),
        Value::Object(members) => members.values().all(is_blank),
        other => other.is_null() || *other == false || *other == 0 || *other == "",
    }
}
