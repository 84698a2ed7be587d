//! The JSON Schema of the documents, made from the API's own, and the check of a document against it.

use serde_json::{Map, Value, json};

use super::{documents::Kind, yaml::join};
use crate::{
    claims::{claims_schema, permissions_schema, text::quote},
    cli::{Error, client::cells::items, say},
    http::api,
};

pub fn print_schema() -> Result<(), Error> {
    let Schema(by_kind) = Schema::generate();
    let case =
        |(kind, schema): &(Kind, Value)| json!({"if": {"properties": {"kind": {"const": kind}}}, "then": schema});
    let schema = json!({
        "$schema": "http://json-schema.org/draft-07/schema#", "title": "A document for claimward apply",
        "type": "object", "required": ["kind"], "properties": {"kind": {"enum": Kind::ALL}},
        "allOf": Vec::from_iter(by_kind.iter().map(case)),
    });
    say(format!("{schema:#}"))
}

pub struct Schema(Vec<(Kind, Value)>);

/// A path in a document, and what is wrong there.
type Mistakes = Vec<(String, String)>;

impl Schema {
    pub fn generate() -> Self {
        let components = api::document()["components"]["schemas"].take();
        let text = |about: &str| json!({"type": "string", "description": about});
        let of = |kind| {
            let (body, left_out): (_, &[&str]) = match kind {
                Kind::Account => ("NewAccount", &["external_id", "user"]),
                Kind::Role => ("Privileges", &[]),
                Kind::Share => ("ShareTerms", &[]),
                Kind::Login => ("LoginFields", &["password"]),
                Kind::Issuer => ("IssuerTerms", &[]),
                Kind::Ban => ("BanFields", &[]),
            };
            let mut spec = resolved(&components[body], &components);
            spec["properties"]
                .as_object_mut()
                .into_iter()
                .for_each(|all| all.retain(|name, _| !left_out.contains(&&**name)));
            let (mut fields, mut required) =
                (json!({"kind": {"enum": [kind]}, "name": {"type": "string"}}), vec!["kind", "name"]);
            match kind {
                Kind::Account => {
                    (spec["required"], spec["type"]) = (json!([]), json!(["object", "null"]));
                    fields["name"] = text("Its external_id, by which other documents refer to it.");
                }
                Kind::Role => required.extend(["account", "spec"]),
                _ => required.push("spec"),
            }
            if matches!(kind, Kind::Role | Kind::Login) {
                fields["account"] = text("An Account document's name, or in config mode the name in nats.conf.");
                fields["cluster"] = text("Needed only if several clusters are in config mode.");
            }
            fields["spec"] = spec;
            let for_tools = json!({"^(x-|\\$schema$)": {}});
            json!({"type": "object", "required": required, "properties": fields, "patternProperties": for_tools, "additionalProperties": false})
        };
        Self(Kind::ALL.map(|kind| (kind, of(kind))).into())
    }

    pub fn check(&self, document: &Value) -> Mistakes {
        let any = json!({"type": "object", "required": ["kind"], "properties": {"kind": {"enum": Kind::ALL}}});
        let own = self.0.iter().find(|(kind, _)| json!(kind) == document["kind"]);
        let mut mistakes = Mistakes::new();
        check(document, own.map_or(&any, |(_, schema)| schema), "", &mut mistakes);
        mistakes
    }
}

/// A schema of the OpenAPI document without references and combinations. Objects with properties take no others.
fn resolved(schema: &Value, components: &Value) -> Value {
    let mut own: Map<_, _> = schema.as_object().cloned().unwrap_or_default();
    let target = own.shift_remove("$ref").and_then(|path| components.get(path.as_str()?.rsplit('/').next()?)).cloned();
    let (all, one) = (own.shift_remove("allOf").unwrap_or_default(), own.shift_remove("oneOf").unwrap_or_default());
    own.shift_remove("default");
    let mut own = Value::Object(own);
    for (name, field) in own.get_mut("properties").and_then(Value::as_object_mut).into_iter().flatten() {
        let mut whole = match name.as_str() {
            "claims" => claims_schema(),
            "permissions" => permissions_schema(),
            _ => resolved(field, components),
        };
        field.get("description").inspect(|&about| whole["description"] = about.clone());
        *field = whole;
    }
    own.get_mut("items").into_iter().for_each(|item| *item = resolved(item, components));
    let parts = target.iter().chain(items(&all)).chain(items(&one).iter().filter(|part| part["type"] != "null"));
    for part in parts.map(|part| resolved(part, components)) {
        for (keyword, value) in part.as_object().into_iter().flatten() {
            match (&mut own[keyword], value) {
                (Value::Object(fields), Value::Object(more)) => fields.extend(more.clone()),
                (Value::Array(names), Value::Array(more)) if keyword == "required" => names.extend(more.clone()),
                (present, _) => *present = value.clone(),
            }
        }
    }
    if one.is_array() {
        own["type"] = json!([own["type"], "null"]);
    }
    if own.get("properties").is_some() {
        own["additionalProperties"] = false.into();
    }
    own
}

