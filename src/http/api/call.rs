//! An authenticated request. Its parts are read only after its scope has been checked.

use std::{
    collections::HashMap,
    fmt::Display,
    net::{IpAddr, Ipv6Addr},
    str::FromStr,
    sync::Arc,
};

use axum::{
    body::Body,
    extract::{FromRequest, FromRequestParts, MatchedPath, Path, Request},
    http::{HeaderMap, header},
    response::{IntoResponse, Response},
};
use serde::de::DeserializeOwned;
use tokio::sync::OnceCell;
use tracing::{error, warn};

use super::{
    Api,
    authenticate::{authenticate, recognise},
    body::Reservation,
    problem::malformed,
    tenancy,
};
use crate::{
    accounts::Write,
    claims::{
        AccountKey, AccountRef,
        text::{Secret, quote, scrub},
    },
    clock,
    delivery::{Clusters, Deliverer},
    model::{Action, AuditEntry, Caller, Code, Failure, Precondition, Scope, TokenDigest, check_auth_name},
};

const DEFAULT_PAGE: u32 = 100;
const MAX_PAGE: u32 = 1000;

pub struct Call {
    pub api: Arc<Api>,
    pub caller: Caller,
    pub peer: IpAddr,
    /// Whether the route is about JWTs.
    needs_operator: bool,
    stored_token: Option<Secret>,
    headers: HeaderMap,
    path: HashMap<String, String>,
    query: Vec<(String, String)>,
    body: parking_lot::Mutex<Body>,
    received: OnceCell<(Secret, Reservation)>,
}

impl FromRequest<Arc<Api>> for Call {
    type Rejection = Failure;

    async fn from_request(request: Request, api: &Arc<Api>) -> Result<Self, Failure> {
        let (caller, stored_token) = authenticate(api, request.headers()).await?;
        let (method, route) = (request.method().clone(), request.extensions().get::<MatchedPath>().cloned());
        let (call, route) = (Self::new(request, api, caller).await?, route.as_ref().map_or("", MatchedPath::as_str));
        if stored_token.is_some() {
            let (accounts, name) = (api.accounts.clone(), call.caller.name.clone());
            api.writes.spawn(async move { accounts.tokens.note_use(&name).await });
        }
        let in_query = call.query.iter().filter(|(name, _)| name == "account").map(|(_, value)| value.as_str());
        if let Err(refusal) = tenancy::check(&call.caller, &method, route, in_query.chain([call.segment("key")])) {
            let entry = AuditEntry::new(clock::now(), &call.caller.name, Action::Request);
            api.refusals.note(entry.outcome(refusal.code.name()).detail(format!("{method} {route}")));
            return Err(refusal);
        }
        Ok(Self { stored_token, ..call })
    }
}

impl Call {
    /// For the routes that `anonymous_pull` opens.
    pub async fn pull(request: Request, api: &Arc<Api>) -> Result<Self, Failure> {
        if !api.reconciler.config().anonymous_pull {
            return Self::from_request(request, api).await;
        }
        let anyone = Caller {
            name: "anonymous".into(),
            digest: TokenDigest::of(b""),
            scopes: vec![Scope::Read],
            clusters: None,
            accounts: None,
        };
        Self::new(request, api, anyone).await
    }

    async fn new(request: Request, api: &Arc<Api>, caller: Caller) -> Result<Self, Failure> {
        let (mut parts, body) = request.into_parts();
        let Path(path) =
            Path::from_request_parts(&mut parts, api).await.map_err(|_| malformed("the path is not UTF-8"))?;
        let query =
            url::form_urlencoded::parse(parts.uri.query().unwrap_or_default().as_bytes()).into_owned().collect();
        Ok(Self {
            api: api.clone(),
            caller,
            peer: parts.extensions.get().copied().unwrap_or(Ipv6Addr::UNSPECIFIED.into()),
            needs_operator: needs_operator(parts.uri.path()),
            stored_token: None,
            headers: parts.headers,
            path,
            query,
            body: body.into(),
            received: OnceCell::new(),
        })
    }

    /// Checks a read's scope, and that its query has only these parameters.
    pub fn read(&self, parameters: &[&str]) -> Result<(), Failure> {
        self.read_with(Scope::Read, parameters)
    }

    /// The same for a read that another scope allows too.
    pub fn read_with(&self, scope: Scope, parameters: &[&str]) -> Result<(), Failure> {
        // First, so that the CLI learns that a name needs no lookup, whatever its token's scopes.
        self.check_mode()?;
        if !self.caller.has(scope) {
            self.caller.require(Scope::Read, "reading")?;
        }
        self.check_query(parameters)
    }

