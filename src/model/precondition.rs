//! What a request expects of the resource that it writes: `If-Match` and `If-None-Match`.

use data_encoding::HEXLOWER;
use serde::Serialize;
use sha2::{Digest, Sha256};

use super::{Code, Failure};

/// Each list has entity tags without their quotes, or `*`.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Precondition {
    if_match: Option<Vec<String>>,
    if_none_match: Option<Vec<String>>,
}

impl Precondition {
    pub fn new(if_match: Option<&str>, if_none_match: Option<&str>) -> Self {
        let tags = |header: &str| header.split(',').map(|tag| tag.trim().trim_matches('"').to_owned()).collect();
        Self { if_match: if_match.map(tags), if_none_match: if_none_match.map(tags) }
    }

    pub fn is_none(&self) -> bool {
        *self == Self::default()
    }

    /// Whether the caller has read the state that it is about to change.
    pub fn names_a_state(&self) -> bool {
        self.if_match.as_ref().is_some_and(|tags| tags.iter().all(|tag| tag != "*"))
    }

    /// `etag` is `None` if there is no such resource.
    pub fn check(&self, etag: Option<&str>) -> Result<(), Failure> {
        let has_it = |tags: &Vec<String>| etag.is_some_and(|etag| tags.iter().any(|tag| tag == "*" || tag == etag));
        if self.if_match.as_ref().is_none_or(has_it) && !self.if_none_match.as_ref().is_some_and(has_it) {
            return Ok(());
        }
        let detail = match etag {
            Some(etag) => format!("nothing was changed, as its ETag is \"{etag}\"; read it again"),
            None => "nothing was changed, as it does not exist".into(),
        };
        Err(Failure::new(Code::PreconditionFailed, detail))
    }
}

pub fn etag_of(state: &impl Serialize) -> String {
    sha256_hex(&serde_json::json!(state).to_string())[..16].to_owned()
}

pub fn sha256_hex(text: &str) -> String {
    HEXLOWER.encode(&Sha256::digest(text))
}
