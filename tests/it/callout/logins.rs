//! Who gets in by password, token and nkey, and who does not.

use argon2::{Argon2, PasswordHasher};

use super::harness::*;

on!(each_kind_of_login_lands_in_its_account_with_its_permissions: one_url, one_full, one_cache, one_config);
async fn each_kind_of_login_lands_in_its_account_with_its_permissions(setup: Setup) {
    let (site, key) = (Site::start(setup).await, Key::user());
    let pushed = site.account("pushed").await;
    let mut accounts = vec![(pushed.id.clone(), pushed.user())];
    if setup.has_operator {
        let created = site.api.tenant("created").await;
        accounts.push((created.id, created.user));
    }
    let argon2 = Argon2::default().hash_password(PASSWORD.as_bytes()).unwrap().to_string();
    let permissions = json!({"pub": {"allow": ["out.>"], "deny": ["out.secret"]}, "sub": {"allow": ["in.>"]}});
    let kinds = [
        ("alice@example.com", "password", json!({"password": PASSWORD})),
        ("argon2", "password", json!({"password_hash": argon2})),
        ("bcrypt", "password", cheap_password()),
        ("robot", "token", json!({"token": true})),
        ("device", "nkey", json!({"nkey": key.public()})),
    ];

    for ((name, method, body), (account, member)) in kinds.into_iter().zip(accounts.iter().cycle()) {
        let answer = site.put_login(name, account, merged(body, json!({"permissions": permissions}))).await.delivered();
        assert!(answer["name"] == name && answer["method"] == method, "{answer}");
        let credential = match method {
            "password" => site.password(name, PASSWORD),
            "token" => site.token(text(&answer["token"])),
            _ => site.sentinel_alone().signed_by(&key),
        };
        let mut member = site.nats[0].connect(member).await;
        member.subscribe("out.news").await;

        let mut guest = site.enter(&credential).await;

        assert_eq!(site.identity(&guest).await, [account.as_str(), name]);
        assert!(guest.may_publish("out.news").await && guest.may_subscribe("in.news").await);
        member.receive("out.news").await;
        assert!(!guest.may_publish("out.secret").await && !guest.may_publish("in.news").await);
        assert!(!guest.may_subscribe("out.news").await);
    }
    for (method, count) in [("method=password", 3.0), ("method=token", 1.0), ("method=nkey", 1.0)] {
        site.ward.wait_for_metric("claimward_callouts_total", &[method, "outcome=allowed"], count).await;
    }
    site.ward.wait_for_metric("claimward_callout_seconds_count", &["cluster=main"], 5.0).await;
}

on!(without_an_xkey_or_permissions_a_login_publishes_and_subscribes: one_url, one_config);
async fn without_an_xkey_or_permissions_a_login_publishes_and_subscribes(setup: Setup) {
    let mut site = Site::prepare(setup);
    site.remove_xkey();
    site.folder.write("callout.nk", site.callout.identity.seed());
    site.up().await;

    let alice = site.password_login("alice", &site.account("orders").await.id).await;

    site.enter(&alice).await.assert_hears_itself("any.subject").await;
    site.assert_denied(&site.password("alice", "wrong"), "wrong_secret").await;
}

on!(what_cannot_be_verified_is_denied_at_once: one_url, one_config);
async fn what_cannot_be_verified_is_denied_at_once(setup: Setup) {
    let (site, key) = (Site::start(setup.with_default_timeouts()).await, Key::user());
    let account = site.account("orders").await.id;
    let (alice, robot) = (site.password_login("alice", &account).await, site.token_login("robot", &account).await);
    site.put_login("imported", &account, cheap_password()).await.delivered();
    site.put_login("device", &account, json!({"nkey": key.public()})).await.delivered();
    let (bare, token) = (|| site.sentinel_alone(), text(&robot.options["auth_token"]));
    let mut near_miss = token.to_owned();
    let at = token.len() - 4;
    near_miss.replace_range(at..=at, if &token[at..=at] == "a" { "b" } else { "a" });
    // Having just been verified must not open the door to anything else.
    site.enter(&alice).await;
    site.enter(&robot).await;
    let overheard = site.enter(&bare().signed_by(&key)).await.sent;

    for (credential, reason) in [
        (site.password("alice", "wrong"), "wrong_secret"),
        (site.password("imported", "wrong"), "wrong_secret"),
        (site.password("nobody", PASSWORD), "unknown_login"),
        (site.password("device", PASSWORD), "unknown_login|wrong_secret"),
        (bare().with("user", "alice"), "no_credential|wrong_secret"),
        (site.token(&near_miss), "unknown_login|wrong_secret"),
        (Credential::of(overheard), "bad_signature"),
        (bare().signed_by(&Key::user()).with("nkey", &key.public()), "bad_signature"),
        (bare().with("nkey", &key.public()), "bad_signature"),
        (bare().with("nkey", &key.public()).with("sig", &key.signature("")), "bad_signature"),
        (bare().signed_by(&Key::user()), "unknown_login"),
        (bare(), "no_credential"),
        (site.signing_sentinel(), "no_credential"),
        // The first credential decides, and there is no falling back to the next.
        (site.password("alice", "wrong again").with("auth_token", token), "wrong_secret"),
        (site.token(&near_miss).signed_by(&key), "unknown_login|wrong_secret"),
    ] {
        site.assert_denied(&credential, reason).await;
    }
    site.ward.wait_for_metric("claimward_callouts_total", &["outcome=denied"], 15.0).await;
    assert!(site.ward.process.log().contains("wrong_secret"), "the log does not give the reason");
}

