//! Sends an account's current JWT, and keeps it from overlapping with an older one.
//!
//! A server with a directory applies the pushes of different connections side by side. It can so end with the older
//! JWT in force, and ignore the newer one as unchanged. A read-back does not always show that.
//!
//! So a replica asks the others before it pushes, and each answers when its pushes of earlier generations have landed.
//! The earliest generation never waits for a later one, so a burst of writes cannot starve it.

use std::collections::HashMap;

use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, timeout_at},
};
use tracing::warn;

use super::{Courier, replicas::late};
use crate::{
    claims::AccountKey,
    model::{Account, Failure, Question, TokenDigest},
    nats::{LinkState, NatsError, Replies},
};

#[derive(Default)]
pub(super) struct Overlaps {
    /// Each is signed again at its next delivery, if a server has loaded it.
    suspected: Mutex<HashMap<AccountKey, Suspicion>>,
    /// The generations that have been read for a push, and are not queued yet.
    intended: watch::Sender<HashMap<AccountKey, i64>>,
    /// The latest generation for which all replicas have answered. It saves a burst of writes from asking each time.
    cleared: Mutex<Option<(AccountKey, i64)>>,
}

struct Suspicion {
    /// The generation that signing again has made. The suspicion stays until that one is confirmed.
    remedy: Option<i64>,
    /// What somebody else has pushed, if no other JWT was under way. Should we serve the same, no overlap does harm.
    pushed_directly: Option<TokenDigest>,
}

impl Overlaps {
    pub fn suspect(&self, key: AccountKey, pushed_directly: Option<TokenDigest>) {
        let mut suspected = self.suspected.lock();
        let is_alone = suspected.get(&key).is_none_or(|earlier| earlier.pushed_directly == pushed_directly);
        suspected.insert(key, Suspicion { remedy: None, pushed_directly: pushed_directly.filter(|_| is_alone) });
    }

    pub fn suspects(&self, account: &Account) -> bool {
        self.suspected.lock().get(&account.key).is_some_and(|suspicion| {
            suspicion.remedy.is_none_or(|remedy| account.generation < remedy)
                && suspicion.pushed_directly != Some(TokenDigest::of(account.served.jwt.as_bytes()))
        })
    }

    pub fn note_signed_again(&self, account: &Account) {
        if let Some(suspicion) = self.suspected.lock().get_mut(&account.key) {
            suspicion.remedy.get_or_insert(account.generation);
        }
    }

    /// A suspicion that arose during the read-back stays.
    pub fn note_confirmed(&self, account: &Account, was_suspected: bool) {
        if was_suspected || !self.suspects(account) {
            self.acquit(account.key);
        }
    }

    pub fn acquit(&self, key: AccountKey) {
        self.suspected.lock().remove(&key);
    }

    /// Returns when no push of an earlier generation is waiting to be queued.
    pub async fn none_intended_before(&self, key: AccountKey, generation: i64) {
        let is_clear = |intended: &HashMap<_, i64>| intended.get(&key).is_none_or(|&own| own >= generation);
        // The sender lives as long as `self`.
        self.intended.subscribe().wait_for(is_clear).await.ok();
    }
}

struct Intent<'a>(&'a Overlaps, AccountKey);

impl<'a> Intent<'a> {
    /// Until the generation is known, it counts as earlier than any.
    fn declare(overlaps: &'a Overlaps, key: AccountKey) -> Self {
        let intent = Self(overlaps, key);
        intent.narrow_to(0);
        intent
    }

    fn narrow_to(&self, generation: i64) {
        self.0.intended.send_modify(|intended| _ = intended.insert(self.1, generation));
    }
}

impl Drop for Intent<'_> {
    fn drop(&mut self) {
        self.0.intended.send_modify(|intended| _ = intended.remove(&self.1));
    }
}

impl Courier {
    /// Only for stored accounts, which bounds the set.
    pub fn note_direct_push(&self, key: AccountKey, jwt: &[u8]) -> Result<(), Failure> {
        let owed = self.store.owed(&self.cluster.name, key);
        let is_alone = matches!(owed, Ok(None));
        self.overlaps.suspect(key, is_alone.then(|| TokenDigest::of(jwt)));
        Ok(owed.map(drop)?)
    }

    /// For a direct push that another replica has taken in, so that no delivery here ends the suspicion.
    pub fn note_served_as_pushed(&self, key: AccountKey) -> Result<(), Failure> {
        self.overlaps.note_confirmed(&self.current(key)?, false);
        Ok(())
    }

    /// Sends nothing that a server distrusts: a `full` resolver would write it over its good file, and say 200.
    pub async fn push(
        &self,
        replies: &Replies,
        key: AccountKey,
        deadline: Instant,
    ) -> Result<Result<Account, NatsError>, Failure> {
        let cluster = &self.cluster;
        cluster.await_log(replies.session(), Instant::now()).await?;
        let turn = timeout_at(deadline, self.sending.take(key)).await;
        let _turn = turn.map_err(|_| late("earlier pushes of the account have not left yet"))?;
        // One connection's pushes are applied in order, and a URL resolver's all are.
        let could_overlap = cluster.replica.is_some() && cluster.link.read(LinkState::has_directories);
        let intent = could_overlap.then(|| Intent::declare(&self.overlaps, key));
        let account = self.current(key)?;
        if cluster.is_distrusted(&account) {
            return Ok(Ok(account));
        }
        if let Some(intent) = &intent {
            intent.narrow_to(account.generation);
            self.await_earlier_pushes(&account, deadline).await?;
            cluster.await_log(replies.session(), Instant::now()).await?;
        }
        Ok(replies.push(key, &account.served.jwt).await.map(|()| account))
    }

    async fn await_earlier_pushes(&self, account: &Account, deadline: Instant) -> Result<(), Failure> {
        let (Self { cluster, overlaps, store, .. }, &Account { key, generation, .. }) = (self, account);
        let is_cleared = generation == 1 || *overlaps.cleared.lock() == Some((key, generation));
        // A suspected one is signed again anyway, and one that is delivered has had every replica's word.
        if is_cleared || overlaps.suspects(account) || store.owed(&cluster.name, key)?.is_none() {
            return Ok(());
        }
        // A silent replica must not keep a revocation from the servers. But forcing a remedy would call for another.
        let is_remedy =
            overlaps.suspected.lock().get(&key).is_some_and(|suspicion| suspicion.remedy == Some(generation));
        let force_at = Instant::now() + cluster.settings().config.deadline / 4;
        let may_force = !is_remedy && force_at < deadline;
        let question = |servers| Question::Landed { account: key, generation, servers };
        match cluster.ask_replicas(if may_force { force_at } else { deadline }, question).await {
            Ok(_) => *overlaps.cleared.lock() = Some((key, generation)),
            Err(error) if may_force => {
                warn!(cluster = cluster.name, account = %key, %error, "pushing without the other replicas' word");
                overlaps.suspect(key, None);
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }
}
