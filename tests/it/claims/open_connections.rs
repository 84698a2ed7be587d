//! The connections that claimward closes because a server does not bring a change to them.

use futures_util::future::join_all;

use super::{bench::*, table::unlimited_user};
use crate::{
    callout::harness::*,
    replicas::pods::{Pods, insist},
};

fn denying(subject: &str) -> Value {
    json!({"pub": {"deny": [subject]}})
}

async fn count_open(clients: &mut [Client]) -> usize {
    let mut open = 0;
    for client in clients {
        open += usize::from(client.is_open().await);
    }
    open
}

#[tokio::test]
async fn new_default_permissions_close_their_users_on_every_old_server_however_they_come() {
    let rig = Rig::start(Setup::three_url(Version::Oldest)).await;
    let mut account = rig.account("orders").await;
    let mut bystanders = rig.nats.connect_everywhere(&account.user_deaf_to(&["other"])).await;
    let mut system = rig.nats[0].connect(&rig.nats.operator.system.user()).await;

    for way in ["push", "nsc", "patch", "replace"] {
        let mut clients = rig.nats.connect_everywhere(&account.user()).await;
        account.revise().claims["nats"]["default_permissions"] = denying(way);
        let (path, body) = (format!("/v1/accounts/{}/claims", account.id), json!({"nats": account.claims["nats"]}));
        match way {
            "push" => drop(rig.push(&account).await.delivered()),
            "patch" => drop(rig.api.patch(&account.id, body).await.delivered()),
            "replace" => drop(rig.api.send("PUT", &path, body).await.delivered()),
            _ => {
                let inbox = system.ask("$SYS.REQ.CLAIMS.UPDATE", &rig.sign(&account)).await;
                assert!(system.receive(&inbox).await.body.contains("\"code\":200"));
            }
        }
        assert_eq!(count_open(&mut clients).await, 0, "{way}");
        assert_eq!(count_open(&mut bystanders).await, 3, "{way}");
    }
}

#[tokio::test]
async fn the_connections_on_many_pages_are_all_closed() {
    let rig = Rig::start(Setup::one_url(Version::Oldest)).await;
    let account = rig.account("orders").await;
    let (bearer, mut clients) = (account.bearer(), Vec::new());
    for _ in 0..530 {
        clients.push(rig.nats[0].connect(&bearer).await);
    }

    rig.api.patch(&account.id, json!({"nats": {"default_permissions": denying("a")}})).await.delivered();

    assert_eq!(count_open(&mut clients).await, 0);
}

#[tokio::test]
async fn a_503_and_a_crash_leave_no_connection_under_the_old_permissions_and_close_none_twice() {
    let mut rig = Rig::start(Setup { servers: 2, ..Setup::one_url(Version::Oldest).impatient() }).await;
    let account = rig.account("orders").await;
    let patch = json!({"nats": {"default_permissions": denying("a")}});
    let mut clients = rig.nats.connect_everywhere(&account.user()).await;
    // So that claimward has only the server to connect to that stays awake.
    let url = rig.nats[0].url();
    rig.ward.stop().await;
    rig.set("url", &url);
    rig.nats[1].freeze();
    rig.ward.start().await;

    // Nothing is stored while the frozen server may yet show later claims.
    let is_stored = async || rig.api.patch(&account.id, patch.clone()).await.has_status(503)["stored"] == true;
    eventually("the patch is stored", is_stored).await;
    rig.ward.kill();
    rig.ward.start().await;
    clients[0].assert_dropped().await;
    let mut returned = rig.nats[0].connect(&account.user()).await;
    rig.nats[1].wake();
    eventually("the repeat is confirmed", async || rig.api.patch(&account.id, patch.clone()).await.status == 200).await;

    assert!(!clients[1].is_open().await);
    returned.assert_open().await;
}

