//! The logins that servers say they have refused.

use futures_util::{Stream, StreamExt, stream::select};
use serde::Deserialize;

use super::{AUTH_ERRORS, DISCONNECTS, NatsError, Session};
use crate::claims::{AccountRef, text::Secret};

const ACCOUNT_IS_FULL: &str = "Maximum Account Connections Exceeded";

/// It has no `Debug`, and leaves out the user's name, which may be a secret in the wrong field.
pub struct ServerRefusal {
    pub server: String,
    pub server_name: String,
    pub client: u64,
    pub address: String,
    pub kind: String,
    pub client_type: String,
    /// The account that the connection was in by then.
    pub account: Option<AccountRef>,
    pub jwt: Secret,
    /// Only one replica is told of these.
    pub is_account_full: bool,
}

impl Session {
    pub async fn refusals(&self) -> Result<impl Stream<Item = ServerRefusal> + Unpin + use<>, NatsError> {
        // A user with credentials that meets its account's limit is announced only as a closed connection.
        let closed = self.queue_subscribe(DISCONNECTS, "claimward").await?;
        let full = closed.filter(|event| {
            std::future::ready(str::from_utf8(&event.payload).is_ok_and(|text| text.contains(ACCOUNT_IS_FULL)))
        });
        let events = select(self.listen(AUTH_ERRORS).await?, full);
        let session = self.clone();
        Ok(events.filter_map(move |event| {
            std::future::ready(read(&session, &event.payload, event.subject.ends_with(".DISCONNECT")))
        }))
    }
}

fn read(session: &Session, event: &[u8], is_disconnect: bool) -> Option<ServerRefusal> {
    #[derive(Deserialize)]
    struct Event {
        server: Server,
        client: Client,
        reason: String,
    }
    #[derive(Deserialize)]
    struct Server {
        id: String,
        name: String,
    }
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Client {
        id: u64,
        host: String,
        acc: String,
        jwt: String,
        kind: String,
        client_type: String,
    }
    let Event { server, client, reason } = serde_json::from_slice(event).ok()?;
    (!is_disconnect || reason == ACCOUNT_IS_FULL).then(|| ServerRefusal {
        server: server.id,
        server_name: server.name,
        client: client.id,
        address: client.host,
        kind: client.kind,
        client_type: client.client_type,
        account: session.account_named(Some(&client.acc)),
        jwt: client.jwt.into(),
        is_account_full: is_disconnect,
    })
}
