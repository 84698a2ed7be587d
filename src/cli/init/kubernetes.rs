//! The Secret and the ConfigMap that the manifests in k8s/ mount. Names, paths and ports here must agree with those.

use super::{
    CONFIG, Keys, NewFile, Setup, TOKEN, certificate,
    templates::{SidecarConfig, fill, routes, server_name},
};
use crate::{
    claims::text::Secret,
    cli::{Error, files::PRIVATE},
    config::Mode,
};

const SECRET: &str = "secret.yaml";
const CONFIG_MAP: &str = "configmap.yaml";
const CERTIFICATE: &str = "api.crt";

/// It lists pods that are not ready, too.
const HEADLESS_SERVICE: &str = "nats-headless";
const RESOLVER: &str = "127.0.0.1:4290";

pub(super) fn files(keys: Keys, &Setup { mode, replicas, .. }: &Setup, namespace: &str) -> Result<Vec<NewFile>, Error> {
    let sidecar = SidecarConfig {
        mode,
        keys: "",
        data_dir: "/var/lib/claimward/data",
        resolver: RESOLVER.into(),
        api: "0.0.0.0:4291".into(),
        tls: true,
        ops: "0.0.0.0:4292".into(),
        url: format!("nats://{}:4222", if replicas > 1 { HEADLESS_SERVICE } else { "127.0.0.1" }),
        replicas,
        server_name: None,
    };
    let mut mounted = vec![NewFile::public(CONFIG, sidecar.text())];
    if let Some(operator) = &keys.operator {
        let values = [("system_account", operator.system_account.as_str()), ("sentinel", &operator.sentinel_jwt)];
        mounted.push(NewFile::public("operator.conf", fill(include_str!("../templates/operator.conf"), &values)));
    }
    mounted.extend(keys.named);
    let (certificate, key) = certificate::generate(api_names(namespace))?;
    mounted.extend([NewFile::public(CERTIFICATE, certificate.clone()), NewFile::private("api.key", key)]);
    if replicas > 1 {
        mounted.push(routes((0..replicas).map(|pod| format!("{}.{HEADLESS_SERVICE}:6222", server_name(pod))))?);
    }
    let (secret, public): (Vec<_>, Vec<_>) = mounted.into_iter().partition(|file| file.mode == PRIVATE);
    let files = [
        NewFile::private(SECRET, manifest("Secret", "stringData", &secret)),
        NewFile::public(CONFIG_MAP, manifest("ConfigMap", "data", &public)),
        NewFile::private(TOKEN, keys.admin_token),
        NewFile::public(CERTIFICATE, certificate),
    ];
    Ok(files.into_iter().chain(keys.operator.map(|it| it.for_clients)).chain(keys.offline).collect())
}

/// The Service's names, and loopback for `kubectl port-forward` and for commands in the pod.
fn api_names(namespace: &str) -> Vec<String> {
    let service = ["", ".svc", ".svc.cluster.local"].map(|domain| format!("claimward.{namespace}{domain}"));
    service.into_iter().chain(["claimward", "localhost", "127.0.0.1", "::1"].map(String::from)).collect()
}

/// Literal blocks, so that a key can be read and replaced with an editor.
fn manifest(kind: &str, field: &str, files: &[NewFile]) -> Secret {
    let mut yaml = Secret::new(format!("apiVersion: v1\nkind: {kind}\nmetadata:\n  name: claimward\n{field}:\n"));
    for file in files {
        yaml.push_str(&format!("  {}: |\n", file.name.display()));
        for line in file.text.trim_end().lines() {
            yaml.extend([if line.is_empty() { "" } else { "    " }, line, "\n"]);
        }
    }
    yaml
}

pub(super) fn next_steps(dir: &str, &Setup { mode, replicas, .. }: &Setup) -> String {
    let (base, secrets) = match mode {
        Mode::Operator => (
            if replicas > 1 { "k8s/replicated" } else { "k8s/single" },
            "the master key and the operator's signing key",
        ),
        Mode::Config => {
            (if replicas > 1 { "k8s/config-mode" } else { "k8s/config-mode-single" }, "the key that admits clients")
        }
    };
    let count = if replicas > 3 { format!(", with its StatefulSet at {replicas} replicas") } else { String::new() };
    format!(
        "{dir}/{SECRET} holds {secrets}. Back it up apart from the volumes, and keep
it out of version control. The API speaks TLS, and its clients need {dir}/{CERTIFICATE}.

Apply it and {dir}/{CONFIG_MAP} together with {base}{count}.
docs/how-to/kubernetes.md has the commands."
    )
}
