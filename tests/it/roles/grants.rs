//! With each grant a real client does its whole job, and fails at the job next to it.

use std::{error::Error, sync::Arc};

use async_nats::{
    ConnectOptions, Event,
    jetstream::{self, consumer::pull, kv, object_store, stream},
};
use futures_util::{StreamExt, TryStreamExt, future::join_all};
use tokio::{io::AsyncReadExt, sync::Notify, time::timeout};

use crate::rig::*;

type Outcome = Result<(), Box<dyn Error + Send + Sync>>;

/// Each grant, the jobs that it allows, and those next to them.
fn cases() -> Vec<(Value, &'static str, &'static str)> {
    vec![
        (json!({"kv": "config", "access": "read"}), "get watch history", "put get_other_bucket purge_bucket overhear"),
        (json!({"kv": "config", "access": "write"}), "get put put_other_key", "get_other_bucket purge_bucket"),
        (
            json!({"kv": "config", "keys": "app.>", "access": "read"}),
            "get watch history",
            "put get_other_key watch_other_key",
        ),
        (json!({"kv": "config", "keys": "app.>", "access": "write"}), "get put", "put_other_key get_other_key"),
        (
            json!({"objects": "files", "access": "read"}),
            "get_object list_objects watch_objects",
            "put_object delete_report get_other_object",
        ),
        (
            json!({"objects": "files", "access": "write"}),
            "get_object put_object put_object delete_upload",
            "get_other_object get",
        ),
        (json!({"stream": "ORDERS", "access": "read"}), "read", "read_other_stream purge manage delete_orders"),
        (json!({"stream": "ORDERS", "access": "manage"}), "read purge manage", "read_other_stream purge_bucket"),
        (
            json!({"stream": "NEW", "access": "manage"}),
            "create_stream delete_stream",
            "create_other_stream delete_orders",
        ),
        (
            json!({"stream": "ORDERS", "consumer": "billing", "access": "consume"}),
            "consume",
            "consume_other read purge",
        ),
        (json!({"service": "prices.*", "access": "call"}), "call", "call_other serve overhear"),
        (json!({"service": "quotes.*", "access": "serve"}), "serve", "call overhear"),
    ]
}

struct Session {
    client: async_nats::Client,
    js: jetstream::Context,
    denied: Arc<Notify>,
}

impl Session {
    async fn open(rig: &Rig, issued: &Value) -> Self {
        let denied = Arc::new(Notify::new());
        let signal = denied.clone();
        let options = ConnectOptions::with_credentials(text(&issued["creds"])).unwrap().event_callback(move |event| {
            if matches!(&event, Event::ServerError(error) if error.to_string().to_lowercase().contains("permissions violation")) {
                signal.notify_one();
            }
            std::future::ready(())
        });
        let options = options.custom_inbox_prefix(issued["inbox_prefix"].as_str().unwrap_or("_INBOX"));
        let client = options
            .connection_timeout(PATIENCE)
            .request_timeout(Some(PATIENCE))
            .connect(rig.nats[0].url())
            .await
            .unwrap();
        let mut js = jetstream::new(client.clone());
        js.set_timeout(PATIENCE);
        Self { client, js, denied }
    }

