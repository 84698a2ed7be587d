//! The least that each kind of work can cost: programs that leave out all that they can.
//!
//! Those that serve are the harness itself, run again. A process of their own keeps their CPU apart from the clients'.

mod forwarder;
mod lookups;
mod responder;
pub mod sqlite;
pub mod transfer;

use std::{env, path::PathBuf, process::Command, time::Duration};

use bytes::Bytes;
use http_body_util::Full;
use hyper::{Request, Response, body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use serde::{Deserialize, Serialize};
use tokio::net::TcpListener;

pub use self::lookups::fixed_body;
use super::{log, process::Process, site::Site};
use crate::Result;

/// With this variable set, the harness is the program that it names.
pub const PROGRAM: &str = "BENCH_BARE";

const READY: &str = "answering";

#[derive(Serialize, Deserialize)]
pub enum Program {
    /// Answers every lookup with one JWT.
    FixedLookups { port: u16 },
    /// Answers a lookup with one query of this database, and checks nothing.
    StoredLookups { port: u16, database: PathBuf, is_mapped: bool },
    /// Verifies a pushed JWT's signature, stores it in one place, and passes it on to so many servers.
    Forwarder { port: u16, nats_port: u16, servers: usize, storage: Storage },
    /// Admits the tokens in a file.
    Responder { url: String, sealed: bool },
    /// Sends the pieces of a file to whoever asks in the log's account.
    FileSender { nats_port: u16, file: PathBuf },
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Storage {
    Database {
        gather_for: Duration,
    },
    /// It is read too, as a replica has to.
    Log,
    /// What is read from the log goes into a database. No push waits for that.
    LogAndDatabase,
}

impl Program {
    pub async fn start(&self, site: &Site<'_>) -> Result<Process> {
        let mut command = Command::new(env::current_exe()?);
        command.env(PROGRAM, serde_json::to_string(self)?);
        let mut process = Process::start(&mut command, &site.folder, "bare", &[])?;
        process.until_logged(READY).await.map(|()| process)
    }

    pub fn run(self) -> Result {
        let mut runtime = match self {
            Self::Responder { .. } | Self::FileSender { .. } => tokio::runtime::Builder::new_current_thread(),
            _ => tokio::runtime::Builder::new_multi_thread(),
        };
        runtime.enable_all().build()?.block_on(async {
            match self {
                Self::FixedLookups { port } => lookups::serve_fixed(port).await,
                Self::StoredLookups { port, database, is_mapped } => {
                    lookups::serve_stored(port, database, is_mapped).await
                }
                Self::Forwarder { port, nats_port, servers, storage } => {
                    forwarder::serve(port, nats_port, servers, storage).await
                }
                Self::Responder { url, sealed } => responder::serve(&url, sealed).await,
                Self::FileSender { nats_port, file } => transfer::serve(log::connect(nats_port).await?, &file).await,
            }
        })
    }
}

async fn serve_http<F>(port: u16, answer: impl Fn(Request<Incoming>) -> F + Clone + Send + 'static) -> Result
where
    F: Future<Output = Result<Bytes>> + Send,
{
    let listener = TcpListener::bind(("127.0.0.1", port)).await?;
    println!("{READY}");
    loop {
        let (stream, answer) = (listener.accept().await?.0, answer.clone());
        stream.set_nodelay(true)?;
        let service = service_fn(move |request| {
            let body = answer(request);
            async { body.await.map(|body| Response::new(Full::new(body))).map_err(std::io::Error::other) }
        });
        tokio::spawn(async move {
            if let Err(error) = http1::Builder::new().serve_connection(TokioIo::new(stream), service).await {
                eprintln!("{error:?}");
            }
        });
    }
}

/// An account's key ends the path.
fn key_in(request: &Request<Incoming>) -> &str {
    request.uri().path().rsplit('/').next().unwrap_or_default()
}
