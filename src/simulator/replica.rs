//! One claimward process. The decisions are `protocol`'s own, and this stands in for `delivery` and the store.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem::discriminant,
    time::Duration,
};

use tokio::time::Instant;

use super::{
    accounts::Resolver,
    network::{ACCOUNTS, Channel, Connection, Entry, Message, Network, PODS, Reply, Request, Rpc, ToReplica, ToServer},
    servers::Servers,
};
use crate::{
    claims::AccountKey,
    model::{ClusterUrl, Need, Order, Outcome, Process, Version},
    nats::{Ack, LOOKUP_WINDOW},
    protocol::{
        Action, Attempt, Event, HEARTBEAT_EVERY, Heartbeat, Holding, LogView, LookupRace, Membership, Pushed,
        RecentLookups, Retries, Step, StoredLease, Timeouts, View,
    },
};

const DEADLINE: Duration = Duration::from_secs(4);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(3);
const DRIFT_CHECK_EVERY: Duration = Duration::from_secs(10);

/// What survives a crash.
#[derive(Clone, Default)]
pub struct Store {
    pub applied: usize,
    pub generations: [i64; ACCOUNTS],
    pub lease: StoredLease,
    /// The version from which each account is undelivered.
    pub undelivered: BTreeMap<usize, Version>,
    /// Those that are undelivered because a server was away or has drifted. No other replica's word ends that.
    repairs: BTreeSet<usize>,
    versions: [Version; ACCOUNTS],
}

/// All that a process can reach.
pub struct Outside<'a> {
    pub net: &'a mut Network,
    pub servers: &'a mut Servers,
    pub log: &'a [Entry],
    pub keys: &'a [AccountKey; ACCOUNTS],
    pub url: &'a ClusterUrl,
    /// For the other replicas: the receiver, how far it has to have applied the log, and what it is told.
    pub outbox: Vec<(Option<usize>, usize, Rpc)>,
    /// Each account and generation that got a 200.
    pub confirmed: Vec<(usize, i64)>,
    /// The servers that are to load an account.
    pub loads: Vec<(usize, usize)>,
}

pub struct Replica {
    pub index: usize,
    pub run: u64,
    pub store: Store,
    pub membership: Membership,
    pub is_current: bool,
    pub connection: Option<Connection>,
    /// Since when its server has been starting, until the lease holder counts it. It withholds the accounts till then.
    pub unproven_since: Option<Instant>,
    is_alone: bool,
    recent: RecentLookups,
    retries: Retries,
    round: u64,
    /// For each server that a request of the membership machine is out to: when it times out, and what that means.
    requests: BTreeMap<String, (Instant, Event)>,
    deliveries: Vec<Delivery>,
    /// Questions that wait for the log or for the lease, each with its asker and when it is given up.
    questions: Vec<(usize, usize, Rpc, Instant)>,
    /// Answers that wait out a lookup.
    settling: Vec<(usize, u64, LookupRace)>,
    /// When the pass of retries began, and whether one has failed or been passed over.
    pass: Option<(Instant, bool, bool)>,
    speak_at: Instant,
    check_drift_at: Instant,
    tick_at: Instant,
}

struct Delivery {
    id: u64,
    account: usize,
    order: Order,
    attempt: Attempt,
    deadline: Instant,
    race: LookupRace,
    inbox: u64,
    generation: i64,
    wake_at: Instant,
    /// The replicas that have answered, while it is asking.
    answers: Option<BTreeSet<String>>,
    /// The read-back that is under way: each server, and its answer.
    reading: Option<BTreeMap<String, Option<Holding>>>,
}

impl Replica {
    pub fn start(index: usize, is_alone: bool, store: Store, net: &mut Network) -> Self {
        let (run, now) = (net.number(), net.now);
        let me = Process { replica: (!is_alone).then(|| index.to_string()), instance: run.to_string() };
        let timeouts =
            Timeouts { deadline: DEADLINE, absent_after: DEADLINE - Duration::from_millis(300), forget_after: None };
        let log = LogView { stored: store.lease.clone(), ..LogView::default() };
        net.send(Duration::ZERO, Message::Replica { replica: index, run, message: ToReplica::Connect });
        Self {
            index,
            run,
            store,
            membership: Membership::new(me, log, timeouts, now),
            is_current: is_alone,
            connection: None,
            unproven_since: (!is_alone).then_some(now),
            is_alone,
            recent: RecentLookups::new(now, true),
            retries: Retries::new(now),
            round: 0,
            requests: BTreeMap::new(),
            deliveries: Vec::new(),
            questions: Vec::new(),
            settling: Vec::new(),
            pass: None,
            speak_at: now,
            check_drift_at: now,
            tick_at: now,
        }
    }

