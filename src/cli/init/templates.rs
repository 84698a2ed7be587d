//! The configuration that is the same on this machine and in Kubernetes.

use super::NewFile;
use crate::{
    cli::{Error, files},
    config::Mode,
};

/// claimward.toml for one pod.
pub(super) struct SidecarConfig<'a> {
    pub(super) mode: Mode,
    /// The way from the file's folder to the keys: empty, or ending in a slash.
    pub(super) keys: &'a str,
    pub(super) data_dir: &'a str,
    pub(super) resolver: String,
    pub(super) api: String,
    /// Whether the API has a certificate.
    pub(super) tls: bool,
    pub(super) ops: String,
    pub(super) url: String,
    pub(super) replicas: usize,
    /// Without one, a replica takes its host's name.
    pub(super) server_name: Option<&'a str>,
}

impl SidecarConfig<'_> {
    pub(super) fn text(&self) -> String {
        let (cluster, master_key, log_user) = match self.mode {
            Mode::Operator => (
                include_str!("../templates/operator.toml"),
                "master_key_file = \"{keys}master.key\"\n",
                "creds_file = \"{keys}replication.creds\"",
            ),
            Mode::Config => {
                (include_str!("../templates/config-mode.toml"), "", "nkey_seed_file = \"{keys}replication.nk\"")
            }
        };
        let (mut template, mut preload) =
            (include_str!("../templates/claimward.toml").to_owned() + cluster, vec!["sys", "callout"]);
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
                ("master_key", master_key),
                ("log_user", log_user),
                ("keys", self.keys),
                ("data_dir", self.data_dir),
                ("resolver", &self.resolver),
                ("api", &self.api),
                ("ops", &self.ops),
                ("tls", if self.tls { include_str!("../templates/tls.toml") } else { "" }),
                ("url", &self.url),
                ("preload", &preload.join(", ")),
                ("server_name", &server_name),
                ("replicas", &self.replicas.to_string()),
            ],
        )
    }
}

/// The part of a server's `cluster` block that keeps strangers out: a route sees every account's messages.
pub(super) fn routes(addresses: impl Iterator<Item = String>) -> Result<NewFile, Error> {
    let password = files::random_secret()?;
    let urls: String = addresses.map(|address| format!("  \"nats://route:{}@{address}\"\n", *password)).collect();
    let text = format!("authorization {{ user: route, password: \"{}\" }}\nroutes: [\n{urls}]", *password);
    Ok(NewFile::private("routes.conf", text))
}

pub(super) fn server_name(pod: usize) -> String {
    format!("nats-{pod}")
}

pub(super) fn fill(template: &str, values: &[(&str, &str)]) -> String {
    values.iter().fold(template.to_owned(), |text, (name, value)| text.replace(&format!("{{{name}}}"), value))
}
