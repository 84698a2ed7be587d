//! Whatever keeps a write from the servers is a 503 that names it, while lookups go on.

use crate::rig::*;

#[tokio::test]
async fn without_a_server_a_push_is_stored_and_delivered_once_there_is_one() {
    let mut rig = Rig::prepare(Setup::one_full(Version::Newest).impatient());
    rig.ward.start().await;

    let (account, _) = assert_push_fails(&rig, "cluster_unavailable").await;
    assert_eq!(rig.api.cluster("main").await["state"], "unavailable");
    assert_eq!(rig.ward.metric("claimward_cluster_writable", &["cluster=main"]).await, 0.0);
    assert_eq!(rig.api.trail(&account.id).await, ["push stored", "push cluster_unavailable"]);
    // Repeating it must not pass "already stored" off as done.
    rig.push(&account).await.problem(503, "cluster_unavailable");

    rig.ward.kill();
    rig.up().await;
    rig.api.wait_until_delivered(&account.id).await;
    rig.nats.assert_admits(&account.user()).await;
    rig.ward.ops.get("/readyz/writes").await.ok();
}

on!(a_frozen_server_is_named_and_gets_the_update_on_waking: three_url, three_full, three_cache);
async fn a_frozen_server_is_named_and_gets_the_update_on_waking(setup: Setup) {
    let setup = setup.impatient();
    let mut rig = Rig::prepare(setup);
    // Keeps claimward's own connection off the server that will freeze.
    rig.set("url", &rig.nats[0].url());
    rig.up().await;
    let mut account = rig.account("orders").await;
    let user = account.user();
    let mut client = rig.nats[2].connect(&user).await;
    rig.nats[2].freeze();

    let problem = rig.push(account.revise_revoking(&user)).await.unavailable("undelivered", setup.deadline);

    assert_eq!(problem["stored"], true);
    assert_mentions(&problem["detail"], "main-2");
    assert!(!rig.nats[0].admits(&user).await);
    assert_eq!(rig.ward.served(&account.id).await, rig.sign(&account));
    let stored = rig.api.account(&account.id).await;
    assert_eq!([&stored["generation"], &stored["observed_generation"]], [2, 1]);
    assert_mentions(&stored["delivery_error"], "main-2");
    rig.ward.wait_for_metric("claimward_undelivered_accounts", &[], 1.0).await;
    assert!(rig.ward.metric("claimward_oldest_undelivered_seconds", &[]).await >= 1.0);
    assert!(rig.ward.metric("claimward_pushes_total", &["outcome=undelivered"]).await >= 1.0);

    rig.nats[2].wake();
    client.assert_dropped().await;
    rig.api.wait_until_delivered(&account.id).await;
    rig.nats.assert_refuses(&user).await;
    rig.ward.wait_for_metric("claimward_undelivered_accounts", &[], 0.0).await;
}

#[tokio::test]
async fn when_its_own_server_freezes_claimward_moves_to_another() {
    let mut rig = Rig::prepare(Setup::three_url(Version::Newest).impatient());
    rig.up().await;
    let mut own = None;
    for server in &rig.nats.servers {
        if server.monitor("/connz").await["num_connections"] != 0 {
            own = Some(server);
        }
    }
    own.unwrap().freeze();

    eventually("a new account is delivered", async || rig.push(&Account::named("new")).await.status == 200).await;
}

on!(a_memory_resolver_is_not_wired: one_url);
async fn a_memory_resolver_is_not_wired(setup: Setup) {
    let mut rig = Rig::prepare(Setup { resolver: Resolver::Memory, ..setup.impatient() });
    rig.ward.start().await;
    rig.nats.start().await;
    rig.status_when(|status| status["servers"][0]["wired"] == false).await;

    let (account, problem) = assert_push_fails(&rig, "resolver_not_wired").await;

    assert_mentions(&problem, "main-0");
    rig.nats.assert_refuses(&account.user()).await;
}

on!(a_reload_to_a_memory_resolver_is_noticed_and_so_is_the_way_back: one_url, three_url);
async fn a_reload_to_a_memory_resolver_is_noticed_and_so_is_the_way_back(setup: Setup) {
    let mut rig = Rig::start(setup.impatient()).await;
    rig.account("before").await;

    rig.nats.setup.resolver = Resolver::Memory;
    rig.nats.reload_server(0).await;
    rig.status_when(|status| list(&status["servers"]).iter().any(|server| server["wired"] == false)).await;
    let (account, problem) = assert_push_fails(&rig, "resolver_not_wired").await;
    assert_mentions(&problem["detail"], "main-0");

    rig.nats.setup.resolver = Resolver::Url;
    rig.nats.reload_server(0).await;
    rig.settle().await;
    rig.push(&account).await.delivered();
    rig.nats.assert_admits(&account.user()).await;
}