    async fn outcome_of(&self, job: &str, has_keys: bool) -> &'static str {
        tokio::select! {
            () = self.denied.notified() => "denied",
            done = timeout(PATIENCE, Box::pin(self.run(job, has_keys))) => {
                done.unwrap_or_else(|_| panic!("{job} hangs")).unwrap_or_else(|error| panic!("{job}: {error}"));
                "done"
            }
        }
    }

    async fn run(&self, job: &str, has_keys: bool) -> Outcome {
        let (js, mut read) = (&self.js, Vec::new());
        let config = async || js.get_key_value("config").await;
        // Its own watchers name their filter only in the request's body.
        let watch_by_name = async |keys: &str| {
            let push = jetstream::consumer::push::Config {
                name: Some(Key::user().public()),
                filter_subject: format!("$KV.config.{keys}"),
                deliver_subject: self.client.new_inbox(),
                ack_policy: jetstream::consumer::AckPolicy::None,
                ..Default::default()
            };
            let mut messages = js.create_consumer_on_stream(push, "KV_config").await?.messages().await?;
            assert_eq!(messages.try_next().await?.unwrap().payload, "on");
            Outcome::Ok(())
        };
        match job {
            "get" => assert_eq!(config().await?.get("app.mode").await?.unwrap(), "on"),
            "watch" | "history" if has_keys => watch_by_name("app.mode").await?,
            "watch" => {
                assert_eq!(config().await?.watch_with_history("app.mode").await?.try_next().await?.unwrap().value, "on")
            }
            "history" => assert_eq!(config().await?.history("app.mode").await?.try_next().await?.unwrap().value, "on"),
            "put" => drop(config().await?.put("app.new", "1".into()).await?),
            "get_other_key" => drop(config().await?.get("db.password").await?),
            "watch_other_key" => watch_by_name("db.>").await?,
            "put_other_key" => drop(config().await?.put("db.new", "1".into()).await?),
            "get_other_bucket" => drop(js.get_key_value("secrets").await?.get("app.mode").await?),
            "purge_bucket" => drop(js.get_stream("KV_config").await?.purge().await?),
            "get_object" => {
                assert_eq!(js.get_object_store("files").await?.get("report").await?.read_to_end(&mut read).await?, 4)
            }
            "put_object" => drop(js.get_object_store("files").await?.put("upload", &mut &b"some more"[..]).await?),
            "list_objects" | "watch_objects" => {
                let files = js.get_object_store("files").await?;
                let first = match job {
                    "list_objects" => files.list().await?.try_next().await?,
                    _ => files.watch_with_history().await?.try_next().await?,
                };
                assert_eq!(first.unwrap().name, "report");
            }
            "delete_report" | "delete_upload" => js.get_object_store("files").await?.delete(&job[7..]).await?,
            "create_stream" => drop(js.create_stream("NEW").await?),
            "create_other_stream" => drop(js.create_stream("OTHER").await?),
            "delete_stream" => assert!(js.delete_stream("NEW").await?.success),
            "delete_orders" => assert!(js.delete_stream("ORDERS").await?.success),
            "get_other_object" => drop(js.get_object_store("private").await?.info("report").await?),
            "read" | "read_other_stream" => {
                let stream = js.get_stream(if job == "read" { "ORDERS" } else { "AUDIT" }).await?;
                let consumer = stream.create_consumer(pull::OrderedConfig::default()).await?;
                assert_eq!(consumer.messages().await?.try_next().await?.unwrap().payload, "first");
                assert_eq!(stream.get_raw_message(1).await?.payload, "first");
            }
            "purge" => drop(js.get_stream("ORDERS").await?.purge().filter("orders.none").await?),
            "manage" => {
                let stream = js.get_stream("ORDERS").await?;
                js.update_stream(stream::Config {
                    description: Some("edited".into()),
                    ..stream.cached_info().config.clone()
                })
                .await?;
                stream.create_consumer(durable("extra")).await?;
                stream.delete_consumer("extra").await?;
            }
            "consume" | "consume_other" => {
                let name = if job == "consume" { "billing" } else { "shipping" };
                let consumer = js.get_stream("ORDERS").await?.get_consumer::<pull::Config>(name).await?;
                consumer.fetch().max_messages(1).messages().await?.try_next().await?.unwrap().double_ack().await?;
            }
            "call" => assert_eq!(self.client.request("prices.get", "".into()).await?.payload, "42"),
            "call_other" => drop(self.client.request("payroll.get", "".into()).await?),
            "serve" => {
                let request = self.client.subscribe("quotes.*").await?.next().await.unwrap();
                self.client.publish(request.reply.unwrap(), "7".into()).await?;
                self.client.flush().await?;
            }
            "overhear" => drop(self.client.subscribe("_INBOX_PRIVATE.>").await?.next().await),
            _ => panic!("there is no job {job}"),
        }
        Ok(())
    }
}

fn durable(name: &str) -> pull::Config {
    pull::Config { durable_name: Some(name.into()), ..Default::default() }
}