    /// The generation that a lookup gets.
    pub fn look_up(&mut self, account: usize, keys: &[AccountKey], now: Instant) -> Option<i64> {
        self.recent.note(keys[account], now);
        self.unproven_since.is_none().then_some(self.store.generations[account])
    }

    pub fn receive(&mut self, message: ToReplica, out: &mut Outside) {
        let now = out.net.now;
        match message {
            ToReplica::Tick if now < self.tick_at => return,
            ToReplica::Tick => self.tick(out),
            ToReplica::Connect => self.connect(out),
            ToReplica::Closed(connection) if self.connection == Some(connection) => self.disconnect(out),
            ToReplica::Reply(connection, reply) if self.connection == Some(connection) => self.on_reply(reply, out),
            ToReplica::Closed(_) | ToReplica::Reply(..) => return,
            ToReplica::Apply(length) => self.apply(length, out),
            ToReplica::Saved { failed } => self.handle(Event::Saved { failed }, out),
            ToReplica::Rpc { from, after, rpc } => self.questions.push((from, after, rpc, now + DEADLINE)),
        }
        for (from, after, rpc, until) in std::mem::take(&mut self.questions) {
            if now < until && (self.store.applied < after || !self.answer(from, &rpc, out)) {
                self.questions.push((from, after, rpc, until));
            }
        }
        self.settling.retain_mut(|(asker, attempt, race)| {
            let has_settled = race.lasts_until(&self.recent, now).is_none();
            out.outbox.extend(has_settled.then_some((Some(*asker), 0, Rpc::Settled { attempt: *attempt })));
            !has_settled
        });
        self.retry(out);
        for mut delivery in std::mem::take(&mut self.deliveries) {
            match self.drive(&mut delivery, out) {
                None => self.deliveries.push(delivery),
                Some(is_delivered) => self.pass.iter_mut().for_each(|(_, has_failed, _)| *has_failed |= !is_delivered),
            }
        }
        let settled_at = self.settling.iter_mut().filter_map(|(_, _, race)| race.lasts_until(&self.recent, now));
        let times =
            self.deliveries.iter().map(|delivery| delivery.wake_at).chain(settled_at).chain(self.retries.due_at());
        let next =
            times.chain([self.speak_at]).filter(|&time| time > now).fold(self.membership.next_tick(now), Instant::min);
        if next < self.tick_at || self.tick_at <= now {
            self.tick_at = next;
            out.net.send(next - now, Message::Replica { replica: self.index, run: self.run, message: ToReplica::Tick });
        }
    }

    pub fn handle(&mut self, event: Event, out: &mut Outside) {
        self.membership.handle(event, out.net.now);
        while let Some(action) = self.membership.next_action() {
            self.act(action, out);
        }
    }

    fn act(&mut self, action: Action, out: &mut Outside) {
        let now = out.net.now;
        let (server, request, timed_out) = match action {
            Action::BeginRound => return self.round = out.net.number(),
            Action::CallRoll => return self.publish(None, Request::RollCall { round: self.round }, out),
            Action::Ping => {
                let own = self.connection.map(|connection| out.servers.id(connection.server));
                return self.publish(own, Request::RollCall { round: self.round }, out);
            }
            Action::Reconnect => return self.disconnect(out),
            Action::ReadFacts(server) => (server.clone(), Request::Facts, Event::Facts(server, None)),
            Action::Close(id) => (id.0.clone(), Request::Close(id.1), Event::Closed(id, None)),
            Action::Probe { server, .. } => (server.clone(), Request::Probe, Event::Probed(server, None)),
            Action::CatchUp { server, after } => {
                (0..ACCOUNTS)
                    .filter(|&account| self.store.versions[account] > after)
                    .collect::<Vec<_>>()
                    .into_iter()
                    .for_each(|account| self.mark_for_repair(account));
                return self.handle(Event::CaughtUp(server, Some(after)), out);
            }
            Action::Save { expected, lease } => {
                let delay = out.net.delay(LOOKUP_WINDOW / 2);
                return out.net.send(delay, Message::Save { replica: self.index, run: self.run, expected, lease });
            }
            Action::Retry => return self.retries.hurry(now),
            Action::CheckDrift { .. } => return self.check_drift_at = now,
            Action::Forgot(_) => return,
        };
        self.requests.insert(server.clone(), (now + REQUEST_TIMEOUT, timed_out));
        self.publish(Some(server), request, out);
    }

