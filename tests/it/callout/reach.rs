//! That taking something away reaches exactly those whom it is meant for.

use super::harness::*;

on!(revoking_a_logins_nkey_closes_its_connections_and_keeps_it_out: one_url);
async fn revoking_a_logins_nkey_closes_its_connections_and_keeps_it_out(setup: Setup) {
    let (site, key) = (Site::start(setup).await, Key::user());
    let account = site.account("orders").await.id;
    site.put_login("device", &account, json!({"nkey": key.public()})).await.delivered();
    let device = site.sentinel_alone().signed_by(&key).with("nkey", &key.public());
    let mut guest = site.enter(&device).await;

    site.api.revoke(&account, &key.public()).await.delivered();

    guest.wait_until_dropped().await;
    site.assert_denied(&device, "account_locked").await;
    site.api.lift(&account, &key.public()).await.delivered();
    site.enter(&device).await;
}

on!(deleting_a_login_leaves_a_namesake_in_another_account_alone: one_url);
async fn deleting_a_login_leaves_a_namesake_in_another_account_alone(setup: Setup) {
    let site = Site::start(setup).await;
    let (account, other) = (site.account("orders").await.id, site.account("billing").await);
    let mut guest = site.enter(&site.password_login("app", &account).await).await;
    let mut namesake = site.enter(&Credential::of(json!({"jwt": other.bearer().jwt, "user": "app"}))).await;

    site.api.delete("/v1/logins/app").await.delivered();

    guest.wait_until_dropped().await;
    namesake.assert_open().await;
}

on!(deleting_a_login_closes_its_leaf_node: one_url);
async fn deleting_a_login_closes_its_leaf_node(setup: Setup) {
    let mut site = Site::prepare(setup);
    let port = Port::reserve();
    site.nats.extra_config = format!("leafnodes {{ listen: {:?} }}", port.address());
    site.up().await;
    let account = site.account("orders").await.id;
    site.password_login("edge", &account).await;
    site.folder.write("sentinel.creds", site.sentinel.creds());
    let (url, creds) = (format!("nats://edge:{PASSWORD}@{}", port.address()), site.folder.path("sentinel.creds"));
    let mut leaf = Server::named(&site.folder, "edge".into());
    leaf.configure(&format!(
        "listen: {:?}\nhttp: {:?}\nleafnodes {{ remotes: [{{url: {url:?}, credentials: {creds:?}}}] }}",
        leaf.port.address(),
        leaf.monitor_port.address()
    ));
    leaf.start(setup.version).await;
    let links = async |site: &Site| site.nats[0].monitor("/leafz").await["leafnodes"].as_u64().unwrap();
    eventually("the leaf is linked", async || links(&site).await == 1).await;
    // So that its approval is forgotten, and it has to be found by its name.
    site.restart_ward().await;

    site.api.delete("/v1/logins/edge").await.delivered();

    eventually("the leaf is gone", async || links(&site).await == 0).await;
}

#[tokio::test]
async fn the_tokens_of_a_deleted_account_do_not_fall_through_to_a_later_rule() {
    let (site, provider) = (Site::start(Setup::plain()).await, Provider::start(None).await);
    let (partners, staff) = (site.account("partners").await.id, site.account("staff").await.id);
    let rules = json!([{"match": {"group": "partners"}, "account": partners}, {"match": {}, "account": staff}]);
    site.put_issuer("corp", merged(provider.issuer_for(&staff), json!({"rules": rules}))).await.delivered();
    let partner = site.token(&provider.token(json!({"group": "partners"})));
    site.enter(&partner).await;

    site.api.delete_account(&partners).await.delivered();

    site.assert_denied(&partner, "no_rule").await;
    site.enter(&site.token(&provider.token(json!({})))).await;
    assert_eq!(site.api.get("/v1/issuers/corp").await.ok()["erased_rules"], json!([{"group": "partners"}]));
}
