//! Runs the table: each row has an account of its own, with a client and a leaf node that connect before the change.

use std::{collections::BTreeSet, panic::AssertUnwindSafe};

use futures_util::{FutureExt, StreamExt, stream};

use super::{bench::*, table::*};
use crate::callout::harness::*;

const CALLOUTS: &str = "$SYS.REQ.USER.AUTH";

on!(each_field_has_its_effect_on_an_open_connection_and_a_leaf_node: one_url);
async fn each_field_has_its_effect_on_an_open_connection_and_a_leaf_node(setup: Setup) {
    let (mut rig, port) = (Rig::prepare(setup.with_jetstream()), Port::reserve());
    rig.nats.extra_config = leaf_listener(&port);
    rig.up().await;
    let cases = stream::iter(rows(setup.version)).map(|row| Case::store(&rig, row)).buffered(8);
    let cases: Vec<Case> = cases.collect().await;
    let links: Vec<_> = cases.iter().map(|case| (&port, &case.user)).collect();
    let leaf = Edge::start(&rig, "edge", &links).await;

    let (rig, edge) = (&rig, &leaf.server);
    let runs = stream::iter(cases.iter().zip(&leaf.users)).map(|(case, local)| async move {
        let outcome = AssertUnwindSafe(case.run(rig, edge, local)).catch_unwind().await;
        outcome.err().map(|panic| format!("{}: {:?}", case.row.change, panic.downcast_ref::<String>()))
    });
    let failed: Vec<String> = runs.buffer_unordered(16).filter_map(std::future::ready).collect().await;

    assert!(failed.is_empty(), "{} rows failed:\n{}", failed.len(), failed.join("\n"));
}

#[tokio::test]
async fn cluster_traffic_moves_the_replication_of_a_running_stream() {
    let rig = Rig::start(Setup::three_url(Version::Newest).with_jetstream()).await;
    let account = Account::named("orders").with_storage(MIB);
    rig.push(&account).await.delivered();
    let mut client = rig.nats[0].connect(&account.user()).await;
    client.create_stream("ORDERS", "orders.>", 3).await;
    let is_carried_by = async |carrier: &str| {
        let mut carriers = Vec::new();
        for server in rig.nats.running() {
            let raftz = server.monitor(&format!("/raftz?acc={}", account.id)).await;
            let groups = raftz[&account.id].as_object().into_iter().flatten();
            carriers.extend(groups.map(|(_, group)| group["traffic_account"].clone()));
        }
        carriers == [carrier; 3]
    };
    eventually("every server has the stream", async || is_carried_by(&rig.nats.operator.system.id).await).await;

    rig.api.patch(&account.id, json!({"nats": {"cluster_traffic": "owner"}})).await.delivered();

    assert!(is_carried_by(&account.id).await);
    client.assert_open().await;
}

#[tokio::test]
async fn every_known_field_is_changed_by_a_row() {
    let rig = Rig::start(Setup::plain()).await;
    let (account, mut changed) = (rig.account("orders").await, BTreeSet::new());
    for row in rows(Version::Newest) {
        let before = patched(account.claims.clone(), &row.before);
        differences("", &before, &patched(before.clone(), &row.change), &mut changed);
    }

    // The refusal of an unknown field lists the known ones, and that of a wrong type names the right one.
    let (mut known, mut open) = (BTreeSet::new(), vec![Vec::<String>::new()]);
    while let Some(path) = open.pop() {
        let nest = |value, step: &String| if step == "[]" { json!([value]) } else { json!({step: value}) };
        let reply = rig.api.patch(&account.id, path.iter().rev().fold(json!({"?": {"?": 1}}), nest)).await;
        let detail = text(&reply.problem(422, "invalid_claims")["detail"]).to_owned();
        let below = |step: &str| [&path[..], &[step.to_owned()]].concat();
        if detail.matches("[\"?\"]").count() > path.iter().filter(|step| *step == "?").count() {
            open.push(below("?"));
        } else if let Some((_, names)) = detail.split_once("known are ") {
            open.extend(names.split(", ").map(below));
        } else if detail.ends_with("must be a list") {
            open.push(below("[]"));
        } else {
            known.insert(path.iter().filter(|step| *step != "[]").map(|step| format!(".{step}")).collect::<String>());
        }
    }

    assert!(known.contains(".nats.limits.tiered_limits.?.streams"), "{known:?}");
    let missing: Vec<_> = known.difference(&changed).collect();
    assert!(missing.is_empty(), "no row changes {missing:?}");
}

