//! `claimward logins import`, judged by what a server lets each user do before and after.

use crate::callout::harness::*;

const SUBJECTS: [&str; 7] = ["orders.new", "orders.secret", "orders.a.b", "billing", "a#b", "_INBOX.x", "other"];

fn write_files(site: &Site, device: &Key, callout: &str) {
    let (server, hash) = (
        &site.nats[0],
        bcrypt::hash_with_salt(PASSWORD, 4, [7; 16]).unwrap().format_for_version(bcrypt::Version::TwoA),
    );
    site.folder.write(
        "main-0/parts/rights.conf",
        "# Shared by several users.\r\nWRITER = {\r\n  publish = { allow: [\"orders.>\"], deny: orders.secret }\r\n  \
         subscribe: [_INBOX.>, 'a#b'] // replies\r\n}\r\n",
    );
    site.folder.write(
        "main-0/parts/billing.conf",
        format!(
            "OWN = {PASSWORD}\ndefault_permissions {{ publish: billing }}\nusers = [\n  {{ user: clerk, password: $OWN }}\n  \
             {{ user: \"auditor@example.com\", pass: \"two words\", permissions: {{ pub: {{ deny: \">\" }} }} }}\n  \
             {{ nkey: {}, permissions: {{ subscribe: \"orders.*\" }} }}\n]\n",
            device.public()
        ),
    );
    server.configure(&format!(
        r#"server_name: main-0
listen: "{}"; http: "{}"
include ./parts/rights.conf
SHARED: "{PASSWORD}"
accounts {{
  orders: {{
    users: [
      {{ user: writer, password: {hash}, permissions: $WRITER }},  # a hash is no variable
      {{ user: free, password: $SHARED }}
      {{ user: service, password: $SHARED, permissions: {{ subscribe: "orders.>", allow_responses: {{ max: 1k, expires: "1.5s" }} }} }}
      {{ user: browser, password: $SHARED, allowed_connection_types: [WEBSOCKET] }}
    ]
  }}
  billing {{ include "parts/billing.conf" }}
  SYS {{ users: [{{ user: sys, password: "{OWN_PASSWORD}" }}] }}
  AUTH {{ users: [{{ user: auth, password: "{OWN_PASSWORD}" }}] }}
}}
system_account: SYS
authorization {{
  timeout: 20
  {callout}
}}
"#,
        server.port.address(),
        server.monitor_port.address()
    ));
}

/// For each user that gets in, its account and what it may do.
async fn observe(site: &Site, users: &[Credential]) -> Vec<Option<(String, Vec<[bool; 2]>)>> {
    let mut seen = Vec::new();
    for user in users {
        let Ok(mut guest) = user.attempt(&site.nats[0]).await else {
            seen.push(None);
            continue;
        };
        let mut rights = Vec::new();
        for subject in SUBJECTS {
            rights.push([guest.may_publish(subject).await, guest.may_subscribe(subject).await]);
        }
        seen.push(Some((site.identity(&guest).await[0].clone(), rights)));
    }
    seen
}

async fn import(site: &Site, flags: &[&str]) -> Finished {
    let mut command = Ward::command();
    command.args(["logins", "import"]).arg(site.nats[0].path("server.conf")).args(flags);
    command.env("CLAIMWARD_URL", format!("http://{}", site.ward.api_port.address()));
    Finished::run(command.env("CLAIMWARD_API_TOKEN", ADMIN_TOKEN)).await
}

on!(both each_imported_user_logs_in_as_before_with_the_same_permissions: one_config);
async fn each_imported_user_logs_in_as_before_with_the_same_permissions(setup: Setup) {
    let (mut site, device) = (Site::prepare(setup), Key::user());
    let conf = &site.nats.conf;
    let (issuer, xkey) = (conf.issuer.public(), conf.xkey.public_key());
    let callout = format!("auth_callout {{ issuer: {issuer}, xkey: {xkey}, account: AUTH, auth_users: [sys, auth] }}");
    let mut users =
        Vec::from(["writer", "free", "service", "clerk", "browser"].map(|name| site.password(name, PASSWORD)));
    users.extend([site.password("auditor@example.com", "two words"), site.sentinel_alone().signed_by(&device)]);
    users.push(site.password("writer", "wrong"));
    write_files(&site, &device, "");
    site.nats[0].start(setup.version).await;
    let before = observe(&site, &users).await;
    assert_eq!(before.iter().flatten().count(), 6);

    let said = import(&site, &["--dry-run"]).await.succeeded();
    assert!(said.matches("would be imported").count() == 9 && !said.contains(PASSWORD), "{said}");
    site.ward.start().await;
    site.status_when(|status| status["reason"].to_string().contains("no auth_callout")).await;
    // The logins go first, so that nobody is locked out when the servers get the callout.
    let said = import(&site, &[]).await.failed();
    assert!(said.matches("a server lacks the callout").count() == 7 && !said.contains("left out"), "{said}");
    write_files(&site, &device, &callout);
    site.nats[0].stop().await;
    site.nats[0].start(setup.version).await;
    site.settle().await;
    site.wait_for_responder().await;

    assert_eq!(observe(&site, &users).await, before);
    site.ward.wait_for_metric("claimward_callouts_total", &["outcome=allowed"], 6.0).await;
    assert_eq!(import(&site, &[]).await.succeeded().matches("exists, unchanged").count(), 7);
    site.api.send("PATCH", "/v1/logins/free", json!({"permissions": {"pub": {"deny": [">"]}}})).await.delivered();
    for name in ["writer", "clerk"] {
        site.api.send("PATCH", &format!("/v1/logins/{name}"), json!({"password": "another"})).await.delivered();
    }
    let said = import(&site, &[]).await.failed();
    assert!(said.contains("other permissions") && said.matches("another credential").count() == 2, "{said}");
    assert!(!site.enter(&users[1]).await.may_publish("other").await);
}

#[tokio::test]
async fn what_cannot_be_carried_over_is_named_and_the_rest_is_imported() {
    let site = Site::start(Setup::one_config(Version::Newest)).await;
    site.nats[0].configure(
        "no_auth_user: kept\nmqtt { authorization { user: m, password: secret-1 } }\naccounts {\n\
         orders { users: [{ user: kept, password: secret-2 }, { user: \"CN=app\" }] }\n\
         missing { users: [{ user: lost, password: secret-3 }] } }",
    );

    let said = import(&site, &[]).await.failed();

    for part in ["no_auth_user", "mqtt.authorization", "CN=app", "no account missing", "4 of 5 cannot"] {
        assert!(said.contains(part) && !said.contains("secret-"), "no {part:?} in: {said}");
    }
    site.enter(&site.password("kept", "secret-2")).await;
}
