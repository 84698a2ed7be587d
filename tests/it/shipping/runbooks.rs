//! The runbooks' commands, run as they are written, have the effect that their pages state.

use std::ops::Deref;

use async_nats::{ConnectErrorKind, ConnectOptions};

use super::harness::*;

#[tokio::test]
async fn a_leaked_credential() {
    const PAGE: &str = "how-to/leaked-credential";
    let mut site = Site::start(Rig::prepare(Setup::plain())).await;
    let mut account = Account::named("orders");
    let (bystander, stolen_key) = (account.user(), Account { signer: Key::account(), ..account.clone() });
    account.claims["nats"]["signing_keys"] = json!([account.signer.public(), stolen_key.signer.public()]);
    site.push(&account).await.delivered();
    site.terminal.run("claimward users issue orders app --out leaked.creds").await;
    site.nats.assert_admits(&site.user("leaked.creds")).await;

    site.follow(PAGE, "--creds leaked.creds").await;
    site.nats.assert_refuses(&site.user("leaked.creds")).await;
    site.nats.assert_admits(&site.user("new.creds")).await;

    site.follow(PAGE, "select(.name").await;
    site.nats.assert_refuses(&site.user("new.creds")).await;

    site.nats.assert_admits(&stolen_key.user()).await;
    site.terminal.set("key", stolen_key.signer.public());
    site.follow(PAGE, ".key?").await;
    site.nats.assert_refuses(&stolen_key.user()).await;
    site.nats.assert_admits(&bystander).await;

    site.follow(PAGE, "'*'").await;
    site.nats.assert_refuses(&bystander).await;
    site.nats.assert_admits(&site.user("fresh.creds")).await;

    let said = site.follow(PAGE, "claimward audit").await;
    assert!(said.contains(&site.user("leaked.creds").id) && said.contains("patch"), "{said}");
}

#[tokio::test]
async fn a_leaked_signing_key_of_claimwards() {
    let site = Site::start(Rig::prepare(Setup::plain().with_jetstream())).await;
    let claims = json!({"nats": {"limits": {"disk_storage": MIB, "streams": -1, "consumer": -1}}});
    let tenant = Tenant::of(&site.api.create(json!({"name": "orders", "claims": claims, "user": {}})).await);
    let mut client = site.nats[0].connect(&tenant.user).await;
    client.create_stream("ORDERS", "orders.>", 1).await;
    client.store("orders.new", "kept").await;
    site.folder.write("app.creds", tenant.user.creds());

    site.follow("how-to/leaked-credential", "reissued.creds").await;

    assert!(!client.is_open().await);
    let keys = site.api.account(&tenant.id).await["claims"]["nats"]["signing_keys"].take();
    assert!(!list(&keys).contains(&claims_of(&tenant.user.jwt)["iss"]), "{keys}");
    site.nats.assert_refuses(&tenant.user).await;
    site.nats[0].connect(&site.user("reissued.creds")).await.assert_first_stored("ORDERS", "kept").await;
}

#[tokio::test]
async fn a_leaked_login() {
    let mut rig = Rig::prepare(Setup::plain());
    let mut terminal = Terminal::open(&rig.folder);
    let (server, ward) = (Version::Newest.binary(), &rig.ward);
    let ports = [&rig.nats[0].port, &ward.resolver_port, &ward.api_port, &ward.ops_port].map(Port::to_string);
    let [nats, resolver, api, ops] = ports;
    let flags = format!("--nats-port {nats} --resolver-port {resolver} --api-port {api} --ops-port {ops}");
    terminal.run(&format!("claimward init site {flags} --nats-server '{}'", server.display())).await;
    terminal.set("CLAIMWARD_URL", format!("http://{}", ward.api_port.address()));
    terminal.set("CLAIMWARD_API_TOKEN_FILE", "site/admin.token");
    make_site_patient(&rig.folder);
    rig.ward.start_as(Ward::command().args(["serve", "--config"]).arg(rig.folder.path("site/claimward.toml"))).await;
    let mut server = std::process::Command::new(server);
    rig.nats[0].process.spawn(server.args(["-c", "nats-server.conf"]).current_dir(rig.folder.path("site")));
    terminal.run("claimward clusters status --watch; claimward accounts create orders").await;
    terminal.run("claimward logins set robot --account orders --generate-token --out leaked.token").await;
    let admits = async |file: &str| match ConnectOptions::with_token(rig.folder.read(file).trim().to_owned())
        .connect(rig.nats.url())
        .await
    {
        Ok(_) => true,
        Err(error) if error.kind() == ConnectErrorKind::AuthorizationViolation => false,
        Err(error) => panic!("{error}"),
    };
    assert!(admits("leaked.token").await);

    terminal.as_documented("how-to/leaked-credential", "logins set").await;

    assert!(!admits("leaked.token").await);
    assert!(admits("robot.token").await);
}