on!(a_resolver_url_that_points_elsewhere_is_not_wired: one_url);
async fn a_resolver_url_that_points_elsewhere_is_not_wired(setup: Setup) {
    let mut rig = Rig::prepare(setup.impatient());
    let mut elsewhere = Rig::prepare(setup);
    elsewhere.nats.operator = rig.nats.operator.clone();
    elsewhere.nats.write_files();
    elsewhere.ward.start().await;
    rig.nats.resolver_url = elsewhere.nats.resolver_url.clone();
    rig.ward.start().await;
    rig.nats.start().await;
    rig.status_when(|status| status["servers"][0]["wired"] == false).await;

    let (account, _) = assert_push_fails(&rig, "resolver_not_wired").await;

    rig.nats.assert_refuses(&account.user()).await;
}

on!(missing_system_credentials_fail_writes_until_they_appear: one_url);
async fn missing_system_credentials_fail_writes_until_they_appear(setup: Setup) {
    let rig = Rig::prepare(setup.impatient());
    rig.folder.remove("main/sys.creds");
    assert_credentials_are_blamed(rig).await;
}

on!(refused_system_credentials_fail_writes_until_they_are_replaced: one_url);
async fn refused_system_credentials_fail_writes_until_they_are_replaced(setup: Setup) {
    let rig = Rig::prepare(setup.impatient());
    let unlisted_signer = Account { signer: Key::account(), ..rig.nats.operator.system.clone() };
    rig.folder.write("main/sys.creds", unlisted_signer.user().creds());
    assert_credentials_are_blamed(rig).await;
}

on!(credentials_of_another_account_fail_writes_until_they_are_replaced: one_url);
async fn credentials_of_another_account_fail_writes_until_they_are_replaced(setup: Setup) {
    let mut rig = Rig::prepare(setup.impatient());
    let other = Account::named("other");
    rig.folder.write("other.jwt", rig.sign(&other));
    rig.ward.config["clusters"]["main"]["preload"] = json!(["main/sys.jwt", "other.jwt"]);
    rig.folder.write("main/sys.creds", other.user().creds());
    assert_credentials_are_blamed(rig).await;
}

on!(a_key_that_a_running_server_does_not_trust_yet_is_refused_unstored: one_url, one_full);
async fn a_key_that_a_running_server_does_not_trust_yet_is_refused_unstored(setup: Setup) {
    let mut rig = Rig::start(setup.impatient()).await;
    let key = Key::operator();
    rig.nats.operator.listed.push(key.public());
    rig.nats.write_files();
    rig.restart_ward().await;
    let account = Account::named("early");
    let jwt = key.sign_jwt(&account.claims);

    let problem = rig.api.push(&jwt).await.problem(503, "signing_key_untrusted");

    assert_eq!(problem["stored"], false);
    assert_mentions(&problem["detail"], "main-0");
    rig.ward.lookup(&account.id).await.has_status(404);

    rig.restart_servers().await;
    rig.api.push(&jwt).await.delivered();
    rig.nats.assert_admits(&account.user()).await;
}

async fn assert_credentials_are_blamed(mut rig: Rig) {
    rig.ward.start().await;
    rig.nats.start().await;
    rig.status_when(|status| status["reason"].to_string().contains("credentials")).await;

    let (account, problem) = assert_push_fails(&rig, "cluster_unavailable").await;

    assert_mentions(&problem["detail"], "credentials");
    assert!(rig.ward.process.log().lines().any(|line| line.contains("ERROR") && line.contains("credentials")));
    rig.nats.assert_admits(&account.user()).await;

    rig.nats.write_files();
    rig.settle().await;
    rig.api.wait_until_delivered(&account.id).await;
}

async fn assert_push_fails(rig: &Rig, code: &str) -> (Account, Value) {
    let account = Account::named("orders");
    let problem = rig.push(&account).await.unavailable(code, rig.nats.setup.deadline);
    assert_eq!(problem["stored"], true);
    assert_eq!(rig.ward.served(&account.id).await, rig.sign(&account));
    rig.ward.ops.get("/healthz").await.ok();
    rig.ward.ops.get("/readyz").await.ok();
    let writes = rig.ward.ops.get("/readyz/writes").await;
    assert!(writes.status == 503 && writes.text.contains("main"), "{writes}");
    (account, problem)
}
