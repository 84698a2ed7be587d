//! Finds out whether a server sends its INFO before the TLS handshake or, with `handshake_first`, after it.
//!
//! The second kind says nothing until the client has, so only silence tells them apart.

use std::{pin::pin, time::Duration};

use async_nats::{ConnectError, ConnectErrorKind};
use tokio::time::timeout;

use crate::config::NatsTls;

/// After this long without an INFO the other order is tried, beside the first attempt.
const HEAD_START: Duration = Duration::from_millis(250);

/// `attempt` is told whether to do the handshake first. `got_info` says whether any attempt has read an INFO.
pub(super) async fn in_either_order<T, F: Future<Output = Result<T, ConnectError>>>(
    tls: &NatsTls,
    attempt: impl Fn(bool) -> F,
    got_info: impl Fn() -> bool,
) -> Result<T, ConnectError> {
    let attempt = |handshake_first| {
        let connecting = attempt(handshake_first);
        async move { connecting.await.inspect(|_| tls.note_handshake_first(handshake_first)) }
    };
    let expected = tls.was_handshake_first();
    let (mut likely, mut other) = (pin!(attempt(expected)), pin!(async { attempt(!expected).await }));
    let (likely, other) = match timeout(HEAD_START, &mut likely).await {
        // A server that sends INFO first makes an early handshake fail at once.
        Ok(Err(error)) if expected && !got_info() => (error, other.await),
        Ok(outcome) => return outcome,
        Err(_) if got_info() => return likely.await,
        Err(_) => tokio::select! {
            outcome = &mut likely => match outcome {
                Err(error) if !got_info() => (error, other.await),
                outcome => return outcome,
            },
            outcome = &mut other => match outcome {
                Err(error) if !is_login_refused(&error) => match likely.await {
                    Err(likely) => (likely, Err(error)),
                    connected => return connected,
                },
                outcome => return outcome,
            },
        },
    };
    other.map_err(|other| {
        let (info_first, handshake_first) = if expected { (other, likely) } else { (likely, other) };
        // These come only after an INFO in the clear, so the server is of the usual kind.
        let is_info_first = info_first.kind() == ConnectErrorKind::Tls || is_login_refused(&info_first);
        if is_info_first { info_first } else { handshake_first }
    })
}

pub(super) fn is_login_refused(error: &ConnectError) -> bool {
    matches!(error.kind(), ConnectErrorKind::AuthorizationViolation | ConnectErrorKind::Authentication)
}
