//! Who is calling: the holder of a token of the configuration, or of a stored one.

use axum::http::{HeaderMap, header};
use data_encoding::BASE64;
use tracing::debug;

use super::Api;
use crate::{
    claims::text::Secret,
    model::{Caller, Code, Failure, TokenDigest},
};

/// Also returns the token if it is a stored one, which can be deleted while the request is under way.
pub async fn authenticate(api: &Api, headers: &HeaderMap) -> Result<(Caller, Option<Secret>), Failure> {
    // A `sha256` made from an unset shell variable must not open the API.
    let token = presented(headers).filter(|token| !token.is_empty()).ok_or_else(unknown)?;
    let (digest, config) = (TokenDigest::of(token.as_bytes()), api.reconciler.config());
    // Every token is compared, so the time does not tell which one matched.
    if let Some(caller) =
        config.tokens.iter().fold(None, |found, it| if it.digest == digest { Some(it) } else { found })
    {
        return Ok((caller.clone(), None));
    }
    recognise(api, &token)?;
    // A replica that is cut off may have missed its deletion.
    api.log.catch_up().await?;
    Ok((recognise(api, &token)?, Some(token)))
}

pub fn recognise(api: &Api, token: &str) -> Result<Caller, Failure> {
    api.accounts.tokens.recognise(token)?.ok_or_else(unknown)
}

fn presented(headers: &HeaderMap) -> Option<Secret> {
    let (scheme, value) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    if scheme.eq_ignore_ascii_case("bearer") {
        return Some(value.trim().to_owned().into());
    }
    let pair = BASE64.decode(value.trim().as_bytes()).ok().filter(|_| scheme.eq_ignore_ascii_case("basic"))?;
    let pair = zeroize::Zeroizing::new(pair);
    Some(str::from_utf8(pair.splitn(2, |&byte| byte == b':').nth(1)?.trim_ascii()).ok()?.to_owned().into())
}

fn unknown() -> Failure {
    debug!("a request had no known token");
    Failure::new(
        Code::Unauthenticated,
        "the API token is missing, unknown or expired; send a valid one as `Authorization: Bearer TOKEN`, or as the password of Basic",
    )
}