/// The paths of the plain values that differ. A list adds nothing to a path, and a map's key adds `?`.
fn differences(path: &str, before: &Value, after: &Value, found: &mut BTreeSet<String>) {
    match after {
        _ if before == after => {}
        Value::Array(items) => {
            items.iter().enumerate().for_each(|(n, item)| differences(path, &before[n], item, found));
        }
        Value::Object(members) => {
            let is_map = ["mappings", "revocations", "tiered_limits"].iter().any(|map| path.ends_with(map));
            for (name, member) in members {
                differences(&format!("{path}.{}", if is_map { "?" } else { name }), &before[name], member, found);
            }
        }
        _ => drop(found.insert(path.to_owned())),
    }
}

struct Case {
    row: Row,
    account: Account,
    partner: Account,
    user: User,
}

impl Case {
    async fn store(rig: &Rig, mut row: Row) -> Self {
        let key = Key::user();
        let [mut account, mut partner] =
            ["own", "partner"].map(|role| Account::named(&format!("{role}{}", key.public())));
        let exports = row.before["nats"]["exports"].is_array();
        let (exporter, importer) = if exports { (&account, &partner) } else { (&partner, &account) };
        let grant = json!({"subject": "paid", "kind": "stream", "type": "activation", "version": 2});
        let names = [
            ("@token", exporter.identity.sign_jwt(&json!({"sub": importer.id, "iat": now(), "nats": grant}))),
            ("@self", account.id.clone()),
            ("@partner", partner.id.clone()),
            ("@stranger", Key::account().public()),
            ("@signer", account.signer.public()),
            ("@user", key.public()),
        ];
        for value in [&mut row.before, &mut row.change, &mut row.partner] {
            let filled = names.iter().fold(value.to_string(), |text, (name, meaning)| text.replace(name, meaning));
            *value = serde_json::from_str(&filled).unwrap();
        }
        row.change.get_mut("name").into_iter().for_each(|name| *name = json!(format!("renamed{}", key.public())));
        account.claims = patched(account.claims.take(), &row.before);
        rig.push(&account).await.delivered();
        if !row.partner.is_null() {
            partner.claims = patched(partner.claims.take(), &json!({"nats": row.partner}));
            rig.push(&partner).await.delivered();
        }
        Self { user: user_with(&account, &account.signer, &key, row.user.clone()), row, account, partner }
    }

    async fn run(&self, rig: &Rig, leaf: &Server, local: &User) {
        let (hub, id, effect) = (&rig.nats[0], &self.account.id, &self.row.effect);
        eventually("the leaf node is linked", async || leaf_links(hub, id).await.len() == 1).await;
        let mut sides = [self.side(hub, hub, &self.user).await, self.side(hub, leaf, local).await];
        let is_on_2_10 = matches!(rig.nats.setup.version, Version::Oldest);
        let reach = match self.probe() {
            None => 0,
            // JetStream's API and latency reports do not cross this link, and traces, callers and logins are the hub's.
            Some(Probe::Stream(_) | Probe::Consumer(_) | Probe::LatencyReport) => 1,
            Some(Probe::CallerShown | Probe::TracedAcross(_) | Probe::TraceReport | Probe::SealedCallout) => 1,
            Some(_) => 2,
        };
        for side in &mut sides[..reach] {
            side.expect(matches!(effect, Effect::Stops(_)), "before").await;
        }
        if reach < 2 {
            sides[1].sync().await;
        }

        let (link, mut change) = (leaf_links(hub, id).await, self.row.change.clone());
        change.get_mut("exp").into_iter().for_each(|time| *time = json!(now() + 5));
        let reply = rig.api.patch(id, change).await;

        if let Effect::Refused(words) = effect {
            assert!(text(&reply.has_status(422)["detail"]).contains(words), "{reply}");
        } else {
            reply.delivered();
        }
        if matches!(effect, Effect::ClosesSoon) {
            sides[0].actor.assert_dropped().await;
            return eventually("the link is closed", async || leaf_links(hub, id).await != link).await;
        }
        let stayed = (sides[0].actor.is_open().await, leaf_links(hub, id).await == link);
        let expected = match effect {
            Effect::Closes => (false, false),
            Effect::ClosesLeaf => (true, false),
            Effect::Stops(_) | Effect::Starts(_) if self.row.change["nats"].get("default_permissions").is_some() => {
                (!is_on_2_10, false)
            }
            _ => (true, true),
        };
        assert_eq!(stayed, expected, "whether the client and the leaf node stayed");
        assert_eq!(hub.loaded(id).await, Some(rig.stored(id).await));
        for side in &mut sides[..reach] {
            side.expect(matches!(effect, Effect::Starts(_)), "after").await;
        }
    }

