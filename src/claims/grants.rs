//! Grants: what a user may do with a bucket, a stream or a service, and the subjects that clients need for it.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{placeholders, subject, text::quote};

/// It has exactly one of `kv`, `objects`, `stream` and `service`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Grant {
    /// A key-value bucket, to `read` or `write`.
    #[serde(skip_serializing_if = "Option::is_none")]
    kv: Option<String>,
    /// Only these of its keys, such as `app.>`.
    #[serde(skip_serializing_if = "Option::is_none")]
    keys: Option<String>,
    /// An object store, to `read` or `write`.
    #[serde(skip_serializing_if = "Option::is_none")]
    objects: Option<String>,
    /// A stream, to `read` or `manage`.
    #[serde(skip_serializing_if = "Option::is_none")]
    stream: Option<String>,
    /// A pull consumer of the stream, to `consume`.
    #[serde(skip_serializing_if = "Option::is_none")]
    consumer: Option<String>,
    /// A subject, to `call` or `serve`.
    #[serde(skip_serializing_if = "Option::is_none")]
    service: Option<String>,
    access: GrantAccess,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum GrantAccess {
    Read,
    Write,
    Manage,
    Consume,
    Call,
    Serve,
}

#[derive(Default)]
pub(super) struct Subjects {
    pub publish: Vec<String>,
    /// The user subscribes to it, and answers requests.
    pub served: Option<String>,
}

const FORMS: &str = "a grant is kv (with optional keys) or objects to read or write, a stream to read or manage, a stream \
                     and a consumer to consume, or a service to call or serve";

impl Grant {
    pub(super) fn subjects(&self) -> Result<Subjects, String> {
        use GrantAccess::*;
        let Self { kv, keys, objects, stream, consumer, service, access } = self;
        let publish = match (kv, keys, objects, stream, consumer, service, access) {
            (Some(bucket), keys, None, None, None, None, Read | Write) => {
                let stream = format!("KV_{}", bucket_name(bucket)?);
                let entries = format!("$KV.{bucket}.{}", keys.as_deref().map_or(Ok(">"), key_pattern)?);
                let reading = if keys.is_some() { read_part(&stream, &entries) } else { read_bucket(&stream) };
                reading.into_iter().chain((*access == Write).then_some(entries)).collect()
            }
            (None, None, Some(bucket), None, None, None, Read | Write) => {
                let stream = format!("OBJ_{}", bucket_name(bucket)?);
                // Clients purge an object's chunks when they replace or delete it.
                let writing = [format!("$O.{bucket}.>"), api("STREAM.PURGE", &stream)];
                read_bucket(&stream).into_iter().chain(writing.into_iter().filter(|_| *access == Write)).collect()
            }
            (None, None, None, Some(stream), None, None, Read) => read_stream(name(stream)?),
            (None, None, None, Some(stream), None, None, Manage) => manage_stream(name(stream)?),
            (None, None, None, Some(stream), Some(consumer), None, Consume) => consume(name(stream)?, name(consumer)?),
            (None, None, None, None, None, Some(service), Call) => vec![service_subject(service)?],
            (None, None, None, None, None, Some(service), Serve) => {
                return Ok(Subjects { served: Some(service_subject(service)?), ..Subjects::default() });
            }
            _ => return Err(FORMS.into()),
        };
        Ok(Subjects { publish, served: None })
    }
}

fn api(operation: &str, target: &str) -> String {
    format!("$JS.API.{operation}.{target}")
}

/// Clients ask whether JetStream is there, and for the stream's settings, before they do anything with it.
fn open(stream: &str) -> Vec<String> {
    vec!["$JS.API.INFO".into(), api("STREAM.INFO", stream)]
}

/// What a consumer of one's own needs once it exists. Servers put a domain and an account into the longer form.
fn follow(stream: &str) -> Vec<String> {
    let flow_control = [format!("$JS.FC.{stream}.*.*"), format!("$JS.FC.*.*.{stream}.*.*")];
    [api("CONSUMER.INFO", &format!("{stream}.*"))].into_iter().chain(flow_control).collect()
}

