//! Accounts that are names in nats.conf.

use crate::callout::harness::*;

on!(both only_an_account_that_every_server_has_takes_logins_rules_and_roles: three_config);
async fn only_an_account_that_every_server_has_takes_logins_rules_and_roles(setup: Setup) {
    let (mut site, provider) = (Site::start(setup).await, Provider::start(None).await);
    let put_all = async |site: &Site, account: &str| {
        [
            site.put_login("app", account, cheap_password()).await,
            site.put_issuer("corp", provider.issuer_for(account)).await,
            site.api.put_role(account, "reader", json!({})).await,
        ]
    };

    for (account, status, code) in [
        ("Orders", 404, "not_found"),
        ("SYS", 409, "protected_account"),
        ("AUTH", 409, "protected_account"),
        (&Key::account().public(), 404, "not_found"),
    ] {
        for reply in put_all(&site, account).await {
            reply.problem(status, code);
        }
    }
    site.put_login("auth", "orders", cheap_password()).await.problem(409, "reserved_user");
    assert_eq!(site.api.get("/v1/logins").await.ok()["logins"], json!([]));

    site.nats.conf.accounts["NEW"] = json!({});
    for n in 0..2 {
        site.nats.reload_server(n).await;
    }
    for reply in put_all(&site, "NEW").await {
        assert_mentions(&reply.problem(404, "not_found")["detail"], "nats.conf of main-2");
    }
    site.nats.reload_server(2).await;
    for reply in put_all(&site, "NEW").await {
        reply.delivered();
    }
    site.wait_for_responder().await;
    assert_eq!(site.identity(&site.enter_everywhere(&site.password("app", PASSWORD)).await[0]).await, ["NEW", "app"]);
}

on!(the_system_and_callout_accounts_take_logins_only_while_the_configuration_allows: one_config);
async fn the_system_and_callout_accounts_take_logins_only_while_the_configuration_allows(setup: Setup) {
    let mut site = Site::prepare(setup);
    let allow = |site: &mut Site, is_open: bool| {
        let flags = json!({"allow_system_account": is_open, "allow_callout_account": is_open});
        merge(&mut site.ward.config["clusters"]["main"]["callout"], flags);
    };
    allow(&mut site, true);
    site.up().await;
    let (admin, neighbour) = (site.token_login("admin", "SYS").await, site.token_login("neighbour", "AUTH").await);
    assert_eq!(site.identity(&site.enter(&admin).await).await, ["SYS", "admin"]);
    assert!(!site.enter(&neighbour).await.may_subscribe("$SYS.REQ.USER.AUTH").await);

    allow(&mut site, false);
    site.restart_ward().await;
    site.wait_for_responder().await;

    assert!(!site.admits(&admin).await && !site.admits(&neighbour).await);
}

on!(both the_global_account_takes_logins_that_cannot_overhear_the_callout: one_config);
async fn the_global_account_takes_logins_that_cannot_overhear_the_callout(setup: Setup) {
    let mut site = in_the_global_account_without_xkey(setup).await;
    site.api.put_role("$G", "all", json!({})).await.delivered();
    site.put_login("member", "$G", merged(cheap_password(), json!({"role": "all"}))).await.delivered();
    let (robot, member) = (site.token_login("robot", "$G").await, site.password("member", PASSWORD));

    let mut guests = [site.enter(&robot).await, site.enter(&member).await];

    for guest in &mut guests {
        guest.assert_hears_itself("orders").await;
        assert!(guest.may_subscribe(">").await && !guest.may_publish("$SYS.REQ.USER.AUTH").await);
        assert!(!guest.may_publish("$SYS._INBOX.a.b").await);
        site.enter(&member).await;
        guest.assert_open().await;
        assert!(!guest.heard.contains("MSG $SYS.REQ") && !guest.heard.contains("MSG $SYS._INBOX"));
    }
    assert_eq!(column(&site.api.get("/v1/connections?identity=robot").await.ok()["connections"], "account"), ["$G"]);
    assert_eq!(site.explain(json!({"name": "member", "password": PASSWORD})).await["account"], "$G");
    site.restart_ward().await;
    site.api.delete("/v1/logins/robot").await.delivered();
    assert_all_gone(&mut guests[..1]).await;
    guests[1].assert_open().await;
    site.api.delete("/v1/accounts/$G/roles/all?force=true").await.delivered();
    assert_all_gone(&mut guests).await;

    // No user in this nats.conf has an nkey.
    let refusal = site.put_login("device", "$G", json!({"nkey": Key::user().public()})).await;
    assert_mentions(&refusal.problem(409, "no_callout")["detail"], "nonce");
}

on!(both logins_into_the_callouts_account_end_when_a_stream_could_collect_its_requests: one_config);
async fn logins_into_the_callouts_account_end_when_a_stream_could_collect_its_requests(setup: Setup) {
    let mut site = in_the_global_account_without_xkey(setup).await;
    let robot = site.token_login("robot", "$G").await;
    site.enter(&robot).await;

    site.nats.setup.jetstream = true;
    site.restart_servers().await;
    site.wait_for_responder().await;

    site.assert_denied(&robot, "callout_unsafe").await;
    let refusal = site.put_login("late", "$G", json!({"token": true})).await.problem(409, "no_callout");
    assert_mentions(&refusal["detail"], "give the callout an xkey");
}