    fn probe(&self) -> Option<&Probe> {
        match &self.row.effect {
            Effect::Stops(probe) | Effect::Starts(probe) => Some(probe),
            _ => None,
        }
    }

    async fn side<'a>(&'a self, hub: &Server, server: &'a Server, user: &'a User) -> Side<'a> {
        let has_callout = !self.row.before["nats"]["authorization"].is_null();
        let own = merged(unlimited_user(), json!({"pub": {"allow": [">"]}}));
        let peer = user_with(&self.account, &self.account.identity, &Key::user(), own);
        let mut side = Side {
            actor: server.connect(user).await,
            // Under a callout that nobody answers, no other user gets in.
            peer: hub.connect(if has_callout { &self.user } else { &peer }).await,
            partner: if self.row.partner.is_null() { None } else { Some(hub.connect(&self.partner.user()).await) },
            probe: self.probe(),
            login: (server, user),
            stranger: peer,
        };
        for who in [Who::Actor, Who::Peer, Who::Partner] {
            side.listen(who).await;
        }
        side
    }
}

/// The connections with which a row is observed from the hub, or from the leaf node.
struct Side<'a> {
    actor: Client,
    peer: Client,
    partner: Option<Client>,
    probe: Option<&'a Probe>,
    login: (&'a Server, &'a User),
    /// A user that a callout would be asked about.
    stranger: User,
}

