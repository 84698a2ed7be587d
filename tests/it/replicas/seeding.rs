//! Where the log comes from, and what becomes of the replicas when it is lost.

use std::fs;

use super::pods::*;

impl Pods {
    async fn reseed(&self, n: usize, flags: &[&str]) -> Finished {
        let url = format!("http://{}", self.wards[n].api_port.address());
        let mut command = Ward::command();
        command.args(["replication", "reseed", "--url", &url]).args(flags).env("CLAIMWARD_API_TOKEN", ADMIN_TOKEN);
        Finished::run(&mut command).await
    }

    async fn wait_until_told(&self, n: usize, what: &str) {
        self.status_when(n, |status| status["reason"].as_str().is_some_and(|reason| reason.contains(what))).await;
    }

    /// A tenant with every kind of record, the request that replays it, and a user that is revoked.
    async fn fill(&self, api: &Http) -> (Tenant, Value, User) {
        let body = json!({"name": "orders", "external_id": "customer-1", "user": {}});
        let tenant = Tenant::of(&Reply::to(api.creation("key", &body)).await);
        let revoked = api.new_user(&tenant.id).await;
        api.revoke(&tenant.id, &revoked.id).await.delivered();
        api.send("PUT", "/v1/logins/app", merged(cheap_password(), json!({"account": tenant.id}))).await.delivered();
        (tenant, body, revoked)
    }

    async fn assert_whole(&self, (tenant, body, revoked): &(Tenant, Value, User), before: &Value) {
        self.settle().await;
        let after = self.wait_until_equal().await;
        assert_eq!((&after["accounts"], &after["logins"]), (&before["accounts"], &before["logins"]));
        assert!(list(&after["audit"]).starts_with(list(&before["audit"])));
        for api in &self.apis {
            assert_eq!(Tenant::of(&Reply::to(api.creation("key", body)).await).user.jwt, tenant.user.jwt);
            let user = api.new_user(&tenant.id).await;
            self.wait_until_admitted(&user).await;
        }
        self.nats.assert_refuses(revoked).await;
        self.apis[1].revoke(&tenant.id, &tenant.user.id).await.delivered();
        self.nats.assert_refuses(&tenant.user).await;
    }
}

on!(a_single_node_becomes_the_first_replica: three_url);
async fn a_single_node_becomes_the_first_replica(setup: Setup) {
    let mut pods = Pods::prepare(setup);
    let own_urls: Vec<_> = (0..3).map(|n| pods.nats[n].resolver_url.take()).collect();
    pods.nats.resolver_url = own_urls[1].clone().unwrap();
    let replication = pods.wards[1].config["replication"].clone();
    pods.wards[1].unset("", "replication");
    pods.wards[1].start().await;
    pods.nats.start().await;
    pods.settle().await;
    let filled = pods.fill(&pods.apis[1]).await;
    let mut before = pods.contents(1).await;
    // The configuration is about to make it the replication account.
    before["accounts"].as_array_mut().unwrap().iter_mut().find(|it| it["name"] == "LOG").unwrap()["protected"] =
        true.into();

    // The empty ones come first, and must not make a log of their own.
    for n in [0, 2] {
        pods.launch_replica(n).await;
    }
    for n in [0, 2] {
        pods.wait_until_told(n, "2 of 3 replicas").await;
    }
    pods.wards[1].config["replication"] = replication;
    pods.wards[1].restart().await;
    // Every server still asks the first replica, which is as good.
    pods.settle().await;
    for (n, url) in own_urls.into_iter().enumerate() {
        pods.nats[n].resolver_url = url;
        pods.nats.restart_server(n).await;
        pods.settle().await;
    }
    pods.assert_whole(&filled, &before).await;
}

on!(long a_deleted_stream_erases_nothing_and_is_seeded_again: three_url);
async fn a_deleted_stream_erases_nothing_and_is_seeded_again(setup: Setup) {
    let mut pods = Pods::start(setup).await;
    pods.stop_pod(0).await;
    pods.settle().await;
    let filled = pods.fill(&pods.apis[1]).await;
    let before = pods.wait_until_equal().await;
    assert!(pods.reseed(1, &[]).await.succeeded().contains("REPLICAS"));

    pods.log_client().await.delete_stream(STREAM).await;
    pods.wait_until_told(1, "stream is gone").await;
    let problem = pods.apis[1].revoke(&filled.0.id, "*").await.unavailable("no_quorum", setup.deadline);
    assert_mentions(&problem["detail"], "replication reseed");
    pods.wards[2].restart().await;
    assert_eq!(pods.contents(2).await["accounts"], before["accounts"]);
    assert!(pods.reseed(1, &[]).await.failed().contains("may be further ahead"));

    // The command goes to the one replica that lacks the tenant.
    pods.launch_replica(0).await;
    pods.nats.start_server(0).await;
    pods.wait_until_all_are_in_touch(0).await;
    insist(async || pods.apis[0].post("/v1/replication/reseed", json!({})).await).await.ok();
    pods.assert_whole(&filled, &before).await;
}

