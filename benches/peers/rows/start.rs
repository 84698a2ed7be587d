//! From starting the process to the first right answer to a lookup.

use std::time::{Duration, Instant};

use tokio::time::sleep;

use super::lookup::check;
use crate::{
    Options, Result,
    report::{Goal, Table},
    rig::{
        http::Http,
        load::{any_of, millis},
        nats::System,
        prepared,
        site::{Resolver, Site},
    },
};

const TIME: &str = "ms";
const MEMORY: &str = "peak MB";

/// Memory is read after this time beside a server, so that connecting and the first audit count.
const SETTLE: Duration = Duration::from_secs(2);

pub async fn measure(options: &Options) -> Result {
    let (few, many) =
        (prepared::accounts(options, options.accounts).await?, prepared::accounts(options, options.many).await?);
    let directory = prepared::directory(options, &few).await?;
    let [small, large, full] = [("claimward", &few), ("claimward, larger", &many), ("`full` resolver", &few)]
        .map(|(name, accounts)| format!("{name}, {} accounts", accounts.len()));
    let stores = [
        (&small, &few, prepared::store(options, &few).await?),
        (&large, &many, prepared::store(options, &many).await?),
    ];

    let mut table = Table::new("Start to the first lookup");
    for _ in 0..options.slow_rounds() {
        for (name, accounts, store) in &stores {
            let (site, account) = (Site::on_store(options, store)?, any_of(accounts));
            let started = Instant::now();
            let mut claimward = site.start_claimward()?;
            let answer = claimward
                .until(async || Http::connect(site.resolver_port()).await?.look_up(&account.key).await)
                .await?;
            let time = millis(started.elapsed());
            check(&answer, &account.jwt)?;
            let _server = site.run_servers(1, Resolver::Claimward).await?;
            sleep(SETTLE).await;
            table.add(name, [(TIME, time), (MEMORY, claimward.peak_megabytes()?)]);
            claimward.stop()?;
        }
        let (site, account) = (Site::new(options, 1)?, any_of(&few));
        let started = Instant::now();
        let mut server = site.start_server(0, 1, Resolver::Full(&directory))?;
        let answer =
            server.until(async || System::connect(site.nats_port(0)).await?.look_up(&account.key).await).await?;
        table.add(&full, [(TIME, millis(started.elapsed())), (MEMORY, server.peak_megabytes()?)]);
        check(&answer, &account.jwt)?;
    }
    table.print();
    (table.get(&small, TIME) / table.get(&full, TIME)).judge("start: time / `full` resolver", Goal::AtMost(0.01));
    table.get(&large, MEMORY).judge("start: peak MB with the larger store", Goal::AtMost(30.0));
    for figure in [TIME, MEMORY] {
        (table.get(&large, figure) / table.get(&small, figure))
            .judge(&format!("{figure}, larger / smaller store"), Goal::None);
    }
    Ok(())
}