    /// Runs a write to its end, whatever becomes of the connection, and records how it went.
    pub async fn write<F, T>(
        self,
        action: Action,
        scope: Scope,
        parameters: &'static [&str],
        work: impl FnOnce(Self, Arc<Write>) -> F + Send + 'static,
    ) -> Response
    where
        F: Future<Output = Result<T, Failure>> + Send,
        T: IntoResponse + Send + 'static,
    {
        let api = self.api.clone();
        let mut write = Write::new(self.caller.clone(), action, self.parameter("cluster").map(str::to_owned));
        write.owner = self.parameter("owner").map(str::to_owned);
        let write = Arc::new(write.with_names(api.names.clone()).on_condition(self.precondition()));
        self.account().into_iter().for_each(|key| write.concerns(key));
        let (log, refusals) = (api.log.clone(), api.refusals.clone());
        let task = api.writes.spawn(async move {
            let outcome = async {
                self.caller.require(scope, "this route")?;
                self.check_query(parameters).and(self.check_mode())?;
                if action.has_no_etag() && !write.precondition.is_none() {
                    return Err(Failure::new(Code::PreconditionFailed, "this route has no ETag to match"));
                }
                self.check_owner().await?;
                // Read the body before taking a permit, or callers who send slowly would hold every permit.
                self.text().await?;
                let _permit = self.api.write_permit(&self.caller, scope)?;
                let (clusters, write) = (self.api.clusters.clone(), write.clone());
                let work = async move {
                    // Its body may have taken a while.
                    self.stored_token.as_ref().map(|token| recognise(&self.api, token)).transpose()?;
                    work(self, write).await
                };
                match Box::pin(work) {
                    // A reseed repairs a lost log, so it cannot wait for the replicas to confirm it through the log.
                    work if action == Action::Reseed => work.await,
                    work if matches!(action, Action::Create | Action::IssueUser | Action::ReissueUser) => {
                        write_returning_credentials(&clusters, work).await
                    }
                    work => clusters.write(work).await,
                }
            };
            let outcome = write.finish_with(&log, |refusal| refusals.note(refusal), outcome.await);
            outcome.map_err(|failure| Failure { detail: write.caller.redact(&failure.detail), ..failure })
        });
        task.await.map(IntoResponse::into_response).unwrap_or_else(|error| {
            error!(%error, "a write ended without an answer; the caller should repeat it");
            interrupted().into_response()
        })
    }

    pub fn account(&self) -> Result<AccountKey, Failure> {
        self.segment("key").parse().map_err(|error| match self.named_account() {
            Ok(Some(_)) => Failure::needs_operator(),
            _ => malformed(format!("the path: {error}")),
        })
    }

    /// The path's account with its cluster, if that is in config mode.
    pub fn named_account(&self) -> Result<Option<(Arc<Deliverer>, AccountRef)>, Failure> {
        let account = self.segment("key").parse().map_err(|error| malformed(format!("the path: {error}")))?;
        Ok(self.api.clusters.of_name(&self.caller, account, self.parameter("cluster"))?.map(|found| (found, account)))
    }

    /// `?account`. Where no cluster is in config mode a name would match nothing, so it is refused.
    pub fn account_filter(&self) -> Result<Option<AccountRef>, Failure> {
        match self.api.reconciler.config().clusters.values().any(|cluster| cluster.operator.is_none()) {
            true => self.parsed("account"),
            false => Ok(self.parsed::<AccountKey>("account")?.map(Into::into)),
        }
    }

    /// The same for a list that is of one account or of all. A tenant cannot ask for all.
    pub fn one_account_or_all(&self) -> Result<Option<AccountRef>, Failure> {
        match (self.account_filter()?, &self.caller.accounts) {
            (None, Some(own)) if own.len() > 1 => {
                Err(malformed("this token has several accounts; name one with ?account"))
            }
            (None, Some(own)) => Ok(own.first().copied()),
            (named, _) => Ok(named),
        }
    }

    /// Of the path's account. Read it before what it stands for, so that it is never the newer of the two.
    pub fn account_etag(&self) -> Result<String, Failure> {
        self.api.accounts.reads.etag(&self.caller, self.account()?, self.parameter("cluster"))
    }

    pub fn segment(&self, name: &str) -> &str {
        self.path.get(name).map_or("", String::as_str)
    }

    pub fn header(&self, name: &str) -> Result<Option<&str>, Failure> {
        self.headers
            .get(name)
            .map(|value| value.to_str().map_err(|_| malformed(format!("{name} is not ASCII"))))
            .transpose()
    }

    pub fn parameter(&self, name: &str) -> Option<&str> {
        self.query
            .iter()
            .find(|(key, _)| key == name)
            .map(|(_, value)| value.as_str())
            .filter(|value| !value.is_empty())
    }

    pub fn parsed<T: FromStr<Err: Display>>(&self, name: &str) -> Result<Option<T>, Failure> {
        self.parameter(name)
            .map(|value| value.parse().map_err(|error| malformed(format!("?{name}: {error}"))))
            .transpose()
    }

    /// A bare `?purge` is an error, since reading it as false would silently skip what the caller asked for.
    pub fn flag(&self, name: &str) -> Result<bool, Failure> {
        let value = self.query.iter().find(|(key, _)| key == name).map_or("false", |(_, value)| value);
        value.to_lowercase().parse().map_err(|_| malformed(format!("?{name} must be true or false")))
    }

