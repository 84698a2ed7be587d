//! `claimward logins` and `claimward issuers`.

use async_nats::{Auth, ConnectOptions};

use super::shell::utf16;
use crate::rig::*;

#[tokio::test]
async fn logins_are_set_listed_and_deleted() {
    let (rig, sentinel) = with_callout().await;
    let account = rig.account("orders").await;
    let admits = async |password: &str| {
        let mut auth = Auth::new();
        (auth.jwt, auth.username, auth.password) =
            (Some(sentinel.jwt.clone()), Some("app".into()), Some(password.into()));
        let options = ConnectOptions::with_auth_callback(move |_| std::future::ready(Ok(auth.clone())));
        options.connect(rig.nats.url()).await.is_ok()
    };
    let set = |name: &str, rest: &str| format!("logins set {name} --account orders {rest}");

    rig.piped(&set("app", "--password-file - --session 8h"), utf16(" correct horse ")).await.ok();
    eventually("the password works", async || admits(" correct horse ").await).await;
    rig.cli("logins get app").await.prints(&["password", "28800s", &account.id]);
    rig.piped(&set("app", "--password-hash-file -"), bcrypt::hash("battery staple", 4).unwrap() + "\n").await.ok();
    eventually("the hashed password works", async || admits("battery staple").await).await;

    let printed = rig.cli(&set("bot", "--generate-token --out bot.token --json")).await.ok();
    let token = rig.private_file("bot.token");
    assert!(token.len() > 16 && !printed.contains(token.trim()));
    rig.cli(&set("device", &format!("--nkey {}", Key::user().public()))).await.ok();
    rig.piped(&set("host", "--certificate host.example --permissions -"), r#"{"sub": {"deny": ["x"]}}"#).await.ok();
    rig.cli("logins get host").await.prints(&["host.example", "deny"]);
    let logins = rig.cli("logins list --account orders --json").await.json();
    assert_eq!(column(&logins["logins"], "method"), ["password", "token", "nkey", "certificate"]);
    assert_eq!(rig.cli("logins list --account CALLOUT").await.ok().lines().count(), 1);

    for wrong in ["--generate-token", "--out b", "--certificate a --out b", "--password-file - --permissions -"] {
        rig.piped(&set("app", wrong), "a password").await.exits(2, "");
    }
    rig.cli("logins delete app").await.exits(2, "--yes");
    rig.cli("logins delete .. --yes").await.exits(2, "a name cannot be");
    rig.cli("logins delete app --yes").await.ok();
    assert!(!admits("battery staple").await);
}

#[tokio::test]
async fn setting_a_login_keeps_what_is_not_named() {
    let (rig, _) = with_callout().await;
    rig.account("orders").await;
    let limits = async || {
        let login = rig.api.get("/v1/logins/app").await.ok();
        json!([login["permissions"], login["session"]])
    };
    let read_only = json!({"pub": {"deny": [">"]}, "sub": {"deny": ["x"]}});
    rig.folder.write("read-only.json", read_only.to_string());
    let set = "logins set app --account orders --password-file -";
    rig.piped(&format!("{set} --permissions read-only.json --session 1h"), "first").await.ok();

    rig.piped(set, "second").await.ok();

    assert_eq!(limits().await, json!([read_only, "3600s"]));
    let other = json!({"pub": {"allow": ["y"]}});
    rig.piped("logins set app --permissions -", other.to_string()).await.ok();
    assert_eq!(limits().await, json!([other, "3600s"]));
    rig.cli("logins set app --no-permissions --no-session").await.ok();
    assert_eq!(limits().await, json!([null, null]));
    rig.piped("logins set new --password-file -", "first").await.exits(1, "needs an account and a credential");
}

#[tokio::test]
async fn issuers_are_set_listed_and_deleted() {
    let (rig, _) = with_callout().await;
    let (account, silent) = (rig.account("orders").await, Port::reserve());
    let url = format!("http://{}", silent.address());
    let terms = json!({"issuer": url, "audience": "nats", "rules": [{"match": {"team": "a"}, "account": "orders"}]});

    rig.piped("issuers set sso -", terms.to_string()).await.exits(0, "warning: ");

    rig.cli("issuers list").await.prints(&["sso", &url]);
    rig.cli("issuers get sso").await.prints(&[&account.id, "team"]);
    let mut edited = rig.cli("issuers get sso --json").await.json();
    edited["audience"] = json!("other");
    rig.piped("issuers set sso -", edited.to_string()).await.ok();
    let stored = rig.api.get("/v1/issuers/sso").await.ok();
    assert_ne!(stored["etag"], std::mem::replace(&mut edited["etag"], stored["etag"].clone()));
    assert_eq!(stored, edited);
    rig.api.delete_account(&account.id).await.delivered();
    rig.cli("issuers get sso").await.prints(&["denied", "team"]);
    rig.piped("issuers set sso -", rig.cli("issuers get sso --json").await.ok()).await.ok();
    rig.cli("issuers get sso").await.prints(&["denied", "team"]);
    rig.cli("issuers delete sso").await.exits(2, "--yes");
    rig.cli("issuers delete sso --yes").await.ok();
    rig.cli("issuers get sso").await.exits(1, "not_found");
}

/// Also returns the user whose JWT clients present.
async fn with_callout() -> (Rig, User) {
    let (mut rig, mut callout) = (Rig::prepare(Setup::plain()), Account::named("CALLOUT"));
    let responder = callout.user();
    callout.claims["nats"]["authorization"] = json!({"auth_users": [responder.id], "allowed_accounts": ["*"]});
    rig.folder.write("callout.jwt", rig.sign(&callout));
    rig.folder.write("callout.creds", responder.creds());
    rig.folder.write("callout.nk", callout.signer.seed());
    let cluster = &mut rig.ward.config["clusters"]["main"];
    cluster["preload"].as_array_mut().unwrap().push(json!("callout.jwt"));
    cluster["callout"] = json!({"creds_file": "callout.creds", "issuer_seed_file": "callout.nk"});
    rig.up().await;
    rig.status_when(|status| status["callout"]["connected"] == true).await;
    (rig, callout.bearer())
}
