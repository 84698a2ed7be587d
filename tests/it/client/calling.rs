//! What all client commands share: the token, the URL, pages, pipes and exit statuses.

use std::process::Stdio;

use super::shell::{stand_in, utf16};
use crate::rig::*;

const TOKEN: &str = "CLAIMWARD_API_TOKEN";
const TOKEN_FILE: &str = "CLAIMWARD_API_TOKEN_FILE";

#[tokio::test]
async fn the_token_comes_from_a_variable_or_a_file() {
    let mut rig = Rig::prepare(Setup::plain());
    rig.ward.add_token("revoker", &["revoke"]);
    rig.up().await;
    let (list, unused) = ("accounts list", Port::reserve());
    rig.folder.write("windows.token", utf16(ADMIN_TOKEN));

    rig.cli_with(list, |command| command.env(TOKEN, format!("{ADMIN_TOKEN}\r\n"))).await.ok();
    rig.cli_with(list, |command| command.env_remove(TOKEN).env(TOKEN_FILE, "windows.token\n")).await.ok();
    rig.cli_with("accounts --token-file windows.token list", |command| command.env(TOKEN, "wrong")).await.ok();
    rig.cli_with(list, |command| command.env("HTTP_PROXY", format!("http://{}", unused.address()))).await.ok();
    rig.cli_with(list, |command| command.env(TOKEN, "wrong")).await.exits(1, "401");
    rig.cli_with(list, |command| command.env_remove(TOKEN)).await.exits(2, TOKEN);
    rig.cli_with(list, |command| command.env(TOKEN_FILE, "windows.token")).await.exits(2, "both");
    rig.cli(&format!("{list} --url http://{}", unused.address())).await.exits(1, "check --url");
    for (option, code) in
        [(format!("--url http://a:{ADMIN_TOKEN}@{}", unused.address()), 2), (format!("--token-file {ADMIN_TOKEN}"), 1)]
    {
        assert!(!rig.cli(&format!("{list} {option}")).await.exits(code, "").stderr.contains(ADMIN_TOKEN));
    }
    assert!(!rig.cli("accounts list --help").await.ok().contains(ADMIN_TOKEN));

    let account = rig.account("orders").await;
    rig.cli("accounts suspend orders --token-file revoker.token").await.exits(1, "give its key");
    rig.cli(&format!("accounts suspend {} --token-file revoker.token", account.id)).await.ok();
}

#[tokio::test]
async fn https_trusts_the_ca_file_and_no_other() {
    let mut rig = Rig::prepare(Setup::plain());
    let [ours, other] = [(); 2].map(|()| rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap());
    rig.ward.config["api"]["tls_cert_file"] = json!("tls.crt");
    rig.ward.config["api"]["tls_key_file"] = json!("tls.key");
    rig.folder.write("tls.crt", ours.cert.pem());
    rig.folder.write("tls.key", ours.signing_key.serialize_pem());
    rig.folder.write("other.crt", other.cert.pem());
    rig.ward.start().await;
    let list = format!("clusters list --url https://{} --ca-file", rig.ward.api_port.address());

    rig.cli(&format!("{list} tls.crt")).await.prints(&["main"]);
    rig.cli(&format!("{list} other.crt")).await.exits(1, "certificate");
    rig.cli(&format!("{list} tls.key")).await.exits(1, "no PEM certificate");
}

#[tokio::test]
async fn lists_follow_every_page_and_no_redirect() {
    let rig = Rig::prepare(Setup::plain());
    let page = |names: Value, next: Value| ("200 OK", json!({"logins": names, "next": next}));
    let (url, requests) = stand_in(vec![
        page(json!([{"name": "a+"}]), json!("a+")),
        page(json!([]), json!("b")),
        page(json!([{"name": "c"}]), Value::Null),
        page(json!([]), json!("again")),
        page(json!([]), json!("again")),
        ("307 Temporary Redirect\r\nLocation: /elsewhere", Value::Null),
        (
            "503 Service Unavailable",
            json!({"status": 503, "code": "undelivered", "detail": "not yet", "servers": [
                {"name": "quick", "outcome": "confirmed"}, {"name": "slow", "outcome": "silent"},
            ]}),
        ),
    ])
    .await;
    let list = format!("logins list --json --url {url}/prefix/");

    assert_eq!(column(&rig.cli(&list).await.json()["logins"], "name"), ["a+", "c"]);
    rig.cli(&list).await.exits(1, "the pages repeat");
    rig.cli(&list).await.exits(1, "redirects are not followed");
    assert!(
        !rig.cli(&list).await.exits(1, "not yet").exits(1, "slow did not confirm: silent").stderr.contains("quick")
    );
    let requests = requests.await.unwrap();
    assert!(requests[1].starts_with("GET /prefix/v1/logins?limit=1000&after=a%2B "), "{}", requests[1]);
    assert!(requests[2].starts_with("GET /prefix/v1/logins?limit=1000&after=b "), "{}", requests[2]);
}

#[tokio::test]
async fn only_a_receipt_confirms_a_write() {
    let (rig, user) = (Rig::prepare(Setup::plain()), Account::named("orders").user());
    let (url, _requests) = stand_in(vec![("200 OK", json!({})), ("504 Gateway Timeout", json!("late"))]).await;
    let revoke = format!("users revoke --jwt - --url {url}");

    assert_eq!(rig.piped(&revoke, &user.jwt).await.exits(1, "nothing is confirmed").stdout, "");
    rig.piped(&revoke, &user.jwt).await.exits(1, "the change may have been made");
}

#[tokio::test]
async fn a_list_is_printed_as_its_pages_come() {
    let rig = Rig::prepare(Setup::plain());
    let page = |name: &str| ("200 OK", json!({"logins": [{"name": name}], "next": name}));
    let (url, _requests) = stand_in(vec![page("first"), page("second"), ("502 Bad Gateway", Value::Null)]).await;

    let printed = rig.cli(&format!("logins list --url {url}")).await.exits(1, "502").stdout;

    let names: Vec<_> = printed.lines().filter_map(|line| line.split(' ').next()).collect();
    assert_eq!(names, ["NAME", "first", "second"]);
}

#[tokio::test]
async fn a_closed_pipe_is_a_failure_only_if_something_is_lost() {
    let rig = Rig::start(Setup::plain()).await;
    rig.account("orders").await;

    for (line, code) in [
        ("accounts list", 0),
        ("completions bash", 0),
        ("users issue orders --out -", 1),
        ("logins get nobody --json", 1),
    ] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut command = tokio::process::Command::from(rig.client(line));
        let ended = command.stdout(writer).stderr(Stdio::null()).kill_on_drop(true).status();
        assert_eq!(tokio::time::timeout(PATIENCE, ended).await.unwrap().unwrap().code(), Some(code), "{line}");
    }
}

#[tokio::test]
async fn completions_need_no_token() {
    for shell in ["bash", "elvish", "fish", "powershell", "zsh"] {
        let script = Finished::run(Ward::command().args(["completions", shell])).await.succeeded();
        assert!(script.contains("old-cluster") && script.contains("serve"), "{shell}");
    }
}
