//! The least that a lookup over HTTP can cost: hyper with a fixed body.

use std::{env, fs::File, io, os::unix::fs::FileExt, sync::Arc};

use bytes::Bytes;
use http_body_util::Full;
use hyper::{Response, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;

use super::keys::Account;
use crate::Result;

/// With this variable set, the harness is the server. Its own process keeps its CPU apart from the clients'.
pub const ADDRESS: &str = "BENCH_BARE_HYPER";

/// With this one too, each answer first reads one page of that file, which no store on disk can do without.
pub const FILE: &str = "BENCH_BARE_FILE";

pub fn body() -> Bytes {
    Account::numbered(0).jwt
}

#[tokio::main]
pub async fn serve(address: &str) -> Result {
    let (listener, body) = (TcpListener::bind(address).await?, body());
    let file = env::var_os(FILE).map(File::open).transpose()?;
    let pages = file.as_ref().map(File::metadata).transpose()?.map_or(0, |file| file.len() / 4096);
    let file = Arc::new(file);
    loop {
        let file = file.clone();
        let (stream, body) = (listener.accept().await?.0, body.clone());
        stream.set_nodelay(true)?;
        let answer = service_fn(move |_| {
            let read = |file: &File| file.read_exact_at(&mut [0; 4096], fastrand::u64(..pages) * 4096);
            let read: io::Result<()> = file.iter().try_for_each(read);
            std::future::ready(read.map(|()| Response::new(Full::new(body.clone()))))
        });
        tokio::spawn(async move {
            if let Err(error) = http1::Builder::new().serve_connection(TokioIo::new(stream), answer).await {
                eprintln!("{error}");
            }
        });
    }
}
