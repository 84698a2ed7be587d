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
            let Ok(requests) = session.pack_requests().await else { return };
            let answer = |request| async move {
                if let Err(error) = self.pack(&courier.cluster.name, session, &request).await {
                    warn!(cluster = courier.cluster.name, %error, "a request for all accounts was answered only in part");
                }
            };
            tokio::select! {
                () = requests.for_each(answer) => return,
                () = until(LinkState::has_directories) => {}
            }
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
