//! The files for servers and sidecars that run on this machine.

use std::{
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use super::{
    CONFIG, Keys, NewFile, SERVER_CONFIG, Setup, TOKEN,
    config_mode::AUTH_CONFIG,
    keys::OperatorFacts,
    templates::{SidecarConfig, fill, routes, server_name},
};
use crate::{
    cli::{Error, files::shell_word},
    config::Mode,
    nats::is_at_least,
};

/// Where each pair of configurations is. A single one lies beside the keys.
pub fn pod_folders(dir: &Path, replicas: usize) -> Vec<PathBuf> {
    match replicas {
        1 => vec![dir.to_owned()],
        _ => (0..replicas).map(|pod| dir.join(server_name(pod))).collect(),
    }
}

/// The last pod's claimward.toml comes last: `dev` takes it as the sign that the rest is there.
pub(super) fn files(keys: Keys, setup: &Setup) -> Result<Vec<NewFile>, Error> {
    let (pods, replicated) = (setup.ports.assign(setup.replicas)?, setup.replicas > 1);
    let address = |port: u16| format!("127.0.0.1:{port}");
    let urls: Vec<_> = pods.iter().map(|ports| format!("nats://{}", address(ports.nats))).collect();
    let way_to_keys = if replicated { "../" } else { "" };
    let accounts = match &keys.operator {
        Some(OperatorFacts { system_account, sentinel_jwt, .. }) => {
            let mut default_sentinel = format!("default_sentinel: \"{sentinel_jwt}\"");
            if !knows_default_sentinel(&setup.nats_server) {
                default_sentinel.insert_str(0, "# From nats-server 2.11.2 on:\n# ");
            }
            let values = [("system_account", system_account.as_str()), ("default_sentinel", &default_sentinel)];
            fill(include_str!("../templates/resolver.conf"), &values)
        }
        None => format!("include \"{way_to_keys}{AUTH_CONFIG}\"\n"),
    };
    let storage = match replicated {
        true => include_str!("../templates/replicated.conf"),
        false => include_str!("../templates/single.conf"),
    };
    let server_template = [include_str!("../templates/nats-server.conf"), storage].join("\n");

    let mut files: Vec<_> =
        keys.named.into_iter().chain(keys.operator.map(|it| it.for_clients)).chain(keys.offline).collect();
    if replicated {
        files.push(routes(pods.iter().filter_map(|ports| ports.route).map(address))?);
    }
    for (pod, (ports, folder)) in pods.iter().zip(pod_folders(Path::new(""), setup.replicas)).enumerate() {
        let name = server_name(pod);
        let server = fill(
            &server_template,
            &[
                ("accounts", &accounts),
                ("server_name", &name),
                ("listen", &address(ports.nats)),
                ("keys", way_to_keys),
                ("resolver", &address(ports.resolver)),
                ("route", &ports.route.map(address).unwrap_or_default()),
            ],
        );
        let sidecar = SidecarConfig {
            mode: setup.mode,
            keys: way_to_keys,
            data_dir: "data",
            resolver: address(ports.resolver),
            api: address(ports.api),
            tls: false,
            ops: address(ports.ops),
            url: urls.join(","),
            replicas: setup.replicas,
            server_name: Some(&name),
        };
        files.push(NewFile::public(folder.join(SERVER_CONFIG), server));
        files.push(NewFile::public(folder.join(CONFIG), sidecar.text()));
    }
    Ok(files)
}

pub(super) fn next_steps(dir: &Path, setup: &Setup) -> Result<String, Error> {
    let order = match setup.replicas {
        _ if setup.mode == Mode::Config => "Start both, each in a terminal of its own:",
        1 => "Start both, each in a terminal of its own. claimward comes first, or nats-server exits:",
        _ => "Start each claimward, and its nats-server once /readyz on its ops port answers 200:",
    };
    let commands = pod_folders(dir, setup.replicas).into_iter().map(|pod| {
        let pod = shell_word(&pod);
        format!("\n\n  claimward serve --config {pod}/{CONFIG}\n  (cd {pod} && nats-server -c {SERVER_CONFIG})")
    });
    let (commands, dir): (String, _) = (commands.collect(), shell_word(dir));
    let pods = setup.ports.assign(setup.replicas)?;
    let (api, server) = (pods[0].api, pods[0].nats);
    let (reminder, issue, credential) = match setup.mode {
        Mode::Operator => (
            format!("Back up {dir}/master.key apart from the data folder.\n"),
            "accounts create orders --out app.creds",
            "--creds app.creds",
        ),
        Mode::Config => (
            String::new(),
            "logins set app --account APP --generate-token --out app.token",
            "--login-token-file app.token",
        ),
    };
    Ok(format!(
        "{reminder}\n{order}{commands}\n\nThen connect a client:\n\n  \
         export CLAIMWARD_URL=http://127.0.0.1:{api} CLAIMWARD_API_TOKEN_FILE={dir}/{TOKEN}\n  \
         claimward clusters status --watch\n  \
         claimward {issue}\n  \
         claimward connect {credential} --server nats://127.0.0.1:{server} --echo greetings"
    ))
}

/// A server before 2.11.2 refuses to start with `default_sentinel`. One that cannot be run here is taken to be as old.
fn knows_default_sentinel(server: &Path) -> bool {
    let Ok(output) = Command::new(server).arg("--version").stdin(Stdio::null()).output() else { return false };
    let text = String::from_utf8_lossy(&output.stdout);
    text.split_once(" v").is_some_and(|(_, version)| is_at_least(version, &[2, 11, 2]))
}
