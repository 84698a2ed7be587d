//! The commands for roles, shares and signing keys.

use crate::{callout::harness::*, shares::flows};

#[tokio::test]
async fn a_tenant_gets_a_bucket_a_role_a_share_and_a_new_key() {
    let site = Site::start(Setup::plain().with_jetstream()).await;
    site.cli("accounts create shop --role reader").await.exits(2, "--out");
    site.cli("accounts create shop --jetstream --out owner.creds").await.ok();
    site.cli("accounts create bank --disk-storage 1MiB --max-connections 9 --max-payload 2kB --out bank.creds")
        .await
        .ok();
    let limits = site.cli("accounts get bank --json").await.json()["claims"]["nats"]["limits"].take();
    assert_eq!(
        json!([limits["disk_storage"], limits["mem_storage"], limits["conn"], limits["payload"]]),
        json!([1 << 20, null, 9, 2000])
    );
    let user = |file: &str| User::from_creds(&site.folder.read(file));
    site.nats[0].connect(&user("owner.creds")).await.create_stream("KV_config", "$KV.config.>", 1).await;

    site.cli("roles set shop reader").await.exits(2, "--grant");
    site.cli("roles set shop reader --grant kv").await.exits(2, "NAME=VALUE");
    site.cli("roles set shop reader --grant kv=config,access=read --limits payload=1KiB").await.ok();
    site.cli("roles list shop").await.prints(&["reader", "config"]);
    site.cli("roles get shop reader").await.prints(&["pub allow", "$JS.API.STREAM.INFO.KV_config", "1024"]);
    let mut role = site.cli("roles get shop reader --json").await.json();
    (role["grants"][0]["access"], role["limits"]) = (json!("write"), Value::Null);
    site.piped("roles set shop reader -", &role.to_string()).await.ok();
    site.cli("users issue shop ada --role reader --tag team:blue --out ada.creds").await.prints(&["_INBOX_PRIVATE."]);
    let ada = user("ada.creds");
    assert!(site.nats[0].connect(&ada).await.may_publish("$KV.config.mode").await);
    site.cli(&format!("users get shop {}", ada.id)).await.prints(&["team:blue", "$KV.config.>"]);

    site.cli("logins set robot --account shop --generate-token --out - --grant service=a,access=call").await.ok();
    site.cli("logins set robot --role reader").await.prints(&["_INBOX_PRIVATE."]);
    site.cli("logins get robot").await.prints(&["reader"]);
    site.cli("logins set robot --unset role --source-networks 10.0.0.0/8").await.ok();

    site.cli("shares set news --from shop --to bank --stream news").await.ok();
    site.cli("shares list --account bank").await.prints(&["news", "active"]);
    site.cli("accounts rotate-key shop --role reader --grace 0s").await.prints(&["Rotated to A"]);
    site.nats.assert_refuses(&ada).await;
    site.cli("users reissue --creds ada.creds --out new.creds").await.prints(&[&ada.id]);
    site.nats.assert_admits(&user("new.creds")).await;
    site.cli("accounts signing-keys shop").await.prints(&["reader", "news", "LIVE_USERS"]);
    assert!(flows(&site.nats[0], &user("owner.creds"), &user("bank.creds"), "news").await);

    site.cli("shares delete news --yes").await.ok();
    site.cli("shares get news").await.exits(1, "not_found");
    site.cli("roles delete shop reader").await.exits(1, "role_in_use");
    site.cli("roles delete shop reader --force --yes").await.ok();
    site.nats.assert_refuses(&user("new.creds")).await;
}
