//! Drives a cluster's [`Membership`]: feeds it the log and the time, and saves the lease. It alone changes the link.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, mpsc, watch},
    time::{Instant, sleep_until},
};
use tracing::{error, info, warn};

use super::{cluster::Cluster, replicas::Replicas};
use crate::{
    clock,
    link::LinkState,
    log::Log,
    model::{self, AuditEntry, ClusterUrl, Failure, Lease, LegacyMembers, LegacyRoster, Receipt, Request, Version},
    nats::{LogThrottle, Session},
    protocol::{Action, Event, LogView, Membership, StoredLease},
    store::{Store, StoreError},
};

pub struct Coordinator {
    cluster: Arc<Cluster>,
    state: watch::Sender<LinkState>,
    /// The current session's actions. The machine has at most a few under way for each server.
    to_session: Mutex<Option<mpsc::UnboundedSender<Action>>>,
    /// The machine has one save under way at most.
    save: Mutex<Option<(Option<Version>, Lease)>>,
    /// Held from reading the store until the machine has the result, so that it never goes back.
    reading: Mutex<LogThrottle>,
    wake: Notify,
}

impl Coordinator {
    pub(super) fn new(cluster: Arc<Cluster>, state: watch::Sender<LinkState>) -> Self {
        let (to_session, save, reading, wake) = Default::default();
        Self { cluster, state, to_session, save, reading, wake }
    }

    pub(super) fn handle(&self, event: Event) {
        self.change(|membership, now| ((), membership.handle(event, now)));
    }

    /// Returns when the machine knows of every change of the lease that the store has.
    pub(super) fn read_lease(&self) {
        let Cluster { name, store, link, log, .. } = &*self.cluster;
        let version = store.record::<Lease>(name).ok().flatten().map(|found| found.version);
        let standing = (version, log.is_current(), log.may_hold_lease());
        let is_known = |view: &LogView| (view.stored.version, view.is_current, view.is_eligible) == standing;
        if version.is_none() || !link.read(|link| is_known(link.log_view())) {
            self.read_log();
        }
    }

    fn read_log(&self) {
        let (Cluster { name, store, log, .. }, mut throttle) = (&*self.cluster, self.reading.lock());
        let view = log_view(name, &self.cluster.settings().record.url, store, log).unwrap_or_else(|error| {
            if throttle.is_due(&error.to_string()) {
                error!(cluster = name, %error, "the lease cannot be read: writes fail, lookups go on");
            }
            let stored = |link: &LinkState| StoredLease { version: link.lease_version(), lease: link.lease().clone() };
            LogView { stored: self.cluster.link.read(stored), ..LogView::default() }
        });
        self.handle(Event::Log(view));
    }

    /// Starts a session's events, and returns its actions.
    pub(super) fn connected(&self, session: &Session, url: ClusterUrl) -> mpsc::UnboundedReceiver<Action> {
        let (sender, actions) = mpsc::unbounded_channel();
        *self.to_session.lock() = Some(sender);
        self.handle(Event::Connected(url, session.connection()));
        actions
    }

    /// Others get a session only once a server has answered over it.
    pub(super) fn share_session(&self, session: &Session) {
        self.state.send_modify(|state| state.session = Ok(session.clone()));
    }

    pub(super) fn disconnected(&self, reason: &str) {
        self.state.send_modify(|state| state.session = Err(reason.to_owned()));
        *self.to_session.lock() = None;
        self.handle(Event::Disconnected);
    }

    /// Never returns.
    pub(super) async fn run(&self) {
        let (mut log, mut settings) = (self.cluster.log.changes(), self.cluster.settings_changes());
        let keep_time = async {
            loop {
                self.read_log();
                let tick_at = self.cluster.link.read(|link| link.next_tick(Instant::now()));
                tokio::select! {
                    () = sleep_until(tick_at) => {}
                    _ = log.changed() => {}
                    _ = settings.changed() => self.handle(Event::Configured(self.cluster.settings().timeouts())),
                }
            }
        };
        tokio::join!(keep_time, self.keep_saving(), self.keep_logging());
    }

    /// Does what only the holder may do to the roster, and returns when the lease has it.
    pub(super) async fn change_roster(&self, request: &Request, deadline: Instant) -> Result<Receipt, Failure> {
        match request {
            Request::Forget(server) => {
                self.change(|membership, now| (membership.forget(server, now).err(), true)).map_or(Ok(()), Err)?
            }
            Request::Starting { name, age } => {
                let since = Instant::now().checked_sub(*age).unwrap_or_else(Instant::now);
                self.handle(Event::Starting { name: name.clone(), since });
            }
            Request::Deliver(_) | Request::Adopt(_) => {}
        }
        let saved = self.cluster.link.wait(deadline, |link| (link.is_holder() && link.is_saved()).then_some(())).await;
        saved.map(|()| Receipt::default()).ok_or_else(|| Replicas::of(&self.cluster).why_no_holder())
    }

