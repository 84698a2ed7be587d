//! Helpers for the JSON of claims.

use std::{
    ops::{Deref, DerefMut},
    sync::Arc,
};

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// Its clones share the value until one of them edits it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct SharedJson(Arc<Value>);

impl From<Value> for SharedJson {
    fn from(value: Value) -> Self {
        Self(value.into())
    }
}

impl Deref for SharedJson {
    type Target = Value;

    fn deref(&self) -> &Value {
        &self.0
    }
}

impl DerefMut for SharedJson {
    fn deref_mut(&mut self) -> &mut Value {
        Arc::make_mut(&mut self.0)
    }
}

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
