//! Changes of the configuration, which reach the replicas one after the other.

use futures_util::{StreamExt, stream};

use super::pods::*;

const ACCOUNTS: usize = 130;

on!(long a_rotation_goes_one_way_and_outlives_its_replica: three_url);
async fn a_rotation_goes_one_way_and_outlives_its_replica(setup: Setup) {
    let mut pods = Pods::prepare(setup);
    let old = pods.nats.operator.rotate();
    let new = std::mem::replace(&mut pods.nats.operator.signer, old.clone());
    pods.nats.write_files();
    pods.folder.write("new.nk", new.seed());
    pods.up().await;
    let pushes = stream::iter(0..ACCOUNTS).map(|n| pods.account(n % 3, "tenant"));
    let accounts: Vec<Account> = pushes.buffer_unordered(16).collect().await;
    let mut connected = pods.nats[2].connect(&accounts[0].user()).await;
    let update =
        |pods: &mut Pods, n: usize| pods.wards[n].config["clusters"]["main"]["operator_seed_file"] = json!("new.nk");

    // An old agreement on the old key must not turn the rotation back.
    let is_at_rest = async || pods.apis[0].cluster("main").await["rotation"].is_null();
    throughout(2 * A_FEW_POLLS, "nothing rotates", is_at_rest).await;
    update(&mut pods, 1);
    pods.wards[1].reload();
    eventually("it has begun", async || pods.wards[1].metric("claimward_resigned_total", &[]).await > 0.0).await;
    pods.wards[1].kill();
    // A replica with the old key starts meanwhile, as one may in a rolling update.
    pods.wards[0].restart().await;
    pods.wards[1].start().await;
    // Nor do the old ones agree among themselves while the updated pod is down.
    pods.stop_pod(1).await;
    pods.settle().await;
    let is_kept = async || pods.apis[0].cluster("main").await["rotation"]["to"] == new.public();
    throughout(2 * A_FEW_POLLS, "the rotation keeps its direction", is_kept).await;
    pods.start_pod(1).await;
    let is_signed = |status: &Value| status["state"] == "ready" && status["rotation"]["done"] == ACCOUNTS + 3;
    for api in &pods.apis {
        let status = api.cluster_in_the_end("main", is_signed).await;
        assert_eq!(status["rotation"]["to"], new.public());
        assert_eq!(status["rotation"]["old_key_removable"], false);
        assert_mentions(&status["warnings"], "configured with another");
    }
    let revoked = accounts[0].user();
    pods.apis[2].revoke(&accounts[0].id, &revoked.id).await.delivered();

    for n in [0, 2] {
        update(&mut pods, n);
        pods.wards[n].restart().await;
    }
    for n in 0..3 {
        pods.status_when(n, |status| status["rotation"]["old_key_removable"] == true).await;
    }
    let contents = pods.wait_until_equal().await;
    for account in list(&contents["accounts"]).iter().filter(|account| account["account"] != accounts[0].id) {
        assert_eq!((text(&account["issuer"]), &account["generation"]), (&*new.public(), &json!(2)), "{account}");
    }
    connected.assert_open().await;
    for ward in &pods.wards {
        assert!(!ward.process.log().contains(&format!("to={}", old.public())), "the rotation was turned back");
    }

    pods.nats.operator.unlist(&old);
    for n in 0..3 {
        pods.nats.restart_server(n).await;
    }
    for account in [&accounts[0], &accounts[ACCOUNTS - 1]] {
        pods.wait_until_admitted(&account.user()).await;
    }
    pods.nats.assert_refuses(&revoked).await;
}

#[tokio::test]
#[ignore = "run scripts/test --all"]
async fn a_key_that_is_swapped_while_all_is_down_comes_up_working() {
    let mut pods = Pods::start(Setup::three_url(Version::Newest)).await;
    let account = pods.account(0, "orders").await;
    (0..3).for_each(|n| pods.kill_pod(n));
    let old = pods.nats.operator.rotate();
    pods.nats.operator.unlist(&old);
    pods.nats.write_files();
    pods.up().await;
    pods.wait_until_admitted(&account.user()).await;
    pods.status_when(2, |status| status["rotation"]["old_key_removable"] == true).await;
    assert_eq!(pods.apis[1].account(&account.id).await["issuer"], pods.nats.operator.signer.public());
}

