//! Seeded faults under concurrent writes. `scripts/faults` runs it for longer.

use std::{
    cell::{Cell, RefCell},
    time::Duration,
};

use futures_util::future::join_all;
use rustix::process::Signal;
use tokio::time::sleep;

use super::pods::*;

const WRITERS: u64 = 4;
const CONTESTED: usize = 4;

/// Keeps the contested accounts within the size of a JWT, however long the run.
const REVOCATIONS_EACH: usize = 200;

#[derive(Debug, Clone, Copy)]
enum Fault {
    KillReplica,
    KillServer,
    KillPod,
    KillAll,
    FreezeReplica,
    KillHolder,
    FreezeHolder,
    FreezeServer,
    CutRoutes,
}

/// What has been answered with 200.
#[derive(Default)]
struct Ledger {
    accounts: Vec<Account>,
    revoked: Vec<(String, User)>,
    refused: usize,
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap_or_else(|_| panic!("{name} is no number")))
}

on!(long no_200_is_lost_and_all_replicas_end_equal: three_url);
async fn no_200_is_lost_and_all_replicas_end_equal(setup: Setup) {
    let (seed, rounds) = (setting("FAULT_SEED", 7), setting("FAULT_ROUNDS", 9));
    let mut pods = Pods::start(Setup { severable: true, ..setup.impatient() }).await;
    let (ledger, is_over) = (Ledger::open(&pods).await, Cell::new(false));
    let (apis, signer) = (pods.apis.clone(), pods.nats.operator.signer.clone());

    let writers =
        join_all((0..WRITERS).map(|n| keep_writing(Random(seed * 31 + n + 1), &apis, &signer, &ledger, &is_over)));
    let faults = async {
        let (mut random, mut faults) = (Random(seed), Vec::new());
        for round in 0..rounds {
            if faults.is_empty() {
                use Fault::*;
                faults = vec![
                    KillReplica,
                    KillServer,
                    KillPod,
                    KillAll,
                    FreezeReplica,
                    FreezeServer,
                    CutRoutes,
                    KillHolder,
                    FreezeHolder,
                ];
            }
            let fault = faults.swap_remove(random.below(faults.len()));
            let n = if matches!(fault, Fault::KillHolder | Fault::FreezeHolder) {
                pods.holder().await
            } else {
                random.below(3)
            };
            let lasts = Duration::from_millis(300 + random.below(6000) as u64);
            eprintln!("seed {seed}, round {round}: {fault:?} of pod {n} for {lasts:?}");
            inflict(&mut pods, fault, n, lasts).await;
            assert_latest_hold_and_more_succeed(&pods, &ledger).await;
        }
        is_over.set(true);
    };
    tokio::join!(writers, faults);
    assert_nothing_is_lost(&pods, ledger.into_inner()).await;
}

/// `scripts/check-upgrade` builds the last release and runs it.
#[tokio::test]
#[ignore = "needs an earlier release in LAST_RELEASE"]
async fn an_upgrade_of_one_pod_at_a_time_loses_no_200() {
    let (on, last_release) = (std::env::var("UPGRADE_ON").unwrap(), std::env::var_os("LAST_RELEASE").unwrap());
    let version = if on.contains("oldest") { Version::Oldest } else { Version::Newest };
    let setup = if on.contains("full") { Setup::three_full(version) } else { Setup::three_url(version) };
    let mut pods = Pods::prepare(setup.impatient());
    pods.wards.iter_mut().for_each(|ward| ward.binary = Some(last_release.clone()));
    pods.up().await;
    let (ledger, is_over) = (Ledger::open(&pods).await, Cell::new(false));
    let (apis, signer) = (pods.apis.clone(), pods.nats.operator.signer.clone());
    let writers = join_all((0..WRITERS).map(|n| keep_writing(Random(n), &apis, &signer, &ledger, &is_over)));
    let upgrade = async {
        for n in (0..3).rev() {
            assert_latest_hold_and_more_succeed(&pods, &ledger).await;
            pods.stop_pod(n).await;
            pods.wards[n].binary = None;
            pods.start_pod(n).await;
            let user = ledger.borrow().accounts[0].user();
            pods.wait_until_admitted(&user).await;
            if on.contains("full") {
                // A server with a directory admits by its old files until it is caught up.
                let missed = ledger.borrow().revoked.clone();
                for (_, user) in missed.iter().rev() {
                    eventually("it is caught up", async || !pods.nats[n].admits(user).await).await;
                }
            }
        }
        assert_latest_hold_and_more_succeed(&pods, &ledger).await;
        is_over.set(true);
    };
    tokio::join!(writers, upgrade);
    assert_nothing_is_lost(&pods, ledger.into_inner()).await;
}

