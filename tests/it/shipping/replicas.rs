//! `init` and `dev` with replicas, and `init --kubernetes`.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    panic::{AssertUnwindSafe, resume_unwind},
    process::Command,
};

use futures_util::FutureExt;
use rustix::process::Signal;

use super::harness::*;

const FLAGS: [&str; 5] = ["--nats-port", "--resolver-port", "--api-port", "--ops-port", "--route-port"];

on!(long dev_runs_three_pods_until_it_is_interrupted_and_can_run_again: three_url);
async fn dev_runs_three_pods_until_it_is_interrupted_and_can_run_again(setup: Setup) {
    let (folder, ports) = (Folder::temporary(), FLAGS.map(|_| [(); 3].map(|()| Port::reserve())));
    let [nats, _, apis, ..] = &ports;
    let mut init = claimward(&folder, "init site --replicas 3 --nats-server");
    init.arg(setup.version.binary());
    for (flag, ports) in FLAGS.iter().zip(&ports) {
        init.arg(flag).arg(ports.each_ref().map(Port::to_string).join(","));
    }
    Finished::run(&mut init).await.succeeded();
    for config in (0..3).map(|pod| format!("site/nats-{pod}/claimward.toml")) {
        folder.write(&config, with_patience(&folder.read(&config)));
    }
    let mut command = claimward(&folder, "dev --replicas 3 --dir site --nats-server");
    command.arg(setup.version.binary());
    let mut dev = Process::named(&folder, "dev");
    let mut tenants = Vec::new();

    // Each run takes half a minute, and the second shows nothing that depends on the version.
    let runs = if matches!(setup.version, Version::Newest) { 2 } else { 1 };
    for (run, api) in (1..=runs).zip(apis.iter().rev()) {
        dev.spawn(&mut command);
        let checks = async {
            // On 2.10 it may have to start the servers more than once.
            within(3 * PATIENCE, "the demonstration is over", async || {
                dev.assert_running();
                dev.log().matches("Ctrl-C stops them all").count() == run
            })
            .await;
            let api = Http::at(api).with_token(folder.read("site/admin.token").trim());
            tenants.push(api.tenant("mine").await);
            for (port, tenant) in nats.iter().flat_map(|port| tenants.iter().map(move |tenant| (port, tenant))) {
                assert!(Client::connect(&port.address(), &tenant.user).await.is_some());
            }
        };
        // Also after a failure, since only dev can stop its servers: each is in a process group of its own.
        let checked = AssertUnwindSafe(checks).catch_unwind().await;
        dev.assert_running();
        dev.signal(Signal::INT);
        let status = dev.exit().await;
        checked.unwrap_or_else(|panic| resume_unwind(panic));
        assert_eq!(status.code(), Some(0));
        assert_eq!(dev.log().matches("the password no longer works").count(), run);
        for port in ports.iter().flatten() {
            std::net::TcpListener::bind(port.address()).unwrap();
        }
    }
}

#[tokio::test]
async fn init_gives_each_pod_its_own_name_and_ports_and_all_the_same_url() {
    let folder = Folder::temporary();

    let said = Finished::run(&mut claimward(&folder, "init site --replicas 5")).await.succeeded();

    let mut addresses = std::collections::BTreeSet::new();
    for pod in 0..5 {
        let config: Value = toml::from_str(&folder.read(&format!("site/nats-{pod}/claimward.toml"))).unwrap();
        let server = folder.read(&format!("site/nats-{pod}/nats-server.conf"));
        assert_eq!(config["replication"]["replicas"], 5);
        for line in [
            format!("server_name: {}\n", text(&config["replication"]["server_name"])),
            format!("server_name: nats-{pod}\n"),
            format!("http://{}/", text(&config["listen"]["resolver"])),
            "sync_interval: always".into(),
        ] {
            assert!(server.contains(&line), "no {line:?} in {server}");
        }
        let urls = [4222, 4232, 4242, 4252, 4262].map(|port| format!("nats://127.0.0.1:{port}"));
        assert_eq!(config["clusters"]["main"]["url"], urls.join(","));
        addresses.extend(config["listen"].as_object().unwrap().values().map(|address| text(address).to_owned()));
        addresses.extend(server.lines().filter_map(|line| line.trim().strip_prefix("listen: ")).map(str::to_owned));
        assert!(said.contains(&format!("site/nats-{pod}/claimward.toml")), "{said}");
    }
    assert_eq!(addresses.len(), 25);
    for name in ["replication.creds", "routes.conf", "offline/replication-account.nk"] {
        assert_is_private(&folder, name);
    }
}

