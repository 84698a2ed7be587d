use serde_json::{Value, json};

use super::{
    finding::{Status, Verdict},
    keys, modes,
    permissions::{self, Needs},
    servers,
    service::Writes,
    survey::ClockOffset,
    wiring::{self, ResolverPath},
};
use crate::{
    claims::{AccountSeed, OperatorSeed},
    nats::NatsError,
};

fn outcome(verdict: Verdict) -> &'static str {
    match (verdict.status, verdict.checked) {
        (Status::Ok, true) => "ok",
        (Status::Warn, true) => "warn",
        (Status::Fail, true) => "fail",
        (Status::Warn, false) => "unchecked",
        _ => panic!("a check that was not made is a warning: {verdict:?}"),
    }
}

const NEEDS: Needs = Needs { publish: &["a.*.c", "$SYS._INBOX.>"], subscribe: &["in.>"], queue: None };

#[test]
fn permissions_must_cover_each_need_and_deny_no_part_of_it() {
    let publish = |subject: &str| json!({"pub": {"allow": [subject, "$SYS.>"]}});
    for (nats, expected) in [
        (json!({}), "ok"),
        (json!({"pub": {"allow": []}, "sub": null}), "ok"),
        (publish("a.*.c"), "ok"),
        (publish("*.*.*"), "ok"),
        (publish("a.>"), "ok"),
        (publish("a.b.c"), "fail"),
        (publish("a.*"), "fail"),
        (publish("a.*.c.>"), "fail"),
        (json!({"sub": {"allow": ["in.*"]}}), "fail"),
        (json!({"sub": {"allow": ["in.> workers"]}}), "fail"),
        (json!({"sub": {"deny": ["in.> workers"]}}), "ok"),
        (json!({"sub": {"deny": ["in"]}}), "ok"),
        (json!({"sub": {"deny": ["*.x.y"]}}), "fail"),
        (json!({"pub": {"deny": ["a.b.c"]}}), "fail"),
        (json!({"pub": {"deny": ["a.b.d", "a.b", "a.b.c.d"]}}), "ok"),
        (json!({"pub": {"allow": [">"], "deny": ["a.>"]}}), "fail"),
        (json!({"resp": {"max": 1}}), "fail"),
        (json!({"resp": {"max": 1}, "pub": {"allow": ["a.>"]}}), "warn"),
    ] {
        let verdict = permissions::judge(&json!({"nats": nats}), Some(&json!({})), &NEEDS);
        assert_eq!(outcome(verdict), expected, "{nats}");
    }
}

#[test]
fn a_queue_permission_counts_for_that_queue() {
    for (entry, expected) in [("$SYS.REQ.USER.AUTH claimward", "ok"), ("$SYS.> *", "ok"), ("$SYS.> other", "fail")] {
        let user = json!({"nats": {"sub": {"allow": [entry]}}});
        assert_eq!(outcome(permissions::judge(&user, None, &permissions::CALLOUT)), expected, "{entry}");
    }
}

#[test]
fn scopes_and_defaults_stand_in_for_a_users_own_permissions() {
    let (closed, open) = (json!({"pub": {"deny": [">"]}}), json!({"pub": {"allow": [">"]}}));
    let scoped = |key: &str, template: &Value| {
        Some(json!({"nats": {"signing_keys": ["K0", {"key": key, "template": template}]}}))
    };
    let defaults = Some(json!({"nats": {"default_permissions": closed}}));
    for (own, account, expected) in [
        (json!({}), scoped("K1", &closed), "fail"),
        (json!({}), scoped("K1", &open), "ok"),
        (json!({}), scoped("K2", &closed), "ok"),
        (json!({}), scoped("K1", &json!({"sub": {"allow": ["{{name()}}.>"]}})), "unchecked"),
        (json!({}), scoped("K1", &json!({"sub": {"allow": ["{{name()}}.>", "in.>"]}})), "ok"),
        (json!({}), scoped("K1", &json!({"sub": {"deny": ["{{tag(x)}}.>"]}})), "unchecked"),
        (json!({}), defaults.clone(), "fail"),
        (open.clone(), defaults, "ok"),
        (json!({}), None, "unchecked"),
        (closed.clone(), None, "fail"),
    ] {
        let verdict = permissions::judge(&json!({"iss": "K1", "nats": own}), account.as_ref(), &NEEDS);
        assert_eq!(outcome(verdict), expected, "{own} in {account:?}");
    }
}

#[test]
fn versions_with_known_bugs_are_named() {
    for (version, has_callout, expected) in [
        ("2.9.10", true, "fail"),
        ("2.10.16", false, "fail"),
        ("2.10.17", false, "warn"),
        ("2.10.27", false, "warn"),
        ("2.10.28", true, "ok"),
        ("2.11.0", false, "warn"),
        ("2.11.1-RC.1", false, "warn"),
        ("2.11.2", false, "ok"),
        ("2.15.1", true, "ok"),
        ("", false, "unchecked"),
        ("dev", true, "unchecked"),
    ] {
        assert_eq!(outcome(servers::version(version, has_callout)), expected, "{version}");
    }
}

