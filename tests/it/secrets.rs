//! No secret shows where it does not belong.

use std::fs;

use data_encoding::{BASE32_NOPAD, BASE64_NOPAD, HEXLOWER};

use crate::rig::*;

#[tokio::test]
async fn no_seed_or_token_shows_in_a_log_or_an_answer() {
    let mut rig = Rig::prepare(Setup::plain());
    rig.ward.flags = vec!["--log-level", "trace"];
    let (token, wrong_token) = ("a-token-that-comes-later", "a-token-that-nobody-knows");
    let url_password = "a-password-in-the-url";
    rig.set("url", &format!("nats://someone:{url_password}@{}", rig.nats[0].port.address()));
    let mut shown = rig.ward.refusal_to_start().await;
    rig.set("url", &rig.nats[0].url());
    rig.up().await;
    let tenant = rig.api.tenant("orders").await;
    let (operator, stray) = (rig.nats.operator.clone(), Key::account().seed());
    let path = format!("/v1/accounts/{}", tenant.id);

    // Secrets where none belongs, as a slip of the clipboard puts them.
    for reply in [
        rig.api.put(&path, &stray).await,
        rig.api.put(&path, tenant.user.creds()).await,
        rig.api.put(&path, json!({"jwt": stray}).to_string()).await,
        rig.api.get(&format!("/v1/accounts/{stray}")).await,
        rig.api.revoke(&tenant.id, &tenant.user.seed()).await,
        rig.api.lift(&tenant.id, &tenant.user.seed()).await,
        rig.api.issue(&tenant.id, json!({"public_key": tenant.user.seed()})).await,
        rig.api.issue(&tenant.id, json!({"permissions": stray})).await,
        rig.api.patch(&tenant.id, json!({"nats": {"signing_keys": [stray]}})).await,
        rig.api.post("/v1/revocations", json!({"jwt": stray})).await,
        rig.api.with_token(wrong_token).get("/v1/accounts").await,
        rig.ward.lookup(&stray).await,
    ] {
        assert!((400..500).contains(&reply.status), "{reply}");
        shown += &reply.text;
    }
    rig.ward.tokens().push(json!({"name": "inline", "token": token, "scopes": ["read"]}));
    rig.ward.reload();
    shown += &rig.status_when(|status| status["reload_error"].is_string()).await.to_string();
    for path in ["/v1/audit", "/v1/accounts", "/v1/clusters", &format!("{path}/users")] {
        shown += &rig.api.get(path).await.ok().to_string();
    }
    shown += &rig.ward.ops.get("/metrics").await.text;
    rig.ward.stop().await;
    shown += &rig.ward.refusal_to_start().await;
    shown += &rig.ward.process.log();

    let seeds = [operator.signer.seed(), operator.system_user.seed(), tenant.user.seed(), stray];
    let others = [ADMIN_TOKEN, MASTER_KEY, token, wrong_token, url_password, &operator.system_user.jwt];
    for secret in seeds.iter().map(String::as_str).chain(others) {
        let line = shown.lines().find(|line| line.contains(secret));
        assert!(line.is_none(), "{secret} shows in {line:?}");
    }
    assert!(!has_seed(shown.as_bytes()));
}

#[tokio::test]
async fn no_seed_is_readable_in_the_data_folder() {
    let mut rig = Rig::start(Setup::plain()).await;
    let body = json!({"name": "orders", "user": {}});
    let tenant = Tenant::of(&Reply::to(rig.api.creation("kept for a replay", &body)).await);
    let user = rig.api.new_user(&rig.account("pushed").await.id).await;
    // A clean stop would fold the write-ahead log away.
    rig.ward.kill();

    let data: Vec<u8> = files_under(&rig.folder.path("data")).iter().flat_map(|file| fs::read(file).unwrap()).collect();

    assert!(contains(&data, tenant.id.as_bytes()), "the search does not reach the records");
    assert!(has_seed(user.creds().as_bytes()), "the search does not know a seed");
    assert!(!has_seed(&data));
    let operator = &rig.nats.operator;
    for seed in [operator.signer.seed(), operator.system_user.seed(), tenant.user.seed(), user.seed()] {
        let (_, raw) = nkeys::decode_seed(&seed).unwrap();
        for form in [raw.to_vec(), HEXLOWER.encode(&raw).into(), BASE64_NOPAD.encode(&raw).into()] {
            assert!(!contains(&data, &form));
        }
    }
    assert!(!contains(&data, MASTER_KEY.as_bytes()) && !contains(&data, ADMIN_TOKEN.as_bytes()));
}

/// Finds seeds that the test never saw, such as a created account's, by their form and checksum.
fn has_seed(bytes: &[u8]) -> bool {
    bytes.windows(58).any(|window| {
        matches!(window, [b'S', b'O' | b'A' | b'U', ..])
            && BASE32_NOPAD.decode(window).is_ok()
            && nkeys::KeyPair::from_seed(&String::from_utf8_lossy(window)).is_ok()
    })
}
