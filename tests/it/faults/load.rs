//! More requests, slower callers and larger bodies than the limits allow.

use futures_util::future::join_all;
use futures_util::stream::{FuturesUnordered, StreamExt};
use std::time::Duration;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};
use tokio::time::timeout;

use super::harness::*;

const MAX_WRITES: usize = 512;

/// Ten times the 32 requests in flight that the benchmarks use.
const FLOOD: usize = 320;

#[tokio::test]
async fn writes_past_the_limit_are_refused_at_once_while_lookups_and_revocations_go_on() {
    allow_many_sockets();
    let mut rig = Rig::prepare(Setup { deadline: Duration::from_secs(40), ..Setup::plain() });
    let ward = Watched::up(&mut rig).await;
    let (account, api) = (rig.account("orders").await, rig.api.clone());
    let (user, served) = (account.user(), rig.sign(&account));
    let jwts: Vec<_> = (0..MAX_WRITES + FLOOD).map(|_| rig.sign(&Account::named("flood"))).collect();
    // Every write that is taken now waits for the server.
    rig.nats.stop().await;

    let send = |jwt: String| {
        let api = api.clone();
        tokio::spawn(async move { (api.push(&jwt).await, jwt) })
    };
    let mut pushes: FuturesUnordered<_> = jwts.into_iter().map(send).collect();

    for _ in 0..FLOOD {
        let (reply, jwt) = pushes.next().await.unwrap().unwrap();
        assert_eq!(reply.problem(503, "overloaded")["stored"], false);
        reply.header("retry-after");
        rig.ward.lookup(text(&claims_of(&jwt)["sub"])).await.has_status(404);
    }
    assert!(join_all((0..FLOOD).map(|_| rig.ward.served(&account.id))).await.iter().all(|jwt| *jwt == served));
    let (revoked, ()) = tokio::join!(api.revoke(&account.id, &user.id), async {
        eventually("the revocation is stored", async || rig.stored(&account.id).await != served).await;
        rig.nats.start().await;
    });
    revoked.delivered();
    rig.nats.assert_refuses(&user).await;
    while let Some(pushed) = pushes.next().await {
        pushed.unwrap().0.delivered();
    }
    assert!(ward.peak_memory() < 256 * MIB, "memory rose to {} MiB", ward.peak_memory() / MIB);
}

#[tokio::test]
async fn callers_that_never_finish_their_bodies_hold_up_no_other_write() {
    allow_many_sockets();
    let rig = Rig::start(Setup::plain()).await;
    let mut callers = Vec::new();
    for _ in 0..MAX_WRITES + 50 {
        let mut caller = TcpStream::connect(rig.ward.api_port.address()).await.unwrap();
        let head = head("POST /v1/accounts", "Content-Length: 99\r\nExpect: 100-continue\r\n");
        caller.write_all(head.as_bytes()).await.unwrap();
        assert_eq!(status(&mut caller).await, 100, "it is not waiting for the body");
        callers.push(caller);
    }

    rig.account("orders").await;
}

#[tokio::test]
async fn large_bodies_share_a_bounded_room_and_small_ones_need_none() {
    let mut rig = Rig::prepare(Setup::plain());
    let ward = Watched::up(&mut rig).await;
    let (before, size) = (ward.peak_memory(), 2 * MIB as usize);
    let unfinished = head("POST /v1/accounts", &format!("Content-Length: {size}\r\n")) + &" ".repeat(size - 1);
    let mut large = Account::named("large");
    large.claims["nats"]["tags"] = json!(["x".repeat(100_000)]);

    let mut callers = Vec::new();
    for _ in 0..100 {
        let mut caller = TcpStream::connect(rig.ward.api_port.address()).await.unwrap();
        caller.write_all(unfinished.as_bytes()).await.unwrap();
        callers.push(caller);
    }

    rig.account("small").await;
    let mut statuses = Vec::new();
    for caller in &mut callers {
        caller.write_all(b" ").await.unwrap();
        statuses.push(status(caller).await);
    }
    let growth = ward.peak_memory() - before;
    assert!(growth < 100 * MIB, "200 MiB of bodies took {} MiB", growth / MIB);
    assert!(statuses.contains(&400) && statuses.contains(&503), "{statuses:?}");
    rig.push(&large).await.delivered();
}

#[tokio::test]
#[ignore = "run scripts/test --all"]
async fn answers_that_nobody_reads_share_a_bounded_room() {
    let rig = Rig::start(Setup::plain()).await;
    let mut id = String::new();
    for _ in 0..4 {
        let mut large = Account::named(&"x".repeat(700_000));
        large.claims["nats"]["tags"] = json!(["large"]);
        rig.push(&large).await.delivered();
        id = large.id;
    }

    // Each answer has 9 MB, which is more than the sockets take.
    let mut callers = Vec::new();
    loop {
        let socket = TcpSocket::new_v4().unwrap();
        socket.set_recv_buffer_size(4096).unwrap();
        let mut caller = socket.connect(rig.ward.api_port.address().parse().unwrap()).await.unwrap();
        caller.write_all(head("GET /v1/accounts", "").as_bytes()).await.unwrap();
        if status(&mut caller).await == 503 {
            break;
        }
        callers.push(caller);
        assert!(callers.len() < 8, "unread answers pile up");
    }

    rig.ward.served(&id).await;
    rig.api.account(&rig.account("small").await.id).await;
    drop(callers);
    eventually("there is room again", async || rig.api.answers("/v1/accounts").await).await;
}

