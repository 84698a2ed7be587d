//! The steps that make the server match the documents, in an order that works. Pure.

use std::collections::{BTreeMap, BTreeSet};

use reqwest::Method;
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    documents::{Document, Kind, Reference},
    references, spec,
    state::{Id, State, Target, is_live},
};
use crate::{
    claims::{AccountClaims, AccountRef, Release, UnixTime, merge_difference, merge_patch, text::quote},
    cli::{Error, client::api::Route},
    model::{check_auth_name, check_role_name, parse_time},
};

#[derive(Clone, Copy)]
pub struct Policy<'a> {
    pub owner: &'a str,
    pub prunes: bool,
    pub adopts: bool,
}

#[derive(Default)]
pub struct Plan {
    /// In order of stage.
    pub steps: Vec<Step>,
    pub unchanged: usize,
    pub warnings: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Create,
    Update,
    Delete,
    /// It is as the document says, and not every server enforces it yet.
    Confirm,
}

/// In the order in which they run. The steps of one stage run side by side.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    CreateAccounts,
    /// Early, as it frees their subjects and nkeys.
    DeleteSharesAndLogins,
    ChangeAccounts,
    CreateRoles,
    /// Logins and issuers that leave a role, which may then be changed in a way that would not have suited them.
    LeaveRoles,
    ChangeRoles,
    PutShares,
    PutLoginsAndIssuers,
    PutBans,
    /// A ban goes only when those that replace it are there.
    DeleteIssuersAndBans,
    DeleteRoles,
    DeleteAccounts,
}

impl Stage {
    fn of(kind: Kind, action: Action) -> Self {
        match (kind, action) {
            (Kind::Account, Action::Create) => Self::CreateAccounts,
            (Kind::Account, Action::Delete) => Self::DeleteAccounts,
            (Kind::Account, _) => Self::ChangeAccounts,
            (Kind::Role, Action::Create) => Self::CreateRoles,
            (Kind::Role, Action::Delete) => Self::DeleteRoles,
            (Kind::Role, _) => Self::ChangeRoles,
            (Kind::Share | Kind::Login, Action::Delete) => Self::DeleteSharesAndLogins,
            (Kind::Issuer | Kind::Ban, Action::Delete) => Self::DeleteIssuersAndBans,
            (Kind::Share, _) => Self::PutShares,
            (Kind::Login | Kind::Issuer, _) => Self::PutLoginsAndIssuers,
            (Kind::Ban, _) => Self::PutBans,
        }
    }
}

pub struct Step {
    pub id: Id,
    pub action: Action,
    /// Null where there is no such resource.
    pub before: Value,
    pub after: Value,
    /// The owner that it gets.
    pub owner: Option<String>,
    /// Of the resource that the step was worked out for.
    pub etag: Option<String>,
    pub stage: Stage,
    /// The file and line, and the spec as it is written there.
    pub document: Option<(String, Value)>,
}

/// A document with its accounts looked up, and its spec in the form for comparing.
pub struct Wanted<'a> {
    pub document: &'a Document,
    pub spec: Value,
}

impl Plan {
    pub fn between(state: &State, documents: &[Document], policy: Policy, now: UnixTime) -> Result<Self, Vec<String>> {
        let (mut wanted, mut mistakes) = (BTreeMap::<Id, Wanted>::new(), Vec::new());
        for document in documents {
            match read(state, document, now) {
                Ok((id, spec)) => {
                    let twin = wanted.insert(id, Wanted { document, spec });
                    mistakes.extend(twin.map(|it| {
                        document
                            .mistake_at("name", format!("{} has this {} too", it.document.location(), document.kind))
                    }));
                }
                Err(mistake) => mistakes.push(mistake),
            }
        }
        if !mistakes.is_empty() {
            return Err(mistakes);
        }
        let mut plan = Self::default();
        for (id, wanted) in &wanted {
            mistakes
                .extend(plan.add(state, id, wanted, policy, now).err().map(|problem| wanted.document.mistake(problem)));
        }
        for (id, view) in state.resources.iter().filter(|(id, _)| !wanted.contains_key(id)) {
            mistakes.extend(plan.add_undeclared(id, view, policy).err().map(|problem| problem.to_string()));
        }
        plan.order();
        plan.drop_roles_of_deleted_accounts();
        mistakes.extend(references::check(state, &wanted, &plan));
        if mistakes.is_empty() { Ok(plan) } else { Err(mistakes) }
    }

