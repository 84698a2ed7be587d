//! From a new signing key to `old_key_removable`, while lookups go on.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use futures_util::future::try_join_all;
use rustix::process::Signal;
use tokio::time::{interval_at, sleep};

use crate::{
    Options, Result,
    claims::{AccountClaims, Jwt},
    report::{Goal, Table, quantile},
    rig::{
        bare::sqlite::{self, Rewrite},
        http::Http,
        keys::{Account, Key},
        load::{CPU, P99, Until, any_of, drive, micros, millis},
        prepared,
        process::{Process, ensure},
        signatures,
        site::Site,
    },
};

const LOOKUP_EVERY: Duration = Duration::from_millis(2);

/// They take turns, so a lookup that stalls does not keep the next ones from being sent and timed.
const CLIENTS: u32 = 50;

/// Verifying every account would take longer than the rotation.
const CHECKED: usize = 2000;

const BARE: &str = "bare signature";
const REWRITE: &str = "signing and rewriting each row, and nothing else";
const COLUMNS: &str = "the same, with its issuer, its version and a longer record";
const BEFORE: &str = "lookups before";
const DURING: &str = "lookups meanwhile";

pub async fn measure(options: &Options) -> Result {
    let accounts = prepared::accounts(options, options.accounts).await?;
    let store = prepared::store(options, &accounts).await?;
    let mut table = Table::new(format!("Rotation of {} accounts", accounts.len()));
    for _ in 0..options.slow_rounds() {
        let site = Site::new(options, 0)?;
        site.copy_store(&store)?;
        let running = site.run(1).await?;
        let quiet = with_lookups(&site, &running.claimward, &accounts, async {
            sleep(options.turn()).await;
            Ok(())
        });
        let quiet = quiet.await?;

        let busy = with_lookups(&site, &running.claimward, &accounts, rotate(&site, &running.claimward)).await?;
        check_signatures(&site, &accounts).await?;

        let lookups = micros(quiet.cpu) * busy.elapsed.div_duration_f64(quiet.elapsed);
        let each = (micros(busy.cpu) - lookups) / accounts.len() as f64;
        let seconds = busy.elapsed.as_secs_f64();
        table.add("claimward", [(CPU, each), ("seconds", seconds), ("peak MB", running.claimward.peak_megabytes()?)]);

        for (name, rewrite) in [(REWRITE, Rewrite::Nothing), (COLUMNS, Rewrite::Columns)] {
            let spare = Site::new(options, 1)?;
            spare.copy_store(&store)?;
            let started = Instant::now();
            let cpu = sqlite::sign_and_rewrite(&spare.folder.join("data/claimward.db"), rewrite)?;
            table.add(name, [(CPU, micros(cpu) / accounts.len() as f64), ("seconds", started.elapsed().as_secs_f64())]);
        }
        table.add(BARE, [(CPU, signatures::cost(&[], &[accounts[0].jwt.len()])?)]);
        for (name, period) in [(BEFORE, quiet), (DURING, busy)] {
            table.add(name, [("median ms", quantile(&period.lookups, 0.5)), (P99, quantile(&period.lookups, 0.99))]);
        }
    }
    table.print();
    (table.get("claimward", CPU) / table.get(BARE, CPU)).judge("rotation: CPU / bare signature", Goal::AtMost(3.0));
    (table.get(DURING, P99) / table.get(BEFORE, P99)).judge("rotation: lookups' p99 / before", Goal::AtMost(2.0));
    for floor in [REWRITE, COLUMNS] {
        (table.get(floor, CPU) / table.get(BARE, CPU)).judge(&format!("{floor}: CPU / {BARE}"), Goal::None);
    }
    Ok(())
}

async fn rotate(site: &Site<'_>, claimward: &Process) -> Result {
    site.write("operator.nk", Key::next_signing_key().seed())?;
    claimward.signal(Signal::HUP)?;
    let (mut seen, mut seen_at) = (serde_json::Value::Null, Instant::now());
    while seen["rotation"]["old_key_removable"] != true {
        sleep(Duration::from_millis(200)).await;
        let status = site.status().await?;
        if ["rotation", "undelivered_accounts"].iter().any(|field| status[field] != seen[field]) {
            (seen, seen_at) = (status, Instant::now());
        }
        ensure(seen_at.elapsed() < Duration::from_secs(60), &format!("the rotation is stuck: {seen}"))?;
    }
    Ok(())
}

struct Period {
    elapsed: Duration,
    cpu: Duration,
    /// What each took, in milliseconds.
    lookups: Vec<f64>,
}

async fn with_lookups(
    site: &Site<'_>,
    claimward: &Process,
    accounts: &[Account],
    work: impl Future<Output = Result>,
) -> Result<Period> {
    let clients = try_join_all((0..CLIENTS).map(|_| Http::connect(site.resolver_port()))).await?;
    let (started, before, done) = (Instant::now(), claimward.cpu()?, Cell::new(false));
    let ask = async |(mut client, number): (Http, u32)| -> Result<Vec<f64>> {
        let mut ticks = interval_at((started + LOOKUP_EVERY * number).into(), LOOKUP_EVERY * CLIENTS);
        let mut times = Vec::new();
        while !done.get() {
            ticks.tick().await;
            let (account, asked) = (any_of(accounts), Instant::now());
            let answer = client.look_up(&account.key).await?;
            times.push(millis(asked.elapsed()));
            ensure(
                AccountClaims::of_stored(str::from_utf8(&answer)?)?.json()["sub"] == account.key,
                "a wrong account",
            )?;
        }
        Ok(times)
    };
    let work = async {
        work.await?;
        done.set(true);
        Ok((started.elapsed(), claimward.cpu()? - before))
    };
    let (lookups, (elapsed, cpu)) = tokio::try_join!(try_join_all(clients.into_iter().zip(0..).map(ask)), work)?;
    Ok(Period { elapsed, cpu, lookups: lookups.concat() })
}

async fn check_signatures(site: &Site<'_>, accounts: &[Account]) -> Result {
    let (clients, issuer) =
        (try_join_all((0..4).map(|_| Http::connect(site.resolver_port()))).await?, Key::next_signing_key().public());
    let check = async |client: &mut Http, _| {
        let account = any_of(accounts);
        let served = Jwt::verify(str::from_utf8(&client.look_up(&account.key).await?)?)?;
        let is_same =
            AccountClaims::validate(&served)?.unsigned() == AccountClaims::of_stored(&account.text())?.unsigned();
        ensure(served.issuer() == issuer && is_same, "an account has its old signature, or other claims")
    };
    drive(clients, Until::Done(CHECKED), &[], check).await.map(drop)
}
