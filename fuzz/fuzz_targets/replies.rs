//! Servers' replies: only a plain 2xx about this account confirms, and their text is fit for a receipt.

#![no_main]

use claimward_fuzz::{
    loaded::Loaded,
    model::Outcome,
    replies::{Ack, Facts, PingReply},
    *,
};
use serde_json::Value;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let reply = str::from_utf8(input).map_or_else(|_| input.to_vec(), |text| with_keys(text).into_bytes());
    let account = ACCOUNT.public_key();

    let ack = Ack::read(&reply, account.parse().unwrap());
    assert_eq!(ack.outcome == Outcome::Confirmed, ack.reason.is_none());
    if ack.outcome == Outcome::Confirmed {
        let json: Value = serde_json::from_slice(&reply).unwrap();
        assert!(json["error"].is_null() && json["data"]["account"] == account && ack.server.is_some());
        assert_eq!(json["data"]["code"].as_u64().unwrap() / 100, 2);
    }
    ack.reason.iter().for_each(|reason| assert_one_short_line(reason));

    let presence = PingReply::read(&reply);
    for id in presence.iter().map(|presence| &presence.id).chain(&ack.server) {
        assert!(!id.is_empty() && !id.contains(['.', '*', '>', ' ', '\t', '\r', '\n']), "{id:?} is no subject token");
    }
    for name in presence.iter().flat_map(|presence| presence.peers.iter().chain([&presence.name])) {
        assert_one_short_line(name);
    }
    match Facts::read(&reply) {
        Ok(facts) => {
            facts.allows_overlapping_service_imports();
            assert_one_short_line(&format!("{} {}", facts.version, facts.address));
        }
        Err(error) => assert_one_short_line(error.text()),
    }
    match Loaded::read(&reply) {
        Ok(loaded) => assert_eq!(loaded == Some(Loaded::Opaque), reply.is_empty()),
        Err(error) => assert_one_short_line(error.text()),
    }
});