#[tokio::test]
async fn nesting_and_lists_past_their_limits_are_refused_and_change_nothing() {
    let site = Site::start(Setup::plain()).await;
    let mut account = site.account("orders").await;
    let (id, stored) = (account.id.clone(), site.sign(&account));
    let path = format!("/v1/accounts/{id}");
    let issuer = |rules: Vec<Value>| json!({"issuer": "https://127.0.0.1:1", "audience": "nats", "rules": rules});
    let rule =
        |conditions: Value, permissions: Value| json!({"match": conditions, "account": id, "permissions": permissions});
    let many_subjects = json!({"pub": {"allow": vec!["orders.of.some.length"; 4000]}});
    let exporting = |subjects: Vec<String>| {
        let exports: Vec<_> = subjects.iter().map(|subject| json!({"subject": subject, "type": "stream"})).collect();
        json!({"nats": {"exports": exports}})
    };
    // No two overlap, and each `a` has to be compared with every `*` in its place.
    let entangled = (0..4096).map(|n| {
        let tokens: Vec<_> = (0..12).map(|bit| if n >> bit & 1 == 0 { "a" } else { "*" }).collect();
        format!("{}.a.a.a.a.{n}", tokens.join("."))
    });
    // A record wraps what it holds in a few levels more, and could then not be read again.
    account.revise().claims["deep"] = nested(125);

    for (status, mention, reply) in [
        (400, "nested", site.api.put(&format!("{path}/claims"), "{\"a\":".repeat(50_000)).await),
        (400, "nested", site.put_issuer("deep", issuer(vec![rule(nested(124), json!({}))])).await),
        (422, "nested", site.push(&account).await),
        (413, "values", site.api.patch(&id, json!({"nats": {"tags": vec![""; 100_001]}})).await),
        (413, "rules", site.put_issuer("many", issuer(vec![rule(json!({"a": 1}), json!({})); 1001])).await),
        (413, "permissions", site.put_issuer("wide", issuer(vec![rule(json!({"a": 1}), many_subjects.clone())])).await),
        (413, "permissions", site.put_login("wide", &id, json!({"token": true, "permissions": many_subjects})).await),
        (422, "256 tokens", site.api.patch(&id, exporting(vec![["a"; 257].join(".")])).await),
        (422, "wildcards", site.api.patch(&id, exporting(entangled.collect())).await),
    ] {
        assert!(reply.status == status && reply.text.contains(mention), "expected {status} {mention}: {reply}");
    }

    let long_header = Reply::attempt(site.api.request("GET", &path).header("Padding", "x".repeat(200_000))).await;
    // The connection may close before the answer is read.
    assert!(long_header.map_or(true, |reply| reply.status == 431));

    assert_eq!(site.ward.served(&id).await, stored);
    assert_eq!(site.api.get("/v1/issuers").await.ok()["issuers"], json!([]));
    account.claims["deep"] = nested(63);
    site.push(&account).await.delivered();
    site.api.patch(&id, json!({"name": "[{".repeat(100)})).await.delivered();
    site.api.suspend(&id).await.delivered();
}

fn head(request: &str, headers: &str) -> String {
    format!("{request} HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {ADMIN_TOKEN}\r\n{headers}\r\n")
}

async fn status(caller: &mut TcpStream) -> u16 {
    let mut line = [0; 12];
    timeout(PATIENCE, caller.read_exact(&mut line)).await.unwrap().unwrap();
    str::from_utf8(&line[9..]).unwrap().parse().unwrap()
}

#[tokio::test]
async fn idle_connections_make_way_for_lookups_and_writes() {
    let mut rig = Rig::prepare(Setup::plain());
    rig.ward.config["listen"]["max_connections"] = json!(16);
    rig.ward.config["listen"]["header_timeout"] = json!("5m");
    let ward = Watched::up(&mut rig).await;
    let (before, mut idle) = (ward.open_files(), Vec::new());
    for port in [&rig.ward.resolver_port, &rig.ward.api_port, &rig.ward.ops_port] {
        for opening in ["", "GET / HTTP/1.1\r\nHost: ", "GET / HTTP/1.1\r\nHost: test\r\n\r\n"].repeat(50) {
            let mut caller = TcpStream::connect(port.address()).await.unwrap();
            // It may have been closed already.
            caller.write_all(opening.as_bytes()).await.ok();
            idle.push(caller);
        }
    }

    rig.nats.assert_admits(&rig.account("orders").await.user()).await;

    rig.ward.ops.get("/healthz").await.ok();
    assert!(ward.open_files() < before + 3 * 16 + 16, "{} files are open", ward.open_files());
}
