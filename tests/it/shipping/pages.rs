//! The commands of the README, the tutorial and the how-to pages do what those say.

use super::harness::*;

/// Each goes on from the tutorial, and they are followed one after the other, as a reader may.
const AFTER_THE_TUTORIAL: [&str; 10] = [
    "cannot-connect",
    "tenants",
    "roles",
    "share",
    "apply",
    "tenant-tokens",
    "undo",
    "rotate-account-keys",
    "restore-a-backup",
    "change-the-master-key",
];

fn how_to(name: &str) -> String {
    format!("docs/how-to/{name}.md")
}

#[test]
fn every_page_with_commands_is_followed_by_a_test() {
    let tests = files_under(&in_repository("tests/it/shipping")).into_iter().map(std::fs::read_to_string);
    let tests = tests.collect::<Result<String, _>>().unwrap();
    for page in files_under(&in_repository("docs/how-to")) {
        let name = page.file_stem().unwrap().to_str().unwrap();
        let has_commands = blocks(&how_to(name)).iter().any(|block| block.kind != Kind::Skipped);
        let uses = [format!("how_to(\"{name}\")"), format!("\"how-to/{name}\"")];
        assert!(
            !has_commands || AFTER_THE_TUTORIAL.contains(&name) || uses.iter().any(|it| tests.contains(it)),
            "{name}"
        );
    }
}

#[tokio::test]
async fn the_readme_and_the_tutorial() {
    let mut reader = Reader::start();
    reader.follow("README.md").await;
    assert!(!reader.folder.read("shell.log").contains("ERROR"));

    let tutorial = blocks("docs/tutorial.md");
    let (steps, stop) = tutorial.split_at(tutorial.len() - 1);
    reader.follow_blocks(steps).await;
    reader.follow_blocks(stop).await;
    reader.run("wait").await;
    reader.assert_logged_no_error("site/claimward.log");
}

#[tokio::test]
async fn init_ends_with_the_steps_to_a_connected_client() {
    for mode in ["operator", "config"] {
        let mut reader = Reader::start();
        let said =
            reader.run(&format!("claimward init 'my site' --mode {mode} --nats-port 4000 --api-port 4001")).await;
        let steps = Vec::from_iter(said.lines().filter_map(|line| line.strip_prefix("  ")));

        reader
            .run(&format!("{} 2>claimward.log &\nuntil curl -fs 127.0.0.1:4292/readyz; do sleep 0.05; done", steps[0]))
            .await;
        let said = reader.run(&format!("{} &\n{}", steps[1], steps[2..].join("\n"))).await;

        assert!(said.contains("and received it"), "{said}");
        reader.assert_logged_no_error("claimward.log");
    }
}

#[tokio::test]
async fn the_pages_that_go_on_from_the_tutorial() {
    let mut reader = Reader::start();
    reader.follow_until("docs/tutorial.md", "kill").await;
    for name in AFTER_THE_TUTORIAL {
        reader.follow(&how_to(name)).await;
    }

    reader.run("claimward users issue orders after-rekey --out late.creds; claimward connect --creds late.creds").await;
    reader.run("claimward connect --creds renewed.creds --echo a").await;
    let initech: Value = serde_json::from_str(&reader.run("claimward accounts get initech --json").await).unwrap();
    assert_eq!(initech["claims"]["nats"]["limits"]["conn"], 100);
    assert!(!reader.run("claimward roles list acme").await.contains("reader"));
    assert!(!reader.run("claimward shares list").await.contains("orders"));
}

#[tokio::test]
async fn kv_mqtt_websocket_and_leaf_nodes_with_nats_js_and_mqtt_js() {
    let mut reader = Reader::with_site().await;
    reader.install_clients().await;
    for page in [how_to("kv"), how_to("mqtt"), how_to("websocket"), how_to("leaf-nodes")] {
        reader.follow(&page).await;
    }

    for creds in ["sensor.creds", "berlin.creds"] {
        assert!(reader.run(&format!("claimward explain {creds}")).await.contains("Refused (revoked)"), "{creds}");
    }
}

