//! Servers that leave, die and return.

use crate::rig::*;

on!(a_server_that_stops_or_restarts_does_not_fail_the_next_write: three_url);
async fn a_server_that_stops_or_restarts_does_not_fail_the_next_write(setup: Setup) {
    let mut rig = Rig::start(setup.with_default_timeouts()).await;
    let mut account = rig.account("orders").await;

    // One of these is the server that claimward is connected to.
    for n in 0..3 {
        rig.nats.restart_server(n).await;
        rig.push(account.revise()).await.delivered();
    }
    rig.settle().await;
    rig.nats.stop_server(2).await;
    let receipt = rig.push(account.revise()).await.delivered();

    assert_eq!(list(&receipt["servers"]).len(), 2);
    assert_eq!(receipt["absent"], json!([]));
}

on!(a_server_that_leaves_by_lame_duck_does_not_fail_the_next_write: three_url);
async fn a_server_that_leaves_by_lame_duck_does_not_fail_the_next_write(setup: Setup) {
    let mut rig = Rig::prepare(setup.with_default_timeouts());
    rig.set("url", &rig.nats[0].url());
    rig.up().await;
    let mut account = rig.account("orders").await;

    // First a peer, then the server that claimward is connected to.
    for (n, remaining) in [(2, 2), (0, 1)] {
        // Without a client it would exit at once, perhaps before a busy peer has read its announcement.
        let _client = rig.nats[n].connect(&account.user()).await;
        rig.nats[n].leave_by_lame_duck().await;
        let receipt = rig.push(account.revise()).await.delivered();
        assert_eq!(list(&receipt["servers"]).len(), remaining);
        assert_eq!(receipt["absent"], json!([]));
    }
}

on!(claimward_reconnects_after_many_restarts: one_url);
async fn claimward_reconnects_after_many_restarts(setup: Setup) {
    let mut rig = Rig::start(setup).await;

    for round in 0..12 {
        if round % 3 == 0 {
            rig.nats[0].kill();
        } else {
            rig.nats[0].stop().await;
        }
        rig.nats.start().await;
        let account = rig.account("after a restart").await;
        rig.nats.assert_admits(&account.user()).await;
    }
}

on!(a_killed_server_fails_updates_but_not_new_accounts_until_it_returns: three_url, three_full, three_cache);
async fn a_killed_server_fails_updates_but_not_new_accounts_until_it_returns(setup: Setup) {
    let setup = setup.impatient();
    let mut rig = Rig::start(setup).await;
    let mut old = rig.account("old").await;
    let user = old.user();
    rig.nats.assert_admits(&user).await;
    rig.nats[2].kill();
    rig.status_when(|status| status["absent"] == json!(["main-2"])).await;

    let new = Account::named("new");
    assert_eq!(rig.api.create(json!({"name": "created"})).await.created()["absent"], json!(["main-2"]));
    // Nobody knows whether an absent server's directory has an earlier JWT of an account that is pushed.
    let pushed = rig.push(&new).await.has_status(if setup.resolver == Resolver::Url { 200 } else { 503 });
    assert_eq!(pushed["absent"], json!(["main-2"]));
    let problem = rig.push(old.revise_revoking(&user)).await.unavailable("undelivered", setup.deadline);

    assert_mentions(&problem["detail"], "run `claimward clusters forget main main-2`");
    assert_eq!(problem["absent"], json!(["main-2"]));
    rig.nats.assert_refuses(&user).await;
    assert_eq!(rig.ward.metric("claimward_servers", &["state=absent"]).await, 1.0);
    assert_eq!(rig.ward.metric("claimward_servers", &["state=present"]).await, 2.0);

    rig.nats.start_server(2).await;
    rig.api.wait_until_delivered(&old.id).await;
    rig.nats.assert_refuses(&user).await;
    eventually("the server has the new account", async || rig.nats[2].admits(&new.user()).await).await;
    rig.push(&old).await.delivered();
}

on!(an_absent_server_is_remembered_across_restarts_until_it_is_forgotten: three_url);
async fn an_absent_server_is_remembered_across_restarts_until_it_is_forgotten(setup: Setup) {
    let setup = setup.impatient();
    let mut rig = Rig::start(setup).await;
    let mut account = rig.account("orders").await;
    rig.ward.stop().await;
    rig.nats[2].kill();
    rig.ward.start().await;
    rig.status_when(|status| status["absent"] == json!(["main-2"])).await;
    rig.push(account.revise()).await.unavailable("undelivered", setup.deadline);

    rig.api.delete("/v1/clusters/main/servers/main-1").await.problem(409, "server_present");
    rig.api.delete("/v1/clusters/main/servers/unknown").await.problem(404, "not_found");
    let status = rig.api.delete("/v1/clusters/main/servers/main-2").await.ok();

    assert_eq!(status["absent"], json!([]));
    rig.api.wait_until_delivered(&account.id).await;
    rig.push(account.revise()).await.delivered();
    assert_mentions(&rig.api.get("/v1/audit?actor=admin").await.ok(), "forget_server");
}

