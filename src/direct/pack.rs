//! `nsc pull` under a URL resolver: one `key|jwt` message for each account, then an empty one.
//!
//! nsc shows a token that it cannot decode as an error, and reads on. So where it must not store an account, the reason
//! stands in the JWT's place.

use std::time::Duration;

use async_nats::Message;
use bytes::Bytes;
use futures_util::StreamExt;
use tokio::time::timeout;
use tracing::warn;

use super::Direct;
use crate::{
    delivery::{Cluster, Deliverer},
    link::LinkState,
    model::{Account, Code, Failure, State, Versioned, check_account_name},
    nats::Session,
    nsc::NameIndex,
    store::AccountFilter,
};

const PAGE: usize = 256;

/// nsc gives up after a second without a message.
const LONGEST_SILENCE: Duration = Duration::from_millis(500);

impl Direct {
    /// `full` resolvers sync through the same queue group, so we are in it only while there are no directories.
    pub(super) async fn answer_packs(&self, deliverer: &Deliverer, session: &Session) {
        let until = |holds: fn(&LinkState) -> bool| deliverer.cluster.link.until(move |link| holds(link).then_some(()));
        let names = NameIndex::new(self.store.clone());
        loop {
            until(|link| link.writable().is_ok() && !link.has_directories()).await;
            let Ok(mut requests) = session.pack_requests().await else { return };
            let answer_each = async {
                while let Some(request) = requests.next().await {
                    if let Err(error) = self.pack(&deliverer.cluster, &names, session, &request).await {
                        warn!(cluster = deliverer.cluster.name, %error, "a request for all accounts was answered only in part");
                    }
                }
            };
            let noted = async {
                let is_known = deliverer.cluster.link.flush(session).await.is_ok();
                deliverer.cluster.listening.send_modify(|listening| listening.for_packs = is_known);
            };
            tokio::select! {
                _ = async { tokio::join!(noted, answer_each) } => return,
                () = until(LinkState::has_directories) => {}
            }
            deliverer.cluster.listening.send_modify(|listening| listening.for_packs = false);
        }
    }

    /// After a failure the empty message is left out, so that the asker cannot take a part for the whole.
    async fn pack(
        &self,
        cluster: &Cluster,
        names: &NameIndex,
        session: &Session,
        request: &Message,
    ) -> Result<(), Failure> {
        // A resolver sends the hash of what it has, and stores by key.
        let is_for_nsc = request.payload.is_empty();
        if is_for_nsc {
            self.read_names(cluster, names, session, request).await?;
        }
        let mut filter = AccountFilter {
            clusters: Some(vec![cluster.name.clone()]),
            state: None,
            name: None,
            after: Default::default(),
            limit: PAGE,
            ..Default::default()
        };
        loop {
            let (accounts, more) = self.store.list_accounts(filter.clone()).await?;
            // Accounts may have been made or renamed since the last page.
            if is_for_nsc {
                names.refresh(&cluster.name).await?;
            }
            for account in accounts {
                let checked = if is_for_nsc { names.check_pull(cluster, &account).await } else { Ok(()) };
                if let Some(line) = line(&account, checked)? {
                    session.reply(request, line.into()).await?;
                }
                filter.after = (account.key.to_string(), account.cluster);
            }
            if !more {
                return Ok(session.reply(request, Bytes::new()).await?);
            }
        }
    }

    /// The first time, this reads every account. Meanwhile the system account, which is safe to repeat, keeps nsc waiting.
    async fn read_names(
        &self,
        cluster: &Cluster,
        names: &NameIndex,
        session: &Session,
        request: &Message,
    ) -> Result<(), Failure> {
        let mut refreshed = std::pin::pin!(names.refresh(&cluster.name));
        let system = cluster.settings().config.system_account();
        loop {
            if let Ok(outcome) = timeout(LONGEST_SILENCE, &mut refreshed).await {
                return outcome;
            }
            if let Some(Versioned { value, .. }) =
                system.map(|key| self.store.account(&cluster.name, key)).transpose()?.flatten()
                && let Some(line) = line(&value, check_account_name(&value.served.name))?
            {
                session.reply(request, line.into()).await?;
            }
        }
    }
}

fn line(account: &Account, checked: Result<(), Failure>) -> Result<Option<String>, Failure> {
    match checked {
        Ok(()) => Ok(Some(format!("{}|{}", account.key, account.served.jwt))),
        Err(failure) if !matches!(failure.code, Code::NameTaken | Code::InvalidClaims) => Err(failure),
        // A tombstone cannot be renamed, and would make every later pull fail.
        Err(_) if matches!(account.state(), State::Deleted | State::Pending) => Ok(None),
        Err(failure) => {
            warn!(cluster = account.cluster, account = %account.key, %failure, "left an account out of a pull");
            // nsc stops at a message with a second `|`.
            let reason = failure.detail.replace('|', "?");
            Ok(Some(format!("{0}|claimward left out account {0}: {reason}", account.key)))
        }
    }
}
