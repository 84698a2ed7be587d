//! From asking for a user's revocation until its sockets on all three servers are closed.

use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use serde_json::json;
use tokio::time::{sleep, timeout};

use crate::{
    Options, Result,
    claims::FOREVER,
    report::{Goal, Table, quantile},
    rig::{
        keys::{Account, Key},
        load::{CPU, micros, millis},
        nats::{Guest, System},
        prepared,
        process::ensure,
        site::{Resolver, Site},
    },
};

const SERVERS: u16 = 3;
const TENANT: &str = "tenant";

const BARE: &str = "bare push, signed beforehand";
const MEDIAN: &str = "median ms";

pub async fn measure(options: &Options) -> Result {
    let (ours, bare, account) = (Site::new(options, 0)?, Site::new(options, 1)?, Account::new(TENANT, json!({})));
    let _servers = bare.run_servers(SERVERS, Resolver::Memory(&account)).await?;
    let (running, system) = (ours.run(SERVERS).await?, System::connect(bare.nats_port(0)).await?);
    let mut api = ours.api().await?;
    prepared::push(&mut api, &account, SERVERS.into()).await?;
    // A 200 waits out the lookups of the first connections, and the bare servers need a moment to find each other.
    enter_everywhere(&ours, &Key::user("first")).await?;
    sleep(Duration::from_secs(2)).await;

    let mut table = Table::new(format!("Revocation to closed sockets on {SERVERS} servers"));
    let (path, mut revoked) = (format!("/v1/accounts/{}/revocations", account.key), json!({}));
    let cpu = running.claimward.cpu()?;
    for round in 0..options.rounds {
        let (mut by_claimward, mut by_push) = (Vec::new(), Vec::new());
        for number in (round * options.revocations..).take(options.revocations) {
            let user = Key::user(&number.to_string());
            let revoke = api.write("POST", &path, json!({"user": user.public()}).to_string(), SERVERS.into());
            by_claimward.push(time_to_close(&ours, &user, revoke).await?);
            revoked[user.public()] = FOREVER.into();
            let edited = Account::issued_later(TENANT, json!({"revocations": revoked}), number + 1);
            by_push.push(time_to_close(&bare, &user, system.push(&edited)).await?);
        }
        for (name, times) in [("claimward", by_claimward), (BARE, by_push)] {
            table.add(name, [(MEDIAN, quantile(&times, 0.5)), ("slowest ms", quantile(&times, 1.0))]);
        }
    }
    let count = options.rounds * options.revocations;
    table.add("claimward", [(CPU, micros(running.claimward.cpu()? - cpu) / count as f64)]);
    table.print();
    let gap = table.get("claimward", MEDIAN).combine(table.get(BARE, MEDIAN), |ours, bare| ours - bare);
    gap.judge("revocation: median ms more than a bare push", Goal::AtMost(5.0));
    Ok(())
}

async fn time_to_close(site: &Site<'_>, user: &Key, revoke: impl Future<Output = Result>) -> Result<f64> {
    let guests = enter_everywhere(site, user).await?;
    let started = Instant::now();
    let closed = async {
        let all = timeout(Duration::from_secs(10), try_join_all(guests.into_iter().map(Guest::revoked)));
        all.await.map_err(|_| "a revoked user stayed connected")??;
        Ok(millis(started.elapsed()))
    };
    let (time, ()) = tokio::try_join!(closed, revoke)?;
    ensure(Guest::enter(site.nats_port(0), &login(user)).await?.is_none(), "a revoked user got in again")?;
    Ok(time)
}

async fn enter_everywhere(site: &Site<'_>, user: &Key) -> Result<Vec<Guest>> {
    let login = login(user);
    let enter = async |server| -> Result<Guest> {
        Ok(Guest::enter(site.nats_port(server), &login).await?.ok_or("a user was refused")?)
    };
    try_join_all((0..SERVERS).map(enter)).await
}

fn login(user: &Key) -> String {
    json!({"verbose": false, "jwt": Key::account(TENANT).admit(user)}).to_string()
}
