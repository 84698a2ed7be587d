//! What nats-server's URL resolver asks. It is on the path of every first connection, so there is no router.

use std::sync::Arc;

use axum::{
    http::{HeaderValue, Method, Request, StatusCode, header},
    response::{IntoResponse, Response},
};

use crate::lookup::{Answer, Resolver, Via};

pub async fn answer<B>(resolver: Arc<Resolver>, request: Request<B>) -> Response {
    let request = &request.map(drop);
    if request.method() != Method::GET && request.method() != Method::HEAD {
        return (StatusCode::METHOD_NOT_ALLOWED, [(header::ALLOW, "GET, HEAD")], "push accounts to the API listener\n")
            .into_response();
    }
    let path = request.uri().path();
    let (cluster, path) = match path.strip_prefix("/clusters/").and_then(|rest| rest.split_once('/')) {
        Some((name, rest)) => (Some(name), rest),
        None => (None, path.trim_start_matches('/')),
    };
    let Some(lookup) = resolver.service(cluster) else {
        return (StatusCode::NOT_FOUND, "no such cluster\n").into_response();
    };
    // Only nats-server's requests show that a server runs. Health checks and people ask here too.
    if request.headers().get(header::USER_AGENT).is_some_and(|agent| agent.as_bytes().starts_with(b"Go-http-client")) {
        lookup.note_server(path == "jwt/v1/accounts/");
    }
    let key = match path.strip_prefix("jwt/v1/") {
        Some("operator") => return jwt(lookup.operator_jwt(), request),
        // A server asks at start, and exits on anything but 200.
        Some("accounts" | "accounts/") => return StatusCode::OK.into_response(),
        rest => rest.and_then(|rest| rest.strip_prefix("accounts/")?.parse().ok()),
    };
    if let Some(key) = key {
        lookup.await_freshness(key).await;
    }
    match key.map(|key| lookup.look_up(key, Via::Http)) {
        Some(Ok(Answer::Jwt(token))) => jwt(token, request),
        Some(Ok(Answer::Unsure)) => {
            (StatusCode::SERVICE_UNAVAILABLE, "the store is not known to be current\n").into_response()
        }
        Some(Err(_)) => (StatusCode::SERVICE_UNAVAILABLE, "the store failed\n").into_response(),
        Some(Ok(Answer::Unknown | Answer::Probe)) | None => {
            (StatusCode::NOT_FOUND, "no such account\n").into_response()
        }
    }
}

fn jwt<B>(token: String, request: &Request<B>) -> Response {
    // The signature differs for every JWT, so it serves as the ETag.
    let etag = HeaderValue::try_from(format!("\"{}\"", token.rsplit('.').next().unwrap_or_default())).ok();
    let is_known = etag.is_some() && request.headers().get(header::IF_NONE_MATCH) == etag.as_ref();
    let mut response = if is_known { StatusCode::NOT_MODIFIED.into_response() } else { Response::new(token.into()) };
    let headers = response.headers_mut();
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/jwt"));
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-cache"));
    headers.extend(etag.map(|etag| (header::ETAG, etag)));
    response
}
