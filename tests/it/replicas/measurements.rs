//! The figures in docs/performance.md that need replicas. They print, and assert only that the work was done.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use rustix::process::Signal;
use tokio::time::sleep;

use super::pods::*;

const CHANGES: usize = 30;
const IDLE: Duration = Duration::from_secs(20);

#[tokio::test]
#[ignore = "a measurement"]
async fn messages() {
    let servers = std::env::var("PODS").map_or(3, |pods| pods.parse().unwrap());
    let pods = Pods::start(Setup { servers, ..Setup::three_url(Version::Newest) }).await;
    let account = pods.insist_on_account(0, "orders").await;
    // What claimward's connections have sent and received. JetStream's own traffic is not among it.
    let count = async || {
        let pages = join_all(pods.nats.running().map(|server| server.monitor("/connz"))).await;
        let ours = pages.iter().flat_map(|page| list(&page["connections"])).filter(|it| it["name"] == "claimward");
        (ours.map(|it| it["in_msgs"].as_f64().unwrap() + it["out_msgs"].as_f64().unwrap()).sum::<f64>(), Instant::now())
    };
    sleep(IDLE / 2).await;
    let before = count().await;
    sleep(IDLE).await;
    let idle = count().await;
    let per_second = (idle.0 - before.0) / (idle.1 - before.1).as_secs_f64();
    for n in 0..CHANGES {
        pods.apis[n % servers].revoke(&account.id, &account.user().id).await.delivered();
    }
    sleep(2 * A_FEW_POLLS).await;
    let after = count().await;
    let per_change = (after.0 - idle.0 - per_second * (after.1 - idle.1).as_secs_f64()) / CHANGES as f64;
    eprintln!("{servers} pods: {:.0} messages in an idle minute, {per_change:.0} for a revocation", per_second * 60.0);
}

#[tokio::test]
#[ignore = "a measurement"]
async fn change_of_holder() {
    let mut pods = Pods::start(Setup::three_url(Version::Newest).with_default_timeouts()).await;
    let (account, apis) = (pods.insist_on_account(0, "orders").await, pods.apis.clone());
    for fault in ["stopped", "killed", "frozen for 3 s"].repeat(4) {
        let holder = pods.holder().await;
        let (api, user) = (&apis[(holder + 1) % 3], account.user());
        let load = async {
            loop {
                apis[(holder + 2) % 3].revoke(&account.id, &account.user().id).await;
                sleep(Duration::from_millis(50)).await;
            }
        };
        let recover = async {
            match fault {
                "stopped" => pods.wards[holder].stop().await,
                "killed" => pods.wards[holder].kill(),
                _ => {
                    pods.wards[holder].process.signal(Signal::STOP);
                    sleep(Duration::from_secs(3)).await;
                    pods.wards[holder].process.signal(Signal::CONT);
                }
            }
            let began_at = Instant::now();
            if !pods.wards[holder].process.is_started() {
                pods.launch_replica(holder).await;
            }
            insist(async || api.revoke(&account.id, &user.id).await).await.delivered();
            began_at.elapsed()
        };
        let took = tokio::select! { () = load => unreachable!(), took = recover => took };
        pods.nats.assert_refuses(&user).await;
        eprintln!("holder {fault}: the next 200 after {took:.1?}");
        pods.settle().await;
    }
}
