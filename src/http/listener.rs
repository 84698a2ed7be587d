//! Accepts connections, and limits their number and how long each may be slow or idle.

use std::{
    convert::Infallible,
    io,
    net::IpAddr,
    net::SocketAddr,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use axum::response::Response;
use hyper::{Request, body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use prometheus::IntCounter;
use rustls::ServerConfig;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpListener,
    sync::Semaphore,
    task::AbortHandle,
    time::{Instant, sleep, sleep_until, timeout},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::{debug, error, info};

use crate::{config::Listen, metrics::Metrics};

const MAX_HEAD_BYTES: usize = 64 * 1024;

/// From the start of one request to that of the next. It ends a client that does not read its answer.
const MAX_BETWEEN_REQUESTS: Duration = Duration::from_secs(300);

pub struct Listener {
    name: &'static str,
    /// Not tied to a runtime yet, so that any can serve it.
    socket: std::net::TcpListener,
    limits: Listen,
    refused: IntCounter,
}

impl Listener {
    pub async fn bind(name: &'static str, address: SocketAddr, limits: Listen, metrics: &Metrics) -> io::Result<Self> {
        let named = |error: io::Error| {
            let advice = if error.kind() == io::ErrorKind::AddrInUse { "; is another claimward running?" } else { "" };
            io::Error::new(error.kind(), format!("cannot listen on {address} for listen.{name}: {error}{advice}"))
        };
        let socket = TcpListener::bind(address).await.map_err(named)?;
        info!(listener = name, address = %socket.local_addr()?, "listening");
        Ok(Self {
            name,
            socket: socket.into_std()?,
            limits,
            refused: metrics.refused_connections.with_label_values(&[name]),
        })
    }

    /// Serves until `stop`, and then until the requests under way are answered. `tls` is called for each
    /// connection, so that a reloaded certificate takes effect. `answer` gets the caller's address too.
    pub async fn serve<F: Future<Output = Response> + Send + 'static>(
        self,
        tls: impl Fn() -> Option<Arc<ServerConfig>>,
        answer: impl Fn(Request<Incoming>, IpAddr) -> F + Clone + Send + Sync + 'static,
        stop: CancellationToken,
    ) {
        let Self { name, socket, limits, refused } = self;
        let socket = match TcpListener::from_std(socket) {
            Ok(socket) => socket,
            Err(error) => return error!(listener = name, %error, "cannot listen"),
        };
        let (permits, connections) = (Arc::new(Semaphore::new(limits.max_connections)), TaskTracker::new());
        let mut open = OpenConnections::default();
        while let Some(accepted) = stop.run_until_cancelled(socket.accept()).await {
            let (stream, peer) = match accepted {
                Ok((stream, peer)) => (stream, peer.ip()),
                Err(error) => {
                    error!(listener = name, %error, "cannot accept a connection");
                    sleep(Duration::from_millis(100)).await;
                    continue;
                }
            };
            if permits.available_permits() == 0 {
                refused.inc();
                if !open.close_idlest() {
                    continue;
                }
            }
            let Ok(permit) = permits.clone().acquire_owned().await else { break };
            let (tls, answer, stop, activity) = (tls(), answer.clone(), stop.clone(), Arc::new(Activity::new()));
            let answer = move |request| answer(request, peer);
            let tracked = activity.clone();
            let task = connections.spawn(async move {
                let served = async {
                    stream.set_nodelay(true)?;
                    let Some(tls) = tls else { return serve_connection(stream, answer, limits, stop, &activity).await };
                    let handshake = timeout(limits.header_timeout, TlsAcceptor::from(tls).accept(stream));
                    match stop.run_until_cancelled(handshake).await {
                        Some(stream) => serve_connection(stream??, answer, limits, stop, &activity).await,
                        None => Ok(()),
                    }
                };
                if let Err(error) = served.await {
                    debug!(listener = name, %error, "a connection ended badly");
                }
                drop(permit);
            });
            open.add(tracked, task.abort_handle(), connections.len());
        }
        drop(socket);
        connections.close();
        connections.wait().await;
    }
}

/// At the limit the longest idle one is closed, so that idle clients cannot keep out a server's lookup.
#[derive(Default)]
struct OpenConnections(Vec<(Arc<Activity>, AbortHandle)>);

impl OpenConnections {
    fn add(&mut self, activity: Arc<Activity>, task: AbortHandle, open: usize) {
        if self.0.len() > 2 * open {
            self.0.retain(|(_, task)| !task.is_finished());
        }
        self.0.push((activity, task));
    }

    /// False if every connection has a request under way.
    fn close_idlest(&mut self) -> bool {
        self.0.retain(|(_, task)| !task.is_finished());
        let idle = self.0.iter().enumerate().filter(|(_, (activity, _))| !activity.answering.load(Ordering::Relaxed));
        let idlest = idle.min_by_key(|(_, (activity, _))| activity.latest()).map(|(index, _)| index);
        idlest.map(|index| self.0.swap_remove(index).1.abort()).is_some()
    }
}

struct Activity {
    opened: Instant,
    latest_request: Mutex<Option<Instant>>,
    answering: AtomicBool,
}

impl Activity {
    fn new() -> Self {
        Self { opened: Instant::now(), latest_request: Mutex::default(), answering: AtomicBool::default() }
    }

    fn latest(&self) -> Instant {
        self.latest_request.lock().unwrap_or(self.opened)
    }
}

async fn serve_connection<F: Future<Output = Response>>(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    answer: impl Fn(Request<Incoming>) -> F,
    limits: Listen,
    stop: CancellationToken,
    activity: &Activity,
) -> io::Result<()> {
    let Activity { latest_request, answering, .. } = activity;
    let service = service_fn(|request| {
        *latest_request.lock() = Some(Instant::now());
        answering.store(true, Ordering::Relaxed);
        let response = answer(request);
        async {
            let response = response.await;
            answering.store(false, Ordering::Relaxed);
            Ok::<_, Infallible>(response)
        }
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(limits.header_timeout).max_buf_size(MAX_HEAD_BYTES);
    let (mut connection, mut stopping) = (pin!(builder.serve_connection(TokioIo::new(stream), service)), false);
    let limit = || activity.latest() + MAX_BETWEEN_REQUESTS + limits.header_timeout;
    loop {
        tokio::select! {
            biased;
            ended = connection.as_mut() => return ended.map_err(io::Error::other),
            () = stop.cancelled(), if !stopping => {
                if latest_request.lock().is_none() {
                    return Ok(());
                }
                stopping = true;
                connection.as_mut().graceful_shutdown();
            }
            () = sleep_until(limit()) => if Instant::now() >= limit() {
                return Err(io::ErrorKind::TimedOut.into());
            },
        }
    }
}
