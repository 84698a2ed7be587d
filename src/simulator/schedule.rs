//! One seeded run: writes and logins among faults, and then calm, in which everything has to converge.

use std::time::Duration;

use super::{
    accounts::Resolver,
    network::{ACCOUNTS, PODS, ToReplica},
    replica::Replica,
    world::World,
};
use crate::protocol::Event;

const STEPS: usize = 30;

/// Messages are still lost then, so several retries in a row can fail, with the longest pause between them.
const CONVERGES_WITHIN: Duration = Duration::from_secs(300);

#[derive(Debug, Clone, Copy, PartialEq)]
enum Fault {
    KillServer(usize),
    StopServer(usize),
    FreezeServer(usize),
    CutRoute(usize, usize),
    Partition(usize),
    KillReplica(usize),
    StopReplica(usize),
    FreezeReplica(usize),
    /// From the log and the other replicas.
    CutOffReplica(usize),
    /// What a connection carries is stuck, and arrives in the end unless the server has closed it.
    Stall {
        server: usize,
        client: u64,
    },
}

pub fn run(world: &mut World) -> Result<(), String> {
    // Every server is known before anything goes wrong. One that was never seen is outside the promise.
    let knows_all = |world: &World| {
        world.pods[0].replica.store.lease.lease.servers.iter().filter(|it| !it.id.is_empty()).count() == PODS
    };
    until(world, "the lease has every server", knows_all)?;
    let mut faults: Vec<Fault> = Vec::new();
    for _ in 0..STEPS {
        let (pod, account) = (world.net.rng.usize(..PODS), world.net.rng.usize(..ACCOUNTS));
        match world.net.rng.u8(..10) {
            0..4 => world.write(pod % world.pods.len(), account),
            4..6 => world.connect_client(pod, account),
            6 if !faults.is_empty() => {
                let ended = faults.swap_remove(world.net.rng.usize(..faults.len()));
                end(world, ended);
            }
            6 => {}
            7 if world.net.one_in(3) => forget(world, pod),
            _ if faults.len() >= 2 => end(world, faults.remove(0)),
            _ => faults.extend(begin(world, pod, &faults)),
        }
        world.check()?;
        let pause = if world.net.rng.bool() { world.net.rng.u64(..30) } else { world.net.rng.u64(..1500) };
        world.run_for(Duration::from_millis(pause))?;
    }
    faults.into_iter().for_each(|fault| end(world, fault));
    let is_whole = |world: &World| {
        let holds = |account| {
            world
                .servers
                .all
                .iter()
                .all(|it| it.accounts.enforced(account).is_none_or(|it| it == world.committed[account]))
        };
        let holders: Vec<_> =
            world.pods.iter().map(|pod| &pod.replica).filter(|it| it.membership.is_holder()).collect();
        (0..ACCOUNTS).all(holds)
            && world.confirmed == world.committed
            && matches!(holders[..], [holder] if holder.store.undelivered.is_empty() && holder.membership.roster.present(world.net.now).count() == PODS)
            && world.pods.iter().all(|pod| pod.replica.unproven_since.is_none())
    };
    until(world, "everything has converged", is_whole)
}

fn until(world: &mut World, what: &str, condition: impl Fn(&World) -> bool) -> Result<(), String> {
    let give_up = world.net.now + CONVERGES_WITHIN;
    while !condition(world) {
        if world.net.now > give_up {
            world.pods.iter().for_each(|pod| world.trace(|| format!("{:#?}", pod.replica.membership)));
            return Err(format!("gave up waiting until {what}"));
        }
        world.run_for(Duration::from_millis(100))?;
    }
    Ok(())
}

