//! `claimward init`: keys and configuration that work together.

mod certificate;
mod config_mode;
mod keys;
mod kubernetes;
mod local;
mod new_file;
mod ports;
mod setup;
mod templates;

use std::{
    fs::DirBuilder,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use clap::Args;

pub use self::{
    config_mode::AUTH_CONFIG,
    local::pod_folders,
    new_file::{CONFIG, SENTINEL, SERVER_CONFIG, TOKEN},
    setup::{REPLICAS, Setup},
};
use self::{keys::Keys, new_file::NewFile};
use super::{
    Error,
    files::{self, shell_word},
    say,
};
use crate::config::Mode;

#[derive(Args)]
#[group(skip)]
pub struct Options {
    /// Write the Secret and the ConfigMap that the manifests in k8s/ need, in place of files for this machine
    #[arg(long, conflicts_with_all = ["nats_server", "PortOptions"])]
    kubernetes: bool,
    /// The pods' namespace, for the names in the API's certificate
    #[arg(long, value_name = "NAME", default_value = "nats", requires = "kubernetes", value_parser = namespace)]
    namespace: String,
    #[command(flatten)]
    setup: Setup,
}

fn namespace(text: &str) -> Result<String, &'static str> {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-');
    let is_label = is_plain && (1..=63).contains(&text.len()) && text.trim_matches('-') == text;
    is_label.then(|| text.to_owned()).ok_or("a namespace has 1 to 63 small letters, digits and inner hyphens")
}

pub fn run(dir: &Path, options: &Options) -> Result<(), Error> {
    let shown = shell_word(dir);
    let next = if options.kubernetes {
        create(dir, &kubernetes::files(Keys::generate(&options.setup)?, &options.setup, &options.namespace)?, &[])?;
        kubernetes::next_steps(&shown, &options.setup)
    } else {
        write(dir, &options.setup)?;
        local::next_steps(dir, &options.setup)?
    };
    let first = match options.setup.mode {
        Mode::Operator => format!(
            "Move {shown}/offline to a safe place. Nothing that runs needs it, and you will need it to change a signing key."
        ),
        Mode::Config => format!("{} is the block for nats.conf. It has an account APP for your clients.", AUTH_CONFIG),
    };
    say(format!("Wrote keys and configuration to {shown}.\n\n{first}\n{next}"))
}

/// Sets a folder up for this machine.
pub fn write(dir: &Path, setup: &Setup) -> Result<(), Error> {
    let stores: Vec<_> = pod_folders(dir, setup.replicas).iter().map(|pod| pod.join("data")).collect();
    create(dir, &local::files(Keys::generate(setup)?, setup)?, &stores)
}

/// Writes nothing if any of the files exists, or a store that other keys have filled.
fn create(dir: &Path, new: &[NewFile], stores: &[PathBuf]) -> Result<(), Error> {
    let mut paths = new.iter().map(|file| dir.join(&file.name)).chain(stores.iter().cloned());
    if let Some(path) = paths.find(|path| path.symlink_metadata().is_ok()) {
        return Err(format!("{} exists, and init never overwrites; nothing was written", path.display()).into());
    }
    let folder_of = |name: &Path| (dir.join(name), if name == Path::new("offline") { 0o700 } else { 0o755 });
    for (folder, mode) in
        [(dir.to_owned(), 0o755)].into_iter().chain(new.iter().filter_map(|it| it.name.parent()).map(folder_of))
    {
        DirBuilder::new()
            .recursive(true)
            .mode(mode)
            .create(&folder)
            .map_err(|error| format!("cannot create {}: {error}", folder.display()))?;
    }
    new.iter().try_for_each(|file| files::create(&dir.join(&file.name), file.mode, &file.text))
}
