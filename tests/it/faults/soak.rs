//! Pushes, logins and server restarts for SOAK_SECONDS, after which claimward must have grown in nothing.

use std::time::{Duration, Instant};

use futures_util::future::join_all;

use super::harness::*;

/// For the allocator, and for SQLite's caches, which fill slowly.
const MEMORY_SLACK: i64 = 4 * MIB;

/// Each thread that has read the store keeps a connection to it.
const FILES_SLACK: i64 = 6;
const TASKS_SLACK: i64 = 2;

#[tokio::test]
#[ignore = "takes ten minutes; run scripts/soak"]
async fn memory_tasks_and_files_stay_flat() {
    let mut site = Site::prepare(Setup::three_url(Version::Newest));
    let ward = Watched::up(&mut site).await;
    site.wait_for_responder().await;
    let mut accounts = join_all((0..16).map(|_| site.account("steady"))).await;
    let (started, period) = (Instant::now(), Duration::from_secs(knob("SOAK_SECONDS", 600)));
    let mut samples = Vec::new();

    println!("{:>8}{:>8}{:>8}{:>12}{:>8}{:>8}", "seconds", "writes", "logins", "memory KiB", "tasks", "files");
    while started.elapsed() < period {
        join_all(accounts.iter_mut().map(|account| work(&site, account))).await;
        let server = samples.len() % 3;
        if samples.len() % 2 == 0 {
            site.nats[server].stop().await;
        } else {
            site.nats[server].kill();
        }
        site.nats.start_server(server).await;
        site.settle().await;
        site.wait_for_responder().await;

        let tasks = site.ward.metric("claimward_tasks", &[]).await as i64;
        let (memory, files) = (ward.memory(), ward.open_files());
        let writes = site.ward.metric("claimward_pushes_total", &[]).await;
        let logins = site.ward.metric("claimward_callouts_total", &[]).await;
        println!("{:8}{writes:8}{logins:8}{:12}{tasks:8}{files:8}", started.elapsed().as_secs(), memory / 1024);
        samples.push([memory, tasks, files]);
    }

    // The first quarter warms up. A median passes over the samples that caught work under way.
    let quarter = samples.len() / 4;
    assert!(quarter >= 3, "{} rounds are too few to tell; raise SOAK_SECONDS", samples.len());
    for (index, (what, slack)) in
        [("memory", MEMORY_SLACK), ("tasks", TASKS_SLACK), ("files", FILES_SLACK)].iter().enumerate()
    {
        let [early, late] = [quarter, samples.len() - quarter].map(|from| {
            let mut values: Vec<_> = samples[from..][..quarter].iter().map(|sample| sample[index]).collect();
            values.sort();
            values[quarter / 2]
        });
        println!("{what}: {early} in the second quarter, {late} in the last");
        assert!(early > 0 && late <= early + slack, "{what} went from {early} to {late}");
    }
}

/// One account's share of a round. Every answer is checked, so that a claimward which does nothing cannot pass.
async fn work(site: &Site, account: &mut Account) {
    let tenant = site.api.tenant("passing").await;
    let robot = site.token_login(&tenant.id.to_lowercase(), &tenant.id).await;
    let mut guests = Vec::new();
    for _ in 0..5 {
        site.push(account.revise()).await.delivered();
        site.account("new").await;
        guests.extend(site.enter_everywhere(&robot).await);
        assert!(!site.admits(&site.sentinel_alone()).await);
    }
    let user = account.user();
    let mut clients = site.nats.connect_everywhere(&user).await;
    site.api.revoke(&account.id, &user.id).await.delivered();
    join_all(clients.iter_mut().map(Client::assert_dropped)).await;
    site.api.lift(&account.id, &user.id).await.delivered();
    site.api.delete_account(&tenant.id).await.delivered();
    join_all(guests.iter_mut().map(Guest::wait_until_dropped)).await;
}
