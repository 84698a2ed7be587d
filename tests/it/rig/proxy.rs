//! A TCP proxy that can be cut, and can hold back a request or its answer.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinHandle, JoinSet};

use super::{Port, contains, eventually};

pub struct Proxy {
    port: Port,
    state: Arc<Mutex<State>>,
    listener: JoinHandle<()>,
}

#[derive(Default)]
struct State {
    cut: bool,
    links: JoinSet<Option<()>>,
    hold: Option<(String, Duration)>,
    held: bool,
    slow_request: Option<(String, Duration)>,
    let_go: Arc<tokio::sync::Notify>,
    opened: u32,
    /// The connections up to this one pass nothing on.
    stalled_through: u32,
}

impl Proxy {
    pub fn to(target: String) -> Self {
        let port = Port::reserve();
        let socket = std::net::TcpListener::bind(port.address()).unwrap();
        socket.set_nonblocking(true).unwrap();
        let socket = TcpListener::from_std(socket).unwrap();
        let state = Arc::new(Mutex::new(State::default()));
        let shared = state.clone();
        let listener = tokio::spawn(async move {
            while let Ok((caller, _)) = socket.accept().await {
                let mut state = shared.lock();
                if !state.cut {
                    state.links.spawn(link(caller, target.clone(), shared.clone()));
                }
            }
        });
        Self { port, state, listener }
    }

    pub fn address(&self) -> String {
        self.port.address()
    }

    /// Closes every connection, and new ones until `mend`.
    pub fn cut(&self) {
        let mut state = self.state.lock();
        state.cut = true;
        state.links.abort_all();
    }

    pub fn mend(&self) {
        self.state.lock().cut = false;
    }

    /// Holds whatever the open connections carry, their closing too, until `release`. New ones work.
    pub fn stall(&self) {
        let mut state = self.state.lock();
        state.stalled_through = state.opened;
    }

    pub fn release(&self) {
        self.state.lock().stalled_through = 0;
    }

    /// Delays the answer to the next request that contains `text`.
    pub fn hold_answer(&self, text: &str, delay: Duration) {
        let mut state = self.state.lock();
        state.hold = Some((text.to_owned(), delay));
        state.held = false;
    }

    /// Delays the next request that contains `text`, and all that follows it.
    pub fn hold_request(&self, text: &str, delay: Duration) {
        let mut state = self.state.lock();
        state.slow_request = Some((text.to_owned(), delay));
        state.held = false;
    }

    /// Ends the delay of [`Self::hold_request`].
    pub fn let_request_go(&self) {
        self.state.lock().let_go.notify_one();
    }

    pub async fn wait_until_holding(&self) {
        eventually("the proxy holds an answer", async || self.state.lock().held).await;
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.listener.abort();
        self.cut();
    }
}

async fn link(mut caller: TcpStream, target: String, state: Arc<Mutex<State>>) -> Option<()> {
    let mut callee = TcpStream::connect(target).await.ok()?;
    caller.set_nodelay(true).ok()?;
    callee.set_nodelay(true).ok()?;
    let (mut from_caller, mut to_caller) = caller.split();
    let (mut from_callee, mut to_callee) = callee.split();
    let marked = AtomicBool::new(false);
    let number = {
        let mut state = state.lock();
        state.opened += 1;
        state.opened
    };
    let is_stalled = || state.lock().stalled_through >= number;
    let unstalled = || async {
        while is_stalled() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    let requests = async {
        let mut buffer = vec![0; 16 * 1024];
        while let Ok(size @ 1..) = from_caller.read(&mut buffer).await {
            let chunk = &buffer[..size];
            if state.lock().hold.as_ref().is_some_and(|(text, _)| contains(chunk, text.as_bytes())) {
                marked.store(true, Ordering::Relaxed);
            }
            let slow = state.lock().slow_request.take_if(|(text, _)| contains(chunk, text.as_bytes()));
            if let Some((_, delay)) = slow {
                let let_go = state.lock().let_go.clone();
                state.lock().held = true;
                tokio::time::timeout(delay, let_go.notified()).await.ok();
            }
            unstalled().await;
            to_callee.write_all(chunk).await.ok()?;
        }
        unstalled().await;
        None
    };
    let answers = async {
        let mut buffer = vec![0; 16 * 1024];
        while let Ok(size @ 1..) = from_callee.read(&mut buffer).await {
            let hold = state.lock().hold.take_if(|_| marked.swap(false, Ordering::Relaxed));
            if let Some((_, delay)) = hold {
                state.lock().held = true;
                tokio::time::sleep(delay).await;
            }
            unstalled().await;
            to_caller.write_all(&buffer[..size]).await.ok()?;
        }
        None
    };
    tokio::select! { ended = requests => ended, ended = answers => ended }
}
