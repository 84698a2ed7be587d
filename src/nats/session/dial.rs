//! Opens a connection and logs in, once.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use async_nats::{Auth, AuthError, Client, ConnectOptions, Event};
use futures_util::TryFutureExt;
use hashlink::LruCache;
use parking_lot::Mutex;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tracing::warn;

use super::{DialTarget, INBOX, NatsError, Violations, handshake};
use crate::{
    claims::text,
    config::{NatsTls, OwnUser},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_VIOLATIONS: usize = 16;

/// Messages that one subscription may have waiting. More are dropped, and logged.
const SUBSCRIPTION_QUEUE: usize = 16_384;

pub(super) struct Dialled {
    pub client: Client,
    pub closed: CancellationToken,
    pub violation: Violations,
    pub has_nonce: bool,
}

pub(super) async fn connect(
    target: &DialTarget,
    tls: &NatsTls,
    user: Option<&OwnUser>,
    name: &str,
) -> Result<Dialled, NatsError> {
    let (server, (url, host), has_nonce) =
        (&target.server, target.url_and_tls_name(), &Arc::<OnceLock<bool>>::default());
    let attempt = |handshake_first: bool| {
        let (closed, violation) = (CancellationToken::new(), Arc::new(Mutex::new(LruCache::new(MAX_VIOLATIONS))));
        let mut options =
            options(user.cloned(), tls, closed.clone(), Arc::clone(&violation), has_nonce.clone()).name(name);
        if let Some(host) = host.as_ref().filter(|_| tls.server_name.is_none()) {
            options = options.tls_server_name(host);
        }
        if handshake_first {
            options = options.tls_first();
        }
        Box::pin(options.connect(url.clone()).map_ok(|client| Dialled {
            client,
            closed,
            violation,
            has_nonce: has_nonce.get() == Some(&true),
        }))
    };
    let connecting = timeout(2 * CONNECT_TIMEOUT, async {
        match url.starts_with("tls:") || tls.is_configured() {
            true => handshake::in_either_order(tls, attempt, || has_nonce.get().is_some()).await,
            false => attempt(false).await,
        }
    });
    let unreachable = |cause: &dyn ToString| NatsError::Unreachable(server.clone(), text::scrub(&cause.to_string()));
    connecting.await.map_err(|error| unreachable(&error))?.map_err(|error| match user {
        _ if !handshake::is_login_refused(&error) => unreachable(&error),
        Some(OwnUser::Jwt(_)) => NatsError::LoginRefused(server.clone()),
        _ => NatsError::UserRefused(server.clone()),
    })
}

pub fn log_in(user: &OwnUser, nonce: &[u8]) -> Auth {
    let mut auth = Auth::new();
    match user {
        // No `nkey`, because on a reload nats-server 2.10 closes clients that sent it beside a JWT.
        OwnUser::Jwt(credentials) => {
            (auth.jwt, auth.signature) =
                (Some(credentials.user.jwt.token().to_owned()), Some(credentials.seed.sign(nonce)));
        }
        OwnUser::Password { name, password } => {
            (auth.username, auth.password) = (Some(name.clone()), Some(password.to_string()))
        }
        OwnUser::Nkey(seed) => (auth.nkey, auth.signature) = (Some(seed.public().to_string()), Some(seed.sign(nonce))),
    }
    auth
}

fn options(
    user: Option<OwnUser>,
    tls: &NatsTls,
    closed: CancellationToken,
    violation: Violations,
    // Set when the server's first INFO has come. Later ones have no nonce.
    has_nonce: Arc<OnceLock<bool>>,
) -> ConnectOptions {
    let (used, lost) = (AtomicBool::new(false), closed.clone());
    let log_in_once = move |nonce: Vec<u8>| {
        has_nonce.get_or_init(|| !nonce.is_empty());
        let again = used.swap(true, Ordering::SeqCst);
        if again {
            lost.cancel();
        }
        std::future::ready(if again {
            Err(AuthError::new("a session does not reconnect"))
        } else {
            Ok(user.as_ref().map_or_else(Auth::new, |user| log_in(user, &nonce)))
        })
    };
    let on_event = move |event| {
        match event {
            Event::Disconnected | Event::Closed => closed.cancel(),
            Event::ServerError(error) => {
                let error = text::scrub(&error.to_string());
                if error.to_lowercase().contains("permissions violation")
                    && violation.lock().insert(error.clone(), ()).is_some()
                {
                    return std::future::ready(());
                }
                warn!(error, "nats-server reported an error");
            }
            Event::SlowConsumer(_) => {
                warn!("messages from NATS were dropped, because they came faster than they were read")
            }
            _ => {}
        }
        std::future::ready(())
    };
    let mut options = ConnectOptions::with_auth_callback(log_in_once)
        .custom_inbox_prefix(INBOX)
        .connection_timeout(CONNECT_TIMEOUT)
        .ping_interval(Duration::from_secs(5))
        .subscription_capacity(SUBSCRIPTION_QUEUE)
        .max_reconnects(1)
        .ignore_discovered_servers()
        .no_echo()
        .event_callback(on_event);
    if let Some(client) = &tls.client {
        options = options.tls_client_config(client.clone()).require_tls(true);
    }
    if let Some(name) = &tls.server_name {
        options = options.tls_server_name(name).require_tls(true);
    }
    options
}
