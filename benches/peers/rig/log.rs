//! A client of the replicas' JetStream that does no work, to show what the servers allow.

use async_nats::{
    ConnectOptions,
    jetstream::{self, Context, consumer::pull::OrderedConfig, stream::Config},
};
use futures_util::TryStreamExt;

use super::keys::{Account, Key};
use crate::Result;

pub struct LogClient(Context);

impl LogClient {
    pub async fn connect(port: u16) -> Result<Self> {
        let options = ConnectOptions::with_credentials(&Key::account("LOG").creds_for(&Key::user("log")))?;
        Ok(Self(jetstream::new(options.connect(format!("nats://127.0.0.1:{port}")).await?)))
    }

    /// As the log is, on three servers.
    pub async fn create_stream(&self) -> Result {
        let (name, subjects) = ("BARE".into(), vec!["bare.*".into()]);
        let config = Config { name, subjects, num_replicas: 3, max_messages_per_subject: 1, ..Default::default() };
        Ok(self.0.create_stream(config).await.map(drop)?)
    }

    /// Only the JWT, and no audit entry.
    pub async fn store(&self, account: &Account) -> Result {
        Ok(self.0.publish(format!("bare.{}", account.key), account.jwt.clone()).await?.await.map(drop)?)
    }

    /// Reads claimward's log to its end, and drops it.
    pub async fn read_through(&self) -> Result {
        let consumer = self.0.get_stream("CLAIMWARD").await?.create_consumer(OrderedConfig::default()).await?;
        let mut messages = consumer.messages().await?;
        while messages.try_next().await?.ok_or("the consumer has ended")?.info()?.pending > 0 {}
        Ok(())
    }
}
