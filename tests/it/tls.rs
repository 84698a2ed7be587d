//! TLS towards the servers, and the API's need of it beyond loopback.

use std::process::Command;

use crate::{callout::harness::*, replicas::pods::Pods};

on!(every_connection_reaches_a_server_that_has_the_handshake_first: one_url);
async fn every_connection_reaches_a_server_that_has_the_handshake_first(setup: Setup) {
    let (mut pods, authority) = (Pods::prepare(setup), Authority::generate());
    pods.nats.extra_config = tls_block(&pods, &authority, true);
    pods.set("url", json!(pods.nats.url().replace("nats:", "tls:")));
    pods.set("tls_ca_file", json!("ca.pem"));
    pods.wards[0].config["replication"]["replicas"] = json!(1);

    // This waits for the system connection, the callout's and the log's.
    pods.up().await;

    pods.account(0, "orders").await;
    assert_mentions(&connection_check(&mut pods.wards[0].configured("doctor")).await, "admits the system user");
    pods.folder.write("other.pem", Authority::generate().pem());
    let mut distrustful = Ward::named(&pods.folder, "distrustful");
    distrustful.config["clusters"] = pods.wards[0].config["clusters"].clone();
    distrustful.config["clusters"]["main"]["tls_ca_file"] = json!("other.pem");
    assert_mentions(&connection_check(&mut distrustful.configured("doctor")).await, "certificate");
}

on!(a_server_may_change_the_order_of_its_handshake: one_url);
async fn a_server_may_change_the_order_of_its_handshake(setup: Setup) {
    let (mut rig, authority) = (Rig::prepare(setup), Authority::generate());
    rig.set("url", &rig.nats.url().replace("nats:", "tls:"));
    // As the system's roots, so that the URL alone asks for TLS.
    let mut serve = rig.ward.configured("serve");
    rig.nats.extra_config = tls_block(&rig, &authority, false);
    rig.ward.start_as(serve.env("SSL_CERT_FILE", rig.folder.path("ca.pem"))).await;
    rig.nats.start().await;
    rig.settle().await;

    for handshake_first in [true, false] {
        rig.nats.extra_config = tls_block(&rig, &authority, handshake_first);
        rig.restart_servers().await;
        rig.account(&handshake_first.to_string()).await;
    }
}

#[tokio::test]
async fn an_api_beyond_loopback_does_not_start_in_the_clear() {
    let mut rig = Rig::prepare(Setup::plain());
    // No machine has this address, so a claimward that gets as far as listening says that it cannot.
    let address = format!("192.0.2.1:{}", rig.ward.api_port);
    rig.ward.config["listen"]["api"] = json!(address);

    let said = rig.ward.refusal_to_start().await;
    assert!(said.contains("api.encrypted_by_proxy = true"), "{said}");

    let mut serve = serve_from_environment(&rig);
    let said = Finished::run(serve.env("CLAIMWARD_LISTEN_API", &address)).await.failed();
    assert!(said.contains("CLAIMWARD_API_ENCRYPTED_BY_PROXY=true"), "{said}");
    let said = Finished::run(serve.env("CLAIMWARD_API_ENCRYPTED_BY_PROXY", "true")).await.failed();
    assert!(said.contains(&address) && !said.contains("PROXY"), "{said}");
}

#[tokio::test]
async fn the_environment_gives_the_api_a_certificate_and_the_client_its_root() {
    let (mut rig, authority) = (Rig::prepare(Setup::plain()), Authority::generate());
    let (leaf, mut serve) = (authority.loopback(), serve_from_environment(&rig));
    rig.folder.write("ca.pem", authority.pem());
    rig.folder.write("api.key", leaf.key.serialize_pem());
    serve.env("CLAIMWARD_API_TLS_CERT", leaf.certificate.pem());
    rig.ward.start_as(serve.env("CLAIMWARD_API_TLS_KEY_FILE", rig.folder.path("api.key"))).await;
    let list = async |scheme: &str, root: &str| {
        let mut client = Ward::command();
        client.args(["clusters", "list", "--url", &format!("{scheme}://{}", rig.ward.api_port.address())]);
        client.env("CLAIMWARD_API_TOKEN", ADMIN_TOKEN).env("CLAIMWARD_CA_FILE", root);
        Finished::run(client.current_dir(rig.folder.path(""))).await
    };

    assert!(list("https", "ca.pem").await.succeeded().contains("default"));
    assert!(list("http", "").await.failed().contains("needs an https URL"));
}

fn tls_block(rig: &Rig, authority: &Authority, handshake_first: bool) -> String {
    let leaf = authority.loopback();
    rig.folder.write("ca.pem", authority.pem());
    rig.folder.write("server.crt", leaf.certificate.pem());
    rig.folder.write("server.key", leaf.key.serialize_pem());
    let [certificate, key] = ["server.crt", "server.key"].map(|name| rig.folder.path(name));
    format!("tls {{ cert_file: {certificate:?}, key_file: {key:?}, handshake_first: {handshake_first} }}")
}

async fn connection_check(doctor: &mut Command) -> Value {
    let output = Finished::run(doctor.arg("--json")).await.output;
    let report: Value = serde_json::from_str(output.lines().next().unwrap()).expect(&output);
    list(&report["checks"]).iter().find(|line| line["check"] == "connection").unwrap().clone()
}

fn serve_from_environment(rig: &Rig) -> Command {
    let (mut command, ward) = (Ward::command(), &rig.ward);
    command.arg("serve").current_dir(rig.folder.path("")).env("CLAIMWARD_API_TOKEN", ADMIN_TOKEN);
    command.env("NATS_OPERATOR_JWT", rig.nats.operator.jwt()).env("NATS_SYSTEM_URL", rig.nats.url());
    for (name, port) in [("RESOLVER", &ward.resolver_port), ("API", &ward.api_port), ("OPS", &ward.ops_port)] {
        command.env(format!("CLAIMWARD_LISTEN_{name}"), port.address());
    }
    command
}
