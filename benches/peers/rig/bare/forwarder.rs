//! Pushes over HTTP.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http_body_util::BodyExt;
use parking_lot::Mutex;
use serde_json::json;

use super::{Storage, key_in, serve_http, sqlite::Inserter};
use crate::{
    Result,
    claims::Jwt,
    rig::{
        keys::Account,
        log::LogClient,
        nats::{Replies, System},
    },
};

/// As a replica does under load.
const GATHER_FOR: Duration = Duration::from_millis(2);

enum Store {
    Database(Inserter),
    Log(Box<LogClient>, Option<Inserter>),
}

struct Forwarder {
    system: System,
    store: Store,
    servers: usize,
    idle_inboxes: Mutex<Vec<Replies>>,
    receipt: Bytes,
}

pub async fn serve(port: u16, nats_port: u16, servers: usize, storage: Storage) -> Result {
    let database = |gather_for| Inserter::create(format!("bare-{port}.db").as_ref(), gather_for);
    let store = match storage {
        Storage::Log => Store::Log(LogClient::connect(nats_port).await?.into(), None),
        Storage::LogAndDatabase => Store::Log(LogClient::connect(nats_port).await?.into(), Some(database(GATHER_FOR)?)),
        Storage::Database { gather_for } => Store::Database(database(gather_for)?),
    };
    let receipt =
        json!({"delivered": true, "servers": vec![json!({"outcome": "confirmed"}); servers]}).to_string().into();
    let system = System::connect(nats_port).await?;
    let forwarder = Arc::new(Forwarder { system, store, servers, idle_inboxes: Mutex::default(), receipt });
    let shared = forwarder.clone();
    let pushes = serve_http(port, move |request| {
        let (forwarder, key) = (shared.clone(), key_in(&request).to_owned());
        async move { forwarder.push(Account { key, jwt: request.into_body().collect().await?.to_bytes() }).await }
    });
    match &forwarder.store {
        Store::Log(log, inserter) => {
            let keep = async |account| match inserter {
                Some(inserter) => inserter.insert(account).await,
                None => Ok(()),
            };
            tokio::try_join!(pushes, log.follow(keep)).map(drop)
        }
        Store::Database(_) => pushes.await,
    }
}

impl Forwarder {
    async fn push(&self, account: Account) -> Result<Bytes> {
        Jwt::verify(str::from_utf8(&account.jwt)?)?;
        match &self.store {
            Store::Database(inserter) => inserter.insert(account.clone()).await?,
            Store::Log(log, _) => log.store(&account).await?,
        }
        let idle = self.idle_inboxes.lock().pop();
        let mut replies = match idle {
            Some(replies) => replies,
            None => self.system.replies().await?,
        };
        self.system.push_to_all(&account, self.servers, &mut replies).await?;
        self.idle_inboxes.lock().push(replies);
        Ok(self.receipt.clone())
    }
}