#[test]
fn a_slow_reply_is_neither_skew_nor_proof_of_none() {
    for (at_least, at_most, expected) in [
        (-0.01, 0.01, "ok"),
        (1.0, 1.1, "ok"),
        (2.5, 2.6, "warn"),
        (-2.6, -2.5, "warn"),
        (31.0, 31.1, "fail"),
        (-31.1, -31.0, "fail"),
        (-3.0, 0.5, "unchecked"),
    ] {
        assert_eq!(outcome(servers::clock(Some(ClockOffset { at_least, at_most }))), expected, "{at_least}");
    }
    assert_eq!(outcome(servers::clock(None)), "unchecked");
}

#[test]
fn a_server_must_trust_the_key_that_signs() {
    let [old, new] = [(); 2].map(|()| OperatorSeed::generate().public());
    for (verdict, expected) in [
        (servers::trust(&[old, new], new, None), "ok"),
        (servers::trust(&[old], new, Some(old)), "warn"),
        (servers::trust(&[old], new, None), "fail"),
        (servers::trust(&[], new, Some(old)), "fail"),
        (servers::trust_without_seed(&[old, new], &[new]), "ok"),
        (servers::trust_without_seed(&[old], &[old, new]), "warn"),
        (servers::trust_without_seed(&[old], &[new]), "fail"),
    ] {
        assert_eq!(outcome(verdict), expected);
    }
}

#[test]
fn a_server_must_have_the_credentials_account_as_its_system_account() {
    let [ours, other] = [(); 2].map(|()| Some(AccountSeed::generate().public()));
    for (theirs, expected) in [(ours, "ok"), (other, "fail"), (None, "unchecked")] {
        assert_eq!(outcome(servers::system_account(theirs, ours)), expected);
    }
}

#[test]
fn wiring_is_ok_only_when_a_lookup_was_seen() {
    let unwired = |server: &str| Writes::NotWired { server: server.into(), reason: "it does not ask".into() };
    for (over_nats, writes, expected) in [
        (Ok(true), Writes::Unknown("down".into()), "ok"),
        (Ok(false), Writes::Possible, "ok"),
        (Ok(false), unwired("n1"), "fail"),
        (Ok(false), unwired("n10"), "unchecked"),
        (Ok(false), Writes::Refused("n1: another reason".into()), "unchecked"),
        (Ok(false), Writes::Unknown("down".into()), "unchecked"),
        (Err(NatsError::Timeout), Writes::Possible, "unchecked"),
    ] {
        assert_eq!(outcome(wiring::resolver("n1", &over_nats, &writes, "")), expected, "{over_nats:?}");
    }
}

#[test]
fn mem_in_a_name_is_a_fault_unless_there_is_another_way() {
    for (cluster, is_default, all_wired, expected) in [
        ("main", false, false, "ok"),
        ("members", false, false, "fail"),
        ("eu-MEM", false, false, "fail"),
        ("members", true, false, "warn"),
        ("members", false, true, "warn"),
    ] {
        let path = ResolverPath { listener: ([127, 0, 0, 1], 1).into(), cluster, is_default };
        assert_eq!(outcome(wiring::resolver_url(&path, all_wired)), expected, "{cluster}");
    }
}

#[test]
fn credentials_in_the_account_server_url_are_found_and_not_shown() {
    for (url, expected) in [
        (Value::Null, "ok"),
        (json!("https://host/jwt/v1"), "ok"),
        (json!("https://x:hunter2@host/jwt/v1"), "fail"),
        (json!("nats://hunter2@host:4222"), "fail"),
        (json!("https://host/jwt/v1?token=hunter2"), "warn"),
        (json!("x:hunter2@host"), "unchecked"),
    ] {
        let verdict = keys::account_server_url(&url);
        assert!(!format!("{verdict:?}").contains("hunter2"));
        assert_eq!(outcome(verdict), expected, "{url}");
    }
}

#[test]
fn expiry_is_announced_two_weeks_ahead() {
    const DAY: i64 = 24 * 3600;
    for (time, expected) in
        [(None, "ok"), (Some(DAY), "fail"), (Some(15 * DAY), "warn"), (Some(16 * DAY), "ok"), (Some(i64::MAX), "ok")]
    {
        assert_eq!(outcome(keys::expiry("it", time, DAY, "")), expected, "{time:?}");
    }
}

#[test]
fn access_for_the_group_is_a_warning_and_for_everyone_a_fault() {
    for (mode, expected) in
        [(0o100_600, "ok"), (0o700, "ok"), (0o440, "warn"), (0o2770, "warn"), (0o644, "fail"), (0o602, "fail")]
    {
        assert_eq!(outcome(modes::judge("file", mode, "600")), expected, "{mode:o}");
    }
}

#[test]
fn foreign_text_cannot_garble_a_line() {
    let line =
        Verdict::fail("a\nb\u{1b}[2J", "\"é\"").of("check").in_cluster("main").on_server("n\u{202e}1").to_string();
    assert!(line.ends_with(r#"main/n\u{202e}1: a\nb\u{1b}[2J. Remedy: "é""#), "{line}");
}
