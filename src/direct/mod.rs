//! What nsc and other programs send straight to the servers' system subjects. It translates, and decides nothing.
//!
//! LIST and DELETE get no answer on purpose: `nsc push --prune` would delete every tenant that the API has made.

mod pack;
mod push;

use std::sync::Arc;

use crate::{
    accounts::Accounts,
    delivery::{Clusters, Deliverer},
    log::Log,
    nats::Session,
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
    pub async fn serve(self, deliverer: Arc<Deliverer>) {
        if !deliverer.cluster.has_operator() {
            return std::future::pending().await;
        }
        loop {
            let session = deliverer.cluster.connected().await;
            tokio::select! {
                () = session.closed() => {}
                () = self.take_pushes_as_holder(&deliverer, &session) => {}
                () = self.answer_packs(&deliverer, &session) => {}
            }
            session.closed().await;
            deliverer.cluster.listening.send_replace(Default::default());
        }
    }

    /// Only the lease holder can undo a push.
    async fn take_pushes_as_holder(&self, deliverer: &Arc<Deliverer>, session: &Session) {
        let cluster = &deliverer.cluster;
        loop {
            cluster.link.until(|link| link.pushing()).await;
            tokio::select! {
                () = self.take_pushes(deliverer, session) => return,
                () = cluster.link.until(|link| (!link.is_holder()).then_some(())) => {}
            }
            cluster.listening.send_modify(|listening| listening.for_pushes = false);
        }
    }
}
