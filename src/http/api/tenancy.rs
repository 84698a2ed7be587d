//! What a token that is limited to accounts may ask for. A route that is not listed here is closed to it.

use axum::http::Method;

use crate::{
    claims::AccountRef,
    model::{Caller, Code, Failure},
};

const OPEN: [(&str, &[Method]); 15] = [
    ("/v1/accounts", &[Method::GET]),
    ("/v1/accounts/{key}", &[Method::GET]),
    ("/v1/accounts/{key}/users", &[Method::GET, Method::POST]),
    ("/v1/accounts/{key}/users/{user}", &[Method::GET]),
    ("/v1/accounts/{key}/users/{user}/reissue", &[Method::POST]),
    ("/v1/accounts/{key}/roles", &[Method::GET]),
    ("/v1/accounts/{key}/roles/{role}", &[Method::GET, Method::PUT, Method::DELETE]),
    ("/v1/accounts/{key}/revocations", &[Method::GET, Method::POST]),
    ("/v1/revocations", &[Method::POST]),
    ("/v1/logins", &[Method::GET]),
    ("/v1/logins/{name}", &[Method::GET, Method::PUT, Method::PATCH, Method::DELETE]),
    ("/v1/connections", &[Method::GET]),
    ("/v1/denials", &[Method::GET]),
    ("/v1/explain", &[Method::POST]),
    ("/v1/audit", &[Method::GET]),
];

/// `accounts` are those in the request's path and query.
pub fn check<'a>(
    caller: &Caller,
    method: &Method,
    route: &str,
    accounts: impl Iterator<Item = &'a str>,
) -> Result<(), Failure> {
    if !caller.is_tenant() {
        return Ok(());
    } else if !OPEN.iter().any(|(open, methods)| *open == route && methods.contains(method)) {
        let detail =
            format!("token {} is limited to the users, roles, logins and revocations of its accounts", caller.name);
        return Err(Failure::new(Code::Forbidden, detail));
    }
    // The route refuses what is no account at all.
    accounts.filter_map(|text| text.parse::<AccountRef>().ok()).try_for_each(|account| caller.require_account(account))
}
