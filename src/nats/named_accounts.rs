//! What a server without an operator says about the accounts of its nats.conf.

use std::collections::BTreeMap;

use serde_json::json;

use super::{NatsError, Session, replies};
use crate::{claims::AccountRef, model::ConnectionId};

pub struct NamedAccount {
    pub has_jetstream: bool,
    leaf_nodes: u64,
}

impl Session {
    /// `None` if the server has no such account.
    pub async fn named_account(&self, server: &str, account: AccountRef) -> Result<Option<NamedAccount>, NatsError> {
        match replies::data(&self.request_server(server, "ACCOUNTZ", json!({"account": account}).to_string()).await?) {
            Err(NatsError::NoSuchAccount(_)) => Ok(None),
            Err(error) => Err(error),
            Ok(data) => {
                let detail = &data["account_detail"];
                // A server that only routes for an account has an expired placeholder.
                let account = NamedAccount {
                    has_jetstream: detail["jetstream_enabled"] == true,
                    leaf_nodes: detail["leafnode_connections"].as_u64().unwrap_or(0),
                };
                Ok((detail["expired"] != true).then_some(account))
            }
        }
    }

    /// A reload that removes an account leaves its leaf nodes connected, and no account lists them any more.
    pub async fn account_with_lost_leaf_nodes(
        &self,
        server: &str,
        is_meant: impl Fn(AccountRef) -> bool,
    ) -> Result<Option<AccountRef>, NatsError> {
        for (account, before) in self.leaf_nodes(server).await?.into_iter().filter(|(account, _)| is_meant(*account)) {
            let listed = self.named_account(server, account).await?.map_or(0, |account| account.leaf_nodes);
            // Counted again, as one may have left meanwhile.
            if listed < before && self.leaf_nodes(server).await?.get(&account) > Some(&listed) {
                return Ok(Some(account));
            }
        }
        Ok(None)
    }

    async fn leaf_nodes(&self, server: &str) -> Result<BTreeMap<AccountRef, u64>, NatsError> {
        let (leafz, mut counts) =
            (replies::data(&self.request_server(server, "LEAFZ", String::new()).await?)?, BTreeMap::new());
        for leaf in leafz["leafs"].as_array().into_iter().flatten() {
            self.account_named(leaf["account"].as_str()).into_iter().for_each(|it| *counts.entry(it).or_default() += 1);
        }
        Ok(counts)
    }

    /// The account that a client's connection is in.
    pub async fn account_of(&self, (server, client): &ConnectionId) -> Result<AccountRef, NatsError> {
        let options = json!({"cid": client, "auth": true});
        let page = replies::data(&self.request_server(server, "CONNZ", options.to_string()).await?)?;
        let listed = page["connections"].get(0).ok_or(NatsError::Closed)?;
        self.account_named(listed["account"].as_str())
            .ok_or_else(|| NatsError::BadReply("an account whose name has spaces, or more than 64 bytes".into()))
    }

    /// Reads a server's name for an account. It leaves out that of the global account, which with an operator has no users.
    pub(super) fn account_named(&self, shown: Option<&str>) -> Option<AccountRef> {
        match shown.filter(|name| !name.is_empty()) {
            Some(name) => name.parse().ok().filter(|it: &AccountRef| !self.has_operator() || it.key().is_some()),
            None => (!self.has_operator()).then(AccountRef::global),
        }
    }
}
