//! `claimward users`.

use super::shell::{stand_in, utf16};
use crate::rig::*;

#[tokio::test]
async fn users_are_issued_and_credentials_are_never_lost() {
    let rig = Rig::start(Setup::plain()).await;
    let account = rig.account("orders").await;
    rig.folder.write("taken", "precious");

    rig.cli("users issue orders --out taken").await.exits(1, "cannot create");
    rig.cli("users issue orders --out missing/a.creds").await.exits(1, "cannot create");
    rig.piped("users issue orders --out a.creds --permissions -", r#"{"pbu": {}}"#).await.exits(1, "invalid_claims");
    rig.cli("users issue orders").await.exits(2, "--out");
    rig.cli_after("trap '' XFSZ; ulimit -f 1", "users issue orders --out a.creds")
        .await
        .exits(1, "nothing was changed");
    assert_eq!(rig.folder.read("taken"), "precious");
    assert_eq!(rig.cli("users list orders --json").await.json(), json!({"users": []}));

    let permissions = r#"{"pub": {"deny": ["secret"]}}"#;
    let printed =
        rig.piped("users issue orders ada --out a.creds --expires-in 1h --permissions -", permissions).await.ok();
    let user = User::from_creds(&rig.private_file("a.creds"));
    assert!(printed.contains(&user.id) && !printed.contains(&user.seed()));
    assert!(claims_of(&user.jwt)["exp"].is_i64());
    assert_eq!(claims_of(&user.jwt)["nats"]["pub"]["deny"], json!(["secret"]));
    rig.nats.assert_admits(&user).await;
    rig.cli("users list orders").await.prints(&[&user.id, "ada"]);

    rig.nats.assert_admits(&User::from_creds(&rig.cli("users issue orders --out -").await.ok())).await;
    let own = account.user();
    let jwt = rig.cli(&format!("users issue orders --public-key {} --out -", own.id)).await.ok();
    rig.nats.assert_admits(&User { jwt: jwt.trim().into(), ..own }).await;
}

#[tokio::test]
async fn users_are_revoked_in_every_way_and_revocations_lifted() {
    let rig = Rig::start(Setup::plain()).await;
    let account = rig.account("orders").await;
    let [by_key, by_jwt, by_creds, bystander] = [(); 4].map(|()| account.user());
    rig.folder.write("leaked.creds", utf16(&by_creds.creds()));

    rig.cli(&format!("users revoke orders {}", by_key.id)).await.ok();
    rig.piped("users revoke --jwt -", &by_jwt.jwt).await.ok();
    rig.cli("users revoke --creds leaked.creds").await.prints(&[&by_creds.id]);
    rig.cli("users revoke orders * --before 2020-01-01T00:00:00Z").await.ok();
    for user in [&by_key, &by_jwt, &by_creds] {
        rig.nats.assert_refuses(user).await;
    }
    rig.nats.assert_admits(&bystander).await;
    rig.cli("users revocations orders").await.prints(&[&by_key.id, "for all time", "2020-01-01T00:00:00Z"]);

    rig.cli(&format!("users lift orders {}", by_key.id)).await.ok();
    rig.nats.assert_admits(&by_key).await;
    rig.cli("users revoke orders *").await.ok();
    rig.nats.assert_refuses(&bystander).await;
    rig.cli("users lift orders *").await.ok();
    rig.nats.assert_admits(&bystander).await;

    let times = [" orders * --before soon", " orders * --before 20260101"];
    for wrong in ["", " orders", " orders * --jwt -", " --jwt - --before 1"].into_iter().chain(times) {
        rig.cli(&format!("users revoke{wrong}")).await.exits(2, "");
    }
}

#[tokio::test]
async fn a_seed_is_neither_sent_nor_shown() {
    let rig = Rig::prepare(Setup::plain());
    let user = Account::named("orders").user();
    let (url, requests) = stand_in(vec![("200 OK", json!({"delivered": true})); 2]).await;

    for flag in ["--creds", "--jwt"] {
        rig.piped(&format!("users revoke {flag} - --url {url}"), user.creds()).await.ok();
    }

    for request in requests.await.unwrap() {
        assert!(request.contains(&user.jwt) && !request.contains(&user.seed()));
    }
    for (line, code) in
        [("users revoke orders", 2), ("users revoke --creds", 1), ("users issue a --out - --public-key", 2)]
    {
        let ran = rig.cli(&format!("{line} {}", user.seed())).await.exits(code, "");
        assert!(!ran.stderr.contains(&user.seed()), "{line}");
    }
}