#[tokio::test]
async fn a_change_whose_connections_cannot_be_closed_gets_no_200() {
    let mut rig = Rig::prepare(Setup::one_url(Version::Oldest).impatient());
    let (system, able) = (rig.nats.operator.system.clone(), rig.nats.operator.system_user.clone());
    let limited = merged(unlimited_user(), denying("$SYS.REQ.SERVER.*.KICK"));
    rig.folder.write("main/sys.creds", user_with(&system, &system.signer, &Key::user(), limited).creds());
    rig.up().await;
    let (account, patch) = (rig.account("orders").await, json!({"nats": {"default_permissions": denying("a")}}));
    let mut client = rig.nats[0].connect(&account.user()).await;

    rig.api.patch(&account.id, patch.clone()).await.has_status(503);
    let (repeated, issued) =
        tokio::join!(rig.api.patch(&account.id, patch.clone()), rig.api.issue(&account.id, json!({})));
    repeated.has_status(503);
    issued.has_status(503);
    client.assert_open().await;

    rig.folder.write("main/sys.creds", able.creds());
    rig.restart_ward().await;
    rig.api.patch(&account.id, patch).await.delivered();
    assert!(!client.is_open().await);
}

#[tokio::test]
async fn a_jwt_that_is_adopted_from_a_directory_reaches_open_connections() {
    let mut rig = Rig::start(Setup::one_full(Version::Oldest)).await;
    let mut account = rig.account("orders").await;
    let mut client = rig.nats[0].connect(&account.user()).await;
    rig.ward.stop().await;
    account.revise().claims["nats"]["default_permissions"] = denying("a");
    rig.nats.push_directly(&account.id, &rig.sign(&account)).await;
    client.assert_open().await;

    rig.ward.start().await;

    client.assert_dropped().await;
}

on!(a_lower_limit_on_connections_holds_for_the_whole_cluster: three_url);
async fn a_lower_limit_on_connections_holds_for_the_whole_cluster(setup: Setup) {
    let rig = Rig::start(setup).await;
    let account = rig.account("orders").await;
    let mut clients = rig.nats.connect_everywhere(&account.user()).await;

    rig.api.patch(&account.id, json!({"nats": {"limits": {"conn": 20}}})).await.delivered();
    assert_eq!(count_open(&mut clients).await, 3);
    rig.api.patch(&account.id, json!({"nats": {"limits": {"conn": 2}}})).await.delivered();
    assert!(count_open(&mut clients).await <= 2);
}

on!(a_lower_limit_on_leaf_nodes_closes_the_newest: one_url);
async fn a_lower_limit_on_leaf_nodes_closes_the_newest(setup: Setup) {
    let (mut rig, port) = (Rig::prepare(setup), Port::reserve());
    rig.nats.extra_config = leaf_listener(&port);
    rig.up().await;
    let (account, mut leafs) = (rig.account("orders").await, Vec::new());
    let links = async || leaf_links(&rig.nats[0], &account.id).await;
    for name in ["older", "newer"] {
        leafs.push(Edge::start(&rig, name, &[(&port, &account.user())]).await);
        eventually("the leaf node is linked", async || links().await.len() == leafs.len()).await;
    }
    let before = links().await;

    rig.api.patch(&account.id, json!({"nats": {"limits": {"leaf": 1}}})).await.delivered();

    assert_eq!(links().await, before[..1]);
}

on!(a_callout_that_loses_an_account_loses_its_clients_there: one_url);
async fn a_callout_that_loses_an_account_loses_its_clients_there(setup: Setup) {
    let site = Site::start(setup).await;
    let (lost, kept) = (site.account("orders").await, site.account("billing").await);
    let mut guest = site.enter(&site.password_login("orders", &lost.id).await).await;
    let mut other_guest = site.enter(&site.password_login("billing", &kept.id).await).await;
    let mut direct = site.nats[0].connect(&lost.user()).await;

    let patch = json!({"nats": {"authorization": {"allowed_accounts": [kept.id]}}});
    site.api.patch(&site.callout.id, patch).await.delivered();

    assert!(!guest.is_open().await);
    other_guest.assert_open().await;
    direct.assert_open().await;
}

#[tokio::test]
async fn claimwards_own_connection_is_neither_closed_nor_bound_by_default_permissions() {
    let rig = Rig::start(Setup::one_url(Version::Oldest)).await;
    let system = &rig.nats.operator.system;
    let mut client = rig.nats[0].connect(&system.user()).await;
    let oldest = async || rig.nats[0].monitor(&format!("/connz?acc={}", system.id)).await["connections"][0].take();
    let own = oldest().await;
    assert_eq!(own["name"], "claimward");

    let patch = |subject| rig.api.patch(&system.id, json!({"nats": {"default_permissions": denying(subject)}}));
    patch("$SYS.>").await.problem(409, "protected_account");
    patch("orders.>").await.delivered();

    assert!(!client.is_open().await);
    assert_eq!(oldest().await["cid"], own["cid"]);
}

