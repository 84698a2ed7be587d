//! A client of the replicas' JetStream that does no work, to show what the servers allow.

use async_nats::{
    Client, ConnectOptions,
    jetstream::{
        self, Context, Message,
        consumer::{
            DeliverPolicy,
            pull::{Ordered, OrderedConfig},
        },
        message::PublishMessage,
        stream::Config,
    },
};
use futures_util::TryStreamExt;

use super::keys::{Account, Key};
use crate::Result;

/// As the replicas' user.
pub async fn connect(port: u16) -> Result<Client> {
    let options = ConnectOptions::with_credentials(&Key::account("LOG").creds_for(&Key::user("log")))?;
    Ok(options.connect(format!("nats://127.0.0.1:{port}")).await?)
}

pub struct LogClient(Context);

impl LogClient {
    pub async fn connect(port: u16) -> Result<Self> {
        Ok(Self(jetstream::new(connect(port).await?)))
    }

    /// As the log is, on three servers.
    pub async fn create_stream(&self) -> Result {
        let (name, subjects) = ("BARE".into(), vec!["bare.*".into()]);
        let config = Config { name, subjects, num_replicas: 3, max_messages_per_subject: 1, ..Default::default() };
        Ok(self.0.create_stream(config).await.map(drop)?)
    }

    /// A compare-and-set of the JWT, with no audit entry.
    pub async fn store(&self, account: &Account) -> Result {
        let if_new = PublishMessage::build().payload(account.jwt.clone()).expected_last_subject_sequence(0);
        Ok(self.0.send_publish(format!("bare.{}", account.key), if_new).await?.await.map(drop)?)
    }

    /// Reads what [`Self::store`] writes from now on. It returns only if it fails.
    pub async fn follow(&self, keep: impl AsyncFn(Account) -> Result) -> Result {
        let account = |message: Message| Account {
            key: message.subject.trim_start_matches("bare.").to_owned(),
            jwt: message.message.payload,
        };
        let accounts = self.messages_of("BARE", DeliverPolicy::New).await?.map_ok(account).err_into();
        accounts.try_for_each_concurrent(None, |account| keep(account)).await?;
        Err("the consumer has ended".into())
    }

    /// Reads claimward's log to its end, and drops it.
    pub async fn read_through(&self) -> Result {
        let mut messages = self.messages_of("CLAIMWARD", DeliverPolicy::All).await?;
        while messages.try_next().await?.ok_or("the consumer has ended")?.info()?.pending > 0 {}
        Ok(())
    }

    async fn messages_of(&self, stream: &str, deliver_policy: DeliverPolicy) -> Result<Ordered> {
        let config = OrderedConfig { deliver_policy, ..Default::default() };
        Ok(self.0.get_stream(stream).await?.create_consumer(config).await?.messages().await?)
    }
}