    /// Gives the lease up, so that the next holder need not wait for it to run out.
    pub(super) async fn resign(&self, deadline: Instant) {
        self.cluster.link.read(|link| link.session.iter().for_each(Session::close));
        self.handle(Event::Stop);
        if self.cluster.log.is_current() && self.cluster.store.fault().is_none() {
            self.cluster.link.wait(deadline, |link| (!link.is_holder()).then_some(())).await;
        }
    }

    fn change<T>(&self, change: impl FnOnce(&mut Membership, Instant) -> (T, bool)) -> T {
        let mut result = None;
        self.state.send_if_modified(|state| {
            let (value, has_changed) = change(&mut state.membership, Instant::now());
            // Under the lock, so that actions keep their order.
            std::iter::from_fn(|| state.membership.next_action()).for_each(|action| self.dispatch(action));
            result = Some(value);
            has_changed
        });
        result.expect("send_if_modified runs its closure")
    }

    fn dispatch(&self, action: Action) {
        let Cluster { name, log, wakeups, .. } = &*self.cluster;
        match action {
            Action::Retry => wakeups.retry_now.notify_one(),
            Action::CheckDrift { is_suspicious } => wakeups.check_drift(is_suspicious),
            Action::Save { expected, lease } => {
                *self.save.lock() = Some((expected, lease));
                self.wake.notify_one();
            }
            Action::Forgot(server) => {
                warn!(cluster = name, server, "forgot a server that has been absent for forget_after");
                log.note(AuditEntry::own(clock::now(), model::Action::ForgetServer).on(name, None).detail(server));
            }
            // A session that has ended tells the machine so.
            action => _ = self.to_session.lock().as_ref().and_then(|session| session.send(action).ok()),
        }
    }

    async fn keep_saving(&self) {
        let (Cluster { name, log, .. }, mut throttle) = (&*self.cluster, LogThrottle::default());
        loop {
            self.wake.notified().await;
            let Some((expected, lease)) = self.save.lock().take() else { continue };
            let saved = log.compare_and_set(name, expected, lease, None).await;
            if let Some(error) = saved.as_ref().err().filter(|error| throttle.is_due(&error.detail)) {
                warn!(cluster = name, %error, "the lease could not be stored; will try again");
            }
            self.read_log();
            self.handle(Event::Saved { failed: !matches!(saved, Ok(true)) });
        }
    }

    async fn keep_logging(&self) {
        let (cluster, link) = (&self.cluster.name, &self.cluster.link);
        let summary = |link: &LinkState| {
            let holder = link.lease().holder.as_ref().and_then(|holder| holder.replica.clone());
            (holder, link.roster.present(Instant::now()).count(), link.roster.absent(Instant::now()))
        };
        let mut logged = link.read(summary);
        loop {
            let now = link.until(|link| Some(summary(link)).filter(|now| *now != logged)).await;
            let (holder, present, absent) = &now;
            match *holder == logged.0 {
                true => info!(cluster, present, ?absent, "the list of servers has changed"),
                false => info!(cluster, holder, "the lease has changed hands"),
            }
            logged = now;
        }
    }
}

pub(super) fn log_view(cluster: &str, url: &ClusterUrl, store: &Store, log: &Log) -> Result<LogView, StoreError> {
    let stored = || match store.record::<Lease>(cluster)? {
        Some(found) => Ok(StoredLease { version: Some(found.version), lease: found.value }),
        None => {
            let own = store.record::<LegacyRoster>(cluster)?.map(|found| found.value);
            let shared = store.record::<LegacyMembers>(cluster)?.map(|found| found.value);
            Ok(StoredLease { version: None, lease: Lease::first(own, shared) })
        }
    };
    let stored = match stored() {
        Err(StoreError::Damaged(_))
            if !log.repairs_damage() || store.unchecked_version::<Lease>(cluster)?.is_none() =>
        {
            StoredLease {
                version: store.unchecked_version::<Lease>(cluster)?,
                lease: Lease::in_place_of_a_damaged_one(url.clone()),
            }
        }
        stored => stored?,
    };
    let (is_current, is_eligible) = (log.is_current(), log.may_hold_lease());
    Ok(LogView { stored, is_current, is_eligible, delivered_through: store.delivered_through(cluster)? })
}