impl Side<'_> {
    /// What is allowed may wait for interest to spread. What is not must fail at the first try.
    async fn expect(&mut self, works: bool, when: &str) {
        let what = format!("the probe works {when} the change on {}", self.login.0.name);
        match works {
            true => eventually(&what, async || self.try_probe().await).await,
            false => assert!(!self.try_probe().await, "{what}"),
        }
    }

    async fn try_probe(&mut self) -> bool {
        let tag = Key::user().public();
        self.sync().await;
        match self.probe.unwrap() {
            Probe::Message((from, sent), (to, heard)) => {
                self.carries((*from, sent), (*to, heard), &tag).await.is_some()
            }
            Probe::LargeMessage => self.carries((Who::Actor, "a"), (Who::Peer, "a"), &tag.repeat(2)).await.is_some(),
            Probe::Stream(settings) => {
                let config = merged(json!({"name": tag, "num_replicas": 1}), settings.clone());
                self.succeeds(&format!("$JS.API.STREAM.CREATE.{tag}"), config).await
            }
            Probe::Consumer(settings) => {
                assert!(self.succeeds("$JS.API.STREAM.CREATE.S", json!({"name": "S", "storage": "memory"})).await);
                let config = merged(json!({"durable_name": tag, "ack_policy": "explicit"}), settings.clone());
                let subject = format!("$JS.API.CONSUMER.DURABLE.CREATE.S.{tag}");
                self.succeeds(&subject, json!({"stream_name": "S", "config": config})).await
            }
            Probe::CallerShown => {
                let request = self.carries((Who::Actor, "help"), (Who::Partner, "help"), &tag).await;
                request.unwrap().headers.contains(&self.login.1.id)
            }
            Probe::TracedAcross(subject) => {
                const CLIENT: u8 = 0;
                let partner = self.client(Who::Partner);
                partner.publish_with(subject, "Nats-Trace-Dest: traces").await;
                let trace: Value = serde_json::from_str(&partner.receive("traces").await.body).unwrap();
                list(&trace["events"]).iter().any(|event| event["type"] == "eg" && event["kind"] == CLIENT)
            }
            Probe::TraceReport => {
                self.actor.publish_with("a", &format!("traceparent: 00-{:032}-{:016}-01", 1, 1)).await;
                self.sync().await.iter().any(|message| message.subject == "traces")
            }
            Probe::SealedCallout => tokio::select! {
                _ = self.login.0.admits(&self.stranger) => panic!("a login ended before the callout was asked"),
                request = self.actor.receive(CALLOUTS) => {
                    let is_sealed = request.headers.contains("Nats-Server-Xkey");
                    assert_eq!(request.body.starts_with("eyJ"), !is_sealed);
                    is_sealed
                }
            },
            probe => self.answers(probe, &tag).await,
        }
    }

    async fn answers(&mut self, probe: &Probe, tag: &str) -> bool {
        let mut request = None;
        eventually("the service is called", async || {
            request = self.carries((Who::Partner, "help"), (Who::Actor, "help"), tag).await;
            request.is_some()
        })
        .await;
        let (reply, second) = (request.unwrap().reply, format!("{tag} again"));
        self.actor.publish(&reply, tag).await;
        self.actor.publish(&reply, &second).await;
        let reports = self.sync().await;
        let replies = self.client(Who::Partner).drain().await;
        match probe {
            Probe::LatencyReport => reports.iter().any(|message| message.subject == "latency"),
            _ => replies.iter().any(|message| message.body == second),
        }
    }

    async fn carries(&mut self, (from, sent): (Who, &str), (to, heard): (Who, &str), body: &str) -> Option<Message> {
        self.client(from).ask(sent, body).await;
        self.client(from).is_open().await;
        let mut arrived = self.sync_for(to).await;
        arrived.extend(self.client(to).drain().await);
        arrived.into_iter().find(|message| message.subject == heard && message.body == body)
    }

    async fn succeeds(&mut self, subject: &str, body: Value) -> bool {
        let inbox = self.actor.ask(subject, &body.to_string()).await;
        serde_json::from_str::<Value>(&self.actor.receive(&inbox).await.body).unwrap()["error"].is_null()
    }

    async fn sync(&mut self) -> Vec<Message> {
        self.sync_for(Who::Peer).await
    }

    /// Passes a message each way between actor and peer, so that earlier ones have arrived or never will. Returns what
    /// one of the two received meanwhile. An actor that was closed comes back, as clients do.
    async fn sync_for(&mut self, listener: Who) -> Vec<Message> {
        let (mut received, mark) = (Vec::new(), Key::user().public());
        if !self.actor.is_open().await {
            self.actor = self.login.0.connect(self.login.1).await;
            self.listen(Who::Actor).await;
        }
        for (from, to) in [(Who::Actor, Who::Peer), (Who::Peer, Who::Actor)] {
            let mark = if from == Who::Actor { &mark[..28] } else { &mark[28..] };
            eventually("messages pass between the two", async || {
                self.client(from).publish("sync", mark).await;
                let messages = self.client(to).drain().await;
                let has_arrived = messages.iter().any(|message| message.body == mark);
                received.extend(messages.into_iter().filter(|_| to == listener));
                has_arrived
            })
            .await;
        }
        received
    }

    async fn listen(&mut self, who: Who) {
        let subject = match (self.probe, who) {
            (Some(Probe::Message(_, (to, heard))), _) => Some(*heard).filter(|_| *to == who),
            (Some(Probe::LargeMessage), Who::Peer) => Some("a"),
            (Some(Probe::LatencyReport), Who::Peer) => Some("latency"),
            (Some(Probe::SecondReply | Probe::LatencyReport), Who::Actor) => Some("help"),
            (Some(Probe::SealedCallout), Who::Actor) => Some(CALLOUTS),
            (Some(Probe::CallerShown), Who::Partner) => Some("help"),
            (Some(Probe::TracedAcross(subject)), Who::Actor) => Some(*subject),
            (Some(Probe::TracedAcross(_)), Who::Partner) | (Some(Probe::TraceReport), Who::Peer) => Some("traces"),
            _ => None,
        };
        for subject in subject.into_iter().chain((who != Who::Partner).then_some("sync")) {
            self.client(who).subscribe(subject).await;
        }
    }

    fn client(&mut self, who: Who) -> &mut Client {
        match who {
            Who::Actor => &mut self.actor,
            Who::Peer => &mut self.peer,
            Who::Partner => self.partner.as_mut().unwrap(),
        }
    }
}