    fn publish(&self, to: Option<String>, request: Request, out: &mut Outside) {
        if let Some(connection) = self.connection {
            let (delay, channel) = (out.net.delay(Duration::from_millis(50)), Channel::Client(connection.client));
            out.servers.send(out.net, connection.server, channel, delay, ToServer::Publish(connection, to, request));
        }
    }

    fn connect(&mut self, out: &mut Outside) {
        let server = out.net.rng.usize(..PODS);
        if !out.servers.all[server].is_up || out.servers.all[server].is_frozen {
            let message = Message::Replica { replica: self.index, run: self.run, message: ToReplica::Connect };
            return out.net.send(Duration::from_millis(100), message);
        }
        let connection = Connection { replica: self.index, server, client: out.net.number() };
        out.servers.all[server].clients.push((connection, self.run));
        self.connection = Some(connection);
        self.handle(Event::Connected(out.url.clone(), (out.servers.id(server), connection.client)), out);
    }

    /// The server may not notice, as when the connection is stalled.
    fn disconnect(&mut self, out: &mut Outside) {
        (self.connection, self.requests) = (None, BTreeMap::new());
        self.handle(Event::Disconnected, out);
        out.net.send(
            Duration::from_millis(25),
            Message::Replica { replica: self.index, run: self.run, message: ToReplica::Connect },
        );
    }

    fn on_reply(&mut self, reply: Reply, out: &mut Outside) {
        match reply {
            Reply::Answer { round, event } if round == self.round => self.handle(event, out),
            Reply::Answer { .. } => {}
            Reply::Event(event) => {
                let is_awaited = match &event {
                    Event::Facts(server, _) | Event::Closed((server, _), _) | Event::Probed(server, _) => {
                        let is_alike = |(_, timed_out): &(_, Event)| discriminant(timed_out) == discriminant(&event);
                        self.requests.get(server).is_some_and(is_alike) && self.requests.remove(server).is_some()
                    }
                    _ => true,
                };
                if is_awaited {
                    self.handle(event, out);
                }
            }
            Reply::Ack { inbox, server, cache_skipped } => {
                for delivery in self.deliveries.iter_mut().filter(|delivery| delivery.inbox == inbox) {
                    let ack =
                        Ack { server: Some(server.clone()), outcome: Outcome::Confirmed, reason: None, cache_skipped };
                    delivery.attempt.acknowledged(ack);
                }
            }
            Reply::Holding { inbox, server, holding } => {
                let deliveries = self.deliveries.iter_mut().filter(|delivery| delivery.inbox == inbox);
                deliveries
                    .filter_map(|it| it.reading.as_mut()?.get_mut(&server))
                    .for_each(|answer| *answer = Some(holding));
            }
        }
    }

    fn apply(&mut self, length: usize, out: &mut Outside) {
        while self.store.applied < length {
            let (entry, version) = (&out.log[self.store.applied], self.store.applied as Version + 1);
            self.store.applied += 1;
            match entry {
                Entry::Lease(lease) => self.store.lease = StoredLease { version: Some(version), lease: lease.clone() },
                &Entry::Account(account, generation) => {
                    (self.store.generations[account], self.store.versions[account]) = (generation, version);
                    self.mark_undelivered(account);
                    self.retries.note_change(out.net.now);
                }
            }
        }
        self.read_log(out);
    }

    fn read_log(&mut self, out: &mut Outside) {
        let delivered_through =
            self.store.undelivered.values().min().map_or(self.store.applied as Version, |first| first - 1);
        let (stored, is_current) = (self.store.lease.clone(), self.is_current);
        self.handle(Event::Log(LogView { stored, is_current, is_eligible: true, delivered_through }), out);
    }

    fn mark_undelivered(&mut self, account: usize) {
        self.store.undelivered.entry(account).or_insert(self.store.versions[account]);
    }

    fn mark_for_repair(&mut self, account: usize) {
        self.mark_undelivered(account);
        self.store.repairs.insert(account);
    }