on!(long a_stream_that_has_lost_writes_is_noticed: three_url);
async fn a_stream_that_has_lost_writes_is_noticed(setup: Setup) {
    let mut pods = Pods::start(setup).await;
    let stores: Vec<_> = (0..3).map(|n| (pods.nats[n].path("store"), pods.nats[n].path("earlier"))).collect();
    pods.nats.stop().await;
    stores.iter().for_each(|(store, earlier)| copy_folder(store, earlier));
    pods.nats.start().await;
    pods.settle().await;
    let filled = pods.fill(&pods.apis[0]).await;
    let before = pods.wait_until_equal().await;

    pods.nats.stop().await;
    for (store, earlier) in &stores {
        fs::remove_dir_all(store).unwrap();
        fs::rename(earlier, store).unwrap();
    }
    // An empty replica finds nothing wrong with the older log, and must not push it over the servers' accounts.
    pods.wards[2].stop().await;
    fs::remove_dir_all(pods.data(2)).unwrap();
    pods.launch_replica(2).await;
    pods.nats.start().await;
    for n in 0..2 {
        pods.wait_until_told(n, "has lost writes").await;
    }
    pods.wait_until_told(2, "holds changes that the log lacks").await;
    pods.apis[2].push(&pods.sign(&Account::named("new"))).await.unavailable("no_quorum", setup.deadline);
    pods.nats.assert_refuses(&filled.2).await;
    pods.reseed(2, &[]).await.succeeded();

    pods.settle().await;
    pods.log_client().await.jetstream(&format!("$JS.API.STREAM.PURGE.{STREAM}"), "").await;
    for n in 0..3 {
        pods.wait_until_told(n, "has been purged").await;
    }
    pods.reseed(0, &[]).await.succeeded();
    pods.assert_whole(&filled, &before).await;
}

#[tokio::test]
#[ignore = "run scripts/test --all"]
async fn a_replica_that_holds_other_changes_keeps_them() {
    let mut pods = Pods::start(Setup::three_url(Version::Newest).impatient()).await;
    let replication = pods.wards[2].config["replication"].clone();
    pods.wards[2].unset("", "replication");
    pods.wards[2].restart().await;
    let (apart, together) = (Account::named("apart"), Account::named("together"));
    for (n, account) in [(2, &apart), (0, &together)] {
        let stored = async || pods.apis[n].push(&pods.sign(account)).await.json["stored"] == true;
        eventually("it is stored", stored).await;
    }
    pods.wards[2].config["replication"] = replication;
    pods.wards[2].stop().await;
    pods.launch_replica(2).await;
    pods.wait_until_told(0, "holds changes that the log lacks").await;
    assert_mentions(&json!(pods.reseed(0, &[]).await.failed()), "no replica has all");
    assert_eq!(pods.reseed(0, &["--force"]).await.code, Some(2));
    pods.reseed(0, &["--force", "--yes"]).await.succeeded();
    pods.apis[2].account(&apart.id).await;

    pods.wards[2].stop().await;
    fs::remove_dir_all(pods.data(2)).unwrap();
    pods.wards[2].start().await;
    pods.settle().await;
    pods.apis[2].wait_until_delivered(&together.id).await;
}

#[tokio::test]
async fn the_master_key_is_changed_on_one_replica_and_seeded_to_the_others() {
    let mut pods = Pods::start(Setup::three_url(Version::Newest)).await;
    let filled = pods.fill(&pods.apis[0]).await;
    let before = pods.wait_until_equal().await;
    for ward in &mut pods.wards {
        ward.stop().await;
    }
    pods.folder.write("new.jwt", pods.sign(&Account::named("imported")));
    let import = Finished::run(pods.wards[1].configured("import").arg(pods.folder.path("new.jwt"))).await;
    assert!(import.failed().contains("--url"));
    let new_key = pods.folder.path("new.key");
    Finished::run(pods.wards[1].configured("rekey").arg("--new-key-file").arg(new_key)).await.succeeded();
    for n in 0..3 {
        pods.wards[n].config["master_key_file"] = json!("new.key");
        pods.launch_replica(n).await;
    }
    pods.wait_until_told(0, "holds changes that the log lacks").await;
    pods.wait_until_all_are_in_touch(0).await;
    insist(async || pods.apis[0].post("/v1/replication/reseed", json!({})).await).await.ok();
    pods.assert_whole(&filled, &before).await;
}