#[tokio::test]
async fn an_absent_server_is_forgotten_after_the_configured_time() {
    let mut rig = Rig::prepare(Setup::three_url(Version::Newest).impatient());
    rig.set("forget_after", "8s");
    rig.up().await;
    let mut account = rig.account("orders").await;

    rig.nats[2].kill();
    rig.status_when(|status| status["absent"] == json!(["main-2"])).await;
    rig.status_when(|status| status["absent"] == json!([])).await;

    assert_eq!(list(&rig.push(account.revise()).await.delivered()["servers"]).len(), 2);
}

#[tokio::test]
#[ignore = "it waits for over five minutes"]
async fn by_default_a_server_that_is_cut_off_is_never_forgotten() {
    let mut rig = Rig::prepare(Setup { severable: true, ..Setup::three_url(Version::Newest).impatient() });
    rig.set("url", &rig.nats[0].url());
    rig.up().await;
    let tenant = rig.api.tenant("orders").await;
    rig.nats[2].connect(&tenant.user).await;

    rig.nats.route_proxies.iter().for_each(Proxy::cut);
    rig.status_when(|status| status["absent"] == json!(["main-2"])).await;

    let is_awaited = async || rig.api.cluster("main").await["absent"] == json!(["main-2"]);
    throughout(std::time::Duration::from_secs(310), "the server counts", is_awaited).await;
    rig.api.revoke(&tenant.id, &tenant.user.id).await.problem(503, "undelivered");
}

on!(a_lame_duck_that_is_only_silent_still_counts: three_url);
async fn a_lame_duck_that_is_only_silent_still_counts(setup: Setup) {
    let mut rig = Rig::prepare(setup.impatient());
    rig.set("url", &rig.nats[0].url());
    rig.up().await;
    let tenant = rig.api.tenant("orders").await;
    let mut witness = rig.nats[0].connect(&rig.nats.operator.system.user()).await;
    witness.subscribe("$SYS.SERVER.*.LAMEDUCK").await;
    // A server can refuse logins that arrive together while it loads their account.
    rig.nats.assert_admits(&tenant.user).await;
    // It closes about one a second, and so lasts.
    let _clients = futures_util::future::join_all((0..20).map(|_| rig.nats[2].connect(&tenant.user))).await;
    let id = rig.nats[2].monitor("/varz").await["server_id"].take();

    rig.nats[2].process.signal(rustix::process::Signal::USR2);
    witness.receive(&format!("$SYS.SERVER.{}.LAMEDUCK", text(&id))).await;
    rig.nats[2].freeze();

    let problem = rig.api.revoke(&tenant.id, &tenant.user.id).await.problem(503, "undelivered");
    assert_mentions(&problem["detail"], "main-2");
}

on!(a_leaf_node_without_an_operator_has_no_vote: one_url, one_full);
async fn a_leaf_node_without_an_operator_has_no_vote(setup: Setup) {
    let (mut rig, port) = (Rig::prepare(setup), Port::reserve());
    rig.nats.extra_config = format!("leafnodes {{ listen: {:?} }}", port.address());
    rig.up().await;
    let (mut leaf, creds) = (Server::named(&rig.folder, "edge".into()), rig.folder.path("main/sys.creds"));
    leaf.configure(&format!(
        "server_name: edge\nlisten: {:?}\naccounts {{ SYS {{}} }}\nsystem_account: SYS\n\
         leafnodes {{ remotes [{{ url: \"nats://{}\", credentials: {creds:?}, account: SYS }}] }}",
        leaf.port.address(),
        port.address()
    ));
    leaf.start(setup.version).await;
    let mut monitor = rig.nats[0].connect(&rig.nats.operator.system.user()).await;
    let answers = async || monitor.request("$SYS.REQ.SERVER.PING.VARZ", r#"{"server_name":"edge"}"#).await.is_object();
    eventually("it answers in the system account", answers).await;

    let tenant = rig.api.tenant("orders").await;
    let receipt = rig.api.revoke(&tenant.id, &tenant.user.id).await.delivered();
    assert_eq!(column(&receipt["servers"], "name"), ["main-0"]);

    rig.ward.stop().await;
    leaf.kill();
    rig.ward.start().await;
    assert_eq!(rig.api.suspend(&tenant.id).await.delivered()["absent"], json!([]));
}

/// No such release is to be had where the tests run, so a later one is made to give that version.
#[tokio::test]
async fn a_server_before_2_10_17_is_refused_by_name() {
    let mut rig = Rig::start(Setup::one_url(Version::Oldest)).await;
    let tenant = rig.api.tenant("orders").await;
    rig.nats.stop().await;
    let (binary, original) = (rig.folder.path("old-nats-server"), Version::Oldest.binary());
    let script = r#"LC_ALL=C sed 's/2\.10\.27/2.10.16/g' "$0" >"$1" && chmod +x "$1""#;
    Finished::run(std::process::Command::new("sh").args(["-c", script]).arg(original).arg(&binary)).await.succeeded();
    let config = rig.nats[0].path("server.conf");
    rig.nats[0].process.spawn(std::process::Command::new(binary).arg("-c").arg(config));
    rig.status_when(|status| status["servers"][0]["version"] == "2.10.16").await;

    let problem = rig.api.revoke(&tenant.id, &tenant.user.id).await.problem(503, "resolver_not_wired");

    assert_mentions(&problem["detail"], "main-0: it runs 2.10.16");
    assert_mentions(&problem["detail"], "2.10.17 or later");
}