#[tokio::test]
async fn a_leaked_api_token() {
    const PAGE: &str = "how-to/leaked-token";
    let mut rig = Rig::prepare(Setup::plain());
    let thief = rig.ward.add_token("provisioner", &["read", "issue"]);
    let mut site = Site::start(rig).await;
    site.terminal.set("since", now());
    let tenant = site.api.tenant("orders").await;
    let stolen = [thief.new_user(&tenant.id).await, thief.new_user(&site.account("pushed").await.id).await];

    site.follow(PAGE, "openssl rand").await;
    thief.issue(&tenant.id, json!({})).await.problem(401, "unauthenticated");
    thief.with_token(site.folder.read("provisioner.token").trim()).account(&tenant.id).await;

    let said = site.follow(PAGE, "\"$since\"\n").await;
    for user in &stolen {
        assert!(said.contains(&user.id), "{said}");
        site.nats.assert_admits(user).await;
    }

    site.follow(PAGE, "issue_user").await;
    for user in &stolen {
        site.nats.assert_refuses(user).await;
    }
    site.nats.assert_admits(&tenant.user).await;
}

#[tokio::test]
async fn offboarding_a_tenant() {
    const PAGE: &str = "how-to/offboard";
    let site = Site::start(Rig::prepare(Setup::plain().with_jetstream())).await;
    let claims = json!({"nats": {
        "limits": {"disk_storage": MIB, "streams": -1, "consumer": -1}, "exports": [{"subject": "news", "type": "stream"}],
    }});
    let tenant = Tenant::of(&site.api.create(json!({"name": "orders", "claims": claims, "user": {}})).await);
    let imports = json!([{"account": tenant.id, "subject": "news", "type": "stream"}]);
    site.api.create(json!({"name": "billing", "claims": {"nats": {"imports": imports}}})).await.created();
    let mut client = site.nats[0].connect(&tenant.user).await;
    client.create_stream("ORDERS", "orders.>", 1).await;
    let streams = async || site.nats[0].monitor("/jsz").await["streams"].take();

    let said = site.follow(PAGE, "accounts suspend").await;
    assert!(said.starts_with("billing\n"), "{said}");
    assert_mentions(&claims_of(site.folder.read("orders.jwt").trim())["nats"]["exports"], "news");
    client.assert_dropped().await;

    site.follow(PAGE, "accounts delete").await;
    site.api.push(site.folder.read("orders.jwt").trim()).await.problem(410, "deleted");
    assert_eq!(streams().await, 1);

    site.follow(PAGE, "accounts purge").await;
    assert_eq!(streams().await, 0);
    site.nats.assert_refuses(&tenant.user).await;
}

#[tokio::test]
async fn answering_alerts() {
    const PAGE: &str = "reference/alerts";
    let mut site = Site::start(Rig::prepare(Setup::three_url(Version::Newest).impatient())).await;
    let (mut expiring, orders) = (Account::named("expiring"), site.account("orders").await);
    expiring.claims["exp"] = json!(4_102_444_800_i64);
    let mut system = site.nats[0].connect(&site.nats.operator.system_user).await;
    system.publish("$SYS.REQ.CLAIMS.UPDATE", &site.sign(&expiring)).await;
    site.api.wait_until_delivered(&expiring.id).await;

    site.terminal.run("chmod 600 master.key admin.token main/operator.nk main/sys.creds").await;
    assert!(site.follow(PAGE, "doctor").await.contains("main-2"));
    assert_eq!(site.follow(PAGE, "sort -rn").await.lines().count(), 3);
    assert!(site.follow(PAGE, "$SYS").await.contains(&expiring.id));
    assert_eq!(site.follow(PAGE, "todate").await, format!("2100-01-01T00:00:00Z\texpiring\t{}\n", expiring.id));

    site.rig.nats[2].kill();
    site.status_when(|status| status["absent"] == json!(["main-2"]) && status["writable"] == true).await;
    site.api.revoke(&orders.id, "*").await.problem(503, "undelivered");
    let said = site.follow(PAGE, "observed_generation").await;
    assert!(said.starts_with("orders\t") && said.contains("main-2") && said.lines().count() == 1, "{said}");

    site.terminal.set("server", "main-2");
    site.follow(PAGE, "clusters forget").await;
    site.api.wait_until_delivered(&orders.id).await;
}

#[tokio::test]
async fn moving_a_cluster() {
    let mut site = Site::start(Rig::prepare(Setup::one_full(Version::Newest))).await;
    let tenant = site.api.tenant("orders").await;
    let mut second = Cluster::new(&site.folder, "second", site.nats.setup, site.nats.operator.clone(), String::new());
    second.start().await;
    Change::ByReload.apply(&mut site.rig, |rig| rig.set("url", &second.url())).await;
    let status = site.status_when(|status| status["move"]["evidence"] == "different_cluster").await;

    site.terminal.set("code", text(&status["move"]["code"]));
    site.follow("how-to/move-a-cluster", "clusters move").await;
    site.nats.assert_refuses(&tenant.user).await;
    second.assert_admits(&tenant.user).await;
}

/// A running rig, and an administrator's terminal in its folder.
struct Site {
    rig: Rig,
    terminal: Terminal,
}

impl Site {
    async fn start(mut rig: Rig) -> Self {
        rig.up().await;
        let mut terminal = Terminal::open(&rig.folder);
        terminal.set("CLAIMWARD_URL", format!("http://{}", rig.ward.api_port.address()));
        terminal.set("CLAIMWARD_API_TOKEN_FILE", "admin.token");
        Self { rig, terminal }
    }

    async fn follow(&self, page: &str, words: &str) -> String {
        self.terminal.as_documented(page, words).await
    }

    fn user(&self, creds_file: &str) -> User {
        User::from_creds(&self.folder.read(creds_file))
    }
}

impl Deref for Site {
    type Target = Rig;

    fn deref(&self) -> &Rig {
        &self.rig
    }
}
