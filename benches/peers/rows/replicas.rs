//! Pushes through three replicas, beside three `full` servers. Each counts once all three have confirmed it.

use std::slice::from_ref;

use futures_util::future::try_join_all;

use crate::{
    Options, Result,
    report::{Goal, Table},
    rig::{
        bare::{Program, Storage},
        keys::Account,
        load::{CPU, RATE, SERVER_CPU, Turn, Until, drive},
        log::LogClient,
        nats::System,
        pods::Pods,
        prepared,
        process::Process,
        site::{Resolver, Site},
    },
};

const IN_FLIGHT: usize = 32;

const REPLICAS: &str = "three replicas";
const SINGLE: &str = "one claimward, three servers";
const FORWARDERS: &str = "three sidecars that share a log and forward, and keep no store";
const STORING: &str = "the same, and each stores what it reads";
const FULL: &str = "three `full` servers, no fsync";

pub async fn measure(options: &Options) -> Result {
    let (pods, single, full) = (Pods::start(options, None).await?, Site::new(options, 3)?, Site::new(options, 4)?);
    let running = single.run(3).await?;
    let mut full_servers = full.run_servers(3, Resolver::Full(&full.folder.join("jwt"))).await?;
    let (system, first) = (System::connect(full.nats_port(0)).await?, Account::new("first", serde_json::json!({})));
    full_servers[0].until(async || system.push_to_all(&first, 3, &mut system.replies().await?).await).await?;

    let mut table = Table::new(format!("Confirmed pushes of new accounts to three servers, {IN_FLIGHT} in flight"));
    let until = Until::Done(options.pushes);
    for round in 0..options.rounds {
        let accounts: Vec<_> = (round * options.pushes..).take(options.pushes).map(Account::numbered).collect();
        table.add(REPLICAS, through(&pods.sites, &pods.replicas, &pods.servers, &accounts).await?.figures());
        let turn = through(from_ref(&single), from_ref(&running.claimward), &running.servers, &accounts);
        table.add(SINGLE, turn.await?.figures());

        let clients = try_join_all((0..IN_FLIGHT).map(|_| system.replies())).await?;
        let push = async |replies: &mut _, number: usize| system.push_to_all(&accounts[number], 3, replies).await;
        let watched = Vec::from_iter(full_servers.iter().map(|server| (SERVER_CPU, server)));
        table.add(FULL, drive(clients, until, &watched, push).await?.figures());
    }

    // Last, since the replicas would take these pushes in.
    let Pods { sites, replicas, servers } = pods;
    LogClient::connect(sites[0].nats_port(0)).await?.create_stream().await?;
    replicas.into_iter().try_for_each(Process::stop)?;
    let mut numbers = options.rounds * options.pushes..;
    for (name, storage) in [(FORWARDERS, Storage::Log), (STORING, Storage::LogAndDatabase)] {
        let start = async |site: &Site| {
            Program::Forwarder { port: site.api_port(), nats_port: site.nats_port(0), servers: 3, storage }
                .start(site)
                .await
        };
        let forwarders = try_join_all(sites.iter().map(start)).await?;
        for _ in 0..options.rounds {
            let accounts: Vec<_> = numbers.by_ref().take(options.pushes).map(Account::numbered).collect();
            table.add(name, through(&sites, &forwarders, &servers, &accounts).await?.figures());
        }
    }
    table.print();
    let ratio = |peer| table.get(REPLICAS, RATE) / table.get(peer, RATE);
    ratio(FULL).judge("pushes, three replicas: rate / three `full` servers", Goal::AtLeast(1.0));
    ratio(SINGLE).judge("pushes, three replicas: rate / one claimward", Goal::None);
    for floor in [FORWARDERS, STORING] {
        (table.get(floor, RATE) / table.get(FULL, RATE))
            .judge(&format!("{floor}: rate / three `full` servers"), Goal::None);
    }
    Ok(())
}

/// Spreads the requests over the sidecars.
async fn through(sites: &[Site<'_>], sidecars: &[Process], servers: &[Process], accounts: &[Account]) -> Result<Turn> {
    let clients = try_join_all(sites.iter().cycle().take(IN_FLIGHT).map(Site::api)).await?;
    let watched = Vec::from_iter(sidecars.iter().map(|it| (CPU, it)).chain(servers.iter().map(|it| (SERVER_CPU, it))));
    let push = async |api: &mut _, number: usize| prepared::push(api, &accounts[number], 3).await;
    drive(clients, Until::Done(accounts.len()), &watched, push).await
}
