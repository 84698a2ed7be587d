//! `claimward accounts` and `claimward audit`.

use super::shell::utf16;
use crate::rig::*;

#[tokio::test]
async fn an_account_is_pushed_suspended_deleted_and_restored() {
    let rig = Rig::start(Setup::plain()).await;
    let mut account = Account::named("orders");
    let (user, id) = (account.user(), account.id.clone());
    rig.folder.write("older.jwt", rig.sign(&account));
    let newer = rig.sign(account.revise());

    rig.piped("accounts push -", utf16(&decorated("NATS ACCOUNT JWT", &newer))).await.prints(&[&id, "main-0"]);
    rig.nats.assert_admits(&user).await;
    assert_eq!(rig.cli("accounts pull orders").await.ok(), newer + "\n");
    rig.cli("accounts get orders").await.prints(&[&id, "active", "\"limits\""]);
    rig.cli("accounts push older.jwt").await.exits(1, "409 stale");
    rig.cli("accounts push older.jwt --force").await.ok();
    assert!(!rig.piped("accounts push -", user.creds()).await.exits(1, "a user JWT").stderr.contains(&user.seed()));

    rig.cli("accounts suspend orders").await.ok();
    rig.nats.assert_refuses(&user).await;
    assert_eq!(column(&rig.cli("accounts list --state suspended --json").await.json()["accounts"], "account"), [&id]);
    rig.cli(&format!("accounts resume {id} --cluster main")).await.ok();
    rig.nats.assert_admits(&user).await;

    rig.piped("accounts delete orders", "y\n").await.exits(2, "--yes");
    rig.cli("accounts purge orders").await.exits(2, "--yes");
    for keys in ["n\n", "\n", "yellow\n"] {
        rig.typed("accounts purge orders", keys).await.exits(1, "not confirmed").exits(1, &id);
    }
    rig.nats.assert_admits(&user).await;
    rig.typed("accounts delete orders", "y\n").await.ok();
    rig.nats.assert_refuses(&user).await;
    let newest = rig.sign(account.revise());
    rig.piped("accounts push -", &newest).await.exits(1, "410 deleted");
    rig.piped("accounts push - --restore", &newest).await.ok();
    rig.nats.assert_admits(&user).await;

    assert!(!rig.cli("audit --account orders").await.prints(&["suspend", "delete"]).contains("purge"));
    rig.cli("accounts purge orders --yes").await.ok();
    let trail = rig.cli("audit --account orders --actor admin --since 2020-01-01T00:00:00+01:00 --json").await.json();
    let last = list(&trail["entries"]).last().unwrap();
    assert_eq!([&last["action"], &last["outcome"]], ["purge", "delivered"]);
    for filter in [format!("--after {}", last["id"]), format!("--since {}", now() + 60), "--actor nobody".into()] {
        assert_eq!(rig.cli(&format!("audit --account {id} --json {filter}")).await.json(), json!({"entries": []}));
    }
}

#[tokio::test]
async fn a_tenant_is_created_and_edited() {
    let rig = Rig::start(Setup::plain()).await;
    let limits = async || rig.cli("accounts get shop --json").await.json()["claims"]["nats"]["limits"].take();
    rig.folder.write("claims.json", utf16(r#"{"nats": {"limits": {"conn": 7}}}"#));
    let create = "accounts create shop --claims claims.json --external-id 42";
    let with_user = format!("{create} --user first --idempotency-key once --json --out");

    let answer = rig.cli(&format!("{with_user} first.creds")).await.json();
    let user = User::from_creds(&rig.private_file("first.creds"));
    rig.nats.assert_admits(&user).await;
    assert!(answer["user"]["key"] == user.id && !answer.to_string().contains(&user.seed()));
    assert_eq!(claims_of(&user.jwt)["name"], "first");
    assert_eq!(User::issued(&rig.cli(&format!("{with_user} -")).await.json()["user"]).id, user.id);
    rig.cli(create).await.prints(&["Exists already"]);
    rig.cli(&format!("{create} --out second.creds")).await.exits(1, "no user was issued");
    assert!(!rig.folder.path("second.creds").exists());

    let patch = r#"{"nats": {"limits": {"subs": 9}}}"#;
    rig.piped("accounts patch shop - --if-generation 99", patch).await.exits(1, "precondition_failed");
    rig.piped(&format!("accounts patch shop - --if-generation {}", answer["generation"]), patch).await.ok();
    rig.cli("accounts replace shop -").await.exits(1, "not JSON");
    let patched = limits().await;
    assert_eq!([&patched["conn"], &patched["subs"]], [7, 9]);
    rig.cli("accounts replace shop claims.json").await.ok();
    assert_eq!(limits().await["subs"], -1);
}

#[tokio::test]
async fn a_name_must_mean_one_account() {
    let rig = Rig::start(Setup::plain()).await;
    let (first, second) = (rig.account("twin&co").await, rig.account("twin&co").await);

    rig.cli("accounts suspend twin&co").await.exits(1, &first.id).exits(1, &second.id);
    rig.api.delete_account(&first.id).await.delivered();
    assert_eq!(rig.cli("accounts get twin&co --json").await.json()["account"], second.id);
    rig.cli("accounts purge twin&co --yes").await.exits(1, &first.id).exits(1, &second.id);
    rig.nats.assert_admits(&second.user()).await;

    rig.cli("accounts get nobody").await.exits(1, "no account has");
    rig.cli("accounts delete --yes ").await.exits(2, "empty");
    let seed = first.identity.seed();
    assert!(!rig.cli(&format!("accounts get {seed}")).await.exits(2, "an account seed").stderr.contains(&seed));
}

#[tokio::test]
async fn a_name_cannot_garble_the_output() {
    let rig = Rig::start(Setup::plain()).await;
    let name = "a\u{1b}[2J\r\nb\u{202e}c\u{9b}é";
    let id = rig.account(name).await.id;

    for line in ["accounts list", &format!("accounts get {id}"), "accounts list --json", "audit"] {
        let printed = rig.cli(line).await.prints(&[&id]);
        assert!(!printed.contains(['\u{1b}', '\r', '\u{202e}', '\u{9b}']), "{printed:?}");
    }
    assert_eq!(rig.cli("accounts list").await.prints(&[r"a\u{1b}[2J\r\nb\u{202e}c\u{9b}é"]).lines().count(), 3);
    assert_eq!(rig.cli(&format!("accounts get {id} --json")).await.json()["name"], name);
    rig.api.create(json!({name: 1})).await.problem(400, "malformed");
    eventually("the refusal is logged", async || rig.ward.process.log().contains("[2J")).await;
    assert!(!rig.ward.process.log().contains(['\u{1b}', '\r', '\u{202e}', '\u{9b}']));
}

#[tokio::test]
async fn a_second_account_of_one_name_is_warned_of() {
    let rig = Rig::start(Setup::plain()).await;
    assert_eq!(rig.cli("accounts create shop").await.stderr, "");
    rig.cli("accounts create shop").await.exits(0, "has this name too");
}
