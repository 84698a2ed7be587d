//! Servers, replicas and their log, and the promise that is checked after every step.

use std::time::Duration;

use tokio::time::Instant;

use super::{
    accounts::Resolver,
    network::{ACCOUNTS, Entry, Message, Network, PODS, Rpc, ToReplica},
    replica::{Outside, Replica, Store},
    servers::Servers,
};
use crate::{
    claims::{AccountKey, OperatorKey},
    model::{ClusterUrl, Need, Version},
};

/// The same in every schedule.
pub struct Constants {
    pub keys: [AccountKey; ACCOUNTS],
    pub operator: OperatorKey,
    pub url: ClusterUrl,
    pub start: Instant,
}

pub struct Pod {
    pub replica: Replica,
    pub is_up: bool,
    /// What has arrived while it is frozen.
    pub frozen: Option<Vec<ToReplica>>,
    /// It reaches neither the log nor the other replicas.
    pub is_cut_off: bool,
}

pub struct World<'a> {
    pub net: Network,
    pub servers: Servers,
    /// One alone, or one beside each server.
    pub pods: Vec<Pod>,
    pub log: Vec<Entry>,
    /// Of each account, the latest generation that is committed, and the latest that got a 200.
    pub committed: [i64; ACCOUNTS],
    pub confirmed: [i64; ACCOUNTS],
    pub confirmations: usize,
    pub is_traced: bool,
    lease_version: Option<Version>,
    constants: &'a Constants,
}

impl<'a> World<'a> {
    pub fn new(seed: u64, constants: &'a Constants, is_traced: bool) -> Self {
        let mut net = Network::new(seed, constants.start);
        let resolver = [Resolver::Url, Resolver::Url, Resolver::Full, Resolver::Cache][net.rng.usize(..4)];
        let is_alone = net.one_in(5);
        let pod = |index| Pod {
            replica: Replica::start(index, is_alone, Store::default(), &mut net),
            is_up: true,
            frozen: None,
            is_cut_off: false,
        };
        let pods = (0..if is_alone { 1 } else { PODS }).map(pod).collect();
        let (servers, log) = (Servers::new(resolver, constants.operator), Vec::new());
        let (committed, confirmed) = Default::default();
        let mut world = Self {
            net,
            servers,
            pods,
            log,
            committed,
            confirmed,
            confirmations: 0,
            is_traced,
            lease_version: None,
            constants,
        };
        world.trace(|| format!("{resolver:?} resolvers, alone: {is_alone}"));
        (0..world.pods.len()).for_each(|replica| world.reach_log(replica));
        world
    }

    pub fn is_alone(&self) -> bool {
        self.pods.len() == 1
    }

    pub fn trace(&self, line: impl FnOnce() -> String) {
        if self.is_traced {
            eprintln!("{:>9.3} {}", (self.net.now - self.constants.start).as_secs_f64(), line());
        }
    }

    /// Fails if a server enforces less than was answered with 200.
    pub fn run_for(&mut self, period: Duration) -> Result<(), String> {
        let until = self.net.now + period;
        while let Some(message) = self.net.next(until) {
            self.trace(|| format!("{message:?}"));
            match message {
                Message::Server { server, run, channel, message } => {
                    self.servers.receive(&mut self.net, server, run, channel, message)
                }
                Message::Replica { replica, run, message } if self.pods[replica].replica.run == run => {
                    self.tell(replica, message)
                }
                Message::Replica { .. } => {}
                Message::Save { replica, run, expected, lease } => {
                    // A write that is not acknowledged may be stored all the same.
                    let is_in_doubt = self.pods[replica].is_cut_off || (!self.is_alone() && self.net.one_in(30));
                    let is_stored = expected == self.lease_version && (!is_in_doubt || self.net.rng.bool());
                    if is_stored {
                        self.lease_version = Some(self.log.len() as Version + 1);
                        self.append(Entry::Lease(lease), replica);
                    }
                    let message = ToReplica::Saved { failed: is_in_doubt || !is_stored };
                    self.net.send(
                        Duration::from_millis(if is_in_doubt { 1000 } else { 1 }),
                        Message::Replica { replica, run, message },
                    );
                }
            }
            self.check()?;
        }
        Ok(())
    }

    pub fn check(&self) -> Result<(), String> {
        for (index, server) in self.servers.all.iter().enumerate().filter(|(_, it)| it.is_up && !it.is_excused) {
            for (account, &confirmed) in self.confirmed.iter().enumerate() {
                if let Some(older) = server.accounts.enforced(account).filter(|&enforced| enforced < confirmed) {
                    return Err(format!(
                        "generation {confirmed} of account {account} got a 200, and server {index} enforces {older}"
                    ));
                }
            }
        }
        Ok(())
    }