    fn add(&mut self, state: &State, id: &Id, wanted: &Wanted, policy: Policy, now: UnixTime) -> Result<(), Error> {
        let (view, after) = (present(state, id), wanted.spec.clone());
        let before = view.map(|view| spec::of_view(id.kind, view)).transpose()?.unwrap_or_default();
        let owner = view.and_then(|view| view["owner"].as_str());
        let is_ours = view.is_none() || owner == Some(policy.owner);
        let end =
            |ban: &Value| ban["expires_at"].as_str().and_then(|time| parse_time(time).ok()).unwrap_or(UnixTime::MAX);
        let adopts = policy.adopts && !is_ours && id.kind != Kind::Ban;
        if id.kind == Kind::Ban && !is_ours && end(&before) > now {
            let whom = |ban: &Value| ["issuer", "subject", "certificate_sha256"].map(|field| ban[field].clone());
            if whom(&before) != whom(&after) || end(&after) < end(&before) {
                return Err(
                    "this would lift a ban that this owner has not made; use another name, or `bans delete`".into()
                );
            }
        } else if let Some(other) =
            owner.filter(|&it| it != policy.owner && it != "default" && policy.owner != "default" && !adopts)
        {
            self.warnings
                .push(wanted.document.mistake_at("name", format!("owner {other} can prune it; --adopt takes it over")));
        }
        if id.kind == Kind::Account {
            check_new_claims(&before, &after)?;
        }
        if id.kind == Kind::Login && view.is_some() && before["account"] != after["account"] {
            check_move(&wanted.document.spec, is_ours || adopts)?;
        }
        let is_confined = |spec: &Value| ["grants", "permissions", "role"].iter().any(|it| !spec[it].is_null());
        if is_confined(&before) && !is_confined(&after) {
            let warning = "it loses its last grant, permission or role, so it may do all that its account allows";
            self.warnings.push(wanted.document.mistake_at("name", warning));
        }
        let action = match view {
            None if id.kind == Kind::Ban && end(&after) <= now => None,
            None => Some(Action::Create),
            Some(_) if before != after || adopts => Some(Action::Update),
            Some(view) => (view["enforced"] != true || view["state"] == "broken").then_some(Action::Confirm),
        };
        self.unchanged += usize::from(action.is_none());
        let owner = (view.is_none() || adopts || (is_ours && id.kind == Kind::Ban)).then(|| policy.owner.to_owned());
        let document = Some((wanted.document.location(), wanted.document.spec.clone()));
        let etag = view.and_then(|view| view["etag"].as_str()).map(str::to_owned);
        self.steps.extend(action.map(|action| Step {
            id: id.clone(),
            action,
            before,
            after,
            owner,
            etag,
            stage: Stage::of(id.kind, action),
            document,
        }));
        Ok(())
    }

    fn add_undeclared(&mut self, id: &Id, view: &Value, policy: Policy) -> Result<(), Error> {
        let (exists, is_enforced) = (exists(id, view), view["enforced"] == true);
        let action = match policy.prunes
            && view["owner"] == policy.owner
            && (id.kind != Kind::Account || view["state"] != "pending")
        {
            true if exists || !is_enforced => Action::Delete,
            // Logins and roles rest on their account's delivery.
            _ if id.kind == Kind::Account && exists && !is_enforced => Action::Confirm,
            _ => return Ok(()),
        };
        let before = if exists { spec::of_view(id.kind, view)? } else { Value::Null };
        let after = if action == Action::Confirm { before.clone() } else { Value::Null };
        let etag = view["etag"].as_str().map(str::to_owned);
        self.steps.push(Step {
            id: id.clone(),
            action,
            before,
            after,
            owner: None,
            etag,
            stage: Stage::of(id.kind, action),
            document: None,
        });
        Ok(())
    }

