//! Guessing, floods, crowds, and providers that hang.

use std::{process::Command, time::Instant};

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::sync::{Mutex, MutexGuard};

use super::harness::*;

on!(guessing_throttles_the_address_and_never_the_name: one_url, one_config);
async fn guessing_throttles_the_address_and_never_the_name(setup: Setup) {
    let site = Site::start(setup).await;
    let account = site.account("orders").await.id;
    site.put_login("alice", &account, cheap_password()).await.delivered();
    let (alice, robot) = (site.password("alice", PASSWORD), site.token_login("robot", &account).await);
    let guess = |n: u32| site.password("alice", &format!("guess-{n}"));

    // Neither one stale password, again and again, nor guesses from many addresses lock anyone out.
    for n in 0..30 {
        assert!(!site.admits(&guess(0)).await && !site.admits(&guess(n).at_address(10 + n)).await);
    }
    site.enter(&alice).await;
    assert_eq!(site.denials("throttled").await, 0.0);

    let mut guesses = 0;
    // A failure may be forgiven between any two attempts, so this takes as many rounds as it takes.
    eventually("even the right password is refused", async || {
        for _ in 0..25 {
            guesses += 1;
            assert!(!site.admits(&guess(guesses).at_address(1)).await);
        }
        !site.admits(&alice.clone().at_address(1)).await
    })
    .await;

    assert!(site.denials("throttled").await > 0.0);
    site.enter(&robot.at_address(1)).await;
    site.enter(&alice.clone().at_address(2)).await;
    eventually("the address is forgiven", async || site.admits(&alice.clone().at_address(1)).await).await;
}