async fn in_the_global_account_without_xkey(setup: Setup) -> Site {
    let mut site = Site::prepare(setup);
    site.remove_xkey();
    let conf = &mut site.nats.conf;
    conf.accounts = json!({"SYS": {"users": [{"user": "sys", "password": OWN_PASSWORD}]}});
    conf.global_users = json!([{"user": "auth", "password": OWN_PASSWORD}]);
    conf.callout = json!({"issuer": conf.issuer.public(), "auth_users": ["auth", "sys"]});
    site.up().await;
    site
}

#[tokio::test]
async fn what_needs_an_operator_says_so() {
    let (site, provider) = (Site::start(Setup::one_config(Version::Newest)).await, Provider::start(None).await);
    let (account, user) = (Account::named("tenant"), Key::user().public());
    let by_claim = provider.issuer_with(json!([{"match": {"team": "ops"}, "account_external_id": "{{org}}"}]));

    for reply in [
        site.api.create(json!({"name": "tenant"})).await,
        site.push(&account).await,
        site.api.get("/v1/accounts").await,
        site.put_issuer("corp", by_claim).await,
    ] {
        reply.problem(409, "needs_operator");
    }
    for id in ["orders", &account.id] {
        for reply in [
            site.api.get(&format!("/v1/accounts/{id}")).await,
            site.api.patch(id, json!({"name": "other"})).await,
            site.api.issue(id, json!({})).await,
            site.api.revoke(id, &user).await,
            site.api.suspend(id).await,
            site.api.delete_account(id).await,
            site.api.rotate_key(id, json!({})).await,
            site.api.share("prices", id, "billing", json!({"service": "prices"})).await,
        ] {
            reply.problem(409, "needs_operator");
        }
    }
}

#[tokio::test]
async fn one_process_serves_clusters_of_both_modes_and_a_ban_reaches_both() {
    let (mut site, provider) = (Site::prepare(Setup::plain()), Provider::start(None).await);
    let mut edge = site.add_cluster("edge", Setup::one_config(Version::Newest));
    site.up().await;
    edge.start().await;
    site.settle_as("edge", &edge).await;
    let tenant = site.account("orders").await.id;
    let (here, there) = (site.token_login("here", &tenant).await, site.token_login("there", "orders").await);
    let rules = json!([{"match": {"team": "ops"}, "account": tenant}, {"match": {"team": "ops"}, "account": "orders"}]);
    site.put_issuer("corp", provider.issuer_with(rules)).await.delivered();
    let at_edge = |token: &Value| Credential::of(json!({"auth_token": token}));
    let alice = site.bearing(&provider, colleague("alice"));

    let mut kept = [site.enter(&here).await, at_edge(&there.options["auth_token"]).enter(&edge[0]).await];
    assert!(!site.admits(&there).await && at_edge(&here.options["auth_token"]).attempt(&edge[0]).await.is_err());
    let mut banned = [site.enter(&alice).await, at_edge(&alice.options["auth_token"]).enter(&edge[0]).await];
    site.ban("dismissed", json!({"issuer": "corp", "subject": "alice"})).await.delivered();

    assert_all_gone(&mut banned).await;
    assert_all_open(&mut kept).await;
    let modes = [site.api.cluster("main").await["mode"].take(), site.api.cluster("edge").await["mode"].take()];
    assert_eq!(modes, ["operator", "config"]);
}

on!(grants_give_a_bucket_and_explain_and_denials_name_the_login: one_config);
async fn grants_give_a_bucket_and_explain_and_denials_name_the_login(setup: Setup) {
    let site = Site::start(setup.with_jetstream()).await;
    let connect = async |answer: Value| {
        let mut options = async_nats::ConnectOptions::with_token(text(&answer["token"]).into());
        if let Some(prefix) = answer["inbox_prefix"].as_str() {
            options = options.custom_inbox_prefix(prefix);
        }
        async_nats::jetstream::new(options.connection_timeout(PATIENCE).connect(site.nats.url()).await.unwrap())
    };
    let owner = connect(site.put_login("owner", "devices", json!({"token": true})).await.delivered()).await;
    let config = async_nats::jetstream::kv::Config { bucket: "config".into(), ..Default::default() };
    owner.create_key_value(config).await.unwrap().put("colour", "blue".into()).await.unwrap();
    site.api.put_role("devices", "reader", json!({"grants": [{"kv": "config", "access": "read"}]})).await.delivered();
    let answer = site.put_login("reader", "devices", json!({"token": true, "role": "reader"})).await.delivered();

    let bucket = connect(answer.clone()).await.get_key_value("config").await.unwrap();

    assert_eq!(bucket.get("colour").await.unwrap().unwrap(), "blue");
    assert!(!site.enter(&site.token(text(&answer["token"]))).await.may_publish("$KV.config.colour").await);
    let explained = site.explain(json!({"token": answer["token"]})).await;
    assert_eq!([&explained["identity"], &explained["account"]], ["reader", "devices"]);
    site.put_login("app", "orders", cheap_password()).await.delivered();
    site.assert_denied(&site.password("app", "wrong"), "wrong_secret").await;
    let denials = site.api.get("/v1/denials?identity=app").await.ok();
    assert_eq!(column(&denials["denials"], "reason"), ["wrong_secret"]);
}