    fn order(&mut self) {
        let is_edit = |step: &&Step| step.stage == Stage::ChangeRoles && step.action == Action::Update;
        let edited = BTreeSet::from_iter(self.steps.iter().filter(is_edit).map(|step| step.id.name.clone()));
        let has_one = |spec: &Value| {
            let mut holders = std::iter::once(spec).chain(spec["rules"].as_array().into_iter().flatten());
            holders.any(|holder| holder["role"].as_str().is_some_and(|role| edited.contains(role)))
        };
        for step in self.steps.iter_mut().filter(|step| step.stage == Stage::PutLoginsAndIssuers) {
            if has_one(&step.before) && !has_one(&step.after) {
                step.stage = Stage::LeaveRoles;
            }
        }
        self.steps.sort_by_key(|step| step.stage);
    }

    /// Those go with their account, whoever has them.
    fn drop_roles_of_deleted_accounts(&mut self) {
        let deleted = BTreeSet::from_iter(self.deleted_accounts().filter_map(|step| step.id.target.clone()));
        self.steps.retain(|step| {
            step.id.kind != Kind::Role || step.id.target.as_ref().is_none_or(|it| !deleted.contains(it))
        });
    }

    pub fn deleted_accounts(&self) -> impl Iterator<Item = &Step> {
        self.steps
            .iter()
            .filter(|step| step.id.kind == Kind::Account && step.action == Action::Delete && !step.before.is_null())
    }
}

impl Step {
    pub fn label(&self, state: &State) -> String {
        let account = self.id.target.as_ref().map(|target| quote(&state.name_of(target.account)));
        match (account, self.id.kind) {
            (Some(account), Kind::Account) => format!("account {account}"),
            (Some(account), _) => format!("role {} of {account}", quote(&self.id.name)),
            (None, kind) => format!("{kind} {}", quote(&self.id.name)),
        }
    }

    /// Null stands for no body.
    pub fn request(&self, state: &State) -> (Method, Route, Value) {
        let (route, mut body) = (self.id.route().with("owner", self.owner.as_ref()), self.after.clone());
        let key = self.id.target.as_ref().and_then(|target| target.account.key());
        match (self.id.kind, self.action, key) {
            (_, Action::Delete, _) => (Method::DELETE, route, Value::Null),
            (Kind::Account, Action::Create, Some(key)) => {
                // The next round adds the imports, when those accounts have their keys.
                if let Some(Value::Array(imports)) = body.pointer_mut("/claims/nats/imports") {
                    imports.retain(|import| state.unborn.keys().all(|unborn| import["account"] != unborn.as_str()));
                }
                let cluster = self.id.target.as_ref().map(|it| &it.cluster).filter(|_| state.clusters.len() > 1);
                let (name, id, claims) =
                    (&body["claims"]["name"], state.name_of(key.into()), spec::claims_patch(key, &body));
                let body = json!({"name": name, "external_id": id, "cluster": cluster, "claims": claims});
                (Method::POST, Route::to("accounts").with("owner", self.owner.as_ref()), body)
            }
            (Kind::Account, Action::Update, Some(key)) => {
                (Method::PUT, route.join("claims").flag("reset", true), spec::claims_patch(key, &body))
            }
            (Kind::Account, ..) => (Method::PATCH, route, json!({})),
            (Kind::Login, action, _) => {
                let mut patch = merge_difference(&self.before, &body).unwrap_or_else(|| json!({}));
                if let Some((_, written)) = self.document.as_ref().filter(|_| patch["password_hash"].is_string()) {
                    patch["password_hash"] = written["password_hash"].clone();
                }
                patch["cluster"] = body["cluster"].take();
                (if action == Action::Create { Method::PUT } else { Method::PATCH }, route, patch)
            }
            (Kind::Ban, ..) if self.before["expires_at"] != body["expires_at"] => {
                // It counts from the commit, which in a long run comes well after the plan.
                if let Some((_, written)) = self.document.as_ref().filter(|(_, it)| it["expires_in"].is_string()) {
                    merge_patch(&mut body, &json!({"expires_at": null, "expires_in": written["expires_in"]}));
                }
                (Method::PUT, route, body)
            }
            _ => (Method::PUT, route, body),
        }
    }
}

fn exists(id: &Id, view: &Value) -> bool {
    if id.kind == Kind::Account { is_live(view) } else { view["etag"].is_string() }
}

pub fn present<'a>(state: &'a State, id: &Id) -> Option<&'a Value> {
    state.resources.get(id).filter(|view| exists(id, view))
}