fn begin(world: &mut World, server: usize, others: &[Fault]) -> Option<Fault> {
    // Half of a replica's faults are the lease holder's.
    let holder = world.pods[0].replica.holder().filter(|_| world.net.rng.bool());
    let replica = holder.unwrap_or(server % world.pods.len());
    let (state, pod) = (&world.servers.all[server], &world.pods[replica]);
    let (server_runs, replica_runs) = (state.is_up && !state.is_frozen, pod.is_up && pod.frozen.is_none());
    let fault = match world.net.rng.u8(..12) {
        0 if server_runs => Fault::KillServer(server),
        1 if server_runs => Fault::StopServer(server),
        2 if server_runs => Fault::FreezeServer(server),
        3 => Fault::CutRoute(server, (server + 1) % PODS),
        4 => Fault::Partition(server),
        5 if replica_runs => Fault::KillReplica(replica),
        6 if replica_runs => Fault::StopReplica(replica),
        7 if replica_runs => Fault::FreezeReplica(replica),
        8 | 9 if !world.is_alone() && !pod.is_cut_off => Fault::CutOffReplica(replica),
        10 | 11 => pod.replica.connection.map(|own| Fault::Stall { server: own.server, client: own.client })?,
        _ => return None,
    };
    if others.contains(&fault) {
        return None;
    }
    world.trace(|| format!("begins: {fault:?}"));
    match fault {
        Fault::KillServer(server) => world.servers.stop(&mut world.net, server, false),
        Fault::StopServer(server) => {
            excuse(world, server);
            world.servers.stop(&mut world.net, server, true);
        }
        Fault::FreezeServer(server) => world.servers.all[server].is_frozen = true,
        Fault::CutRoute(a, b) => _ = world.servers.cut.insert((a.min(b), a.max(b))),
        Fault::Partition(a) => world.servers.cut.extend((0..PODS).filter(|&b| b != a).map(|b| (a.min(b), a.max(b)))),
        Fault::KillReplica(replica) => world.pods[replica].is_up = false,
        Fault::StopReplica(replica) => {
            world.with_replica(replica, |process, out| process.handle(Event::Stop, out));
            world.pods[replica].is_up = false;
        }
        Fault::FreezeReplica(replica) => world.pods[replica].frozen = Some(Vec::new()),
        // It takes a replica seconds to find out, so some never do.
        Fault::CutOffReplica(replica) => {
            (world.pods[replica].is_cut_off, world.pods[replica].replica.is_current) = (true, !world.net.one_in(3))
        }
        Fault::Stall { client, .. } => _ = world.servers.stalled.insert(client),
    }
    Some(fault)
}

fn end(world: &mut World, fault: Fault) {
    world.trace(|| format!("ends: {fault:?}"));
    match fault {
        Fault::KillServer(server) | Fault::StopServer(server) => {
            // A server does not start until its resolver answers.
            if !world.is_alone() {
                [Fault::KillReplica(server), Fault::FreezeReplica(server)]
                    .into_iter()
                    .for_each(|fault| end(world, fault));
                world.pods[server].replica.unproven_since = Some(world.net.now);
            }
            world.servers.start(&mut world.net, server);
        }
        Fault::FreezeServer(server) | Fault::Stall { server, .. } => {
            match fault {
                Fault::Stall { client, .. } => _ = world.servers.stalled.remove(&client),
                _ => world.servers.all[server].is_frozen = false,
            }
            world.servers.resume(&mut world.net, server);
        }
        Fault::CutRoute(a, b) => _ = world.servers.cut.remove(&(a.min(b), a.max(b))),
        Fault::Partition(a) => world.servers.cut.retain(|&(one, other)| one != a && other != a),
        Fault::KillReplica(replica) | Fault::StopReplica(replica) if !world.pods[replica].is_up => {
            let (store, is_alone) = (world.pods[replica].replica.store.clone(), world.is_alone());
            world.pods[replica].replica = Replica::start(replica, is_alone, store, &mut world.net);
            world.pods[replica].is_up = true;
            if !world.pods[replica].is_cut_off {
                world.reach_log(replica);
            }
        }
        Fault::KillReplica(_) | Fault::StopReplica(_) => {}
        Fault::FreezeReplica(replica) => {
            // Its timers fire first, and what it has missed of the log may take a moment.
            let backlog = world.pods[replica].frozen.take().unwrap_or_default();
            let (entries, rest): (Vec<_>, Vec<_>) =
                backlog.into_iter().partition(|it| matches!(it, ToReplica::Apply(_)));
            [ToReplica::Tick].into_iter().chain(rest).chain(entries).for_each(|message| world.tell(replica, message));
        }
        Fault::CutOffReplica(replica) => world.reach_log(replica),
    }
}

/// An administrator's word that a server is gone, which is true.
fn forget(world: &mut World, server: usize) {
    let holder =
        world.pods.iter().position(|pod| pod.is_up && pod.frozen.is_none() && pod.replica.membership.is_holder());
    if let Some(holder) = holder.filter(|_| !world.servers.all[server].is_up) {
        world.trace(|| format!("forgets server {server}"));
        excuse(world, server);
        world.with_replica(holder, |process, out| {
            process.membership.forget(&server.to_string(), out.net.now).ok();
            process.handle(Event::Tick, out);
        });
    }
}

/// docs/promise.md lists these as outside the promise. They still have to converge.
fn excuse(world: &mut World, server: usize) {
    world.servers.all[server].is_excused |=
        world.is_alone() || world.servers.all[server].accounts.resolver != Resolver::Url;
}