    fn tick(&mut self, out: &mut Outside) {
        let now = out.net.now;
        let (late, pending): (BTreeMap<_, _>, _) =
            std::mem::take(&mut self.requests).into_iter().partition(|(_, (at, _))| *at <= now);
        self.requests = pending;
        for (_, timed_out) in late.into_values() {
            self.handle(timed_out, out);
        }
        if now < self.speak_at {
            return self.handle(Event::Tick, out);
        }
        self.speak_at = now + HEARTBEAT_EVERY;
        self.read_log(out);
        if let Some(epoch) = self.membership.epoch().filter(|_| self.membership.is_connected() && !self.is_alone) {
            let (version, roster) = (self.membership.lease_version(), Some(self.membership.roster.snapshot(now)));
            out.outbox.push((None, 0, Rpc::Heartbeat(Heartbeat { epoch, version, revision: 0, roster })));
        }
        if let Some((since, holder)) = self.unproven_since.zip(self.holder()) {
            out.outbox.push((Some(holder), 0, Rpc::Starting { since }));
        }
        for delivery in self.deliveries.iter().filter(|delivery| delivery.answers.is_some()) {
            out.outbox.push((
                None,
                self.store.applied,
                Rpc::Settle { attempt: delivery.id, account: delivery.account },
            ));
        }
        if let Some(own) =
            self.connection.filter(|_| now >= self.check_drift_at && self.membership.pushing_epoch().is_some())
        {
            self.check_drift_at = now + DRIFT_CHECK_EVERY;
            for (server, account) in (0..PODS).flat_map(|server| (0..ACCOUNTS).map(move |account| (server, account))) {
                let loaded = out.servers.all[server].accounts.loaded(account);
                if out.servers.are_routed(own.server, server)
                    && loaded.is_some_and(|it| it < self.store.generations[account])
                {
                    self.mark_for_repair(account);
                    self.retries.hurry(now);
                }
            }
        }
    }

    pub fn holder(&self) -> Option<usize> {
        self.store
            .lease
            .lease
            .holder
            .as_ref()
            .map(|holder| holder.replica.as_ref().map_or(0, |name| name.parse().unwrap()))
    }

    /// Says whether it has been dealt with.
    fn answer(&mut self, from: usize, rpc: &Rpc, out: &mut Outside) -> bool {
        let now = out.net.now;
        match *rpc {
            Rpc::Heartbeat(ref heartbeat) => self.handle(Event::Heartbeat(heartbeat.clone()), out),
            Rpc::Deliver { account, generation, need } => {
                let order =
                    Order { account: out.keys[account], generation, need, waits_for_absent: true, is_repair: false };
                return self.begin(account, order, now + DEADLINE, out);
            }
            Rpc::Settle { attempt, account } => {
                if self.settling.iter().all(|(_, other, _)| *other != attempt) {
                    self.settling.push((
                        from,
                        attempt,
                        LookupRace::new(&self.recent, out.keys[account], Vec::new(), now),
                    ));
                }
            }
            Rpc::Settled { attempt } => {
                let asking = self.deliveries.iter_mut().filter(|delivery| delivery.id == attempt);
                asking
                    .filter_map(|delivery| delivery.answers.as_mut())
                    .for_each(|answers| _ = answers.insert(from.to_string()));
            }
            Rpc::Starting { since } => {
                if self.membership.is_holder() {
                    self.handle(Event::Starting { name: from.to_string(), since }, out);
                }
                if !self.membership.is_holder() || !self.membership.is_saved() {
                    return true;
                }
                // The asker then reads the log to its end.
                out.outbox.push((Some(from), out.log.len(), Rpc::Counted { since }));
            }
            Rpc::Counted { since } => _ = self.unproven_since.take_if(|own| *own == since),
            Rpc::Delivered(account, _) if self.store.repairs.contains(&account) => {}
            Rpc::Delivered(account, generation) => self.note_delivered(account, generation),
        }
        true
    }

    fn note_delivered(&mut self, account: usize, generation: i64) {
        if generation >= self.store.generations[account] {
            self.store.undelivered.remove(&account);
            self.store.repairs.remove(&account);
        }
    }

    /// Says whether this process may push.
    fn begin(&mut self, account: usize, order: Order, deadline: Instant, out: &mut Outside) -> bool {
        let (Some(epoch), now) = (self.membership.pushing_epoch(), out.net.now) else { return false };
        self.deliveries.push(Delivery {
            id: out.net.number(),
            account,
            order,
            attempt: Attempt::new(&order, epoch, deadline, now),
            deadline,
            race: LookupRace::new(&self.recent, order.account, Vec::new(), now),
            inbox: 0,
            generation: 0,
            wake_at: now,
            answers: None,
            reading: None,
        });
        true
    }

