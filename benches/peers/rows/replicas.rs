//! Pushes through three replicas, beside three `full` servers. Each counts once all three have confirmed it.

use futures_util::future::try_join_all;

use crate::{
    Options, Result,
    report::{Goal, Table},
    rig::{
        keys::Account,
        load::{CPU, RATE, SERVER_CPU, Until, drive},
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
const CEILING: &str = "one write to JetStream and a push, by a client that does no work";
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
        let push = async |api: &mut _, number: usize| prepared::push(api, &accounts[number], 3).await;
        let of_servers = |servers| <[_]>::iter(servers).map(|server| (SERVER_CPU, server));

        let clients = try_join_all(pods.sites.iter().cycle().take(IN_FLIGHT).map(Site::api)).await?;
        let watched = Vec::from_iter(pods.replicas.iter().map(|it| (CPU, it)).chain(of_servers(&pods.servers)));
        table.add(REPLICAS, drive(clients, until, &watched, push).await?.figures());

        let clients = try_join_all((0..IN_FLIGHT).map(|_| single.api())).await?;
        let watched = Vec::from_iter([(CPU, &running.claimward)].into_iter().chain(of_servers(&running.servers)));
        table.add(SINGLE, drive(clients, until, &watched, push).await?.figures());

        let clients = try_join_all((0..IN_FLIGHT).map(|_| system.replies())).await?;
        let push = async |replies: &mut _, number: usize| system.push_to_all(&accounts[number], 3, replies).await;
        table.add(FULL, drive(clients, until, &Vec::from_iter(of_servers(&full_servers)), push).await?.figures());
    }

    // Last, since the replicas would take these pushes in.
    let Pods { sites, replicas, servers } = pods;
    let (log, system) =
        (LogClient::connect(sites[0].nats_port(0)).await?, System::connect(sites[0].nats_port(0)).await?);
    log.create_stream().await?;
    replicas.into_iter().try_for_each(Process::stop)?;
    for round in options.rounds..2 * options.rounds {
        let accounts: Vec<_> = (round * options.pushes..).take(options.pushes).map(Account::numbered).collect();
        let push = async |replies: &mut _, number: usize| {
            log.store(&accounts[number]).await?;
            system.push_to_all(&accounts[number], 3, replies).await
        };
        let clients = try_join_all((0..IN_FLIGHT).map(|_| system.replies())).await?;
        let watched = Vec::from_iter(servers.iter().map(|server| (SERVER_CPU, server)));
        table.add(CEILING, drive(clients, until, &watched, push).await?.figures());
    }
    table.print();
    let ratio = |peer| table.get(REPLICAS, RATE) / table.get(peer, RATE);
    ratio(FULL).judge("pushes, three replicas: rate / three `full` servers", Goal::AtLeast(1.0));
    ratio(SINGLE).judge("pushes, three replicas: rate / one claimward", Goal::None);
    (table.get(CEILING, RATE) / table.get(FULL, RATE))
        .judge(&format!("{CEILING}: rate / three `full` servers"), Goal::None);
    Ok(())
}
