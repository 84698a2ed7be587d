//! Pushes of new accounts to one server. Each counts once the server has confirmed it.

use std::{fs, iter::once, time::Duration};

use futures_util::future::try_join_all;

use crate::{
    Options, Result,
    report::{Goal, Table},
    rig::{
        bare::{Program, Storage},
        keys::Account,
        load::{CPU, RATE, SERVER_CPU, Until, any_of, drive},
        nats::System,
        prepared,
        process::ensure,
        site::{Resolver, Site},
    },
};

const IN_FLIGHT: usize = 32;

const FULL: &str = "`full` resolver, no fsync";
const FORWARDER: &str = "a sidecar that only verifies, commits and forwards";
const GATHERING: &str = "the same, and each commit waits 1 ms for more";
const CEILING: &str = "a server alone, storing nothing";

pub async fn measure(options: &Options) -> Result {
    let (ours, full, alone) = (Site::new(options, 0)?, Site::new(options, 1)?, Site::new(options, 2)?);
    let (running, directory) = (ours.run(1).await?, full.folder.join("jwt"));
    let full_server = full.run_servers(1, Resolver::Full(&directory)).await?;
    // This claimward ends at once: the server needs it only to start, and it would take these pushes in.
    let lone_server = alone.run(1).await?.servers;
    let mut forwarders = Vec::new();
    for (name, slot, gather_for) in [(FORWARDER, 3, Duration::ZERO), (GATHERING, 4, Duration::from_millis(1))] {
        let (site, storage) = (Site::new(options, slot)?, Storage::Database { gather_for });
        let program = Program::Forwarder { port: site.api_port(), nats_port: alone.nats_port(0), servers: 1, storage };
        forwarders.push((name, program.start(&site).await?, site));
    }
    let peers = [
        (FULL, System::connect(full.nats_port(0)).await?, &full_server[0]),
        (CEILING, System::connect(alone.nats_port(0)).await?, &lone_server[0]),
    ];

    let mut table = Table::new(format!("Confirmed pushes of new accounts, {IN_FLIGHT} in flight"));
    let until = Until::Done(options.pushes);
    for round in 0..options.rounds {
        let accounts: Vec<_> = (round * options.pushes..).take(options.pushes).map(Account::numbered).collect();
        let floors = forwarders.iter().map(|(name, process, site)| (*name, site, process, &lone_server[0]));
        for (name, site, sidecar, server) in
            once(("claimward", &ours, &running.claimward, &running.servers[0])).chain(floors)
        {
            let clients = try_join_all((0..IN_FLIGHT).map(|_| site.api())).await?;
            let push = async |api: &mut _, number: usize| prepared::push(api, &accounts[number], 1).await;
            table.add(name, drive(clients, until, &[(CPU, sidecar), (SERVER_CPU, server)], push).await?.figures());
        }
        for (name, system, server) in &peers {
            let push = async |system: &mut &System, number: usize| system.push(&accounts[number]).await;
            table.add(name, drive(vec![system; IN_FLIGHT], until, &[(SERVER_CPU, server)], push).await?.figures());
        }
        let sample = any_of(&accounts);
        let stored = ours.api().await?.call("GET", &format!("/v1/accounts/{}", sample.key), "").await?;
        let file = fs::read(directory.join(format!("{}.jwt", sample.key)))?;
        ensure(stored["jwt"] == sample.text() && file == sample.jwt, "a confirmed account was not stored")?;
    }
    table.print();
    for (peer, goal) in [(FULL, Goal::AtLeast(1.5)), (CEILING, Goal::None)] {
        (table.get("claimward", RATE) / table.get(peer, RATE)).judge(&format!("pushes: rate / {peer}"), goal);
    }
    for floor in [FORWARDER, GATHERING] {
        (table.get(floor, RATE) / table.get(FULL, RATE)).judge(&format!("{floor}: rate / {FULL}"), Goal::None);
    }
    Ok(())
}
