//! k8s/helm with the official chart, by the commands of docs/how-to/helm.md. They need helm on PATH, and the chart in `NATS_CHART`.

use super::harness::*;

#[tokio::test]
#[ignore = "needs the official chart in NATS_CHART"]
async fn a_new_release_is_admitted_and_provisions_a_tenant() {
    let (terminal, control_plane) = start().await;

    let said = terminal.as_documented("how-to/helm", "claimward init").await;

    assert!(!said.contains("Warning"), "{said}");
    let pods = control_plane.assert_admits_pods(&terminal, "nats", 3).await;
    let objects = applied(&terminal).await;
    assert!(selects(&object(&objects, "Service", "claimward")["spec"]["selector"], &pods[0]["metadata"]["labels"]));
    let kubelet = Kubelet::start(&terminal.folder, objects).await;
    assert_provisions(&kubelet, terminal.folder.read("site/admin.token").trim()).await;
}

#[tokio::test]
#[ignore = "needs the official chart in NATS_CHART"]
async fn a_new_release_in_config_mode_logs_a_client_in() {
    let (terminal, control_plane) = start().await;
    let commands = documented("how-to/helm", "claimward init").replace("--kubernetes", "--kubernetes --mode config");

    terminal.run(&commands.replace("values.yaml", "values.yaml -f k8s/helm/config-mode.yaml")).await;

    control_plane.assert_admits_pods(&terminal, "nats", 3).await;
    let kubelet = Kubelet::start(&terminal.folder, applied(&terminal).await).await;
    assert_logs_in(&kubelet, terminal.folder.read("site/admin.token").trim()).await;
}

#[tokio::test]
#[ignore = "needs the official chart in NATS_CHART"]
async fn two_upgrades_take_a_running_release_from_the_full_resolver() {
    let (terminal, _control_plane) = start().await;
    let (operator, log) = (Operator::generate(), Account::named("REPLICATION").with_storage(-1));
    let tenant = Account::named("orders").with_storage(MIB);
    let (user, leaving) = (tenant.user(), tenant.user());
    let mine = json!({"config": {
        "cluster": {"enabled": true}, "jetstream": {"enabled": true},
        "resolver": {"enabled": true, "merge": {"type": "full"}},
        "merge": {
            "operator": operator.jwt(), "system_account": operator.system.id,
            "resolver_preload": {&operator.system.id: operator.sign(&operator.system)},
        },
    }});
    terminal.folder.write("mine.yaml", mine.to_string());
    terminal.run(r#"helm -n nats install nats "$CHART" -f mine.yaml --create-namespace"#).await;
    let mut kubelet = Kubelet::start(&terminal.folder, applied(&terminal).await).await;
    for pod in 0..3 {
        let mut system = kubelet.connect(pod, &operator.system_user).await.unwrap();
        for account in [&tenant, &log] {
            assert_eq!(system.request("$SYS.REQ.CLAIMS.UPDATE", &operator.sign(account)).await["data"]["code"], 200);
        }
    }
    let mut client = kubelet.connect(0, &user).await.unwrap();
    client.create_stream("ORDERS", "orders.>", 3).await;
    client.store("orders.new", "before").await;
    drop(client);
    write_keys(&terminal, &operator, &log).await;

    terminal.as_documented("how-to/helm", "keep-resolver").await;
    upgrade(&terminal, &mut kubelet).await;
    let api = kubelet.apis(ADMIN_TOKEN).await.remove(0);
    api.get_when(&format!("/v1/accounts/{}", tenant.id), |account| account["name"] == "orders").await;
    api.revoke(&tenant.id, &leaving.id).await.delivered();

    terminal.as_documented("how-to/helm", "mine.yaml -f k8s/helm/values.yaml --set").await;
    upgrade(&terminal, &mut kubelet).await;

    assert_mentions(&object(&kubelet.objects, "ConfigMap", "nats-config")["data"], "URL(");
    assert_provisions(&kubelet, ADMIN_TOKEN).await;
    for pod in 0..3 {
        kubelet.connect(pod, &user).await.unwrap().assert_first_stored("ORDERS", "before").await;
        assert!(kubelet.connect(pod, &leaving).await.is_none());
    }
}

/// The folder `keys` as the page describes it.
async fn write_keys(terminal: &Terminal, operator: &Operator, log: &Account) {
    let example = terminal
        .objects("claimward init example --kubernetes --replicas 3 >/dev/null; cat example/configmap.yaml")
        .await;
    let mut config: toml::Table = text(&example[0]["data"]["claimward.toml"]).parse().unwrap();
    let cluster = config["clusters"]["main"].as_table_mut().unwrap();
    cluster.remove("callout");
    cluster["preload"].as_array_mut().unwrap().retain(|file| file.as_str() != Some("callout.jwt"));
    for (name, content) in [
        ("public/claimward.toml", config.to_string()),
        ("public/operator.jwt", operator.jwt()),
        ("public/sys.jwt", operator.sign(&operator.system)),
        ("public/replication.jwt", operator.sign(log)),
        (
            "public/operator.conf",
            format!("operator: \"/etc/nats-operator/operator.jwt\"\nsystem_account: {}", operator.system.id),
        ),
        ("secret/operator.nk", operator.signer.seed()),
        ("secret/sys.creds", operator.system_user.creds()),
        ("secret/replication.creds", log.user().creds()),
        ("secret/master.key", MASTER_KEY.into()),
        ("secret/admin.token", ADMIN_TOKEN.into()),
    ] {
        terminal.folder.write(&format!("keys/{name}"), content);
    }
    terminal.as_documented("how-to/kubernetes", "openssl req").await;
    terminal.run("mv api.crt keys/public && mv api.key keys/secret").await;
}

/// The running pods get the new configuration and a reload before they are replaced.
async fn upgrade(terminal: &Terminal, kubelet: &mut Kubelet) {
    kubelet.objects = applied(terminal).await;
    kubelet.sync_volumes();
    kubelet.reload_servers();
    kubelet.roll().await;
}

async fn start() -> (Terminal, ControlPlane) {
    let mut terminal = Terminal::open(&Folder::temporary());
    terminal.set("CHART", std::path::absolute(env("NATS_CHART")).unwrap().display());
    let control_plane = ControlPlane::start(&terminal).await;
    (terminal, control_plane)
}

async fn applied(terminal: &Terminal) -> Vec<Value> {
    terminal.objects("kubectl -n nats get statefulsets,services,configmaps,secrets -o json").await
}