fn read(state: &State, document: &Document, now: UnixTime) -> Result<(Id, Value), String> {
    let (Document { kind, name, .. }, mut spec) = (document, document.spec.clone());
    let target = |path: &str, reference: &Reference| {
        state.targets[reference].clone().map_err(|problem| document.mistake_at(path, problem))
    };
    for (pointer, reference) in document.references() {
        let path = pointer.split('/').skip(1).fold("spec".to_owned(), |path, step| match step.parse::<usize>() {
            Ok(index) => format!("{path}[{index}]"),
            Err(_) => format!("{path}.{step}"),
        });
        // An import may be from an account that is not here yet.
        if *kind == Kind::Account && reference.0.parse::<AccountRef>().is_ok_and(|it| it.key().is_some()) {
            continue;
        }
        let Target { account, cluster } = target(&path, &reference)?;
        let (holder, field) = pointer.rsplit_once('/').unwrap_or_default();
        if let Some(holder) = spec.pointer_mut(holder) {
            holder[field] = json!(account);
            if matches!(kind, Kind::Login | Kind::Issuer) {
                holder["cluster"] = cluster.into();
            }
        }
    }
    for rule in spec
        .get_mut("rules")
        .and_then(Value::as_array_mut)
        .into_iter()
        .flatten()
        .filter(|rule| rule["cluster"].is_null())
    {
        rule["cluster"] = json!(state.cluster("operator", None));
    }
    let (own, name_check) = match kind {
        Kind::Account => (Some(target("name", &(name.clone(), None))?), Ok(())),
        Kind::Role => {
            (document.account.as_ref().map(|account| target("account", account)).transpose()?, check_role_name(name))
        }
        _ => (None, check_auth_name(name)),
    };
    name_check.map_err(|problem| document.mistake_at("name", problem))?;
    let id = Id { kind: *kind, name: if *kind == Kind::Account { String::new() } else { name.clone() }, target: own };
    let view = present(state, &id);
    let before =
        view.map(|view| spec::of_view(*kind, view)).transpose().map_err(|problem| document.mistake(problem))?;
    let read = match (kind, &id.target) {
        (Kind::Account, Some(Target { cluster, .. })) if spec["cluster"].as_str().is_some_and(|it| it != cluster) => {
            Err(format!("cluster: the account is in {cluster}, and cannot move").into())
        }
        (Kind::Account, target) => match target.as_ref().and_then(|it| it.account.key()) {
            Some(key) => spec::of_account(name, key, &spec),
            None => Err("without an operator, accounts are in nats.conf".into()),
        },
        (Kind::Role, _) => spec::of_role(&spec),
        (Kind::Share, _) => spec::of_share(&spec),
        (Kind::Login, _) => spec::of_login(&spec, before.as_ref()),
        (Kind::Issuer, _) => spec::of_issuer(&spec, before.as_ref()),
        (Kind::Ban, _) => {
            spec::of_ban(&spec, before.as_ref().zip(view.and_then(|it| parse_time(it["since"].as_str()?).ok())), now)
        }
    };
    read.map(|spec| (id, spec)).map_err(|problem| document.mistake(problem))
}

/// Whoever holds a login's credential would get into the new account, and a tenant may have chosen it.
fn check_move(spec: &Value, is_ours: bool) -> Result<(), Error> {
    if !is_ours {
        Err("account: another account has a login of this name; choose another name, or take it with --adopt".into())
    } else if spec::CREDENTIALS.iter().all(|name| !spec[name].is_string()) {
        Err("account: a login that moves needs its password_hash, nkey or certificate; or use `logins set`".into())
    } else {
        Ok(())
    }
}

/// What no version of nats-server would enforce, unless the account has it already.
fn check_new_claims(before: &Value, after: &Value) -> Result<(), Error> {
    let problems = |spec: &Value| {
        let claims: AccountClaims = serde_json::from_value(spec["claims"].clone())?;
        Ok::<_, Error>(
            [claims.ignored_settings(Release::V2_12), claims.dropped_mappings(None, Release::V2_12)].concat(),
        )
    };
    let earlier = problems(before)?;
    problems(after)?
        .into_iter()
        .find(|problem| !earlier.contains(problem))
        .map_or(Ok(()), |problem| Err(problem.into()))
}
