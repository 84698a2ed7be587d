//! Resolvers that do not ask claimward, and those that ask over NATS.

use super::report::*;
use crate::rig::*;

on!(a_memory_resolver_is_a_fault_and_never_passes_unseen: one_url);
async fn a_memory_resolver_is_a_fault_and_never_passes_unseen(setup: Setup) {
    let mut rig = Rig::prepare(Setup { resolver: Resolver::Memory, ..setup });
    rig.nats.start().await;
    Report::on(&rig).await.has("unchecked", "resolver", "not running");

    rig.ward.start().await;
    wait_until_unwired(&rig, "main").await;
    Report::on(&rig).await.has("fail", "resolver", "MEMORY").has("fail", "writes", "main-0");
}

on!(a_url_that_points_elsewhere_is_a_fault: one_url);
async fn a_url_that_points_elsewhere_is_a_fault(setup: Setup) {
    let (mut rig, mut elsewhere) = (Rig::prepare(setup), Rig::prepare(setup));
    elsewhere.nats.operator = rig.nats.operator.clone();
    elsewhere.nats.write_files();
    elsewhere.ward.start().await;
    rig.nats.resolver_url = elsewhere.nats.resolver_url.clone();
    rig.ward.start().await;
    rig.nats.start().await;
    wait_until_unwired(&rig, "main").await;

    Report::on(&rig).await.has("fail", "resolver", &format!("{}/clusters/main/", rig.ward.resolver_port.address()));
}

on!(a_cluster_whose_name_puts_mem_in_its_url_is_a_fault: one_url);
async fn a_cluster_whose_name_puts_mem_in_its_url_is_a_fault(setup: Setup) {
    let mut rig = Rig::prepare(setup);
    let mut members = rig.add_cluster("members", setup);
    Report::on(&rig).await.has("fail", "resolver_url", "members").has("ok", "resolver_url", "main");

    // The rig writes the resolver_preload that such a server needs only for another kind of resolver.
    members.setup.resolver = Resolver::Memory;
    members.start().await;
    members.stop().await;
    let config = std::fs::read_to_string(members[0].path("server.conf")).unwrap();
    let by_url = format!("resolver: \"URL({})\"", members.resolver_url);
    members[0].configure(&config.replace("resolver: MEMORY", &by_url));
    members[0].start(setup.version).await;
    rig.up().await;
    wait_until_unwired(&rig, "members").await;

    let report = Report::on(&rig).await;
    report.has("fail", "resolver", "members-0").has("fail", "resolver_url", "members").has("ok", "resolver", "main-0");
}

on!(full_and_cache_resolvers_are_recognised_and_their_limit_is_noted: one_full, three_full);
async fn full_and_cache_resolvers_are_recognised_and_their_limit_is_noted(setup: Setup) {
    for resolver in [Resolver::Full, Resolver::Cache] {
        let mut rig = Rig::prepare(Setup { resolver, ..setup });
        rig.nats.start().await;

        let report = Report::on(&rig).await;

        report.is_sound().has("warn", "direct_pushes", "outside claimward's promise");
        for server in &rig.nats.servers {
            report.has("ok", "resolver", &server.name);
        }
    }
}

#[tokio::test]
async fn a_claimward_that_has_not_loaded_the_cluster_vouches_for_nothing() {
    let mut rig = Rig::start(Setup::plain()).await;
    let mut config = rig.ward.config.clone();
    config["clusters"] = json!({"renamed": config["clusters"]["main"]});
    rig.folder.write("other.toml", toml::to_string(&config).unwrap());

    let report = Report::of(Ward::command().args(["doctor", "--config"]).arg(rig.folder.path("other.toml"))).await;

    report.has("unchecked", "resolver", "has not loaded").has("unchecked", "writes", "has not loaded");
    rig.down().await;
}

async fn wait_until_unwired(rig: &Rig, cluster: &str) {
    eventually("claimward has probed the server", async || {
        rig.ward.ops.get("/readyz/writes").await.json["reasons"][cluster].to_string().contains("does not ask")
    })
    .await;
}
