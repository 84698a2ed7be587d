//! Clients of nats-server: a system user, and a bare socket whose login and end can be timed.

use std::time::Duration;

use async_nats::{Client, ConnectOptions, Subscriber};
use bytes::Bytes;
use futures_util::StreamExt;
use serde_json::Value;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
    time::timeout,
};

use super::keys::{self, Account};
use crate::Result;

#[derive(Clone)]
pub struct System(Client);

impl System {
    pub async fn connect(port: u16) -> Result<Self> {
        let options = ConnectOptions::with_credentials(&keys::system_creds())?;
        Ok(Self(options.connect(format!("nats://127.0.0.1:{port}")).await?))
    }

    pub async fn look_up(&self, account: &str) -> Result<Bytes> {
        Ok(self.0.request(format!("$SYS.REQ.ACCOUNT.{account}.CLAIMS.LOOKUP"), Bytes::new()).await?.payload)
    }

    /// Waits for the first server's reply.
    pub async fn push(&self, account: &Account) -> Result {
        let reply = self.ask(format!("$SYS.REQ.ACCOUNT.{}.CLAIMS.UPDATE", account.key), account.jwt.clone()).await?;
        check_push(&reply, account)
    }

    /// Waits for the replies of this many servers.
    pub async fn push_to_all(&self, account: &Account, servers: usize, replies: &mut Replies) -> Result {
        let subject = format!("$SYS.REQ.ACCOUNT.{}.CLAIMS.UPDATE", account.key);
        self.0.publish_with_reply(subject, replies.inbox.clone(), account.jwt.clone()).await?;
        for _ in 0..servers {
            let reply =
                timeout(Duration::from_secs(10), replies.messages.next()).await?.ok_or("the connection ended")?;
            check_push(&serde_json::from_slice(&reply.payload)?, account)?;
        }
        Ok(())
    }

    pub async fn replies(&self) -> Result<Replies> {
        let inbox = self.0.new_inbox();
        Ok(Replies { messages: self.0.subscribe(inbox.clone()).await?, inbox })
    }

    pub async fn ask(&self, subject: String, body: Bytes) -> Result<Value> {
        Ok(serde_json::from_slice(&self.0.request(subject, body).await?.payload)?)
    }
}

pub struct Replies {
    inbox: String,
    messages: Subscriber,
}

fn check_push(reply: &Value, account: &Account) -> Result {
    if reply["data"]["code"] != 200 || reply["data"]["account"] != account.key {
        return Err(format!("a push was refused: {reply}").into());
    }
    Ok(())
}

pub struct Guest(BufReader<TcpStream>);

impl Guest {
    /// `None` if the server refuses the login. `options` is the JSON of CONNECT.
    pub async fn enter(port: u16, options: &str) -> Result<Option<Self>> {
        let stream = TcpStream::connect(("127.0.0.1", port)).await?;
        stream.set_nodelay(true)?;
        let mut guest = Self(BufReader::new(stream));
        guest.line().await?;
        guest.0.write_all(format!("CONNECT {options}\r\nPING\r\n").as_bytes()).await?;
        loop {
            match guest.line().await? {
                line if line.starts_with("PONG") => return Ok(Some(guest)),
                line if line.contains("Authorization Violation") => return Ok(None),
                _ => {}
            }
        }
    }

    /// Returns when the server has said why, and has closed the socket.
    pub async fn revoked(mut self) -> Result {
        while !self.line().await?.contains("Revoked") {}
        while self.0.read_line(&mut String::new()).await? > 0 {}
        Ok(())
    }

    async fn line(&mut self) -> Result<String> {
        let mut line = String::new();
        if self.0.read_line(&mut line).await? == 0 {
            return Err("the server closed a connection without saying why".into());
        }
        Ok(line)
    }
}