    /// A revocation through a replica, which commits it and asks the lease holder that it knows of.
    pub fn write(&mut self, replica: usize, account: usize) {
        let Pod { is_up: true, frozen: None, is_cut_off: false, .. } = self.pods[replica] else { return };
        self.committed[account] += 1;
        self.append(Entry::Account(account, self.committed[account]), replica);
        let rpc = Rpc::Deliver { account, generation: self.committed[account], need: Need::Everyone };
        // The lease may change hands while the request is on its way, so it can reach any replica.
        let holder = self.pods[replica].replica.holder().filter(|_| !self.net.one_in(4));
        let holder = holder.unwrap_or_else(|| self.net.rng.usize(..self.pods.len()));
        self.send(replica, Some(holder), self.log.len(), rpc);
    }

    /// A client connects, and its server asks the replica beside it unless it has the account.
    pub fn connect_client(&mut self, server: usize, account: usize) {
        let (state, index) = (&mut self.servers.all[server], if self.pods.len() == 1 { 0 } else { server });
        if state.is_up
            && !state.is_frozen
            && !state.accounts.load(account)
            && let Pod { is_up: true, frozen: None, replica, .. } = &mut self.pods[index]
        {
            let now = self.net.now;
            if let Some(generation) = replica.look_up(account, &self.constants.keys, now) {
                self.servers.answer_lookup(&mut self.net, server, account, generation, now);
            }
        }
    }

    pub fn reach_log(&mut self, replica: usize) {
        self.pods[replica].is_cut_off = false;
        self.pods[replica].replica.is_current = true;
        self.tell(replica, ToReplica::Apply(self.log.len()));
    }

    pub fn tell(&mut self, replica: usize, message: ToReplica) {
        match &mut self.pods[replica] {
            Pod { is_up: false, .. } => {}
            Pod { is_cut_off: true, .. } if matches!(message, ToReplica::Apply(_)) => {}
            Pod { frozen: Some(backlog), .. } => backlog.push(message),
            _ => self.with_replica(replica, |process, out| process.receive(message, out)),
        }
    }

    pub fn with_replica(&mut self, replica: usize, step: impl FnOnce(&mut Replica, &mut Outside)) {
        let Self { net, servers, log, constants: Constants { keys, url, .. }, .. } = self;
        let (outbox, confirmed, loads) = Default::default();
        let mut out = Outside { net, servers, log, keys, url, outbox, confirmed, loads };
        step(&mut self.pods[replica].replica, &mut out);
        let Outside { outbox, confirmed, loads, .. } = out;
        for (account, generation) in confirmed {
            self.trace(|| format!("200 from replica {replica} for generation {generation} of account {account}"));
            (self.confirmed[account], self.confirmations) =
                (self.confirmed[account].max(generation), self.confirmations + 1);
        }
        outbox.into_iter().for_each(|(to, after, rpc)| self.send(replica, to, after, rpc));
        loads.into_iter().for_each(|(server, account)| self.connect_client(server, account));
    }

    /// The writer has it at once, and each other replica some time later.
    fn append(&mut self, entry: Entry, writer: usize) {
        self.log.push(entry);
        for replica in (0..self.pods.len()).filter(|&replica| replica != writer) {
            let (delay, run) = (self.net.delay(Duration::from_millis(1500)), self.pods[replica].replica.run);
            self.net.send(delay, Message::Replica { replica, run, message: ToReplica::Apply(self.log.len()) });
        }
        self.tell(writer, ToReplica::Apply(self.log.len()));
    }

    /// To one replica, or to all others. It may be lost or late.
    fn send(&mut self, from: usize, to: Option<usize>, after: usize, rpc: Rpc) {
        for replica in (0..self.pods.len()).filter(|&replica| to.map_or(replica != from, |to| to == replica)) {
            let is_lost = self.pods[from].is_cut_off || self.pods[replica].is_cut_off || self.net.one_in(50);
            if replica == from || !is_lost {
                let (delay, run) = (self.net.delay(Duration::from_millis(300)), self.pods[replica].replica.run);
                self.net.send(
                    delay,
                    Message::Replica { replica, run, message: ToReplica::Rpc { from, after, rpc: rpc.clone() } },
                );
            }
        }
    }
}
