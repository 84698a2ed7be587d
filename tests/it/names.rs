//! Accounts' names, which nsc uses as paths.

use std::collections::BTreeMap;

use futures_util::future::join_all;

use crate::rig::*;

const PATHS: [&str; 6] = ["a/b", "../SYS", "a\\b", ".", "..", ".. "];

on!(a_name_that_is_a_path_or_the_system_accounts_is_refused_on_every_way_in: one_url);
async fn a_name_that_is_a_path_or_the_system_accounts_is_refused_on_every_way_in(setup: Setup) {
    let mut rig = Rig::start(setup).await;
    let mut nsc = rig.nats[0].connect(&rig.nats.operator.system.user()).await;
    let mut renamed = rig.account("a.b..c").await;
    let refusals = PATHS.map(|name| (name, 422, "invalid_claims")).into_iter();

    for (name, status, code) in refusals.chain(["SYS", "sys"].map(|name| (name, 409, "name_taken"))) {
        rig.api.create(json!({"name": name})).await.problem(status, code);
        rig.api.create(json!({"name": "fine", "claims": {"name": name}})).await.problem(status, code);
        let account = Account::named(name);
        rig.push(&account).await.problem(status, code);
        let reply = nsc.request("$SYS.REQ.CLAIMS.UPDATE", &rig.sign(&account)).await;
        assert_mentions(&reply["error"]["description"], code);
        renamed.claims["name"] = json!(name);
        rig.push(renamed.revise()).await.problem(status, code);
        rig.folder.write(&format!("in/{}.jwt", account.id), rig.sign(&account));
    }

    assert_eq!(rig.api.accounts("").await.len(), 2);
    rig.ward.stop().await;
    let said = Finished::run(rig.ward.configured("import").arg(rig.folder.path("in"))).await.failed();
    assert!(said.contains("0 stored, 0 skipped, 8 failed"), "{said}");
}

on!(a_pull_replaces_no_account_with_another: one_url);
async fn a_pull_replaces_no_account_with_another(setup: Setup) {
    // claimward adopts what servers have, whatever its name.
    let mut rig = Rig::prepare(Setup { resolver: Resolver::Full, ..setup });
    let [mut path, posing] = ["../a|b", "Sys"].map(Account::named);
    std::fs::create_dir_all(rig.nats[0].path("jwt")).unwrap();
    for account in [&path, &posing] {
        std::fs::write(rig.nats[0].jwt_file(&account.id), rig.sign(account)).unwrap();
    }
    rig.up().await;
    rig.status_when(|status| status["accounts"] == 3).await;
    rig.nats.setup.resolver = Resolver::Url;
    rig.restart_servers().await;
    let (twin, other_twin) = (rig.account("café").await, rig.account("CAFE\u{301}").await);
    let deleted = rig.account("orders").await;
    rig.api.delete_account(&deleted.id).await.delivered();
    let (successor, system) = (rig.account("orders").await, rig.nats.operator.system.clone());

    let (stored, errors) = pull(&rig).await;

    assert_eq!(stored, BTreeMap::from([("SYS".into(), system.id.clone()), ("orders".into(), successor.id.clone())]));
    assert_eq!(errors.len(), 4, "{errors:?}");
    let over_http = async |account: &Account| rig.api.get(&format!("/jwt/v1/accounts/{}", account.id)).await;
    for (account, status) in [(&path, 422), (&posing, 409), (&twin, 409), (&other_twin, 409)] {
        assert!(errors.iter().any(|error| error.contains(&format!("left out account {}", account.id))), "{errors:?}");
        over_http(account).await.has_status(status);
        rig.nats.assert_admits(&account.user()).await;
    }
    over_http(&deleted).await.problem(409, "name_taken");
    for account in [&system, &successor] {
        assert_eq!(over_http(account).await.text, rig.sign(account));
    }
    assert_eq!(pack(&rig, "a resolver's hash").await.len(), 7);

    // Such accounts can still be changed, and are pulled once their names are their own.
    rig.push(path.revise()).await.delivered();
    rig.api.delete_account(&path.id).await.delivered();
    rig.api.delete_account(&posing.id).await.delivered();
    rig.api.patch(&other_twin.id, json!({"name": "bar"})).await.delivered();
    let (stored, errors) = pull(&rig).await;
    assert_eq!(
        (Vec::from_iter(stored.keys().map(String::as_str)), errors),
        (vec!["SYS", "bar", "café", "orders"], vec![])
    );
    over_http(&twin).await.ok();
}

on!(beside_a_full_resolver_a_taken_name_is_refused: one_full);
async fn beside_a_full_resolver_a_taken_name_is_refused(setup: Setup) {
    let rig = Rig::start(setup).await;
    let (mut orders, mut other) = (rig.account("orders").await, rig.account("other").await);

    rig.api.create(json!({"name": "Orders"})).await.problem(409, "name_taken");
    rig.push(&Account::named("orders")).await.problem(409, "name_taken");
    other.claims["name"] = json!("ORDERS");
    rig.push(other.revise()).await.problem(409, "name_taken");

    let rivals = join_all((0..8).map(|_| rig.api.create(json!({"name": "raced"})))).await;
    let created = rivals.iter().filter(|reply| reply.status == 201).count();
    assert_eq!((created, rig.api.accounts("name=raced&state=active").await.len()), (1, 1));
    let rivals: Vec<Account> = (0..8).map(|_| Account::named("pushed")).collect();
    let mut statuses: Vec<_> =
        join_all(rivals.iter().map(|rival| rig.push(rival))).await.iter().map(|it| it.status).collect();
    statuses.sort();
    assert_eq!(statuses, [200, 409, 409, 409, 409, 409, 409, 409]);
    rig.api.delete_account(&orders.id).await.delivered();
    rig.api.tenant("orders").await;
    // The server hands this file to `nsc pull` too.
    let tombstone = std::fs::read_to_string(rig.nats[0].jwt_file(&orders.id)).unwrap();
    assert_eq!(claims_of(&tombstone)["name"], format!("deleted-{}", &orders.id[..12]));
    assert_eq!(rig.api.account(&orders.id).await["name"], "orders");
    rig.api.push_with(&rig.sign(orders.revise()), "?restore=true").await.problem(409, "name_taken");
}

/// As `nsc pull -A` does it: the accounts that it stores, by name, and the errors that it shows.
async fn pull(rig: &Rig) -> (BTreeMap<String, String>, Vec<String>) {
    let (mut stored, mut errors) = (BTreeMap::new(), Vec::new());
    for line in pack(rig, "").await {
        let [key, token] = line.split('|').collect::<Vec<_>>()[..] else { panic!("nsc would stop at {line}") };
        if !token.starts_with("eyJ") {
            errors.push(token.to_owned());
        } else if let Some(replaced) = stored.insert(text(&claims_of(token)["name"]).to_owned(), key.to_owned()) {
            assert_eq!(replaced, key, "one account has replaced another");
        }
    }
    (stored, errors)
}

async fn pack(rig: &Rig, request: &str) -> Vec<String> {
    let mut client = rig.nats[0].connect(&rig.nats.operator.system.user()).await;
    let (inbox, mut lines) = (client.ask("$SYS.REQ.CLAIMS.PACK", request).await, Vec::new());
    loop {
        match client.receive(&inbox).await.body {
            end if end.is_empty() => return lines,
            line => lines.push(line),
        }
    }
}
