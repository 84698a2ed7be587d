//! Logins by token: a client connects, a real server asks the responder, and the client gets its PONG.

use std::{path::Path, process::Command};

use serde_json::json;

use crate::{
    Options, Result,
    report::{Goal, Table},
    rig::{
        bare::Program,
        keys::{self, Account, Key},
        load::{CPU, SERVER_CPU, Turn, Until, any_of, drive},
        nats::{Guest, System},
        prepared,
        process::{Process, ensure},
        signatures,
        site::{Running, Site},
    },
};

const IN_FLIGHT: usize = 32;
const LOGINS: usize = 100;
const TENANT: &str = "tenant";

/// About the bytes that are signed in a request, and in the user JWT and the response.
const VERIFIED: [usize; 1] = [2000];
const SIGNED: [usize; 2] = [600, 1400];

const CACHED: &str = "Go, keys cached";
const STOCK: &str = "Go";
const RESPONDER: &str = "a responder that only signs";
const BARE: &str = "bare signatures";

/// A claimward that answers no callout still reads the server's events about each connection.
const EVENTS_CPU: &str = "CPU µs of the claimward beside it";

pub async fn measure(options: &Options) -> Result {
    for sealed in [false, true] {
        let mut sides = vec![("claimward", Side::claimward(Site::new(options, 0)?, sealed).await?)];
        if let Some(binary) = &options.go_responder {
            sides.push((CACHED, Side::go(Site::new(options, 1)?, binary, sealed, true).await?));
            sides.push((STOCK, Side::go(Site::new(options, 2)?, binary, sealed, false).await?));
        }
        sides.push((RESPONDER, Side::bare(Site::new(options, 3)?, sealed).await?));
        for (_, side) in &sides {
            side.check().await?;
        }
        let xkey = if sealed { "with" } else { "without" };
        let mut table = Table::new(format!("Callout logins by token, {xkey} xkey, {IN_FLIGHT} in flight"));
        for _ in 0..options.rounds {
            for (name, side) in &sides {
                table.add(name, side.turn(Until::Elapsed(options.turn())).await?.figures());
            }
            table.add(BARE, [(CPU, signatures::cost(&VERIFIED, &SIGNED)?)]);
        }
        table.print();
        for (peer, goal) in [(CACHED, Goal::AtMost(0.4)), (STOCK, Goal::None), (BARE, Goal::AtMost(1.5))] {
            (table.get("claimward", CPU) / table.get(peer, CPU))
                .judge(&format!("callout {xkey} xkey: CPU / {peer}"), goal);
        }
        for peer in [CACHED, BARE] {
            (table.get(RESPONDER, CPU) / table.get(peer, CPU)).judge(&format!("{RESPONDER}: CPU / {peer}"), Goal::None);
        }
    }
    Ok(())
}

struct Side<'a> {
    site: Site<'a>,
    running: Running,
    /// Beside it, claimward only serves the server's lookups.
    responder: Option<Process>,
    /// What each login's client sends as CONNECT.
    logins: Vec<String>,
}

impl<'a> Side<'a> {
    async fn claimward(mut site: Site<'a>, sealed: bool) -> Result<Self> {
        let callout = &mut site.config["clusters"]["main"]["callout"];
        *callout = json!({"creds_file": "callout.creds", "issuer_seed_file": "callout.nk"});
        if sealed {
            callout["xkey_seed_file"] = "callout.xk".into();
        }
        let mut running = run(&mut site, sealed).await?;
        running.claimward.until_logged("answering auth callouts").await?;
        let (mut api, mut logins) = (site.api().await?, Vec::new());
        for number in 0..LOGINS {
            let body = json!({"account": Key::account(TENANT).public(), "token": true}).to_string();
            let login = api.call("PUT", &format!("/v1/logins/login-{number}"), body).await?;
            logins.push(connect(login["token"].as_str().ok_or("a new login has no token")?));
        }
        Ok(Self { site, running, responder: None, logins })
    }

    async fn go(site: Site<'a>, binary: &Path, sealed: bool, cached: bool) -> Result<Self> {
        let mut side = Self::with_files(site, sealed).await?;
        let mut command = Command::new(binary);
        command.args([format!("-url={}", side.site.url()), format!("-xkey={sealed}"), format!("-cache={cached}")]);
        let responder = Process::start(&mut command, &side.site.folder, "responder", &[])?;
        side.responder.insert(responder).until_logged("answering").await?;
        Ok(side)
    }

    async fn bare(site: Site<'a>, sealed: bool) -> Result<Self> {
        let side = Self::with_files(site, sealed).await?;
        let responder = Program::Responder { url: side.site.url(), sealed }.start(&side.site).await?;
        Ok(Self { responder: Some(responder), ..side })
    }

    /// For a responder that has its tokens and keys in files.
    async fn with_files(mut site: Site<'a>, sealed: bool) -> Result<Self> {
        let running = run(&mut site, sealed).await?;
        let tokens: Vec<String> = (0..LOGINS).map(|number| format!("{number:047}")).collect();
        site.write("tokens", tokens.join("\n"))?;
        site.write("tenant.nk", Key::account(TENANT).seed())?;
        Ok(Self { site, running, responder: None, logins: tokens.iter().map(|token| connect(token)).collect() })
    }

    /// That it is the responder who decides, and that a login ends up in the tenant's account.
    async fn check(&self) -> Result {
        let port = self.site.nats_port(0);
        ensure(Guest::enter(port, &connect("wrong")).await?.is_none(), "a wrong token was admitted")?;
        let _guest = self.enter().await?;
        let subject = format!("$SYS.REQ.ACCOUNT.{}.CONNZ", Key::account(TENANT).public());
        let connections = System::connect(port).await?.ask(subject, "".into()).await?;
        ensure(connections["data"]["num_connections"] == 1, "a login is not in its account")
    }

    async fn turn(&self, until: Until) -> Result<Turn> {
        let Running { claimward, servers } = &self.running;
        let mut watched = vec![(CPU, self.responder.as_ref().unwrap_or(claimward)), (SERVER_CPU, &servers[0])];
        watched.extend(self.responder.iter().map(|_| (EVENTS_CPU, claimward)));
        drive(vec![(); IN_FLIGHT], until, &watched, async |(), _| self.enter().await.map(drop)).await
    }

    async fn enter(&self) -> Result<Guest> {
        Ok(Guest::enter(self.site.nats_port(0), any_of(&self.logins).as_str())
            .await?
            .ok_or("a good token was refused")?)
    }
}

/// A server with the callout account and the tenant.
async fn run(site: &mut Site<'_>, sealed: bool) -> Result<Running> {
    let (account, user, xkey) = (Key::account("CALLOUT"), Key::user("responder"), keys::callout_xkey());
    let mut authorization = json!({"auth_users": [user.public()], "allowed_accounts": ["*"]});
    if sealed {
        authorization["xkey"] = xkey.public_key().into();
    }
    site.write("callout.jwt", Account::new("CALLOUT", json!({"authorization": authorization})).jwt)?;
    site.write("callout.creds", account.creds_for(&user))?;
    site.write("callout.nk", account.seed())?;
    site.write("callout.xk", xkey.seed()?)?;
    site.config["clusters"]["main"]["preload"] = json!(["sys.jwt", "callout.jwt"]);
    let running = site.run(1).await?;
    prepared::push(&mut site.api().await?, &Account::new(TENANT, json!({})), 1).await?;
    Ok(running)
}

fn connect(token: &str) -> String {
    let sentinel = Key::account("CALLOUT").admit(&Key::user("sentinel"));
    json!({"verbose": false, "jwt": sentinel, "auth_token": token}).to_string()
}
