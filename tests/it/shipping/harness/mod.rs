//! A terminal for the manual's commands, a real API server, and a stand-in for the kubelet.

mod control_plane;
mod kubelet;
mod reader;
mod relocation;
mod terminal;

use std::path::PathBuf;

pub use self::{control_plane::*, kubelet::*, reader::*, terminal::*};
pub use crate::rig::*;

pub fn tool(name: &str) -> PathBuf {
    let path = tools().join(name);
    assert!(path.exists(), "there is no {}: run scripts/get-deploy-tools, or set DEPLOY_TOOLS", path.display());
    path
}

fn tools() -> PathBuf {
    let folder = std::env::var_os("DEPLOY_TOOLS").map_or_else(|| in_repository(".tools/deploy/bin"), PathBuf::from);
    std::path::absolute(folder).unwrap()
}

/// A list that a manifest may leave out.
pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

#[track_caller]
pub fn object<'a>(objects: &'a [Value], kind: &str, name: &str) -> &'a Value {
    let found = objects.iter().find(|object| object["kind"] == kind && object["metadata"]["name"] == name);
    found.unwrap_or_else(|| panic!("there is no {kind} {name}"))
}

pub fn selects(selector: &Value, labels: &Value) -> bool {
    selector
        .as_object()
        .is_some_and(|pairs| !pairs.is_empty() && pairs.iter().all(|(key, value)| labels[key] == *value))
}
