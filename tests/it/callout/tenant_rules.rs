//! One rule for every tenant, and rules with `when`.

use futures_util::{StreamExt, stream};

use super::harness::*;

on!(one_rule_leads_each_organisation_into_its_own_account: one_url);
async fn one_rule_leads_each_organisation_into_its_own_account(setup: Setup) {
    each_organisation_gets_its_own(setup, 20).await;
}

on!(long one_rule_serves_a_thousand_organisations: one_url);
async fn one_rule_serves_a_thousand_organisations(setup: Setup) {
    each_organisation_gets_its_own(setup, 1000).await;
}

async fn each_organisation_gets_its_own(setup: Setup, count: usize) {
    let (site, provider) = (Site::start(setup).await, Provider::start(None).await);
    site.put_issuer("saas", provider.issuer_with(json!([{"account_external_id": "{{org}}"}]))).await.delivered();
    let of = |org: Value| site.bearing(&provider, json!({"org": org}));
    let create = async |id: String| {
        text(&site.api.create(json!({"name": id, "external_id": id})).await.created()["account"]).to_owned()
    };
    let enter = async |n: usize| {
        let account = create(format!("org-{n}")).await;
        let guest = site.enter(&of(json!(format!("org-{n}")))).await;
        assert_eq!(site.identity(&guest).await, [&account, "issuer/saas/alice"]);
        (account, guest)
    };
    let (accounts, mut guests): (Vec<_>, Vec<_>) = stream::iter(0..count).map(enter).buffered(16).unzip().await;

    let protected = [&site.nats.operator.system.id, &site.callout.id].map(String::as_str);
    for org in ["*", ">", "org-*", "org-1.x", "org-1 ", "ORG-1", "{{org}}", "SYS", "CALLOUT", &accounts[1]]
        .into_iter()
        .chain(protected)
    {
        site.assert_denied(&of(json!(org)), "account_locked").await;
    }
    for org in [Value::Null, json!(""), json!(["org-1"]), json!({"id": "org-1"}), json!(true)] {
        site.assert_denied(&of(org), "unsafe_claim").await;
    }
    let dotted = create("acme.example".into()).await;
    assert_eq!(site.identity(&site.enter(&of(json!("acme.example"))).await).await[0], dotted);

    site.api.suspend(&accounts[0]).await.delivered();
    site.api.delete_account(&accounts[1]).await.delivered();
    assert_all_gone(&mut guests[..2]).await;
    for org in ["org-0", "org-1"] {
        site.assert_denied(&of(json!(org)), "account_locked").await;
    }
    let staff = json!({"match": {"team": "ops"}, "account": dotted});
    site.put_issuer("saas", provider.issuer_with(json!([staff, {"account_external_id": "{{org}}"}]))).await.delivered();
    assert_all_open(&mut guests[2..]).await;
    let mut site = site;
    site.restart_ward().await;
    site.api.delete("/v1/issuers/saas").await.delivered();
    assert_all_gone(&mut guests[2..]).await;
}

on!(a_rule_for_every_tenant_takes_a_role_and_a_condition_on_the_client: one_url);
async fn a_rule_for_every_tenant_takes_a_role_and_a_condition_on_the_client(setup: Setup) {
    let (site, provider) = (Site::start(setup).await, Provider::start(None).await);
    let create = async |id: &str| {
        text(&site.api.create(json!({"name": id, "external_id": id})).await.created()["account"]).to_owned()
    };
    let (acme, _) = (create("tenant-7").await, create("tenant-8").await);
    site.api.put_role(&acme, "reader", json!({"permissions": {"pub": {"allow": ["read"]}}})).await.delivered();
    let rule = json!({
        "match": {"org.plans": ["gold", "silver"]},
        "when": "claims.level > 2 && cidr('127.0.0.0/30').containsIP(client.address) && client.connection_type == 'STANDARD'",
        "account_external_id": "tenant-{{org.id}}", "role": "reader", "max_connections": 5,
    });
    site.put_issuer("saas", provider.issuer_with(json!([rule]))).await.delivered();
    let shown = site.api.get("/v1/issuers/saas").await.ok();
    assert_eq!(merged(shown["rules"][0].clone(), json!({"cluster": null})), rule);
    let of = |id: u8, plan: &str, level: Value| {
        site.bearing(&provider, json!({"org": {"id": id, "plans": ["trial", plan]}, "level": level}))
    };

    let mut guest = site.enter(&of(7, "silver", json!(3))).await;

    assert!(guest.may_publish("read").await && !guest.may_publish("write").await);
    for (credential, reason) in [
        (of(7, "bronze", json!(3)), "no_rule"),
        (of(7, "gold", json!(2)), "no_rule"),
        (of(7, "gold", Value::Null), "no_rule"),
        (of(7, "gold", json!(3)).at_address(9), "no_rule"),
        (of(7, "gold", json!("high")), "unsafe_claim"),
        (of(8, "gold", json!(3)), "no_role"),
    ] {
        site.assert_denied(&credential, reason).await;
    }
    site.api.delete(&format!("/v1/accounts/{acme}/roles/reader")).await.problem(409, "role_in_use");
    site.api.put_role(&acme, "reader", json!({"permissions": {"pub": {"allow": ["other"]}}})).await.delivered();
    assert_all_gone(&mut [guest]).await;
}