/// An account with buckets, streams and a service, and a user that may do everything.
async fn furnished(rig: &Rig) -> (String, Session) {
    let limits = json!({"nats": {"limits": {"disk_storage": -1}}});
    let created = rig.api.create(json!({"name": "shop", "claims": limits, "user": {}})).await.created();
    let owner = Session::open(rig, &created["user"]).await;
    for bucket in ["config", "secrets"] {
        let store = owner
            .js
            .create_key_value(kv::Config { bucket: bucket.into(), history: 5, ..Default::default() })
            .await
            .unwrap();
        store.put("app.mode", "on".into()).await.unwrap();
        store.put("db.password", "secret".into()).await.unwrap();
    }
    for bucket in ["files", "private"] {
        let store = owner
            .js
            .create_object_store(object_store::Config { bucket: bucket.into(), ..Default::default() })
            .await
            .unwrap();
        store.put("report", &mut &b"text"[..]).await.unwrap();
    }
    for (name, subject) in [("ORDERS", "orders.new"), ("AUDIT", "audit.new")] {
        let config = stream::Config { name: name.into(), subjects: vec![subject.into()], ..Default::default() };
        let stream = owner.js.create_stream(config).await.unwrap();
        for body in ["first", "second"] {
            owner.js.publish(subject, body.into()).await.unwrap().await.unwrap();
        }
        for consumer in ["billing", "shipping"] {
            stream.create_consumer(durable(consumer)).await.unwrap();
        }
    }
    let (client, mut requests) = (owner.client.clone(), owner.client.subscribe("prices.*").await.unwrap());
    tokio::spawn(async move {
        while let Some(request) = requests.next().await {
            client.publish(request.reply.unwrap(), "42".into()).await.unwrap();
        }
    });
    (text(&created["account"]).to_owned(), owner)
}

/// `run` does the jobs as the issued user, and returns a line for each.
async fn try_every_grant(rig: &Rig, by_role: bool, run: impl AsyncFn(&Value, &[&str], bool) -> String) {
    let (id, owner) = furnished(rig).await;
    let mut users = Vec::new();
    for (n, (grant, ..)) in cases().into_iter().enumerate() {
        let mut body = json!({"grants": [grant]});
        if by_role {
            rig.api.put_role(&id, &format!("r{n}"), body).await.delivered();
            body = json!({"role": format!("r{n}")});
        }
        users.push(rig.api.issue(&id, body).await.created());
    }
    let tries = cases().into_iter().zip(&users).map(async |((grant, allowed, denied), issued)| {
        let lines = |outcome, jobs: &str| jobs.split(' ').map(|job| format!("{outcome} {job}\n")).collect::<String>();
        let jobs: Vec<&str> = allowed.split(' ').chain(denied.split(' ')).collect();
        assert_eq!(
            run(issued, &jobs, grant["keys"].is_string()).await,
            lines("done", allowed) + &lines("denied", denied),
            "{grant}"
        );
    });
    let call = eventually("the service that a user serves answers", async || {
        owner.client.request("quotes.get", "".into()).await.is_ok_and(|reply| reply.payload == "7")
    });
    tokio::join!(join_all(tries), call);
}

on!(async_nats_does_each_grants_job_and_no_other: one_url);
async fn async_nats_does_each_grants_job_and_no_other(setup: Setup) {
    for by_role in [true, false] {
        let rig = Rig::start(setup.with_jetstream()).await;
        try_every_grant(&rig, by_role, async |issued, jobs, has_keys| {
            let mut lines = String::new();
            for job in jobs {
                lines += &format!("{} {job}\n", Session::open(&rig, issued).await.outcome_of(job, has_keys).await);
            }
            lines
        })
        .await;
    }
}

on!(nats_js_does_each_grants_job_and_no_other: one_url);
async fn nats_js_does_each_grants_job_and_no_other(setup: Setup) {
    let rig = Rig::start(setup.with_jetstream()).await;
    try_every_grant(&rig, true, async |issued, jobs, _| {
        let creds = format!("{}.creds", text(&issued["key"]));
        rig.folder.write(&creds, text(&issued["creds"]));
        let mut command = node(&rig.folder, "tests/clients/grants.mjs");
        command.arg(rig.nats[0].url()).arg(rig.folder.path(&creds)).arg(text(&issued["inbox_prefix"])).args(jobs);
        Finished::run(&mut command).await.succeeded()
    })
    .await;
}

