//! Lookups of random accounts. Every answer is compared with the JWT that was stored.

use std::process::Command;

use bytes::Bytes;
use futures_util::future::try_join_all;

use crate::{
    Options, Result,
    report::{Goal, Table},
    rig::{
        bare::{self, Program},
        http::Http,
        keys::Account,
        load::{CPU, Turn, Until, any_of, drive},
        nats::System,
        prepared,
        process::{Process, ensure},
        site::{Resolver, Site},
    },
};

const IN_FLIGHT: usize = 32;

const BARE: &str = "bare hyper";
const QUERYING: &str = "bare hyper and one query of SQLite";
const MAPPED: &str = "the same, with the file mapped into memory";
const FULL: &str = "`full` resolver";
const ACCOUNT_SERVER: &str = "nats-account-server";

pub async fn measure(options: &Options) -> Result {
    let (many, few) =
        (prepared::accounts(options, options.many).await?, prepared::accounts(options, options.accounts).await?);
    let (store, directory) = (prepared::store(options, &many).await?, prepared::directory(options, &few).await?);

    let (ours, full, plain, legacy) =
        (Site::on_store(options, &store)?, Site::new(options, 1)?, Site::new(options, 2)?, Site::new(options, 3)?);
    let server = full.run_servers(1, Resolver::Full(&directory)).await?;
    let system = System::connect(full.nats_port(0)).await?;
    let hyper = Program::FixedLookups { port: plain.resolver_port() }.start(&plain).await?;
    let mut floors = Vec::new();
    for (name, slot, is_mapped) in [(QUERYING, 4, false), (MAPPED, 5, true)] {
        let (site, database) = (Site::new(options, slot)?, store.join("claimward.db"));
        let process = Program::StoredLookups { port: site.resolver_port(), database, is_mapped }.start(&site).await?;
        floors.push((name, site, process));
    }
    let account_server = match &options.account_server {
        Some(binary) => {
            let mut command = Command::new(binary);
            let port = legacy.resolver_port();
            command.args(["-hp", &format!("127.0.0.1:{port}"), "-operator", "operator.jwt", "-dir"]).arg(&directory);
            let mut process = Process::start(&mut command, &legacy.folder, ACCOUNT_SERVER, &[port])?;
            process.until(async || Http::connect(port).await).await?;
            Some(process)
        }
        None => None,
    };
    let running = ours.run(1).await?;

    let title = format!("Lookups of random keys: {} accounts, {} in the peers' directory", many.len(), few.len());
    let (mut table, fixed, until) = (Table::new(title), bare::fixed_body(), Until::Elapsed(options.turn()));
    for _ in 0..options.rounds {
        table.add("claimward", over_http(&ours, &running.claimward, until, &many, None).await?.figures());
        table.add(BARE, over_http(&plain, &hyper, until, &many, Some(&fixed)).await?.figures());
        for (name, site, process) in &floors {
            table.add(name, over_http(site, process, until, &many, None).await?.figures());
        }
        let over_nats = async |system: &mut &System, _| {
            let account = any_of(&few);
            check(&system.look_up(&account.key).await?, &account.jwt)
        };
        table.add(FULL, drive(vec![&system; IN_FLIGHT], until, &[(CPU, &server[0])], over_nats).await?.figures());
        if let Some(process) = &account_server {
            table.add(ACCOUNT_SERVER, over_http(&legacy, process, until, &few, None).await?.figures());
        }
    }
    table.add("claimward", [("peak MB", running.claimward.peak_megabytes()?)]);
    table.print();
    for (peer, goal) in [(BARE, Goal::AtMost(1.5)), (FULL, Goal::None), (ACCOUNT_SERVER, Goal::None)] {
        (table.get("claimward", CPU) / table.get(peer, CPU)).judge(&format!("lookup: CPU / {peer}"), goal);
    }
    for floor in [QUERYING, MAPPED] {
        (table.get(floor, CPU) / table.get(BARE, CPU)).judge(&format!("{floor}: CPU / {BARE}"), Goal::None);
    }
    running.claimward.stop()
}

async fn over_http(
    site: &Site<'_>,
    process: &Process,
    until: Until,
    accounts: &[Account],
    fixed: Option<&Bytes>,
) -> Result<Turn> {
    let clients = try_join_all((0..IN_FLIGHT).map(|_| Http::connect(site.resolver_port()))).await?;
    drive(clients, until, &[(CPU, process)], async |client, _| {
        let account = any_of(accounts);
        check(&client.look_up(&account.key).await?, fixed.unwrap_or(&account.jwt))
    })
    .await
}

pub fn check(answer: &[u8], expected: &[u8]) -> Result {
    ensure(answer == expected, "a lookup was answered with something else than the account's JWT")
}
