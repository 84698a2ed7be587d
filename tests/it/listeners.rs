//! TLS, and the limits that keep a listener available.

use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::rig::*;

#[tokio::test]
async fn the_api_speaks_tls_and_takes_up_a_renewed_certificate() {
    let mut rig = Rig::prepare(Setup::plain());
    rig.ward.config["api"]["tls_cert_file"] = json!("tls.crt");
    rig.ward.config["api"]["tls_key_file"] = json!("tls.key");
    let [first, second] = [(); 2].map(|()| rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap());
    let [trusts_first, trusts_second] =
        [&first, &second].map(|pair| Http::tls(&rig.ward.api_port, &pair.cert.pem()).with_token(ADMIN_TOKEN));
    rig.folder.write("tls.crt", first.cert.pem());
    rig.folder.write("tls.key", first.signing_key.serialize_pem());
    rig.ward.start().await;

    trusts_first.get("/v1/accounts").await.ok();
    assert!(!trusts_second.answers("/v1/accounts").await);
    assert!(!rig.api.answers("/v1/accounts").await, "plain HTTP was answered");

    rig.folder.write("tls.crt", second.cert.pem());
    throughout(A_FEW_POLLS, "half a pair changes nothing", async || trusts_first.answers("/v1/accounts").await).await;

    rig.folder.write("tls.key", second.signing_key.serialize_pem());
    eventually("the new certificate is served", async || trusts_second.answers("/v1/accounts").await).await;
    assert!(!trusts_first.answers("/v1/accounts").await);
}

#[tokio::test]
async fn a_caller_that_never_finishes_its_headers_is_cut_off() {
    let mut rig = Rig::prepare(Setup::plain());
    rig.ward.config["listen"]["header_timeout"] = json!("1s");
    rig.ward.start().await;
    let mut callers = Vec::new();
    for port in [&rig.ward.resolver_port, &rig.ward.api_port, &rig.ward.ops_port] {
        for opening in ["", "GET / HTTP/1.1\r\nHost: "] {
            let mut caller = TcpStream::connect(port.address()).await.unwrap();
            caller.write_all(opening.as_bytes()).await.unwrap();
            callers.push(caller);
        }
    }

    for caller in &mut callers {
        assert_closed(caller).await;
    }
}

#[tokio::test]
#[ignore = "run scripts/test --all"]
async fn a_caller_that_never_finishes_its_body_gets_a_408() {
    let mut rig = Rig::prepare(Setup::plain());
    rig.ward.start().await;
    let mut caller = TcpStream::connect(rig.ward.api_port.address()).await.unwrap();
    let head = format!("POST /v1/accounts HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {ADMIN_TOKEN}\r\n");

    caller.write_all(format!("{head}Content-Length: 2\r\n\r\n{{").as_bytes()).await.unwrap();

    let mut status = [0; 12];
    timeout(2 * PATIENCE, caller.read_exact(&mut status)).await.unwrap().unwrap();
    assert_eq!(&status, b"HTTP/1.1 408");
}

#[tokio::test]
async fn connections_beyond_the_limit_are_closed_and_other_listeners_go_on() {
    let mut rig = Rig::prepare(Setup::plain());
    rig.ward.config["listen"]["max_connections"] = json!(4);
    rig.ward.config["listen"]["header_timeout"] = json!("5m");
    rig.ward.start().await;
    let address = rig.ward.api_port.address();
    let head = format!("POST /v1/accounts HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {ADMIN_TOKEN}\r\n");
    let mut busy = Vec::new();
    for _ in 0..4 {
        let mut caller = TcpStream::connect(&address).await.unwrap();
        caller.write_all(format!("{head}Content-Length: 1\r\nExpect: 100-continue\r\n\r\n").as_bytes()).await.unwrap();
        timeout(PATIENCE, caller.read_exact(&mut [0; b"HTTP/1.1 100 Continue\r\n\r\n".len()])).await.unwrap().unwrap();
        busy.push(caller);
    }

    assert_closed(&mut TcpStream::connect(&address).await.unwrap()).await;

    rig.ward.served(&rig.nats.operator.system.id).await;
    busy[0].write_all(b"?").await.unwrap();
    let mut status = [0; 12];
    timeout(PATIENCE, busy[0].read_exact(&mut status)).await.unwrap().unwrap();
    assert_eq!(&status, b"HTTP/1.1 400");
    drop(busy);
    eventually("the API has room again", async || rig.api.answers("/v1/accounts").await).await;
}

#[tokio::test]
async fn a_body_above_two_mebibytes_is_too_large() {
    let mut rig = Rig::prepare(Setup::plain());
    rig.ward.start().await;
    let size = 2 * 1024 * 1024 + 1;
    let body = " ".repeat(size);
    let head = format!("POST /v1/accounts HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {ADMIN_TOKEN}\r\n");

    for request in [
        format!("{head}Content-Length: {size}\r\n\r\n{body}"),
        format!("{head}Transfer-Encoding: chunked\r\n\r\n{size:x}\r\n{body}\r\n0\r\n\r\n"),
    ] {
        let mut caller = TcpStream::connect(rig.ward.api_port.address()).await.unwrap();
        let (mut reader, mut writer) = caller.split();
        let mut status = [0; 12];
        // The answer may come, and the connection close, before the body is written.
        let read = timeout(PATIENCE, reader.read_exact(&mut status));
        let (read, _) = tokio::join!(read, timeout(Duration::from_secs(10), writer.write_all(request.as_bytes())));
        read.unwrap().unwrap();
        assert_eq!(&status, b"HTTP/1.1 413");
    }
}

/// The bound is below the default header timeout, which would close the connection too.
async fn assert_closed(caller: &mut TcpStream) {
    let ended = timeout(Duration::from_secs(8), caller.read_to_end(&mut Vec::new())).await;
    assert!(ended.is_ok(), "the connection is still open");
}