on!(both replies_are_private_and_a_wildcard_reaches_no_further_than_it_says: one_url);
async fn replies_are_private_and_a_wildcard_reaches_no_further_than_it_says(setup: Setup) {
    let rig = Rig::start(setup.with_jetstream()).await;
    let (id, owner) = furnished(&rig).await;
    let grants =
        json!([{"service": "quotes.*", "access": "serve"}, {"kv": "config", "keys": "*.mode", "access": "read"}]);
    rig.api.put_role(&id, "worker", json!({"grants": grants})).await.delivered();
    let issue = async |body| rig.api.issue(&id, body).await.created();
    let (ada, bob) = (issue(json!({"role": "worker"})).await, issue(json!({"role": "worker"})).await);
    let inbox = |user: &Value| format!("{}.>", text(&user["inbox_prefix"]));

    let mut client = rig.nats[0].connect(&User::issued(&ada)).await;
    assert!(client.may_subscribe(&inbox(&ada)).await);
    for subject in [&inbox(&bob), "_INBOX.>", "_INBOX_PRIVATE.*.>", ">"] {
        assert!(!client.may_subscribe(subject).await, "{subject}");
    }
    assert!(!client.may_publish(&inbox(&bob).replace('>', "forged")).await);
    client.may_subscribe("quotes.>").await;
    client.subscribe("quotes.last").await;
    for subject in ["quotes.deep.down", "quotes.last"] {
        owner.client.publish(subject, "".into()).await.unwrap();
    }
    client.receive("quotes.last").await;
    assert!(client.drain().await.iter().all(|message| message.subject == "quotes.last"));

    // The server takes `>` for a permission's `*`. That finds nothing in the middle, and too much at the end.
    let mut client = rig.nats[0].connect(&User::issued(&ada)).await;
    client.inbox_prefix = text(&ada["inbox_prefix"]).into();
    let get = async |client: &mut Client, keys: &str| {
        let inbox = client.ask(&format!("$JS.API.DIRECT.GET.KV_config.$KV.config.{keys}"), "").await;
        client.receive(&inbox).await.body
    };
    assert_eq!(get(&mut client, "app.mode").await, "on");
    let by_hand = json!({"permissions": {"pub": {"allow": ["$JS.API.DIRECT.GET.KV_config.$KV.config.*"]}}});
    assert_eq!(get(&mut rig.nats[0].connect(&User::issued(&issue(by_hand).await)).await, ">").await, "secret");
    client.ask("$JS.API.DIRECT.GET.KV_config.$KV.config.>.mode", "").await;
    assert_eq!(get(&mut client, "app.mode").await, "on");
    assert!(client.drain().await.iter().all(|message| message.body != "secret"));

    let sharing = issue(json!({"grants": [], "shared_inbox": true})).await;
    let mut client = rig.nats[0].connect(&User::issued(&sharing)).await;
    assert!(sharing["inbox_prefix"].is_null() && client.may_subscribe("_INBOX.x.*").await);
    assert!(!client.may_subscribe(&inbox(&ada)).await && !client.may_publish("anything").await);
    let shown = rig.api.get(&format!("/v1/accounts/{id}/roles/worker")).await.ok();
    assert_eq!(shown["grants"], grants);
    assert_eq!(shown["effective_permissions"]["sub"]["allow"], json!(["quotes.*", "_INBOX_PRIVATE.{{tag(_inbox)}}.>"]));
}

on!(both a_user_that_calls_its_own_service_answers_only_into_inboxes: one_url);
async fn a_user_that_calls_its_own_service_answers_only_into_inboxes(setup: Setup) {
    let rig = Rig::start(setup).await;
    let (shop, bank) = (rig.api.tenant("shop").await, rig.api.tenant("bank").await);
    rig.api.share("jobs", &shop.id, &bank.id, json!({"kind": "service", "subject": "jobs.*"})).await.delivered();
    let grants = ["call", "serve"].map(|access| json!({"service": "jobs.*", "access": access}));
    let mut worker = rig.nats[0].connect(&rig.api.user_with(&shop.id, json!({"grants": grants})).await).await;
    worker.subscribe("jobs.*").await;

    for user in [&shop.user, &bank.user] {
        let mut caller = rig.nats[0].connect(user).await;
        let inbox = caller.ask("jobs.a", "").await;
        let request = worker.receive("jobs.a").await;
        worker.publish(&request.reply, "done").await;
        assert_eq!(caller.receive(&inbox).await.body, "done");
    }
    worker.send("PUB jobs.b $KV.secrets.password 0\r\n").await;
    let request = worker.receive("jobs.b").await;
    assert!(!worker.may_publish(&request.reply).await);
}