#[tokio::test]
async fn logins_and_shutting_out_one_person_with_a_node_js_provider() {
    let mut reader = Reader::with_site().await;
    reader.install_clients().await;
    reader
        .run("node provider.mjs 9000 & idp=http://127.0.0.1:9000; until [ -s alice.token ]; do sleep 0.05; done")
        .await;
    reader.folder.write("device.crt", rcgen::generate_simple_self_signed(["tablet".to_owned()]).unwrap().cert.pem());
    reader.follow(&how_to("logins")).await;
    reader.run("claimward logins set tablet --account office --certificate tablet").await;
    // The rest needs Kubernetes, and has its test there.
    reader.follow_until(&how_to("oidc"), "kubernetes").await;

    let page = blocks(&how_to("shut-out-one-person"));
    let (shut_out, let_in) = page.split_at(page.len() - 2);
    reader.follow_blocks(shut_out).await;
    for (file, reason) in [("erin.token", "unknown_login"), ("alice.token", "banned"), ("device.crt", "banned")] {
        let said = reader.run(&format!("claimward explain {file}")).await;
        assert!(said.contains(&format!("Refused ({reason})")), "{said}");
    }
    reader.follow_blocks(let_in).await;
    reader.run("claimward connect --creds dana.creds; claimward connect --login-token-file alice.token").await;
}

#[tokio::test]
async fn provisioning_with_curl_and_python() {
    Reader::with_site().await.follow(&how_to("provision")).await;
}

#[tokio::test]
async fn leaving_and_moving_from_the_full_resolver() {
    let mut reader = Reader::start();
    reader.follow_until("docs/tutorial.md", "kill").await;
    reader.run("claimward users issue shop bob --out bob.creds").await;
    let only_bob_gets_in = "until claimward connect --creds bob.creds; do sleep 0.05; done
        if claimward connect --creds ada.creds; then exit 1; fi";

    reader.follow(&how_to("leave")).await;
    reader.run(only_bob_gets_in).await;
    reader.follow(&how_to("move-from-the-full-resolver")).await;
    reader.run(only_bob_gets_in).await;

    assert!(reader.folder.read("moved/claimward.log").contains("resolver=Url"));
}

#[tokio::test]
async fn servers_without_an_operator() {
    let mut reader = Reader::start();
    reader.follow(&how_to("without-an-operator")).await;
    reader.assert_logged_no_error("site/claimward.log");
}

#[tokio::test]
async fn moving_users_out_of_nats_conf() {
    const ALICE: &str = "APP { users: [{user: alice, password: s3cret-s3cret}] }";
    const START: &str = "nats-server -a 127.0.0.1 -n main -c nats.conf -l nats.log & nats=$!";
    let (mut reader, page) = (Reader::start(), blocks(&how_to("move-from-nats-conf")));
    reader.folder.write("nats.conf", format!("accounts {{ {ALICE} }}"));
    reader.follow_blocks(&page[..1]).await;

    let edited = reader.folder.read("site/auth.conf").replace("APP { jetstream: enabled }", ALICE);
    reader.folder.write("nats.conf", edited.split_once("authorization {").unwrap().0);
    reader.run(START).await;
    reader.follow_blocks(&page[1..3]).await;

    reader.folder.write("nats.conf", edited);
    reader.run(&format!("kill $nats; wait $nats; {START}")).await;
    reader.follow_blocks(&page[3..]).await;

    reader.run("claimward connect --name alice --password-file - <<<s3cret-s3cret").await;
}

#[tokio::test]
#[ignore = "run scripts/test --all"]
async fn replicas() {
    let mut reader = Reader::start();
    reader.follow(&how_to("replicas")).await;
    reader.run("claimward accounts create shop --out shop.creds; claimward connect --creds shop.creds").await;
    (0..3).for_each(|pod| reader.assert_logged_no_error(&format!("site/nats-{pod}/claimward.log")));
}