on!(a_new_export_reaches_an_importer_that_was_refused_long_ago: one_url, one_full);
async fn a_new_export_reaches_an_importer_that_was_refused_long_ago(setup: Setup) {
    let rig = Rig::start(setup).await;
    let (exporter, mut importer) = (rig.account("news").await, Account::named("reader"));
    importer.claims["nats"]["imports"] = json!([{"subject": "news", "type": "stream", "account": exporter.id}]);
    rig.push(&importer).await.delivered();
    let mut reader = rig.nats[0].connect(&importer.user()).await;
    reader.subscribe("news").await;
    // The server tries the import again at this change, and then no more.
    rig.api.patch(&exporter.id, json!({"nats": {"description": "soon"}})).await.delivered();

    rig.api
        .patch(&exporter.id, json!({"nats": {"exports": [{"subject": "news", "type": "stream"}]}}))
        .await
        .delivered();

    rig.nats[0].connect(&exporter.user()).await.publish("news", "hello").await;
    assert_eq!(reader.drain().await.len(), 1);
}

#[tokio::test]
async fn an_exporters_change_gets_no_200_until_an_importer_that_cannot_be_signed_is_pushed() {
    let mut rig = Rig::prepare(Setup::one_full(Version::Newest));
    rig.ward.unset("/clusters/main", "operator_seed_file");
    rig.up().await;
    let (mut exporter, mut importer) = (Account::named("clock"), Account::named("reader"));
    exporter.claims["nats"]["exports"] = json!([{"subject": "time", "type": "service"}]);
    importer.claims["nats"]["imports"] = json!([{"subject": "time", "type": "service", "account": exporter.id}]);
    rig.push(&exporter).await.delivered();
    rig.push(&importer).await.delivered();
    let _loaded = rig.nats[0].connect(&importer.user()).await;

    exporter.revise().claims["nats"]["exports"][0]["response_type"] = json!("Stream");

    assert_mentions(&rig.push(&exporter).await.problem(503, "undelivered")["detail"], &importer.id);
    rig.push(importer.revise()).await.delivered();
    rig.push(&exporter).await.delivered();
}

#[tokio::test]
async fn a_change_through_any_replica_closes_the_connections_on_every_server() {
    let pods = Pods::start(Setup::three_url(Version::Newest)).await;
    let mut account = Account::named("orders");
    insist(async || pods.apis[0].push(&pods.nats.operator.sign(&account)).await).await.delivered();
    let mut clients = pods.nats.connect_everywhere(&account.user()).await;

    account.revise().claims["nats"]["authorization"] = json!({"auth_users": [Key::user().public()]});
    insist(async || pods.apis[2].push(&pods.nats.operator.sign(&account)).await).await.delivered();

    assert_eq!(count_open(&mut clients).await, 0);
}

#[tokio::test]
#[ignore = "run scripts/test --all"]
async fn an_absent_server_keeps_no_account_from_being_swept_on_the_others() {
    let mut rig = Rig::start(Setup { servers: 2, ..Setup::one_url(Version::Oldest).impatient() }).await;
    // More than one page of unfinished work. The last by key is the one to watch.
    let mut accounts: Vec<Account> = (0..260).map(|n| Account::named(&format!("tenant {n}"))).collect();
    accounts.sort_by(|a, b| a.id.cmp(&b.id));
    for some in accounts.chunks(20) {
        join_all(some.iter().map(|account| insist(async || rig.push(account).await))).await;
    }
    let mut client = rig.nats[0].connect(&accounts[259].user()).await;
    rig.nats[1].kill();
    rig.status_when(|status| status["absent"] == json!(["main-1"])).await;

    let patch = json!({"nats": {"default_permissions": denying("a")}});
    for reply in join_all(accounts.iter().map(|account| rig.api.patch(&account.id, patch.clone()))).await {
        assert_eq!(reply.has_status(503)["stored"], true);
    }

    client.assert_dropped().await;
}