on!(a_flood_of_wrong_passwords_is_shed_while_everything_else_goes_on: one_url);
async fn a_flood_of_wrong_passwords_is_shed_while_everything_else_goes_on(setup: Setup) {
    let _room = room_for_a_crowd().await;
    let mut site = Site::prepare(setup.with_default_timeouts());
    // The shell leaves the process id behind and becomes claimward.
    let (serve, mut command) = (site.ward.configured("serve"), Command::new("sh"));
    command.env_clear().args(["-c", r#"echo $$ >"$0"; exec "$@""#]).arg(site.folder.path("pid"));
    site.ward.start_as(command.arg(serve.get_program()).args(serve.get_args())).await;
    site.nats.start().await;
    site.settle().await;
    site.wait_for_responder().await;
    let account = site.account("orders").await.id;
    site.password_login("alice", &account).await;
    let robot = site.token_login("robot", &account).await;
    // The server gives its first lookup of an account only 1.9 s, so that comes before the crowd.
    site.enter(&robot).await;

    // Each guess comes from an address of its own, so that throttling does not help. 128 checks may wait.
    let flood = stream::iter(1..).for_each_concurrent(140, async |n| {
        let guess = site.password(["alice", "nobody"][n as usize % 2], &format!("guess-{n}")).at_address(n);
        let refusal = guess.attempt(&site.nats[0]).await.err().expect("a refusal");
        assert!(refusal.contains("Authorization Violation"), "left without an answer: {refusal:?}");
    });
    let meanwhile = async {
        eventually("requests are shed", async || site.denials("overloaded").await > 0.0).await;
        // The credential may have been good, so it is for the alert on errors.
        assert!(site.ward.metric("claimward_callouts_total", &["outcome=error"]).await > 0.0);
        assert_fast_paths_work(&site, &robot).await;
    };
    tokio::select! {
        () = flood => unreachable!("the flood has no end"),
        () = meanwhile => {}
    }

    // That many Argon2 hashes at once would take over 2 GiB.
    let status = std::fs::read_to_string(format!("/proc/{}/status", site.folder.read("pid").trim())).unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    assert!(peak.trim_end_matches("kB").trim().parse::<i64>().unwrap() * 1024 < 1024 * MIB, "memory rose to {peak}");
}

on!(a_provider_that_hangs_holds_up_only_its_own_tokens: one_url, one_config);
async fn a_provider_that_hangs_holds_up_only_its_own_tokens(setup: Setup) {
    let (site, provider, healthy) =
        (Site::start(setup.with_default_timeouts()).await, Provider::start(None).await, Provider::start(None).await);
    let account = site.account("orders").await.id;
    let (robot, partner) =
        (site.token_login("robot", &account).await, site.oidc_login("partner", &healthy, &account).await);
    // A server can refuse logins that arrive together while it loads their account.
    site.enter(&robot).await;
    provider.state().hangs = true;
    let issuer = merged(provider.issuer_for(&account), json!({"jwks_url": format!("{}/keys", provider.url)}));
    assert!(!list(&site.put_issuer("corp", issuer).await.ok()["warnings"]).is_empty());
    let alice = site.token(&provider.token(json!({})));

    let waiting = join_all((0..50).map(|_| alice.attempt(&site.nats[0])));
    let (attempts, (), _) = tokio::join!(waiting, assert_fast_paths_work(&site, &robot), site.enter(&partner));

    for attempt in attempts {
        assert!(attempt.is_err_and(|said| said.contains("Authorization Violation")));
    }
    eventually("each is counted", async || site.denials("keys_unavailable|overloaded").await == 50.0).await;
    provider.state().hangs = false;
    eventually("the keys arrive", async || site.admits(&alice).await).await;
}

on!(two_hundred_clients_with_one_password_get_in_at_once: one_url, one_config);
async fn two_hundred_clients_with_one_password_get_in_at_once(setup: Setup) {
    let _room = room_for_a_crowd().await;
    let mut site = Site::start(setup.with_default_timeouts()).await;
    let fleet = unverified_password_login(&mut site).await;

    let mut guests = join_all((0..200).map(|_| site.enter(&fleet))).await;

    site.ward.wait_for_metric("claimward_callouts_total", &["outcome=allowed"], 200.0).await;
    // More than one page of the server's list of connections.
    guests.extend(stream::iter(0..400).map(|_| site.enter(&fleet)).buffered(20).collect::<Vec<_>>().await);
    site.api.delete("/v1/logins/fleet").await.ok();
    assert_all_gone(&mut guests).await;
}

#[tokio::test]
#[ignore = "a measurement; run it with --release"]
async fn two_thousand_clients_get_in_within_a_servers_default_timeout() {
    let _room = room_for_a_crowd().await;
    for version in [Version::Oldest, Version::Newest] {
        let mut site = Site::start(Setup::one_url(version).with_default_timeouts()).await;
        let varz = site.nats[0].monitor("/varz").await;
        assert_eq!(varz["auth_timeout"], 2);
        let fleet = unverified_password_login(&mut site).await;
        let start = Instant::now();

        let attempts = join_all((0..2000).map(|_| fleet.attempt(&site.nats[0]))).await;

        let admitted = attempts.iter().flatten().count();
        println!("nats-server {}: {admitted} clients in {:.2?}", text(&varz["version"]), start.elapsed());
        assert_eq!(admitted, attempts.len());
    }
}

async fn unverified_password_login(site: &mut Site) -> Credential {
    let fleet = site.password_login("fleet", &site.account("orders").await.id).await;
    site.enter(&fleet).await;
    // A new process has verified no password yet.
    site.restart_ward().await;
    site.wait_for_responder().await;
    fleet
}

async fn assert_fast_paths_work(site: &Site, by_token: &Credential) {
    join_all((0..10).map(|_| site.enter(by_token))).await;
    if site.nats.setup.has_operator {
        site.ward.served(&site.account("meanwhile").await.id).await;
    }
}

/// One crowd at a time: two on the same cores would wait longer than a server does.
async fn room_for_a_crowd() -> MutexGuard<'static, ()> {
    static ROOM: Mutex<()> = Mutex::const_new(());
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
    ROOM.lock().await
}
