//! What nsc and other programs send straight to the servers' system subjects. It translates, and decides nothing.
//!
//! LIST and DELETE get no answer on purpose: `nsc push --prune` would delete every tenant that the API has made.

mod pack;
mod push;

use std::sync::Arc;

use crate::{
    accounts::Accounts,
    delivery::{Clusters, Courier},
    log::Log,
    store::Store,
};

#[derive(Clone)]
pub struct Direct {
    pub accounts: Arc<Accounts>,
    pub clusters: Arc<Clusters>,
    pub store: Store,
    pub log: Log,
}

impl Direct {
    /// Never returns, and may be dropped at any point.
    pub async fn serve(self, courier: Arc<Courier>) {
        loop {
            let session = courier.cluster.connected().await;
            tokio::select! {
                () = session.closed() => {}
                () = self.take_pushes(&courier, &session) => {}
                () = self.answer_packs(&courier, &session) => {}
            }
            session.closed().await;
        }
    }
}