#[tokio::test]
async fn a_rule_that_is_faulty_or_open_to_all_is_refused() {
    let (site, provider) = (Site::start(Setup::plain()).await, Provider::start(None).await);
    let account = site.account("orders").await.id;
    for (rule, status, expected) in [
        (json!({"match": {"sub": "a"}}), 400, "exactly one"),
        (json!({"account": account, "account_external_id": "{{org}}"}), 400, "exactly one"),
        (json!({"account_external_id": "{{org}}", "max_connections": 0}), 400, "max_connections"),
        (json!({"account_external_id": "{{org}}", "cluster": "other"}), 404, "no cluster"),
        (json!({"account_external_id": "{{a}}-{{b}}"}), 422, "one {{claim}}"),
        (json!({"account_external_id": "{{org"}), 422, "without a claim"),
        (json!({"account_external_id": "acme"}), 422, "every token"),
        (json!({"account_external_id": "{{aud}}"}), 422, "every token"),
        (json!({"account": account, "match": {"groups": []}}), 422, "groups"),
        (json!({"account": account, "when": "true"}), 422, "anybody"),
        (json!({"account": account, "when": "claims.sub != 'bob'"}), 422, "anybody"),
        (json!({"account": account, "when": "client.address == '10.0.0.1'"}), 422, "anybody"),
        (json!({"account": account, "when": "claims.sub = 'a'"}), 422, "rules[0].when is not CEL"),
        (
            json!({"account": account, "when": format!("{}claims.a{}", "[".repeat(400), "]".repeat(400))}),
            422,
            "not CEL",
        ),
    ] {
        assert_mentions(
            &site.put_issuer("corp", provider.issuer_with(json!([rule]))).await.has_status(status)["detail"],
            expected,
        );
    }
    site.api.get("/v1/issuers/corp").await.problem(404, "not_found");
}

on!(an_erased_rule_that_has_only_when_keeps_its_place_through_a_put: one_url);
async fn an_erased_rule_that_has_only_when_keeps_its_place_through_a_put(setup: Setup) {
    let (site, provider) = (Site::start(setup).await, Provider::start(None).await);
    let (a, b, staff) = (site.account("a").await.id, site.account("b").await.id, site.account("staff").await.id);
    let rules = json!([
        {"when": "claims.org == 'a'", "account": a},
        {"when": "claims.org == 'b'", "account": b},
        {"when": "int(claims.sub) > 100 && client.address != ''", "account": staff},
    ]);
    site.put_issuer("corp", merged(provider.issuer_for(&a), json!({"rules": rules}))).await.delivered();
    let token = provider.token(json!({"sub": "101", "org": "b"}));
    site.api.delete(&format!("/v1/accounts/{b}")).await.delivered();

    let read = merged(site.api.get("/v1/issuers/corp").await.ok(), json!({"name": null, "state": null}));
    assert_eq!(read["erased_rules"], json!([{"$when": "claims.org == 'b'"}]));
    site.put_issuer("corp", read.clone()).await.delivered();
    site.assert_denied(&site.token(&token), "no_rule").await;

    site.put_issuer("corp", merged(read, json!({"erased_rules": []}))).await.delivered();
    assert_eq!(site.identity(&site.enter(&site.token(&token)).await).await[0], staff);
    assert!(site.explain(json!({"token": token})).await["warnings"].to_string().contains("address"));
}

on!(a_token_that_an_earlier_issuer_now_takes_is_closed_and_a_ban_there_spares_the_others: one_url);
async fn a_token_that_an_earlier_issuer_now_takes_is_closed_and_a_ban_there_spares_the_others(setup: Setup) {
    let (site, provider) = (Site::start(setup).await, Provider::start(None).await);
    let (wide, narrow) = (site.account("wide").await.id, site.account("narrow").await.id);
    let issuer = |account: &str, subjects: &[&str]| {
        merged(provider.issuer_for(account), json!({"rules": [{"match": {"sub": subjects}, "account": account}]}))
    };
    site.put_issuer("aa", issuer(&narrow, &["nobody"])).await.delivered();
    site.put_issuer("bb", issuer(&wide, &["carol", "dave"])).await.delivered();
    let [carol, dave] = ["carol", "dave"].map(|sub| site.bearing(&provider, json!({"sub": sub})));
    let (carols, mut daves) = (site.enter(&carol).await, site.enter(&dave).await);

    site.put_issuer("aa", issuer(&narrow, &["carol"])).await.delivered();
    assert_all_gone(&mut [carols]).await;
    assert_eq!(site.identity(&site.enter(&carol).await).await, [narrow, "issuer/aa/carol".into()]);
    site.ban("dave", json!({"issuer": "aa", "subject": "dave"})).await.delivered();
    daves.assert_open().await;
    site.enter(&dave).await;
}