#[tokio::test]
async fn init_for_kubernetes_keeps_secrets_out_of_the_config_map_and_identities_out_of_both() {
    let folder = Folder::temporary();

    let said = Finished::run(&mut claimward(&folder, "init site --kubernetes --replicas 3")).await.succeeded();

    let [secret, public, token] =
        ["secret.yaml", "configmap.yaml", "admin.token"].map(|name| folder.read(&format!("site/{name}")));
    assert_is_private(&folder, "secret.yaml");
    assert_is_private(&folder, "admin.token");
    let keys: Vec<_> = public.lines().filter_map(|line| line.strip_suffix(": |")).map(str::trim).collect();
    assert_eq!(
        keys,
        ["claimward.toml", "operator.conf", "operator.jwt", "sys.jwt", "callout.jwt", "replication.jwt", "api.crt"]
    );
    assert!(secret.contains("PRIVATE KEY") && !public.contains("PRIVATE KEY"));
    assert!(secret.contains(token.trim()) && !said.contains(token.trim()));
    let offline = files_under(&folder.path("site/offline"));
    assert_eq!(offline.len(), 6);
    for seed in offline.iter().map(|path| fs::read_to_string(path).unwrap()) {
        assert!(![&secret, &public, &said].iter().any(|text| text.contains(seed.trim())));
    }
}

#[tokio::test]
async fn init_and_dev_refuse_what_cannot_work_and_write_nothing() {
    let folder = Folder::temporary();
    for (line, code, complaint) in [
        ("init site --replicas 0", 2, "1, 3 or 5"),
        ("init site --replicas 2", 2, "1, 3 or 5"),
        ("init site --kubernetes --api-port 8080", 2, "cannot be used with"),
        ("init site --kubernetes --namespace Nats", 2, "small letters"),
        ("init site --namespace nats", 2, "--kubernetes"),
        ("dev --dir site --kubernetes", 2, "unexpected argument"),
        ("init site --replicas 3 --nats-port 4280", 1, "port 4290 would be used twice"),
        ("init site --replicas 3 --ops-port 65530", 1, "--ops-port leaves no room"),
        ("init site --replicas 3 --api-port 8080,8081", 1, "--api-port lists 2 ports"),
    ] {
        let ran = Finished::run(&mut claimward(&folder, line)).await;
        assert!(ran.code == Some(code) && ran.output.contains(complaint), "{line}: {}", ran.output);
        assert!(!folder.path("site").exists(), "{line}");
    }

    folder.write("old/nats-2/data/claimward.db", "a store under other keys");
    let said = Finished::run(&mut claimward(&folder, "init old --replicas 3")).await.failed();
    assert!(said.contains("nats-2/data exists"), "{said}");
    assert_eq!(files_under(&folder.path("old")).len(), 1);

    Finished::run(&mut claimward(&folder, "init five --replicas 5")).await.succeeded();
    let said = Finished::run(&mut claimward(&folder, "dev --dir five --replicas 3")).await.failed();
    assert!(said.contains("is set up for --replicas 5"), "{said}");
}

fn claimward(folder: &Folder, line: &str) -> Command {
    let mut command = Ward::command();
    command.args(line.split(' ')).current_dir(folder.path(""));
    command
}

#[track_caller]
fn assert_is_private(folder: &Folder, name: &str) {
    assert_eq!(folder.path("site").join(name).metadata().unwrap().permissions().mode() & 0o777, 0o600, "{name}");
}
