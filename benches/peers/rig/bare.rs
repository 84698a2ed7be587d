//! The least that a lookup over HTTP can cost: hyper with a fixed body.

use std::convert::Infallible;

use bytes::Bytes;
use http_body_util::Full;
use hyper::{Response, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;

use super::keys::Account;
use crate::Result;

/// With this variable set, the harness is the server. Its own process keeps its CPU apart from the clients'.
pub const ADDRESS: &str = "BENCH_BARE_HYPER";

pub fn body() -> Bytes {
    Account::numbered(0).jwt
}

#[tokio::main]
pub async fn serve(address: &str) -> Result {
    let (listener, body) = (TcpListener::bind(address).await?, body());
    loop {
        let (stream, body) = (listener.accept().await?.0, body.clone());
        stream.set_nodelay(true)?;
        let answer =
            service_fn(move |_| std::future::ready(Ok::<_, Infallible>(Response::new(Full::new(body.clone())))));
        tokio::spawn(async move {
            if let Err(error) = http1::Builder::new().serve_connection(TokioIo::new(stream), answer).await {
                eprintln!("{error}");
            }
        });
    }
}
