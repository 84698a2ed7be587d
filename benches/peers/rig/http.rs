//! One kept-alive HTTP connection.

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::{Request, client::conn::http1};
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::net::TcpStream;

use super::keys::API_TOKEN;
use crate::Result;

pub struct Http(http1::SendRequest<Full<Bytes>>);

impl Http {
    pub async fn connect(port: u16) -> Result<Self> {
        let stream = TcpStream::connect(("127.0.0.1", port)).await?;
        stream.set_nodelay(true)?;
        let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        // The request under way gets the connection's error too.
        tokio::spawn(connection);
        Ok(Self(sender))
    }

    /// With the headers that nats-server sends.
    pub async fn look_up(&mut self, account: &str) -> Result<Bytes> {
        let request = Request::get(format!("/jwt/v1/accounts/{account}"))
            .header("user-agent", "Go-http-client/1.1")
            .header("accept-encoding", "gzip");
        self.send(request, Bytes::new()).await
    }

    pub async fn get(&mut self, path: &str) -> Result<Bytes> {
        self.send(Request::get(path), Bytes::new()).await
    }

    pub async fn call(&mut self, method: &str, path: &str, body: impl Into<Bytes>) -> Result<Value> {
        let request =
            Request::builder().method(method).uri(path).header("authorization", format!("Bearer {API_TOKEN}"));
        Ok(serde_json::from_slice(&self.send(request, body.into()).await?)?)
    }

    /// A call whose receipt has to show that this many servers confirmed.
    pub async fn write(&mut self, method: &str, path: &str, body: impl Into<Bytes>, servers: usize) -> Result {
        let receipt = self.call(method, path, body).await?;
        let outcomes = receipt["servers"].as_array().into_iter().flatten();
        if receipt["delivered"] != true || outcomes.filter(|server| server["outcome"] == "confirmed").count() != servers
        {
            return Err(format!("{method} {path} was not confirmed by {servers} servers: {receipt}").into());
        }
        Ok(())
    }

    async fn send(&mut self, request: hyper::http::request::Builder, body: Bytes) -> Result<Bytes> {
        self.0.ready().await?;
        let response = self.0.send_request(request.header("host", "127.0.0.1").body(Full::new(body))?).await?;
        let (status, body) = (response.status(), response.into_body().collect().await?.to_bytes());
        if !status.is_success() {
            return Err(format!("{status}: {}", String::from_utf8_lossy(&body)).into());
        }
        Ok(body)
    }
}