#[tokio::test]
#[ignore = "run scripts/test --all"]
async fn a_move_that_one_replica_confirms_moves_all() {
    let mut pods = Pods::prepare(Setup::three_url(Version::Newest));
    pods.confine_to(&pods.nats[0].url());
    pods.up().await;
    let account = pods.account(0, "orders").await;
    let has_clients = async |server: &Server| !list(&server.monitor("/connz").await["connections"]).is_empty();
    assert!(has_clients(&pods.nats[0]).await);
    let url = pods.nats[1].url();
    pods.set("url", json!(url));
    pods.wards.iter().for_each(Ward::reload);
    let status = pods.status_when(2, |status| status["move"]["evidence"] == "same_cluster").await;
    let order = json!({"code": status["move"]["code"], "old_cluster": "leave"});
    insist(async || pods.apis[2].post("/v1/clusters/main/move", order.clone()).await).await.ok();
    for n in 0..3 {
        pods.status_when(n, |status| status["url"] == url && status["state"] == "ready").await;
    }
    eventually("the connections to the old address are closed", async || !has_clients(&pods.nats[0]).await).await;
    pods.settle().await;
    pods.apis[0].revoke(&account.id, "*").await.delivered();
}

#[tokio::test]
#[ignore = "run scripts/test --all"]
async fn a_move_can_be_confirmed_when_the_old_address_is_dead() {
    let (mut pods, old) = Pods::start_behind_proxy(Setup::three_url(Version::Newest)).await;
    let (account, url) = (pods.account(0, "orders").await, pods.nats.url());
    pods.wards.iter_mut().for_each(Ward::kill);
    old.cut();
    pods.set("url", json!(url));
    for ward in &mut pods.wards {
        ward.start().await;
    }
    let order = json!({"code": pods.apis[1].cluster("main").await["move"]["code"], "old_cluster": "leave"});
    insist(async || pods.apis[1].post("/v1/clusters/main/move", order.clone()).await).await.ok();
    pods.settle().await;
    pods.apis[0].revoke(&account.id, "*").await.delivered();
}

#[tokio::test]
async fn a_replicas_configuration_is_checked() {
    let mut pods = Pods::prepare(Setup::three_url(Version::Newest));
    let (ward, good) = (&mut pods.wards[0], &mut Value::Null);
    good.clone_from(&ward.config);
    let mistakes = [
        ("/replication/creds_file", json!("main/sys.creds"), "an account of its own"),
        ("/clusters/main/preload", json!(["main/sys.jwt"]), "must be in preload"),
        ("/replication/max_bytes", json!(1000), "max_bytes: must be at least"),
        ("/replication/server_name", json!("two words"), "no spaces"),
        ("/clusters", json!({"a": good["clusters"]["main"], "b": good["clusters"]["main"]}), "one cluster"),
    ];
    for (place, value, expected) in mistakes {
        ward.config = good.clone();
        *ward.config.pointer_mut(place).unwrap() = value;
        let said = ward.refusal_to_start().await;
        assert!(said.contains(expected), "{said}");
    }
}

on!(long doctor_and_status_name_a_server_that_does_not_sync: three_url);
async fn doctor_and_status_name_a_server_that_does_not_sync(setup: Setup) {
    let mut pods = Pods::start(setup).await;
    let failed = async |pods: &Pods| {
        let output = Finished::run(pods.wards[0].configured("doctor").arg("--json")).await.output;
        let report: Value = serde_json::from_str(output.lines().next().unwrap()).unwrap();
        let failed =
            list(&report["checks"]).iter().filter(|check| check["status"] == "fail" && check["check"] != "secret_file");
        failed.map(|check| format!("{} {}", text(&check["check"]), check["server"])).collect::<Vec<_>>()
    };
    assert_eq!(failed(&pods).await, [""; 0]);
    pods.nats.syncs_always = false;
    pods.nats.restart_server(1).await;
    pods.settle().await;
    assert_eq!(failed(&pods).await, ["sync_interval \"main-1\""]);
    assert_mentions(&pods.apis[2].cluster("main").await["warnings"], "main-1 lacks `sync_interval: always`");

    pods.wards[0].config["replication"]["server_name"] = json!("mistyped");
    let output = Finished::run(&mut pods.wards[0].configured("doctor")).await.output;
    assert!(output.contains("no running server is named mistyped"), "{output}");
}
