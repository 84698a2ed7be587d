//! Reads YAML, and so JSON, and keeps the line of each value.

use std::{collections::BTreeMap, fmt};

use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, SeqAccess, Visitor},
};
use serde_json::{Map, Value};
use serde_saphyr::{Spanned, UserMessageFormatter, budget, options};

use crate::claims::text::scrub;

/// By a value's path, such as `spec.rules[0].match`. The document's own is empty.
pub type Lines = BTreeMap<String, u64>;

/// The documents that are not empty. One that is a list stands for its items. An error has its line, if that is known.
pub fn read(text: &str) -> Result<Vec<(Value, Lines)>, (u64, String)> {
    // The file's size bounds what is written out, and the crate what aliases add.
    let budget = budget! { max_documents: text.len() + 1, max_nodes: 4_000_000, max_events: 8_000_000, enforce_alias_anchor_ratio: false };
    let options =
        options! { budget: budget, strict_booleans: true, with_snippet: false, reject_unsupported_tags: true };
    // Files that were joined into one have their byte order marks in the middle.
    let text = text.replace("\n\u{FEFF}", "\n");
    let documents: Vec<Spanned<Node>> = serde_saphyr::from_multiple_with_options(&text, options).map_err(|error| {
        (error.location().map_or(0, |at| at.line()), scrub(&error.render_with_formatter(&UserMessageFormatter)))
    })?;
    let documents = documents.into_iter().flat_map(|document| match document.value {
        Node::List(items) => items,
        _ => vec![document],
    });
    let flatten = |node: Spanned<Node>| {
        let mut lines = Lines::from([(String::new(), node.referenced.line())]);
        node.value.into_value("", &mut lines).map(|value| (value, lines))
    };
    let documents = documents.map(flatten).collect::<Result<Vec<_>, _>>()?;
    Ok(documents.into_iter().filter(|(value, _)| !value.is_null()).collect())
}

pub fn join(path: &str, field: &str) -> String {
    if path.is_empty() { field.to_owned() } else { format!("{path}.{field}") }
}

enum Node {
    Scalar(Value),
    List(Vec<Spanned<Node>>),
    Map(Vec<(Spanned<String>, Spanned<Node>)>),
}

impl Node {
    fn into_value(self, path: &str, lines: &mut Lines) -> Result<Value, (u64, String)> {
        let mut place = |path: String, line, node: Self| {
            lines.insert(path.clone(), line);
            node.into_value(&path, lines)
        };
        match self {
            Self::Scalar(value) => Ok(value),
            Self::List(items) => items
                .into_iter()
                .enumerate()
                .map(|(n, it)| place(format!("{path}[{n}]"), it.referenced.line(), it.value))
                .collect(),
            Self::Map(fields) => {
                let field = |(name, node): (Spanned<String>, Spanned<Self>)| {
                    let (path, line) = (join(path, &name.value), name.referenced.line());
                    // What is left when a field's last line is commented out. As null, `grants:` would allow everything.
                    if matches!(node.value, Self::Scalar(Value::Null)) && node.defined.span().is_empty() {
                        let advice = "has no value; remove the line for the default, or write [] or {} for none";
                        return Err((line, scrub(&format!("{path}: {advice}"))));
                    }
                    Ok((name.value, place(path, line, node.value)?))
                };
                fields.into_iter().map(field).collect::<Result<Map<_, _>, _>>().map(Value::Object)
            }
        }
    }
}

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(NodeVisitor)
    }
}

struct NodeVisitor;

macro_rules! scalars {
    ($($method:ident: $type:ty),+) => {
        $(fn $method<E>(self, value: $type) -> Result<Node, E> {
            Ok(Node::Scalar(value.into()))
        })+
    };
}

impl<'de> Visitor<'de> for NodeVisitor {
    type Value = Node;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("what JSON can hold")
    }

    scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);

    fn visit_unit<E>(self) -> Result<Node, E> {
        Ok(Node::Scalar(Value::Null))
    }

    fn visit_none<E>(self) -> Result<Node, E> {
        Ok(Node::Scalar(Value::Null))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Node, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose()).collect::<Result<_, _>>().map(Node::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Node, A::Error> {
        std::iter::from_fn(|| fields.next_entry().transpose()).collect::<Result<_, _>>().map(Node::Map)
    }
}