impl Ledger {
    async fn open(pods: &Pods) -> RefCell<Self> {
        let mut accounts = Vec::new();
        for n in 0..CONTESTED {
            accounts.push(pods.insist_on_account(n % 3, &format!("contested-{n}")).await);
        }
        RefCell::new(Self { accounts, ..Self::default() })
    }
}

async fn assert_latest_hold_and_more_succeed(pods: &Pods, ledger: &RefCell<Ledger>) {
    // Before any repair has had its time.
    let latest: Vec<_> = ledger.borrow().revoked.iter().rev().take(8).cloned().collect();
    for (_, user) in &latest {
        pods.nats.assert_refuses(user).await;
    }
    let before = ledger.borrow().revoked.len();
    within(2 * PATIENCE, "revocations succeed again", async || ledger.borrow().revoked.len() > before + 20).await;
}

async fn assert_nothing_is_lost(pods: &Pods, ledger: Ledger) {
    pods.settle().await;
    for api in &pods.apis {
        api.cluster_in_the_end("main", |status| status["undelivered_accounts"] == 0).await;
    }
    let (contents, Ledger { accounts, revoked, refused }) = (pods.wait_until_equal().await, ledger);
    let stored = |id: &str| {
        list(&contents["accounts"]).iter().find(|account| account["account"] == id).expect("a pushed account")
    };
    for (account, user) in &revoked {
        assert!(stored(account)["claims"]["nats"]["revocations"][&user.id].is_i64(), "{} is lost", user.id);
        pods.nats.assert_refuses(user).await;
    }
    // Each revocation that was committed has one entry, whatever became of its writer.
    let revocations = |account: &Value| account["claims"]["nats"]["revocations"].as_object().map_or(0, |all| all.len());
    let committed: usize = list(&contents["accounts"]).iter().map(revocations).sum();
    eventually("the trail has every revocation once", async || {
        let trail = pods.apis[0].pages("/v1/audit?limit=1000", "entries").await.concat();
        trail.iter().filter(|entry| entry["action"] == "revoke" && entry["outcome"] == "stored").count() == committed
    })
    .await;
    for account in &accounts {
        stored(&account.id);
        pods.wait_until_admitted(&account.user()).await;
    }
    eprintln!(
        "{} pushes and {} revocations hold; {refused} writes were refused or cut off",
        accounts.len(),
        revoked.len()
    );
}

async fn keep_writing(mut random: Random, apis: &[Http], signer: &Key, ledger: &RefCell<Ledger>, is_over: &Cell<bool>) {
    while !is_over.get() {
        let api = &apis[random.below(3)];
        let contested = {
            let ledger = ledger.borrow();
            let first = (ledger.revoked.len() + ledger.refused) / (CONTESTED * REVOCATIONS_EACH) * CONTESTED;
            ledger.accounts[(first + random.below(CONTESTED)).min(ledger.accounts.len() - 1)].clone()
        };
        let (new, user, is_push) = (Account::named(&Key::account().public()), contested.user(), random.below(3) == 0);
        let request = match is_push {
            true => api.request("PUT", &format!("/v1/accounts/{}", new.id)).body(signer.sign_jwt(&new.claims)),
            false => api
                .request("POST", &format!("/v1/accounts/{}/revocations", contested.id))
                .json(&json!({"user": user.id})),
        };
        let reply = Reply::attempt(request).await.ok().filter(|reply| reply.status != 503);
        match reply.map(|reply| reply.delivered()) {
            Some(_) if is_push => ledger.borrow_mut().accounts.push(new),
            Some(_) => ledger.borrow_mut().revoked.push((contested.id, user)),
            None => ledger.borrow_mut().refused += 1,
        }
        sleep(Duration::from_millis(100)).await;
    }
}

async fn inflict(pods: &mut Pods, fault: Fault, n: usize, lasts: Duration) {
    match fault {
        Fault::KillReplica | Fault::KillHolder => pods.wards[n].kill(),
        Fault::KillServer => pods.nats[n].kill(),
        Fault::KillPod => pods.kill_pod(n),
        Fault::KillAll => (0..3).for_each(|n| pods.kill_pod(n)),
        Fault::FreezeReplica | Fault::FreezeHolder => pods.wards[n].process.signal(Signal::STOP),
        Fault::FreezeServer => pods.nats[n].freeze(),
        Fault::CutRoutes => pods.nats.route_proxies.iter().for_each(Proxy::cut),
    }
    sleep(lasts).await;
    pods.nats.route_proxies.iter().for_each(Proxy::mend);
    for n in 0..3 {
        match pods.wards[n].process.is_started() {
            true => pods.wards[n].process.signal(Signal::CONT),
            false => pods.launch_replica(n).await,
        }
    }
    for n in 0..3 {
        if pods.nats[n].process.is_started() {
            pods.nats[n].wake();
        } else {
            eventually("the sidecar is ready", async || pods.wards[n].ops.answers("/readyz").await).await;
            pods.nats.launch(n).await;
        }
    }
}
