//! A NATS client that never reconnects or retries, so that a test sees exactly what a server did.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::{PATIENCE, User};

pub struct Client {
    stream: TcpStream,
    buffer: Vec<u8>,
    messages: VecDeque<Message>,
    /// The server's `-ERR` lines, in lower case.
    errors: Vec<String>,
    pub inbox_prefix: String,
}

#[derive(Debug)]
pub struct Message {
    pub subject: String,
    pub reply: String,
    pub headers: String,
    pub body: String,
}

impl Client {
    /// `None` only if a live server refuses the credentials. Any other failure panics.
    pub async fn connect(address: &str, user: &User) -> Option<Self> {
        let stream = TcpStream::connect(address).await.expect("a live server");
        stream.set_nodelay(true).unwrap();
        let mut client = Self {
            stream,
            buffer: Vec::new(),
            messages: VecDeque::new(),
            errors: Vec::new(),
            inbox_prefix: "_INBOX".to_owned(),
        };
        let greeting = timeout(PATIENCE, client.read()).await.unwrap().expect("INFO");
        let info: Value = serde_json::from_str(greeting.strip_prefix("INFO ").unwrap()).unwrap();
        let mut options = json!({"verbose": false, "headers": true, "no_responders": true, "jwt": user.jwt});
        if let Some(key) = &user.key {
            options["sig"] = json!(key.signature(info["nonce"].as_str().unwrap()));
            if user.jwt.is_empty() {
                options["nkey"] = json!(user.id);
            }
        }
        client.send(&format!("CONNECT {options}")).await;
        if client.is_open().await {
            return Some(client);
        }
        let refused = client.errors.iter().any(|error| REFUSALS.iter().any(|text| error.contains(text)));
        assert!(refused, "closed without a refusal: {:?}", client.errors);
        None
    }

    /// A round trip. Whatever the server sent before it has been received afterwards.
    pub async fn is_open(&mut self) -> bool {
        self.send("PING").await;
        while let Some(line) = timeout(PATIENCE, self.read()).await.expect("PONG") {
            if line == "PONG" {
                return true;
            }
        }
        false
    }

    pub async fn assert_open(&mut self) {
        assert!(self.is_open().await, "the connection was closed: {:?}", self.errors);
    }

    pub async fn assert_dropped(&mut self) {
        let closed = timeout(PATIENCE, async { while self.read().await.is_some() {} });
        closed.await.expect("the server closes the connection");
    }

    pub async fn subscribe(&mut self, subject: &str) {
        self.send(&format!("SUB {subject} {}", unique())).await;
        self.assert_open().await;
    }

    pub async fn publish(&mut self, subject: &str, body: &str) {
        self.send(&format!("PUB {subject} {}\r\n{body}", body.len())).await;
        self.assert_open().await;
    }

    /// An empty message with one header.
    pub async fn publish_with(&mut self, subject: &str, header: &str) {
        let headers = format!("NATS/1.0\r\n{header}\r\n\r\n");
        self.send(&format!("HPUB {subject} {0} {0}\r\n{headers}", headers.len())).await;
        self.assert_open().await;
    }

    /// Sends a request, and returns the inbox of its replies.
    pub async fn ask(&mut self, subject: &str, body: &str) -> String {
        let inbox = format!("{}.{}", self.inbox_prefix, unique());
        self.send(&format!("SUB {inbox} {}", unique())).await;
        self.send(&format!("PUB {subject} {inbox} {}\r\n{body}", body.len())).await;
        inbox
    }

    /// The first reply as JSON; null if nobody answers.
    pub async fn request(&mut self, subject: &str, body: &str) -> Value {
        let inbox = self.ask(subject, body).await;
        match timeout(Duration::from_secs(3), self.take(&inbox)).await {
            Ok(reply) => serde_json::from_str(&reply.body).unwrap_or_default(),
            Err(_) => Value::Null,
        }
    }

    pub async fn receive(&mut self, subject: &str) -> Message {
        let message = timeout(PATIENCE, self.take(subject)).await;
        message.unwrap_or_else(|_| panic!("no message on {subject}: {:?}", self.errors))
    }

    /// Every message that has arrived and was not received yet.
    pub async fn drain(&mut self) -> Vec<Message> {
        self.assert_open().await;
        self.messages.drain(..).collect()
    }

    /// Whether the server reported a permissions violation for this subject.
    pub async fn was_denied(&mut self, subject: &str) -> bool {
        self.assert_open().await;
        let subject = format!("\"{}\"", subject.to_lowercase());
        self.errors.iter().any(|error| error.contains("permissions violation") && error.contains(&subject))
    }

    pub async fn may_publish(&mut self, subject: &str) -> bool {
        self.errors.clear();
        self.publish(subject, "").await;
        !self.was_denied(subject).await
    }

    pub async fn may_subscribe(&mut self, subject: &str) -> bool {
        self.errors.clear();
        self.subscribe(subject).await;
        !self.was_denied(subject).await
    }

    async fn take(&mut self, subject: &str) -> Message {
        loop {
            if let Some(at) = self.messages.iter().position(|message| message.subject == subject) {
                return self.messages.remove(at).unwrap();
            }
            assert!(self.read().await.is_some(), "the connection was closed: {:?}", self.errors);
        }
    }

    /// Handles one operation and returns its first line, or `None` once the connection is closed.
    async fn read(&mut self) -> Option<String> {
        loop {
            if let Some(line) = self.parse() {
                if line == "PING" {
                    self.send("PONG").await;
                } else if line.starts_with("-ERR") {
                    self.errors.push(line.to_lowercase());
                }
                return Some(line);
            }
            self.buffer.reserve(4096);
            if self.stream.read_buf(&mut self.buffer).await.unwrap_or(0) == 0 {
                return None;
            }
        }
    }

    fn parse(&mut self) -> Option<String> {
        let end = self.buffer.windows(2).position(|pair| pair == b"\r\n")?;
        let line = String::from_utf8_lossy(&self.buffer[..end]).into_owned();
        let mut used = end + 2;
        let mut words: Vec<_> = line.split_whitespace().collect();
        if matches!(words[0], "MSG" | "HMSG") {
            let has_headers = words[0] == "HMSG";
            let mut size = || words.pop().unwrap().parse::<usize>().unwrap();
            let total = size();
            let headers = if has_headers { size() } else { 0 };
            let (headers, body) = self.buffer.get(used..used + total + 2)?[..total].split_at(headers);
            self.messages.push_back(Message {
                subject: words[1].to_owned(),
                reply: words.get(3).copied().unwrap_or_default().to_owned(),
                headers: String::from_utf8_lossy(headers).into_owned(),
                body: String::from_utf8_lossy(body).into_owned(),
            });
            used += total + 2;
        }
        self.buffer.drain(..used);
        Some(line)
    }

    /// A failed write shows as a closed connection at the next read.
    pub async fn send(&mut self, operation: &str) {
        self.stream.write_all(format!("{operation}\r\n").as_bytes()).await.ok();
    }
}

fn unique() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

const REFUSALS: [&str; 3] = ["authorization violation", "authentication revoked", "authentication expired"];
