//! A file that `init` will write, and the names that other commands look for.

use std::path::PathBuf;

use crate::{
    claims::text::Secret,
    cli::files::{PRIVATE, PUBLIC},
};

pub const CONFIG: &str = "claimward.toml";
pub const SERVER_CONFIG: &str = "nats-server.conf";
pub const SENTINEL: &str = "sentinel.creds";
pub const TOKEN: &str = "admin.token";

pub(super) struct NewFile {
    pub(super) name: PathBuf,
    pub(super) mode: u32,
    pub(super) text: Secret,
}

impl NewFile {
    pub(super) fn private(name: impl Into<PathBuf>, text: impl Into<Secret>) -> Self {
        Self { name: name.into(), mode: PRIVATE, text: text.into() }
    }

    pub(super) fn public(name: impl Into<PathBuf>, text: impl Into<Secret>) -> Self {
        Self { name: name.into(), mode: PUBLIC, text: text.into() }
    }
}
