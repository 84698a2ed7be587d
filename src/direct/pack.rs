//! `nsc pull` under a URL resolver: one `key|jwt` message for each account, then an empty one.

use std::time::Duration;

use async_nats::Message;
use bytes::Bytes;
use futures_util::StreamExt;
use tokio::time::Instant;
use tracing::warn;

use super::Direct;
use crate::{
    delivery::Courier,
    model::Failure,
    nats::{LinkState, Session},
    store::AccountFilter,
};

const PAGE: usize = 256;

impl Direct {
    /// `full` resolvers sync through the same queue group, so we are in it only while there are no directories.
    pub(super) async fn answer_packs(&self, courier: &Courier, session: &Session) {
        let until = async |holds: fn(&LinkState) -> bool| {
            let later = || Instant::now() + Duration::from_secs(3600);
            while courier.cluster.link.wait(later(), |link| holds(link).then_some(())).await.is_none() {}
        };
        loop {
            until(|link| link.writable().is_ok() && !link.has_directories()).await;
            let Ok(mut requests) = session.pack_requests().await else { return };
            let answer_each = async {
                while let Some(request) = requests.next().await {
                    if let Err(error) = self.pack(&courier.cluster.name, session, &request).await {
                        warn!(cluster = courier.cluster.name, %error, "a request for all accounts was answered only in part");
                    }
                }
            };
            let noted = courier.cluster.link.note_subscription(session, |listening| listening.for_packs = true);
            tokio::select! {
                _ = async { tokio::join!(noted, answer_each) } => return,
                () = until(LinkState::has_directories) => {}
            }
            courier.cluster.link.update(|link| link.listening.for_packs = false);
        }
    }

    /// After a failure the empty message is left out, so that the asker cannot take a part for the whole.
    async fn pack(&self, cluster: &str, session: &Session, request: &Message) -> Result<(), Failure> {
        let mut filter = AccountFilter {
            clusters: Some(vec![cluster.to_owned()]),
            state: None,
            name: None,
            after: Default::default(),
            limit: PAGE,
        };
        loop {
            let (accounts, more) = self.store.list_accounts(filter.clone()).await?;
            for account in accounts {
                session.reply(request, format!("{}|{}", account.key, account.served.jwt).into()).await?;
                filter.after = (account.key.to_string(), account.cluster);
            }
            if !more {
                return Ok(session.reply(request, Bytes::new()).await?);
            }
        }
    }
}
