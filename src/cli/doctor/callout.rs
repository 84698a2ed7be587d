//! Judges the callout account, and the user that claimward answers as.

use super::{
    finding::{Finding, Verdict},
    keys, permissions,
};
use crate::{
    claims::{AccountClaims, Operator, UnixTime, User},
    config::Callout,
    logins::callout_account_problems,
};

/// `served` is what the running claimward has, or why it could not be asked.
pub fn examine(
    callout: &Callout,
    user: &User,
    operator: &Operator,
    served: Result<Option<AccountClaims>, String>,
    preloaded: Option<AccountClaims>,
    now: UnixTime,
) -> [Finding; 3] {
    const PROVIDE: &str = "put its JWT in preload, or start claimward and push it";
    let (key, user) = (user.account, user.jwt.claims());
    let judge = |claims, source| (account(&claims, source, callout, operator, now), Some(claims));
    let (verdict, claims) = match (served, preloaded) {
        (Ok(Some(claims)), _) => judge(claims, "as claimward serves it"),
        (Ok(None), _) => (Verdict::fail(format!("the running claimward does not have {key}"), PROVIDE), None),
        (Err(_), Some(claims)) => judge(claims, "as preload has it"),
        (Err(reason), None) => (Verdict::unchecked(format!("{key} is not in preload, and {reason}"), PROVIDE), None),
    };
    let renewal = "issue the user again with the same key, and replace creds_file";
    [
        verdict.of("callout_account"),
        keys::expiry("the callout user", keys::user_expiry(user), now, renewal).of("callout_credentials"),
        permissions::judge(user, claims.as_ref().map(AccountClaims::json), &permissions::CALLOUT)
            .of("callout_permissions"),
    ]
}

fn account(claims: &AccountClaims, source: &str, callout: &Callout, operator: &Operator, now: UnixTime) -> Verdict {
    let mut problems = callout_account_problems(claims, callout, operator.is_strict());
    if claims.expires_at().is_some_and(|time| time <= now) {
        problems.push("it has expired".into());
    }
    let account = format!("{}, {source}", callout.subject());
    if problems.is_empty() {
        return Verdict::ok(format!("{account}, matches the callout's keys"));
    }
    Verdict::fail(
        format!("{account}: {}", problems.join("; ")),
        "correct the account and push it, or correct the files of the callout table",
    )
}
