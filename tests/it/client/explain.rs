//! `claimward explain`, `bans`, `connections` and `denials`.

use super::shell::{stand_in, utf16};
use crate::callout::harness::*;

#[tokio::test]
async fn a_customer_who_cannot_connect_is_explained_found_and_banned() {
    let (site, provider) = (Site::start(Setup::plain()).await, Provider::start(None).await);
    let tenant = site.api.tenant("orders").await;
    let user =
        site.api.user_with(&tenant.id, json!({"name": "worker", "permissions": {"pub": {"allow": ["a"]}}})).await;
    site.folder.write("worker.creds", utf16(&user.creds().replace('\n', "\r\n")));
    site.put_issuer("corp", provider.issuer_for_ops(&tenant.id)).await.delivered();
    let token = provider.token(colleague("al\u{1b}[2Jice"));
    site.piped("logins set app --account orders --password-file - --max-connections 2", PASSWORD).await.ok();

    site.cli("explain worker.creds --publish a --publish b").await.prints(&[
        "Admitted",
        "worker",
        "publish a: allowed",
        "publish b: denied",
    ]);
    site.piped("explain --name app --password-file -", PASSWORD).await.prints(&["Admitted"]);
    site.piped("explain", token.clone() + "\n").await.prints(&["Admitted", "issuer/corp/al"]);
    site.api.revoke(&tenant.id, &user.id).await.delivered();
    site.cli("explain worker.creds").await.prints(&["Refused (revoked)", "remedy"]);
    site.piped("explain", user.seed()).await.exits(1, "found a user seed");

    let guest = site.enter(&site.token(&token)).await;
    assert!(!site.cli("connections --account orders").await.prints(&["issuer/corp/al", "main-0"]).contains('\u{1b}'));
    site.cli("bans set gone --issuer corp --subject al\u{1b}[2Jice --reason left --expires-in 1h")
        .await
        .prints(&["confirmed by main-0"]);
    assert_all_gone(&mut [guest]).await;
    site.assert_denied(&site.token(&token), "banned").await;
    assert!(!site.cli("denials --account orders --limit 5").await.ok().contains('\u{1b}'));
    site.cli("denials").await.prints(&["banned", "127.0.0.1"]);
    site.cli("bans list").await.prints(&["gone", "active", "left"]);
    for wrong in ["", " --issuer corp", " --subject a", " --issuer corp --subject a --expires-in soon"] {
        site.cli(&format!("bans set wrong{wrong}")).await.exits(2, "");
    }
    site.cli("bans delete gone").await.ok();
    site.enter(&site.token(&token)).await;

    site.cli("logins get app").await.prints(&["max_connections"]);
    site.cli("logins set app --unset max_connections").await.ok();
    assert!(site.cli("logins get app --json").await.json()["max_connections"].is_null());
}

#[tokio::test]
async fn no_seed_is_sent_and_a_partial_list_fails() {
    let (rig, user) = (Rig::prepare(Setup::plain()), Account::named("orders").user());
    let partial = json!({"connections": [], "unanswered": [{"server": "main-2", "reason": "it is absent"}]});
    let (url, requests) = stand_in(vec![("200 OK", json!({"admitted": true})), ("200 OK", partial)]).await;

    rig.piped(&format!("explain --url {url}"), user.creds()).await.ok();
    rig.cli(&format!("connections --url {url}")).await.exits(1, "main-2");

    let sent = requests.await.unwrap().remove(0);
    assert!(sent.contains(&user.jwt) && !sent.contains(&user.seed()), "{sent}");
}
