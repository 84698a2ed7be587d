//! Finds out whether a server without an operator sends its clients to this callout. No server shows that part of its
//! configuration, so a client without credentials logs in while the callout's user listens.

use std::{pin::pin, time::Duration};

use async_nats::Message;
use futures_util::StreamExt;
use sha2::{Digest, Sha256};
use tokio::time::{sleep, timeout};

use super::{AUTH_REQUESTS, DialTarget, Endpoint, NatsError, Role, Session, connect_to_any, sender_xkey};
use crate::{
    claims::{AccountSeed, AuthRequest, CurveSeed, RequestFault},
    config::Callout,
};

/// A client whose name begins with this is denied without a check, and is not counted.
pub const PROBE_NAME: &str = "claimward-probe-";

/// A request can reach us just after the server has refused its client.
const GRACE: Duration = Duration::from_millis(500);

#[derive(Debug, Clone, PartialEq)]
pub enum CalloutWiring {
    Wired {
        /// Without a nonce no client can log in by an nkey.
        has_nonce: bool,
    },
    Broken(CalloutFault),
}

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum CalloutFault {
    #[error("its callout cannot be tried, as no address in the cluster's url or among those advertised leads to it")]
    Unreached,
    #[error("it does not admit claimward's callout user, which has to be among its users and its auth_users")]
    UserRefused,
    #[error("claimward's callout user may not subscribe to {AUTH_REQUESTS}")]
    UserLacksPermission,
    #[error("it has no auth_callout, or one whose account is not that of claimward's callout user")]
    Missing,
    #[error("it lets a client without credentials in, through no_auth_user or for want of an auth_callout")]
    Bypassed,
    #[error("its auth_callout has another issuer than issuer_seed_file")]
    OtherIssuer,
    #[error("the xkey of its auth_callout is not that of xkey_seed_file, or only one of the two is set")]
    OtherXkey,
}

/// `system` finds the server with this id among the addresses.
pub async fn probe_callout(
    server: &str,
    addresses: Vec<DialTarget>,
    system: &Endpoint,
    callout: &Callout,
) -> Result<CalloutWiring, NatsError> {
    let is_it = |session: Session| std::future::ready(session.server().server_id == server);
    let Ok(found) = connect_to_any(addresses, system, is_it).await else {
        return Ok(CalloutWiring::Broken(CalloutFault::Unreached));
    };
    let (target, info) = (found.dial_target(), found.server());
    let endpoint = Endpoint { user: callout.user.clone(), tls: system.tls.clone(), role: Role::Callout };
    // A user that is not among the auth_users may be left waiting, rather than refused.
    let Ok(listener) = Session::connect_by(target.clone(), &endpoint).await else {
        return found.reaches(server).await.map(|_| CalloutWiring::Broken(CalloutFault::UserRefused));
    };
    let mut requests = listener.listen(AUTH_REQUESTS).await?;
    let subscribed = async {
        while listener.permission_violation().is_none() {
            if !found.has_no_subscriptions(server, listener.connection().1).await? {
                return Ok(true);
            }
            sleep(GRACE / 50).await;
        }
        Ok::<_, NatsError>(false)
    };
    if !timeout(4 * GRACE, subscribed).await.map_err(|_| NatsError::Timeout)?? {
        return Ok(CalloutWiring::Broken(CalloutFault::UserLacksPermission));
    }

    let name = format!("{PROBE_NAME}{}", AccountSeed::generate().public());
    let mut seen = pin!(async {
        while let Some(request) = requests.next().await {
            match open(&request, callout) {
                Ok(request) if request.client_name == name => return Ok(None),
                Err(fault) if is_from(&request, &info.server_name) => return Ok(Some(fault)),
                _ => {}
            }
        }
        Err(NatsError::Closed)
    });
    let fault = tokio::select! {
        biased;
        fault = &mut seen => fault?,
        admitted = Session::admits_anybody(target, &system.tls, &name) => {
            // A server that asks in another account waits for an answer, perhaps for longer than the client does.
            if admitted.is_err() {
                found.reaches(server).await?;
            }
            match admitted {
                Ok(true) => Some(CalloutFault::Bypassed),
                _ => timeout(GRACE, seen).await.unwrap_or(Ok(Some(CalloutFault::Missing)))?,
            }
        }
    };
    Ok(fault.map_or(CalloutWiring::Wired { has_nonce: found.has_nonce() }, CalloutWiring::Broken))
}

fn open(request: &Message, callout: &Callout) -> Result<AuthRequest, CalloutFault> {
    let shared_key = |ours: &CurveSeed, theirs| ours.shared_key(theirs).into();
    match AuthRequest::open(
        &request.payload,
        sender_xkey(request),
        callout.xkey.as_ref(),
        shared_key,
        callout.subject(),
    ) {
        Ok((request, _)) => Ok(request),
        Err(RequestFault::Xkey(_)) => Err(CalloutFault::OtherXkey),
        Err(RequestFault::Claims(_)) => Err(CalloutFault::OtherIssuer),
    }
}

/// A request that cannot be read still has a hash of its server's name in its reply subject.
fn is_from(request: &Message, server_name: &str) -> bool {
    const DIGITS: &[u8; 62] = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
    let digest = Sha256::digest(server_name);
    let hash: String = digest[..8].iter().map(|byte| char::from(DIGITS[usize::from(byte % 62)])).collect();
    request.reply.as_ref().is_some_and(|reply| reply.split('.').nth(2) == Some(&hash))
}