on!(an_expired_account_takes_no_login: one_url);
async fn an_expired_account_takes_no_login(setup: Setup) {
    let site = Site::start(setup).await;
    let mut account = site.account("trial").await;
    let robot = site.token_login("robot", &account.id).await;
    // A server that has the account in memory would let the login in.
    site.enter(&robot).await;

    let end = now() + 5;
    account.claims["exp"] = json!(end);
    site.push(account.revise()).await.delivered();
    eventually("the account has expired", async || now() > end).await;

    site.assert_denied(&robot, "account_expired").await;
}

on!(no_secret_shows_in_the_log_an_answer_or_the_data_folder: one_url, one_config);
async fn no_secret_shows_in_the_log_an_answer_or_the_data_folder(setup: Setup) {
    let (mut site, provider) = (Site::prepare(setup), Provider::start(None).await);
    site.ward.flags = vec!["--log-level", "trace"];
    site.up().await;
    let account = site.account("orders").await.id;
    let (alice, robot) = (site.password_login("alice", &account).await, site.token_login("robot", &account).await);
    let oidc = site.oidc_login("corp", &provider, &account).await;
    let (wrong, misplaced) = ("a-wrong-password-91c3", "a-password-as-a-name-5d0e");
    let (expired, seed) = (provider.token(json!({"exp": now() - 600})), Key::user().seed());
    let mut shown = String::new();

    for credential in [&alice, &robot, &oidc] {
        let _guest = site.enter(credential).await;
        shown += &site.nats[0].monitor("/connz?auth=1").await.to_string();
    }
    for refused in
        [site.password("alice", wrong), site.password(misplaced, "x"), site.token(wrong), site.token(&expired)]
    {
        assert!(!site.admits(&refused).await);
    }
    for body in [json!({"password_hash": wrong}), json!({"nkey": seed}), json!({"token": wrong})] {
        let reply = site.put_login("slip", &account, body).await;
        assert!((400..500).contains(&reply.status), "{reply}");
        shown += &reply.text;
    }
    for path in ["logins", "logins/alice", "logins/robot", "issuers", "audit", "clusters"] {
        shown += &site.api.get(&format!("/v1/{path}")).await.ok().to_string();
    }
    shown += &site.ward.ops.get("/metrics").await.text;
    // A clean stop would fold the write-ahead log away.
    site.ward.kill();
    shown += &site.ward.process.log();

    let data: Vec<u8> = files_under(&site.folder.path("data")).iter().flat_map(|f| std::fs::read(f).unwrap()).collect();
    assert!(contains(&data, b"robot"), "the search does not reach the records");
    assert!(!shown.contains("$argon2"), "a hash was shown");
    let seeds = match setup.has_operator {
        true => [site.folder.read("callout.nk"), site.folder.read("callout.xk"), site.responder.seed(), seed],
        false => [site.folder.read("main/issuer.nk"), site.folder.read("main/xkey.nk"), OWN_PASSWORD.into(), seed],
    };
    let tokens = [&robot, &oidc].map(|credential| text(&credential.options["auth_token"]));
    for secret in seeds.iter().map(String::as_str).chain(tokens).chain([PASSWORD, wrong, misplaced, &expired]) {
        let line = shown.lines().find(|line| line.contains(secret));
        assert!(line.is_none(), "{secret} shows in {line:?}");
        assert!(!contains(&data, secret.as_bytes()), "{secret} is in the data folder");
    }
}
