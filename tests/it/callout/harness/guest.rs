//! A NATS client that logs in through the callout, from any loopback address, and never retries.

use std::net::Ipv4Addr;

use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpSocket;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use crate::rig::*;

pub trait Wire: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Wire for T {}

#[derive(Clone)]
pub struct Credential {
    /// The fields of CONNECT.
    pub options: Value,
    signer: Option<Key>,
    source: Ipv4Addr,
    tls: Option<TlsConnector>,
}

impl Credential {
    pub fn of(options: Value) -> Self {
        Self { options, signer: None, source: Ipv4Addr::LOCALHOST, tls: None }
    }

    pub fn with(mut self, field: &str, value: &str) -> Self {
        self.options[field] = json!(value);
        self
    }

    /// Names the key, and signs each connection's nonce with it.
    pub fn signed_by(self, key: &Key) -> Self {
        Self { signer: Some(key.clone()), ..self.with("nkey", &key.public()) }
    }

    /// Connects from the nth address after 127.0.0.1.
    pub fn at_address(self, n: u32) -> Self {
        Self { source: Ipv4Addr::from_bits(Ipv4Addr::LOCALHOST.to_bits() + n), ..self }
    }

    pub fn over(self, tls: TlsConnector) -> Self {
        Self { tls: Some(tls), ..self }
    }

    pub async fn enter(&self, server: &Server) -> Guest {
        let guest = self.attempt(server).await;
        guest.unwrap_or_else(|said| panic!("{} refused {}: {said:?}", server.name, self.options))
    }

    /// The error is what the server said before it closed the connection.
    pub async fn attempt(&self, server: &Server) -> Result<Guest, String> {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind((self.source, 0).into()).unwrap();
        let stream = socket.connect(server.port.address().parse().unwrap()).await.expect("a live server");
        stream.set_nodelay(true).unwrap();
        let (mut plain, mut greeting) = (BufReader::new(stream), String::new());
        timeout(PATIENCE, plain.read_line(&mut greeting)).await.unwrap().unwrap();
        let info: Value = serde_json::from_str(greeting.strip_prefix("INFO ").expect("INFO")).unwrap();
        let wire: Box<dyn Wire> = match &self.tls {
            Some(tls) => Box::new(tls.connect("127.0.0.1".try_into().unwrap(), plain.into_inner()).await.unwrap()),
            None => Box::new(plain.into_inner()),
        };
        let mut sent = self.options.clone();
        sent["verbose"] = json!(false);
        if let Some(key) = &self.signer {
            sent["sig"] = json!(key.signature(text(&info["nonce"])));
        }
        let connect = format!("CONNECT {sent}");
        let id = info["client_id"].as_u64().unwrap();
        let mut guest = Guest { wire: BufReader::new(wire), heard: String::new(), id, sent };
        guest.send(&connect).await;
        if guest.is_open().await { Ok(guest) } else { Err(guest.heard) }
    }
}

pub struct Guest {
    wire: BufReader<Box<dyn Wire>>,
    /// Every line from the server since the greeting.
    pub heard: String,
    pub id: u64,
    /// The fields of CONNECT, signature included.
    pub sent: Value,
}

impl Guest {
    /// A round trip. Whatever the server sent before it has been heard afterwards.
    pub async fn is_open(&mut self) -> bool {
        self.send("PING").await;
        while let Some(line) = timeout(PATIENCE, self.read()).await.expect("PONG") {
            if line == "PONG\r\n" {
                return true;
            }
        }
        false
    }

    pub async fn assert_open(&mut self) {
        assert!(self.is_open().await, "the connection was closed: {:?}", self.heard);
    }

    /// Logs in again on the same connection, and says whether that is still open.
    pub async fn logs_in_again(&mut self, credential: &Credential) -> bool {
        self.send(&format!("CONNECT {}", credential.options)).await;
        self.is_open().await
    }

    pub async fn wait_until_dropped(&mut self) {
        let closed = timeout(PATIENCE, async { while self.read().await.is_some() {} });
        closed.await.expect("the server closes the connection");
    }

    pub async fn may_publish(&mut self, subject: &str) -> bool {
        self.may(&format!("PUB {subject} 2\r\nhi")).await
    }

    pub async fn may_subscribe(&mut self, subject: &str) -> bool {
        self.may(&format!("SUB {subject} {subject}")).await
    }

    pub async fn assert_hears_itself(&mut self, subject: &str) {
        assert!(self.may_subscribe(subject).await && self.may_publish(subject).await, "{:?}", self.heard);
        assert!(self.heard.contains(&format!("MSG {subject} ")), "{:?}", self.heard);
    }

    async fn may(&mut self, operation: &str) -> bool {
        let before = self.heard.len();
        self.send(operation).await;
        self.assert_open().await;
        !self.heard[before..].contains("Permissions Violation")
    }

    async fn read(&mut self) -> Option<String> {
        let mut line = String::new();
        self.wire.read_line(&mut line).await.ok().filter(|&size| size > 0)?;
        if line == "PING\r\n" {
            self.send("PONG").await;
        }
        self.heard += &line;
        Some(line)
    }

    /// A failed write shows as a closed connection at the next read.
    async fn send(&mut self, operation: &str) {
        self.wire.write_all(format!("{operation}\r\n").as_bytes()).await.ok();
        self.wire.flush().await.ok();
    }
}

pub async fn assert_all_open(guests: &mut [Guest]) {
    for guest in guests {
        guest.assert_open().await;
    }
}

/// Does not wait: a 200 means that the connections are gone already.
pub async fn assert_all_gone(guests: &mut [Guest]) {
    assert!(!guests.is_empty());
    for guest in guests {
        assert!(!guest.is_open().await, "connection {} is still open: {}", guest.id, guest.sent);
    }
}
