//! Runs a program that uses nats.js.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use super::{Folder, in_repository};

/// `program` is a path in the repository. The command has an empty environment.
pub fn node(folder: &Folder, program: &str) -> Command {
    let fallback = || in_repository(".tools/clients/node");
    let node =
        std::path::absolute(std::env::var_os("CLIENT_INTERPRETER").map_or_else(fallback, PathBuf::from)).unwrap();
    let modules = node.with_file_name("node_modules");
    assert!(node.exists() && modules.exists(), "no nats.js beside {}: run scripts/get-client-tools", node.display());
    // node looks for imports beside the program, so that runs as a copy, as a user's would.
    let copy = folder.path(Path::new(program).file_name().unwrap().to_str().unwrap());
    fs::copy(in_repository(program), &copy).unwrap();
    if !folder.path("node_modules").exists() {
        symlink(modules, folder.path("node_modules")).unwrap();
    }
    let mut command = Command::new(node);
    command.arg(copy).env_clear();
    command
}