    /// No name has a space, and a `+` reads as one unless it was escaped.
    pub fn after_name(&self) -> String {
        self.parameter("after").unwrap_or_default().replace(' ', "+")
    }

    pub fn limit(&self) -> Result<u32, Failure> {
        match self.parsed("limit")?.unwrap_or(DEFAULT_PAGE) {
            0 => Err(malformed("?limit must be at least 1")),
            limit => Ok(limit.min(MAX_PAGE)),
        }
    }

    pub async fn text(&self) -> Result<&str, Failure> {
        let receive = || self.api.request_budget.receive(std::mem::take(&mut *self.body.lock()));
        Ok(&self.received.get_or_try_init(receive).await?.0)
    }

    /// The body as JSON, whatever its `Content-Type`. An empty one is `{}`.
    pub async fn json<T: DeserializeOwned>(&self) -> Result<T, Failure> {
        parse_json(self.text().await?)
    }

    /// A bare JWT, or `{"jwt"}`.
    pub async fn jwt(&self) -> Result<Secret, Failure> {
        let text = self.text().await?;
        if text.trim_start().starts_with('{') {
            parse_json::<JwtBody>(text).map(|body| body.jwt.into())
        } else {
            Ok(text.to_owned().into())
        }
    }

    fn check_query(&self, known: &[&str]) -> Result<(), Failure> {
        for (index, (name, _)) in self.query.iter().enumerate() {
            if !known.contains(&name.as_str()) {
                return Err(malformed(format!(
                    "unknown parameter {}; this route takes [{}]",
                    quote(name),
                    known.join(", ")
                )));
            }
            if self.query[..index].iter().any(|(earlier, _)| earlier == name) {
                return Err(malformed(format!("?{name} is given twice")));
            }
        }
        Ok(())
    }

    fn precondition(&self) -> Precondition {
        let tags = |name| {
            let lines = self.headers.get_all(name).iter().map(|line| String::from_utf8_lossy(line.as_bytes()));
            Some(lines.collect::<Vec<_>>().join(",")).filter(|_| self.headers.contains_key(name))
        };
        Precondition::new(tags(&header::IF_MATCH).as_deref(), tags(&header::IF_NONE_MATCH).as_deref())
    }

    async fn check_owner(&self) -> Result<(), Failure> {
        let Some(owner) = self.parameter("owner") else { return Ok(()) };
        if self.caller.is_tenant() {
            return Err(Failure::new(Code::Forbidden, "a token that is limited to accounts cannot set an owner"));
        }
        check_auth_name(owner).map_err(|failure| malformed(format!("?owner: {failure}")))?;
        self.api.log.require_current_format().await
    }

    fn check_mode(&self) -> Result<(), Failure> {
        if self.needs_operator { self.api.clusters.require_operator(self.parameter("cluster")) } else { Ok(()) }
    }
}

fn needs_operator(path: &str) -> bool {
    match path.split('/').skip(1).collect::<Vec<_>>()[..] {
        ["v1", "accounts", _, "roles", ..] => false,
        ["jwt", ..] | ["v1", "accounts" | "shares" | "revocations", ..] => true,
        _ => false,
    }
}

/// Runs a write whose answer holds credentials. A repeated request would not return them, so a replica that is slow to
/// apply the last commit must not turn the answer into a 503. `work` has already had the replicas confirm whatever the
/// credentials need in order to connect.
async fn write_returning_credentials<T>(
    clusters: &Clusters,
    work: impl Future<Output = Result<T, Failure>>,
) -> Result<T, Failure> {
    let mut answer = None;
    let confirmed = clusters.write(async { work.await.map(|done| answer = Some(done)) }).await;
    match (answer, confirmed) {
        (Some(answer), Ok(())) => Ok(answer),
        (Some(answer), Err(error)) => {
            warn!(%error, "handed out credentials that not every replica lists yet");
            Ok(answer)
        }
        (None, failed) => Err(failed.err().unwrap_or_else(interrupted)),
    }
}

fn interrupted() -> Failure {
    Failure::new(Code::Undelivered, "the write was cut short, and its outcome is unknown; repeat it")
}

#[derive(serde::Deserialize, utoipa::ToSchema)]
#[serde(deny_unknown_fields)]
pub struct JwtBody {
    jwt: String,
}

pub fn parse_json<T: DeserializeOwned>(text: &str) -> Result<T, Failure> {
    let text = Some(text.trim()).filter(|text| !text.is_empty()).unwrap_or("{}");
    // serde would read a struct from a list too.
    if !text.starts_with('{') {
        return Err(malformed("the body must be a JSON object"));
    }
    let mut json = serde_json::Deserializer::from_str(text);
    let value = serde_path_to_error::deserialize(&mut json).map_err(|error| error.to_string());
    value
        .and_then(|value| json.end().map(|()| value).map_err(|error| error.to_string()))
        .map_err(|error| malformed(format!("the body: {}", scrub(&error))))
}
