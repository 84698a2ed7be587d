//! `claimward init`: keys and configuration that work together.

mod keys;
mod kubernetes;
mod local;
mod ports;

use std::{
    fs::DirBuilder,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use clap::Args;

pub use self::local::pod_folders;
use self::{keys::Keys, ports::PortOptions};
use super::{
    Error,
    files::{self, PRIVATE, PUBLIC, shell_word},
    say,
};
use crate::claims::text::Secret;

pub const CONFIG: &str = "claimward.toml";
pub const SERVER_CONFIG: &str = "nats-server.conf";
pub const SENTINEL: &str = "sentinel.creds";
pub const TOKEN: &str = "admin.token";
pub const REPLICAS: [usize; 3] = [1, 3, 5];

#[derive(Args)]
#[group(skip)]
pub struct Options {
    /// Write the Secret and the ConfigMap that the manifests in k8s/ need, in place of files for this machine
    #[arg(long, conflicts_with_all = ["nats_server", "PortOptions"])]
    kubernetes: bool,
    #[command(flatten)]
    setup: Setup,
}

#[derive(Args)]
#[group(skip)]
pub struct Setup {
    /// How many servers there are, each with a claimward beside it: 1, 3 or 5
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = replicas)]
    pub replicas: usize,
    /// The nats-server that will run, 2.10 or later. Its version decides whether `default_sentinel` is set
    #[arg(long, value_name = "PATH", default_value = "nats-server")]
    pub nats_server: PathBuf,
    #[command(flatten)]
    ports: PortOptions,
}

fn replicas(text: &str) -> Result<usize, &'static str> {
    let count = text.parse().ok().filter(|count| REPLICAS.contains(count));
    count.ok_or(
        "it must be 1, 3 or 5: JetStream keeps at most five copies, and an even number outlasts no more failures",
    )
}

pub fn run(dir: &Path, options: &Options) -> Result<(), Error> {
    let (shown, replicas) = (shell_word(dir), options.setup.replicas);
    let next = if options.kubernetes {
        create(dir, &kubernetes::files(Keys::generate(replicas > 1)?, replicas)?, &[])?;
        kubernetes::next_steps(&shown, replicas)
    } else {
        write(dir, &options.setup)?;
        local::next_steps(dir, replicas)
    };
    say(format!(
        "Wrote keys and configuration to {shown}.

Move {shown}/offline to a safe place. Nothing that runs needs it, and you will need it to change a signing key.
{next}"
    ))
}

/// Sets a folder up for this machine.
pub fn write(dir: &Path, setup: &Setup) -> Result<(), Error> {
    let stores: Vec<_> = pod_folders(dir, setup.replicas).iter().map(|pod| pod.join("data")).collect();
    create(dir, &local::files(Keys::generate(setup.replicas > 1)?, setup)?, &stores)
}

/// Writes nothing if any of the files exists, or a store that other keys have filled.
fn create(dir: &Path, new: &[NewFile], stores: &[PathBuf]) -> Result<(), Error> {
    let mut paths = new.iter().map(|file| dir.join(&file.name)).chain(stores.iter().cloned());
    if let Some(path) = paths.find(|path| path.symlink_metadata().is_ok()) {
        return Err(format!("{} exists, and init never overwrites; nothing was written", path.display()).into());
    }
    let others = new.iter().filter_map(|file| Some((dir.join(file.name.parent()?), 0o755)));
    for (folder, mode) in [(dir.to_owned(), 0o755), (dir.join("offline"), 0o700)].into_iter().chain(others) {
        DirBuilder::new()
            .recursive(true)
            .mode(mode)
            .create(&folder)
            .map_err(|error| format!("cannot create {}: {error}", folder.display()))?;
    }
    new.iter().try_for_each(|file| files::create(&dir.join(&file.name), file.mode, &file.text))
}

struct NewFile {
    name: PathBuf,
    mode: u32,
    text: Secret,
}

impl NewFile {
    fn private(name: impl Into<PathBuf>, text: impl Into<Secret>) -> Self {
        Self { name: name.into(), mode: PRIVATE, text: text.into() }
    }

    fn public(name: impl Into<PathBuf>, text: impl Into<Secret>) -> Self {
        Self { name: name.into(), mode: PUBLIC, text: text.into() }
    }
}

/// claimward.toml for one pod.
struct SidecarConfig<'a> {
    /// The way from the file's folder to the keys: empty, or ending in a slash.
    keys: &'a str,
    data_dir: &'a str,
    resolver: String,
    api: String,
    ops: String,
    url: String,
    replicas: usize,
    /// Without one, a replica takes its host's name.
    server_name: Option<&'a str>,
}

impl SidecarConfig<'_> {
    fn text(&self) -> String {
        let (mut template, mut preload) =
            (include_str!("../templates/claimward.toml").to_owned(), vec!["sys", "callout"]);
        if self.replicas > 1 {
            template += include_str!("../templates/replication.toml");
            preload.push("replication");
        }
        let preload: Vec<_> = preload.iter().map(|account| format!("\"{}{account}.jwt\"", self.keys)).collect();
        let server_name = match self.server_name {
            Some(name) => format!("server_name = \"{name}\""),
            None => "# server_name is left at the pod's name, which its server has too.".into(),
        };
        fill(
            &template,
            &[
                ("keys", self.keys),
                ("data_dir", self.data_dir),
                ("resolver", &self.resolver),
                ("api", &self.api),
                ("ops", &self.ops),
                ("url", &self.url),
                ("preload", &preload.join(", ")),
                ("server_name", &server_name),
                ("replicas", &self.replicas.to_string()),
            ],
        )
    }
}

/// The part of a server's `cluster` block that keeps strangers out: a route sees every account's messages.
fn routes(addresses: impl Iterator<Item = String>) -> Result<NewFile, Error> {
    let password = files::random_secret()?;
    let urls: String = addresses.map(|address| format!("  \"nats://route:{}@{address}\"\n", *password)).collect();
    let text = format!("authorization {{ user: route, password: \"{}\" }}\nroutes: [\n{urls}]", *password);
    Ok(NewFile::private("routes.conf", text))
}

fn server_name(pod: usize) -> String {
    format!("nats-{pod}")
}

fn fill(template: &str, values: &[(&str, &str)]) -> String {
    values.iter().fold(template.to_owned(), |text, (name, value)| text.replace(&format!("{{{name}}}"), value))
}
