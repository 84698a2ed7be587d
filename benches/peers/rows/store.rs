//! What an account takes on disk, and how long a replica with an empty folder needs to get them all.

use std::{fs, time::Instant};

use crate::{
    Options, Result,
    report::{Goal, Table},
    rig::{
        bare::{Program, sqlite, transfer},
        http::Http,
        load::{CPU, any_of, micros},
        log::{self, LogClient},
        pods::Pods,
        prepared,
        process::ensure,
        site::{Site, renew},
    },
    rows::lookup::check,
};

const COPY: &str = "copying the store";
const READER: &str = "reading the log, by a client that does no work";
const INSERTS: &str = "inserting the rows, by SQLite alone";
const TRANSFER: &str = "fetching the store's file from another pod, over NATS";
const CHECKED: &str = "the same, and SQLite checks the file";
const REPLICA: &str = "a new replica";

pub async fn measure(options: &Options) -> Result {
    let accounts = prepared::accounts(options, options.accounts).await?;
    let store = prepared::store(options, &accounts).await?;
    let bytes = fs::read_dir(&store)?.map(|file| Ok(file?.metadata()?.len())).sum::<Result<u64>>()?;
    let mut table = Table::new(format!("A store of {} accounts", accounts.len()));
    table.add("claimward", [("kB each", bytes as f64 / 1e3 / accounts.len() as f64)]);

    let (mut pods, spare) = (Pods::start(options, Some(&store)).await?, Site::new(options, 3)?);
    let file = store.join("claimward.db");
    let _sender =
        Program::FileSender { nats_port: pods.sites[0].nats_port(0), file: file.clone() }.start(&spare).await?;
    for _ in 0..options.slow_rounds() {
        pods.replicas.remove(2).stop()?;
        renew(&pods.sites[2].folder.join("data"))?;
        let started = Instant::now();
        pods.replicas.push(pods.sites[2].start_claimward()?);
        let (site, replica) = (&pods.sites[2], &mut pods.replicas[2]);
        replica.until_logged("caught up with the log").await?;
        let each = micros(replica.cpu()?) / accounts.len() as f64;
        table.add(REPLICA, [("seconds", started.elapsed().as_secs_f64()), (CPU, each)]);
        ensure(site.status().await?["accounts"] == accounts.len() + 2, "the replica lacks accounts")?;
        let (account, port) = (any_of(&accounts), site.resolver_port());
        pods.until_ready(2).await?;
        check(&Http::connect(port).await?.look_up(&account.key).await?, &account.jwt)?;

        let (log, started) = (LogClient::connect(pods.sites[2].nats_port(0)).await?, Instant::now());
        log.read_through().await?;
        table.add(READER, [("seconds", started.elapsed().as_secs_f64())]);

        let started = Instant::now();
        spare.copy_store(&store)?;
        table.add(COPY, [("seconds", started.elapsed().as_secs_f64())]);

        let (data, started) = (spare.folder.join("data"), Instant::now());
        sqlite::insert_rows(&data.join("claimward.db"), &data.join("inserted.db"))?;
        table.add(INSERTS, [("seconds", started.elapsed().as_secs_f64())]);

        let client = log::connect(pods.sites[2].nats_port(0)).await?;
        let (size, fetched, started) = (fs::metadata(&file)?.len(), data.join("fetched.db"), Instant::now());
        transfer::fetch(&client, size, &fetched).await?;
        table.add(TRANSFER, [("seconds", started.elapsed().as_secs_f64())]);
        sqlite::check(&fetched)?;
        table.add(CHECKED, [("seconds", started.elapsed().as_secs_f64())]);
        ensure(fs::read(fetched)? == fs::read(&file)?, "the fetched file differs")?;
    }
    let logged = pods.sites[0].status().await?["replication"]["bytes"].as_f64().ok_or("the log has no size")?;
    table.add("each copy of the log", [("kB each", logged / 1e3 / accounts.len() as f64)]);
    table.print();
    table.get("claimward", "kB each").judge("disk: kB for each account", Goal::AtMost(2.0));
    (table.get(REPLICA, "seconds") / table.get(COPY, "seconds"))
        .judge("new replica: time / copying the store", Goal::AtMost(5.0));
    for part in [READER, INSERTS, TRANSFER, CHECKED] {
        (table.get(part, "seconds") / table.get(COPY, "seconds")).judge(&format!("{part}: time / copying"), Goal::None);
    }
    Ok(())
}
