//! Rules that would let in more than they should.

use std::fs;

use super::harness::*;

#[tokio::test]
async fn a_rule_that_fits_every_token_is_refused() {
    let (site, provider) = (Site::start(Setup::plain()).await, Provider::start(None).await);
    let account = site.account("orders").await.id;
    let put = async |conditions: Value| {
        let rules = json!([{"match": {"sub": "alice"}, "account": account}, merged(json!({"account": account}), json!({"match": conditions}))]);
        site.put_issuer("corp", merged(provider.issuer_for(&account), json!({"rules": rules}))).await
    };

    for conditions in [json!({}), json!({"iss": provider.url}), json!({"aud": "nats", "client_id": "nats"})] {
        assert_mentions(&put(conditions).await.problem(422, "invalid_claims"), "rules[1].match");
    }
    put(json!({"any": {}})).await.problem(422, "invalid_claims");
    put(Value::Null).await.problem(422, "invalid_claims");
    site.api.get("/v1/issuers/corp").await.problem(404, "not_found");
}

#[tokio::test]
async fn a_stored_rule_that_fits_every_token_denies_in_its_place() {
    let (mut site, provider, account) =
        (Site::prepare(Setup::plain()), Provider::start(None).await, Account::named("orders"));
    let rule = |conditions| json!({"conditions": conditions, "cluster": "main", "account": account.id, "template": null, "erased": false});
    let rules = [json!({"sub": "alice"}), json!({}), json!({"sub": "bob"})].map(rule);
    // As under an earlier release. The new store adopts the account from the server.
    site.up().await;
    site.push(&account).await.delivered();
    let mut admitted_earlier = site.enter(&site.oidc_login("corp", &provider, &account.id).await).await;
    site.ward.stop().await;
    fs::remove_dir_all(site.folder.path("data")).unwrap();
    store_in_format_2(&site, json!({"provider": {"issuer": provider.url}, "audience": "nats", "rules": rules}));
    site.ward.start().await;
    admitted_earlier.wait_until_dropped().await;
    site.api.get_when(&format!("/v1/accounts/{}", account.id), |_| true).await;
    site.wait_for_responder().await;
    // This gives the account the signing key that the issuer's PUT had given it.
    site.token_login("robot", &account.id).await;
    let holder = |name| site.token(&provider.token(json!({"sub": name})));

    let alice = site.enter(&holder("alice")).await;
    site.assert_denied(&holder("anybody"), "no_rule").await;
    site.assert_denied(&holder("bob"), "no_rule").await;

    assert_mentions(&site.api.get("/v1/issuers/corp").await.ok()["problems"], "rules[1].match");
    assert!(site.ward.process.log().contains("rules[1].match"));
    site.api.delete("/v1/issuers/corp").await.delivered();
    assert_all_gone(&mut [alice]).await;
}

#[tokio::test]
async fn a_stored_issuer_sends_no_token_that_is_not_paired_with_its_host() {
    let (mut site, provider) = (Site::prepare(Setup::plain()), Provider::start(None).await);
    site.folder.write("bearer", "service-account-3f9a");
    let file = site.folder.path("bearer");
    site.ward.config["issuer_files"] = json!([file]);
    let source = json!({"issuer": provider.url, "bearer_token_file": file});
    store_in_format_2(&site, json!({"provider": source, "audience": "nats", "rules": []}));
    site.up().await;

    assert!(!site.admits(&site.token(&provider.token(json!({})))).await);

    assert_eq!(provider.state().headers, "");
    assert_mentions(&site.api.get("/v1/issuers/corp").await.ok()["problems"], "issuer_tokens");
}