    fn retry(&mut self, out: &mut Outside) {
        let now = out.net.now;
        if self.deliveries.iter().any(|delivery| !delivery.order.waits_for_absent) {
            return;
        }
        if let Some((began_at, has_failed, has_left_some)) = self.pass.take() {
            self.retries.note_pass(has_failed, has_left_some || !self.store.undelivered.is_empty(), began_at, now);
        }
        if self.retries.due_at().is_some_and(|time| time <= now) && self.membership.pushing_epoch().is_some() {
            let is_free = |account: &usize| self.deliveries.iter().all(|delivery| delivery.account != *account);
            let (free, taken): (Vec<usize>, Vec<usize>) =
                self.store.undelivered.keys().partition(|account| is_free(account));
            self.pass = Some((now, false, !taken.is_empty()));
            for account in free {
                let (key, generation) = (out.keys[account], self.store.generations[account]);
                let order =
                    Order { account: key, generation, need: Need::Everyone, waits_for_absent: false, is_repair: false };
                self.begin(account, order, now + DEADLINE + LOOKUP_WINDOW, out);
            }
        }
    }

    /// Once it has ended, says whether the account is delivered.
    fn drive(&mut self, delivery: &mut Delivery, out: &mut Outside) -> Option<bool> {
        let (now, account) = (out.net.now, delivery.account);
        let present = self.membership.roster.present(now).filter(|_| !self.is_alone).map(|member| member.name.clone());
        let replicas: BTreeSet<String> = present.filter(|name| *name != self.index.to_string()).collect();
        if let Some(answers) =
            delivery.answers.take_if(|answers| answers.is_superset(&replicas) || now >= delivery.deadline)
        {
            let silent = || crate::model::Failure::undelivered("a replica is silent");
            delivery
                .attempt
                .replicas_answered(true, if answers.is_superset(&replicas) { Ok(answers) } else { Err(silent()) });
        }
        if let Some(answers) =
            delivery.reading.take_if(|it| it.values().all(Option::is_some) || now >= delivery.deadline)
        {
            let answers = answers.into_iter().map(|(server, holding)| (server, holding.ok_or_else(String::new)));
            delivery.attempt.read_back("main", answers.collect(), now);
        }
        while delivery.reading.is_none() {
            let (epoch, roster) = (self.membership.pushing_epoch(), &self.membership.roster);
            let lookups_until = delivery.race.lasts_until(&self.recent, now);
            let view = View { cluster: "main", epoch, roster, replicas: &replicas, lookups_until, is_suspected: false };
            match delivery.attempt.poll(&view, now) {
                Step::AskReplicas { .. } => {
                    delivery.answers = Some(BTreeSet::new());
                    out.outbox.push((None, self.store.applied, Rpc::Settle { attempt: delivery.id, account }));
                }
                step @ (Step::Push { .. } | Step::PushAgain) => {
                    let generation = self.store.generations[account];
                    if matches!(step, Step::Push { .. }) {
                        (delivery.inbox, delivery.generation) = (out.net.number(), generation);
                        delivery.attempt.pushed(Pushed::default(), BTreeSet::new());
                    }
                    self.publish(None, Request::Push { inbox: delivery.inbox, account, generation }, out);
                }
                Step::Load(servers) => {
                    out.loads
                        .extend((0..PODS).filter(|&it| servers.contains(&out.servers.id(it))).map(|it| (it, account)));
                    delivery.attempt.loaded(None, now);
                }
                Step::ReadBack(servers) => {
                    let request = Request::ReadBack { inbox: delivery.inbox, account, generation: delivery.generation };
                    servers.iter().for_each(|server| self.publish(Some(server.clone()), request.clone(), out));
                    (delivery.reading, delivery.wake_at) =
                        (Some(servers.into_iter().map(|id| (id, None)).collect()), delivery.deadline);
                }
                // The model's servers apply one JWT at a time, so there is nothing that a new signature would mend.
                Step::Suspect => assert_ne!(out.servers.all[0].accounts.resolver, Resolver::Url),
                Step::SignAgain => delivery.attempt.signed("main", false, false),
                Step::Wait(until) => {
                    assert!(until > now, "an attempt would spin");
                    delivery.wake_at = until;
                    return None;
                }
                Step::Deposed | Step::Done(Err(_)) => {
                    self.retries.note_change(now);
                    return Some(false);
                }
                Step::Done(Ok(())) => {
                    self.note_delivered(account, delivery.order.generation);
                    out.confirmed.push((account, delivery.order.generation));
                    out.outbox.push((None, 0, Rpc::Delivered(account, delivery.order.generation)));
                    return Some(true);
                }
            }
        }
        None
    }
}
