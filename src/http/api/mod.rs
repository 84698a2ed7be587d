//! The authenticated API: its routes, and the OpenAPI document that is made from them.

mod account_server;
mod accounts;
mod audit;
mod authenticate;
mod bans;
mod body;
mod call;
mod clusters;
mod connections;
mod expiry;
mod explain;
mod fields;
mod issuers;
mod logins;
mod problem;
mod refusals;
mod revocations;
mod roles;
mod shares;
mod signing_keys;
mod state;
mod tagged;
mod tenancy;
mod tenants;
mod tokens;
mod users;

use std::sync::{Arc, LazyLock};

use axum::{
    Router,
    http::{HeaderValue, Method, header},
    middleware::map_response,
    response::{IntoResponse, Response},
    routing::get,
};
use serde_json::{Value, json};
use utoipa::OpenApi;
use utoipa_axum::{router::OpenApiRouter, routes};

use self::body::MemoryBudget;
#[cfg(test)]
pub use self::problem::status as status_of;
pub use self::{issuers::read_issuer, state::Api};
use crate::{
    metrics::Metrics,
    model::{Code, Failure},
};

const RESPONSE_BUDGET_BYTES: usize = 32 * 1024 * 1024;

const TAKE_AN_OWNER: [&str; 9] = [
    "create_account",
    "patch_claims",
    "replace_claims",
    "put_role",
    "put_share",
    "put_login",
    "patch_login",
    "put_issuer",
    "put_ban",
];

#[derive(OpenApi)]
#[openapi(
    info(title = "claimward", description = "A 2xx on a write means that every server enforces it."),
    components(schemas(problem::Problem))
)]
struct Document;

/// The OpenAPI document.
pub fn document() -> Value {
    add_common_parts(json!(all_routes().split_for_parts().1))
}

fn all_routes() -> OpenApiRouter<Arc<Api>> {
    OpenApiRouter::with_openapi(Document::openapi())
        .routes(routes!(accounts::list, tenants::create))
        .routes(routes!(accounts::get, accounts::push, tenants::patch, revocations::delete))
        .routes(routes!(tenants::replace_claims))
        .routes(routes!(accounts::history))
        .routes(routes!(tenants::roll_back))
        .routes(routes!(users::list_users, users::issue_user))
        .routes(routes!(users::get_user))
        .routes(routes!(users::reissue_user))
        .routes(routes!(roles::list))
        .routes(routes!(roles::list_all))
        .routes(routes!(roles::get, roles::put, roles::delete))
        .routes(routes!(signing_keys::list))
        .routes(routes!(signing_keys::rotate))
        .routes(routes!(shares::list))
        .routes(routes!(shares::get, shares::put, shares::delete))
        .routes(routes!(revocations::list, revocations::revoke))
        .routes(routes!(revocations::lift))
        .routes(routes!(revocations::revoke_jwt))
        .routes(routes!(revocations::suspend))
        .routes(routes!(revocations::resume))
        .routes(routes!(logins::list))
        .routes(routes!(logins::get, logins::put, logins::patch, logins::delete))
        .routes(routes!(issuers::list))
        .routes(routes!(issuers::get, issuers::put, issuers::delete))
        .routes(routes!(bans::list))
        .routes(routes!(bans::get, bans::put, bans::delete))
        .routes(routes!(tokens::list))
        .routes(routes!(tokens::get, tokens::put, tokens::delete))
        .routes(routes!(connections::list))
        .routes(routes!(connections::denials))
        .routes(routes!(explain::explain))
        .routes(routes!(clusters::list))
        .routes(routes!(clusters::get))
        .routes(routes!(clusters::confirm_move))
        .routes(routes!(clusters::forget_server))
        .routes(routes!(clusters::reseed))
        .routes(routes!(audit::list))
        .routes(routes!(account_server::pull, account_server::push))
        .routes(routes!(account_server::pull_operator))
}

pub fn router(api: Api, metrics: Arc<Metrics>) -> Router {
    // Most processes are never asked for it.
    static DOCUMENT: LazyLock<String> = LazyLock::new(|| document().to_string());
    let router = Router::from(all_routes());
    let answers = MemoryBudget::new(RESPONSE_BUDGET_BYTES);
    let bound = move |method: Method, response: Response| {
        let answers = answers.clone();
        // A write has happened by now, so its answer cannot be refused.
        async move { if method == Method::GET { answers.send(response).await.into_response() } else { response } }
    };
    let finish = move |mut response: Response| {
        metrics.responses.with_label_values(&[response.status().as_str()]).inc();
        // Answers hold credentials.
        response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
        std::future::ready(response)
    };
    router
        .route("/openapi.json", get(async || ([(header::CONTENT_TYPE, "application/json")], DOCUMENT.as_str())))
        .fallback(async || Failure::new(Code::NotFound, "there is no such route; GET /openapi.json lists them"))
        .method_not_allowed_fallback(async || {
            Failure::new(Code::MethodNotAllowed, "this route does not take that method")
        })
        .layer(map_response(bound))
        .layer(map_response(finish))
        .with_state(Arc::new(api))
}

/// Adds what all routes have in common: authentication, errors, and the parameters that their paths imply.
fn add_common_parts(mut document: Value) -> Value {
    let text = json!({"type": "string"});
    document["components"]["securitySchemes"] = json!({
        "bearer": {"type": "http", "scheme": "bearer"},
        "basic": {"type": "http", "scheme": "basic", "description": "Any user name, and the token as password."},
    });
    document["security"] = json!([{"bearer": []}, {"basic": []}]);
    for (path, item) in document["paths"].as_object_mut().into_iter().flatten() {
        for (method, operation) in item.as_object_mut().into_iter().flatten() {
            let mut own = operation["parameters"].as_array().cloned().unwrap_or_default();
            if method != "get" && path.contains('{') && !path.starts_with("/v1/clusters") {
                let conditions = [
                    ("If-Match", "Only if it has this ETag."),
                    ("If-None-Match", "With `*`, only if it does not exist."),
                ];
                own.extend(
                    conditions.map(
                        |(name, about)| json!({"name": name, "in": "header", "description": about, "schema": text}),
                    ),
                );
            }
            if TAKE_AN_OWNER.iter().any(|id| operation["operationId"] == *id) {
                own.push(json!({"name": "owner", "in": "query", "description": "For `apply --prune` to find it by.", "schema": text}));
            }
            if !own.is_empty() {
                operation["parameters"] = own.into();
            }
            operation["responses"]["default"] = json!({
                "description": "A failure. A 503 on a write has Retry-After and the receipt's fields.",
                "content": {"application/problem+json": {"schema": {"$ref": "#/components/schemas/Problem"}}},
            });
        }
        let names = path.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}'));
        let mut parameters: Vec<Value> =
            names.map(|name| json!({"name": name, "in": "path", "required": true, "schema": text})).collect();
        if path.contains("{key}") {
            let description = "Binds a new account to a cluster, or picks among a system account's.";
            parameters.push(json!({"name": "cluster", "in": "query", "description": description, "schema": text}));
        }
        item["parameters"] = parameters.into();
    }
    document
}
