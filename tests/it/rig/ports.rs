//! Loopback ports that stay reserved across restarts and between test processes.

use std::fmt;
use std::fs::{self, File};
use std::sync::atomic::{AtomicU32, Ordering};

use tokio::net::TcpSocket;

/// A port that no other test takes while this value lives.
pub struct Port {
    number: u32,
    _lock: File,
}

impl Port {
    pub fn reserve() -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let locks = std::env::temp_dir().join("claimward-test-ports");
        fs::create_dir_all(&locks).unwrap();
        let start = std::process::id() % 12 * 1000;
        for _ in 0..COUNT {
            let number = FIRST + (start + NEXT.fetch_add(1, Ordering::Relaxed)) % COUNT;
            let Ok(lock) = File::create(locks.join(number.to_string())) else {
                continue;
            };
            if lock.try_lock().is_ok() && is_free(number) {
                return Self { number, _lock: lock };
            }
        }
        panic!("no free port");
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.number)
    }
}

/// It does not listen: a child that another test is starting would hold a copy of the listener for a moment.
fn is_free(number: u32) -> bool {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.bind(format!("127.0.0.1:{number}").parse().unwrap()).is_ok()
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.number.fmt(f)
    }
}

// Below the ephemeral range, so that no outgoing connection takes a port while its owner restarts.
const FIRST: u32 = 20_000;
const COUNT: u32 = 12_000;
