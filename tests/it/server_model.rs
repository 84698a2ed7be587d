//! The simulator's model of a server, against real ones. No claimward runs: the test is the resolver.

#[path = "../../src/simulator/accounts.rs"]
mod model;

use std::time::{Duration, Instant};

use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    sync::mpsc,
};

use self::model::Accounts;
use crate::rig::*;

const GENERATIONS: usize = 3;

/// A server gives a lookup up after 1.9 s. On a machine that busy, the step says nothing about the model.
const SLOWEST_STEP: Duration = Duration::from_millis(1500);

on!(both the_model_holds_what_a_server_holds: one_url, one_full, one_cache);
async fn the_model_holds_what_a_server_holds(setup: Setup) {
    let (mut rig, mut random) = (Rig::prepare(setup), Random(7));
    let mut lookups = Lookups::start(&mut rig).await;
    let mut model = Accounts::new(match setup.resolver {
        Resolver::Full => model::Resolver::Full,
        Resolver::Cache => model::Resolver::Cache,
        _ => model::Resolver::Url,
    });
    let versions = |mut account: Account| (account.clone(), [(); GENERATIONS].map(|()| rig.sign(account.revise())));
    let mut accounts: Vec<_> = (0..24).map(|n| versions(Account::named(&n.to_string()))).enumerate().collect();
    let mut races = 0;
    for _ in 0..2 {
        let mut pusher = rig.nats[0].connect(&rig.nats.operator.system.user()).await;
        let mut slow = Vec::new();
        for (n, (account, jwts)) in accounts.iter().map(|(n, account)| (*n, account)) {
            let mut push = async |model: &mut Accounts, generation: usize| {
                let inbox =
                    pusher.ask(&format!("$SYS.REQ.ACCOUNT.{}.CLAIMS.UPDATE", account.id), &jwts[generation]).await;
                let reply = pusher.receive(&inbox).await.body;
                assert_eq!(reply.contains("cache skipped"), model.push(n, generation as i64), "{reply}");
            };
            for _ in 0..3 {
                let (began_at, user, answer) = (Instant::now(), account.user(), random.below(GENERATIONS));
                if random.below(3) == 0 {
                    push(&mut model, answer).await;
                } else if model.load(n) {
                    assert!(rig.nats[0].admits(&user).await);
                } else {
                    tokio::join!(rig.nats[0].admits(&user), async {
                        let asker = lookups.next(&account.id).await;
                        if random.below(2) == 0 {
                            races += 1;
                            push(&mut model, random.below(GENERATIONS)).await;
                        }
                        lookups.answer(asker, &jwts[answer]).await;
                    });
                    model.looked_up(n, answer as i64);
                }
                if began_at.elapsed() > SLOWEST_STEP {
                    slow.push(n);
                    break;
                }
                let loaded = rig.nats[0].loaded(&account.id).await;
                let loaded = loaded.map(|jwt| jwts.iter().position(|known| *known == jwt).unwrap() as i64);
                assert_eq!(loaded, model.loaded(n), "account {n}");
            }
        }
        accounts.retain(|(n, _)| !slow.contains(n));
        rig.nats.restart().await;
        model.restart();
        lookups.listen(&rig).await;
    }
    assert!(races > 3 && accounts.len() > 12, "too little was compared");
}

/// The server's lookups, over HTTP or NATS.
struct Lookups {
    over_http: mpsc::UnboundedReceiver<TcpStream>,
    over_nats: Option<Client>,
}

enum Asker {
    Http(TcpStream),
    Nats(String),
}

impl Lookups {
    async fn start(rig: &mut Rig) -> Self {
        let listener = TcpListener::bind(rig.ward.resolver_port.address()).await.unwrap();
        let (system, (sender, over_http)) = (rig.nats.operator.system.clone(), mpsc::unbounded_channel());
        let system_jwt = rig.sign(&system);
        tokio::spawn(async move {
            while let Ok((mut stream, _)) = listener.accept().await {
                let (mut lines, mut request) = (BufReader::new(&mut stream).lines(), String::new());
                while let Some(line) = lines.next_line().await.unwrap().filter(|line| !line.is_empty()) {
                    request += &line;
                }
                match request.contains(&system.id) || request.contains("/accounts/ ") {
                    true => respond(stream, &system_jwt).await,
                    false => sender.send(stream).unwrap(),
                }
            }
        });
        rig.nats.start().await;
        let mut lookups = Self { over_http, over_nats: None };
        lookups.listen(rig).await;
        lookups
    }

    async fn listen(&mut self, rig: &Rig) {
        if rig.nats.setup.resolver != Resolver::Url {
            let client = self.over_nats.insert(rig.nats[0].connect(&rig.nats.operator.system.user()).await);
            client.subscribe("$SYS.REQ.ACCOUNT.*.CLAIMS.LOOKUP").await;
        }
    }

    async fn next(&mut self, account: &str) -> Asker {
        match &mut self.over_nats {
            Some(client) => {
                Asker::Nats(client.receive(&format!("$SYS.REQ.ACCOUNT.{account}.CLAIMS.LOOKUP")).await.reply)
            }
            None => Asker::Http(tokio::time::timeout(PATIENCE, self.over_http.recv()).await.unwrap().unwrap()),
        }
    }

    async fn answer(&mut self, asker: Asker, jwt: &str) {
        match asker {
            Asker::Http(stream) => respond(stream, jwt).await,
            Asker::Nats(inbox) => self.over_nats.as_mut().unwrap().publish(&inbox, jwt).await,
        }
    }
}

/// The server may have given up.
async fn respond(mut stream: TcpStream, body: &str) {
    let response = format!("HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}", body.len());
    stream.write_all(response.as_bytes()).await.ok();
}
