//! Pushes of new accounts to one server. Each counts once the server has confirmed it.

use std::fs;

use futures_util::future::try_join_all;

use crate::{
    Options, Result,
    report::{Goal, Table},
    rig::{
        bare::Program,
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
const CEILING: &str = "a server alone, storing nothing";

pub async fn measure(options: &Options) -> Result {
    let (ours, full, alone) = (Site::new(options, 0)?, Site::new(options, 1)?, Site::new(options, 2)?);
    let (running, directory) = (ours.run(1).await?, full.folder.join("jwt"));
    let full_server = full.run_servers(1, Resolver::Full(&directory)).await?;
    // This claimward ends at once: the server needs it only to start, and it would take these pushes in.
    let lone_server = alone.run(1).await?.servers;
    let forwarder =
        Program::Forwarder { port: alone.api_port(), nats_port: alone.nats_port(0), servers: 1, has_log: false };
    let forwarder = forwarder.start(&alone).await?;
    let peers = [
        (FULL, System::connect(full.nats_port(0)).await?, &full_server[0]),
        (CEILING, System::connect(alone.nats_port(0)).await?, &lone_server[0]),
    ];

    let mut table = Table::new(format!("Confirmed pushes of new accounts, {IN_FLIGHT} in flight"));
    let until = Until::Done(options.pushes);
    for round in 0..options.rounds {
        let accounts: Vec<_> = (round * options.pushes..).take(options.pushes).map(Account::numbered).collect();
        for (name, site, sidecar, server) in [
            ("claimward", &ours, &running.claimward, &running.servers[0]),
            (FORWARDER, &alone, &forwarder, &lone_server[0]),
        ] {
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
    (table.get(FORWARDER, RATE) / table.get(FULL, RATE)).judge(&format!("{FORWARDER}: rate / {FULL}"), Goal::None);
    Ok(())
}