fn read_stream(stream: &str) -> Vec<String> {
    let reading = vec![
        api("STREAM.MSG.GET", stream),
        api("DIRECT.GET", stream),
        api("DIRECT.GET", &format!("{stream}.>")),
        api("CONSUMER.CREATE", stream),
        api("CONSUMER.CREATE", &format!("{stream}.>")),
        api("CONSUMER.MSG.NEXT", &format!("{stream}.*")),
    ];
    [open(stream), reading, follow(stream)].concat()
}

/// Clients delete a watcher's consumer when they are done.
fn read_bucket(stream: &str) -> Vec<String> {
    [read_stream(stream), vec![api("CONSUMER.DELETE", &format!("{stream}.*"))]].concat()
}

/// Only the requests that have their filter in the subject, where a permission can see it.
fn read_part(stream: &str, entries: &str) -> Vec<String> {
    let reading = vec![
        api("DIRECT.GET", &format!("{stream}.{entries}")),
        api("CONSUMER.CREATE", &format!("{stream}.*.{entries}")),
        api("CONSUMER.DELETE", &format!("{stream}.*")),
    ];
    [open(stream), reading, follow(stream)].concat()
}

fn manage_stream(stream: &str) -> Vec<String> {
    let on_stream = [
        "STREAM.CREATE",
        "STREAM.UPDATE",
        "STREAM.DELETE",
        "STREAM.PURGE",
        "STREAM.MSG.DELETE",
        "CONSUMER.LIST",
        "CONSUMER.NAMES",
    ];
    let on_consumers = ["CONSUMER.DURABLE.CREATE", "CONSUMER.DELETE", "CONSUMER.PAUSE"];
    let mut subjects = read_stream(stream);
    subjects.extend(on_stream.map(|operation| api(operation, stream)));
    subjects.extend(on_consumers.map(|operation| api(operation, &format!("{stream}.*"))));
    subjects
}

fn consume(stream: &str, consumer: &str) -> Vec<String> {
    let both = format!("{stream}.{consumer}");
    // Each form has its exact length. With `>`, the shorter would match the longer of another stream.
    let acks = vec![format!("$JS.ACK.{both}.*.*.*.*.*"), format!("$JS.ACK.*.*.{both}.*.*.*.*.>")];
    [open(stream), vec![api("CONSUMER.INFO", &both), api("CONSUMER.MSG.NEXT", &both)], acks].concat()
}

fn bucket_name(text: &str) -> Result<&str, String> {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
    match is_plain && (1..=250).contains(&text.len()) {
        true => Ok(text),
        false => Err(format!("{} is no bucket's name: one has 1 to 250 letters, digits, _ and -", quote(text))),
    }
}

fn name(text: &str) -> Result<&str, String> {
    let is_odd = |c: char| c.is_whitespace() || c.is_control() || ".*>/\\".contains(c);
    match (1..=255).contains(&text.len()) && !text.contains(is_odd) {
        true => Ok(text),
        false => {
            Err(format!("{} is no name of a stream or consumer: one has no spaces and none of .*>/\\", quote(text)))
        }
    }
}

fn key_pattern(keys: &str) -> Result<&str, String> {
    subject::check_strictly(keys)?;
    // A permission's `*` also matches a request that has `>` in its place.
    match keys.rsplit('.').next() {
        Some("*") => Err(format!("servers cannot keep {} from reaching the keys below it; end it in >", quote(keys))),
        _ => Ok(keys),
    }
}

fn service_subject(service: &str) -> Result<String, String> {
    subject::check_strictly(service)?;
    match service.split('.').next() {
        Some(first) if matches!(first, "*" | ">") || placeholders::is_for_replies(first) => Err(format!(
            "{} would cover other users' replies; begin it with a word of the service's own",
            quote(service)
        )),
        _ => Ok(service.to_owned()),
    }
}