#[tokio::test]
async fn the_tokens_of_a_deleted_account_do_not_fall_through_to_a_later_rule() {
    let (site, provider) = (Site::start(Setup::plain()).await, Provider::start(None).await);
    let (partners, staff) = (site.account("partners").await.id, site.account("staff").await.id);
    let rules =
        json!([{"match": {"group": "partners"}, "account": partners}, {"match": {"sub": "alice"}, "account": staff}]);
    site.put_issuer("corp", merged(provider.issuer_for(&staff), json!({"rules": rules}))).await.delivered();
    let partner = site.token(&provider.token(json!({"group": "partners"})));
    site.enter(&partner).await;

    site.api.delete_account(&partners).await.delivered();

    site.assert_denied(&partner, "no_rule").await;
    let mut guest = site.enter(&site.token(&provider.token(json!({})))).await;
    let read = merged(site.api.get("/v1/issuers/corp").await.ok(), json!({"name": null, "state": null}));
    assert_eq!(read["erased_rules"], json!([{"group": "partners"}]));
    site.put_issuer("corp", read.clone()).await.delivered();
    site.assert_denied(&partner, "no_rule").await;
    guest.assert_open().await;
    site.put_issuer("corp", merged(read, json!({"erased_rules": []}))).await.delivered();
    site.enter(&partner).await;
}

#[tokio::test]
async fn a_damaged_issuer_can_be_replaced_and_keeps_no_other_write_from_working() {
    let (mut site, provider) = (Site::start(Setup::plain()).await, Provider::start(None).await);
    let (tenant, other) = (site.api.tenant("orders").await, site.account("other").await);
    let token = site.oidc_login("corp", &provider, &tenant.id).await;
    let (holder, robot) = (site.enter(&token).await, site.enter(&site.token_login("robot", &tenant.id).await).await);
    site.put_issuer("spare", provider.issuer_for(&tenant.id)).await.delivered();
    // It is behind both by name, and shares the tokens that name both audiences.
    site.put_issuer("zoo", merged(provider.issuer_for(&tenant.id), json!({"audience": "zoo"}))).await.delivered();
    let store = rusqlite::Connection::open(site.folder.path("data/claimward.db")).unwrap();
    let count = "SELECT count(*) FROM records WHERE kind = 'issuer_address'";
    eventually("the addresses are noted", async || store.query_one(count, [], |row| row.get(0)) == Ok(3)).await;
    site.ward.stop().await;
    let damage = "UPDATE records SET body = body || ' ' WHERE kind IN ('issuer', 'login', 'user') AND id != 'zoo'";
    assert_eq!(store.execute(damage, []).unwrap(), 4);
    drop(store);
    site.ward.start().await;
    site.settle().await;
    site.wait_for_responder().await;
    for (audience, is_admitted) in [(json!("nats"), false), (json!(["nats", "zoo"]), false), (json!("zoo"), true)] {
        assert_eq!(
            site.admits(&site.token(&provider.token(json!({"aud": audience})))).await,
            is_admitted,
            "{audience}"
        );
    }

    let (deleted, added) =
        tokio::join!(site.api.delete_account(&other.id), site.put_issuer("new", provider.issuer_for(&tenant.id)));
    assert!(deleted.delivered().is_object() && added.delivered().is_object());
    site.put_issuer("corp", provider.issuer_for(&tenant.id)).await.delivered();
    site.api.delete("/v1/issuers/spare").await.delivered();
    site.api.delete("/v1/logins/robot").await.delivered();

    assert_all_gone(&mut [holder, robot]).await;
    site.enter(&token).await;
    // The first user's date is unknown.
    assert_eq!(site.api.revoke(&tenant.id, "*").await.problem(503, "store_unavailable")["stored"], true);
}

/// A store that holds only the issuer `corp`, which no PUT would take today.
fn store_in_format_2(site: &Site, terms: Value) {
    fs::create_dir(site.folder.path("data")).unwrap();
    let store = rusqlite::Connection::open(site.folder.path("data/claimward.db")).unwrap();
    for migration in ["sql/0001_records.sql", "sql/0002_replicas.sql"] {
        store.execute_batch(&fs::read_to_string(in_repository(migration)).unwrap()).unwrap();
    }
    store
        .execute_batch("PRAGMA application_id = 1129076548; PRAGMA user_version = 2; UPDATE position SET version = 1")
        .unwrap();
    let gate = json!({"terms": terms, "revision": 1, "changed_at": now(), "ending": []});
    let insert = "INSERT INTO records (kind, id, version, unfinished, body) VALUES ('issuer', 'corp', 1, 0, ?)";
    store.execute(insert, [gate.to_string()]).unwrap();
}
