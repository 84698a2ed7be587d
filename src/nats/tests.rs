use serde_json::json;

use super::*;
use crate::{claims::AccountSeed, model::Outcome};

#[test]
fn only_a_2xx_for_this_account_from_a_named_server_without_an_error_confirms() {
    let (account, other) = (AccountSeed::generate().public(), AccountSeed::generate().public());
    let (server, good) = (json!({"id": "N1"}), json!({"code": 200, "account": account, "message": "jwt updated"}));
    for (reply, outcome, reason) in [
        (json!({"server": server, "data": good}), Outcome::Confirmed, ""),
        (json!({"server": server, "data": good, "error": null}), Outcome::Confirmed, ""),
        (json!({"server": server, "data": {"code": 200}}), Outcome::Malformed, "no account"),
        (json!({"server": server, "data": {"code": "200", "account": account}}), Outcome::Malformed, "no code"),
        (
            json!({"server": server, "data": {"code": 500, "account": account, "message": "disk\nfull"}}),
            Outcome::Refused,
            "500 disk full",
        ),
        (json!({"server": server, "data": {"code": 300, "account": account}}), Outcome::Refused, "300"),
        (
            json!({"server": server, "data": good, "error": {"description": "validation failed"}}),
            Outcome::Refused,
            "validation failed",
        ),
        (json!({"server": server, "data": good, "error": "no"}), Outcome::Refused, "no"),
        (json!({"server": server, "data": good, "error": {}}), Outcome::Refused, "{}"),
        (json!({"server": server, "data": {"code": 200, "account": other}}), Outcome::WrongAccount, "another account"),
        (json!({"server": server}), Outcome::Malformed, "no code"),
        (json!({"data": good}), Outcome::Malformed, "which server"),
        (json!({"server": {"id": "N1.>"}, "data": good}), Outcome::Malformed, "which server"),
        (good.clone(), Outcome::Malformed, "which server"),
        (json!([200]), Outcome::Malformed, "which server"),
    ] {
        let ack = Ack::read(reply.to_string().as_bytes(), account);
        assert_eq!(ack.outcome, outcome, "{reply}");
        assert!(ack.reason.unwrap_or_default().contains(reason), "{reply}");
    }
    for reply in [&b""[..], b"+OK", b"{\"server\":", b"\xFF"] {
        assert_eq!(Ack::read(reply, account).outcome, Outcome::Malformed);
    }
}

#[test]
fn a_backported_fix_is_not_in_the_first_releases_of_the_next_series() {
    for version in ["2.11.17", "2.12.8", "2.14.0", "2.15.1"] {
        assert!(Facts::drops_subscriptions_at_connect(version), "{version}");
    }
    for version in ["2.10.29", "2.11.16", "2.12.0", "2.12.7", ""] {
        assert!(!Facts::drops_subscriptions_at_connect(version), "{version}");
    }
}
