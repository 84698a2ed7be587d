//! The callout as `init` and `dev` set it up, and the clients in docs/examples.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use super::harness::*;

on!(init_sets_up_a_callout_that_works: one_url);
async fn init_sets_up_a_callout_that_works(setup: Setup) {
    let mut rig = Rig::prepare(setup);
    let said = Finished::run(rig.set_up("init").arg(rig.folder.path("site"))).await.succeeded();
    for name in ["site/callout.creds", "site/callout.nk", "site/callout.xk"] {
        assert_eq!(fs::metadata(rig.folder.path(name)).unwrap().permissions().mode() & 0o777, 0o600, "{name}");
        assert!(!said.contains(rig.folder.read(name).trim()), "{name} was printed");
    }
    let xkey = nkeys::XKey::from_seed(rig.folder.read("site/callout.xk").trim()).unwrap().public_key();
    assert_eq!(claims_of(rig.folder.read("site/callout.jwt").trim())["nats"]["authorization"]["xkey"], xkey);
    let sentinel = User::from_creds(&rig.folder.read("site/sentinel.creds")).jwt;
    let rights = claims_of(&sentinel)["nats"].take();
    assert!(rights["pub"]["deny"] == json!([">"]) && rights["sub"]["deny"] == json!([">"]), "{rights}");

    make_site_patient(&rig.folder);
    let mut serve = Ward::command();
    rig.ward.start_as(serve.args(["serve", "--config"]).arg(rig.folder.path("site/claimward.toml"))).await;
    let mut server = Command::new(setup.version.binary());
    rig.nats[0].process.spawn(server.args(["-c", "nats-server.conf"]).current_dir(rig.folder.path("site")));
    let api = rig.api.with_token(rig.folder.read("site/admin.token").trim());
    let status =
        api.cluster_when("main", |status| status["writable"] == true && status["callout"]["connected"] == true);
    assert_eq!(status.await["callout"]["problems"], json!([]));
    let body = json!({"account": api.tenant("orders").await.id, "token": true});
    let token = api.send("PUT", "/v1/logins/robot", body).await.delivered()["token"].take();

    let alone = Credential::of(json!({"auth_token": token}));
    alone.clone().with("jwt", &sentinel).enter(&rig.nats[0]).await.assert_hears_itself("orders").await;
    let knows_default_sentinel = matches!(setup.version, Version::Newest);
    assert_eq!(alone.attempt(&rig.nats[0]).await.is_ok(), knows_default_sentinel);
    assert!(!rig.nats[0].process.log().contains("Violation"), "the responder lacks a permission");
}

on!(dev_shows_a_password_login_and_can_run_again: one_url);
async fn dev_shows_a_password_login_and_can_run_again(setup: Setup) {
    let rig = Rig::prepare(setup);
    for _ in 0..2 {
        let mut dev = rig.set_up("dev");
        let said = Finished::run(dev.arg("--once").arg("--dir").arg(rig.folder.path("site"))).await.succeeded();
        assert!(said.contains("password"), "{said}");
        let address = rig.nats[0].port.address();
        eventually("the server has ended", async || std::net::TcpListener::bind(&address).is_ok()).await;
    }
}

on!(the_documented_clients_log_in_by_password_and_by_token: one_url);
async fn the_documented_clients_log_in_by_password_and_by_token(setup: Setup) {
    let site = Site::start(setup).await;
    let account = site.account("orders").await;
    site.password_login("alice", &account.id).await;
    let robot = site.token_login("robot", &account.id).await;
    let mut member = site.nats[0].connect(&account.user()).await;
    member.subscribe("greetings").await;
    site.folder.write("sentinel.creds", site.sentinel.creds());
    let run = async |kind: &str, secrets: &[(&str, &str)]| {
        let mut command = node(&site.folder, &format!("docs/examples/{kind}.mjs"));
        command.envs(secrets.iter().copied());
        command.env("NATS_URL", site.nats.url()).env("NATS_SENTINEL", site.folder.path("sentinel.creds"));
        Finished::run(&mut command).await
    };

    for (kind, secrets) in [
        ("password", vec![("NATS_USER", "alice"), ("NATS_PASSWORD", PASSWORD)]),
        ("token", vec![("NATS_TOKEN", text(&robot.options["auth_token"]))]),
    ] {
        let said = run(kind, &secrets).await.succeeded();
        assert!(said.contains(&format!("received: hello by {kind}")), "{said}");
        assert_eq!(member.receive("greetings").await.body, format!("hello by {kind}"));
    }
    let said = run("password", &[("NATS_USER", "alice"), ("NATS_PASSWORD", "wrong")]).await.failed();
    assert!(said.contains("Authorization Violation"), "{said}");
}