/// No message shows a value, which could be a secret in the wrong place.
fn check(value: &Value, schema: &Value, path: &str, mistakes: &mut Mistakes) {
    let types = Vec::from_iter(
        schema["type"]
            .as_array()
            .map_or(std::slice::from_ref(&schema["type"]), Vec::as_slice)
            .iter()
            .filter_map(Value::as_str),
    );
    let choices = Vec::from_iter(items(&schema["enum"]).iter().filter_map(Value::as_str));
    let is_a_choice =
        |text: &str| choices.iter().any(|it| *it == text || (it.to_lowercase() == text && it.to_uppercase() == *it));
    if !types.is_empty() && !types.iter().any(|name| has_type(value, name)) {
        return mistakes.push((path.into(), format!("must be {}", wording(types[0], value))));
    } else if !choices.is_empty() && !value.as_str().is_some_and(is_a_choice) {
        let advice = nearest(value.as_str().unwrap_or_default(), choices.iter().copied());
        return mistakes.push((path.into(), format!("is none of {}{advice}", choices.join(", "))));
    }
    for (index, item) in items(value).iter().enumerate() {
        check(item, &schema["items"], &format!("{path}[{index}]"), mistakes);
    }
    let Some(fields) = value.as_object() else { return };
    let known = || schema["properties"].as_object().into_iter().flatten().map(|(name, _)| name.as_str());
    for (name, field) in fields {
        let is_for_tools = schema.get("patternProperties").is_some() && (name.starts_with("x-") || name == "$schema");
        match schema["properties"].get(name).unwrap_or(&schema["additionalProperties"]) {
            _ if is_for_tools => {}
            Value::Bool(false) if name == "password" => {
                mistakes.push((join(path, name), "a file takes no secret in the clear; write a password_hash".into()))
            }
            Value::Bool(false) => {
                let shown = if quote(name).starts_with('"') { name } else { "…" };
                mistakes.push((join(path, shown), format!("there is no such field{}", nearest(name, known()))));
            }
            inner => check(field, inner, &join(path, name), mistakes),
        }
    }
    let missing =
        items(&schema["required"]).iter().filter_map(Value::as_str).filter(|name| !fields.contains_key(*name));
    mistakes.extend(missing.map(|name| (path.to_owned(), format!("{name} is missing"))));
}

fn has_type(value: &Value, name: &str) -> bool {
    match value {
        Value::Null => name == "null",
        Value::Bool(_) => name == "boolean",
        Value::Number(number) => name == "number" || (name == "integer" && !number.is_f64()),
        Value::String(_) => name == "string",
        Value::Array(_) => name == "array",
        Value::Object(_) => name == "object",
    }
}

fn wording(wanted: &str, found: &Value) -> &'static str {
    match wanted {
        "string" if found.is_number() || found.is_boolean() => "text; put it in quotes",
        "string" => "text",
        "boolean" => "true or false",
        "array" => "a list",
        "object" => "a mapping",
        _ => "a whole number",
    }
}

fn nearest<'a>(written: &str, known: impl Iterator<Item = &'a str>) -> String {
    let written: String = written.to_lowercase().chars().take(64).collect();
    let likeness = |name: &str| strsim::jaro_winkler(&written, &name.to_lowercase());
    let best = known.max_by(|one, other| likeness(one).total_cmp(&likeness(other)));
    best.map(|name| format!("; the nearest is {name}")).unwrap_or_default()
}
