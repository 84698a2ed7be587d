//! What the server has of all that some documents concern.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::Value;

use super::{
    AT_ONCE,
    documents::{Document, Kind, Reference},
    plan::{Action, Plan},
    report,
};
use crate::{
    accounts::check_label,
    claims::{AccountRef, AccountSeed, text::quote},
    cli::{
        Error,
        client::{
            api::{Api, Refusal, Route},
            cells::{cell, items},
            names::check_is_no_secret,
        },
    },
};

/// An account, and its cluster.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Target {
    pub account: AccountRef,
    pub cluster: String,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Id {
    pub kind: Kind,
    /// Of an account, or of a role.
    pub target: Option<Target>,
    /// Empty for an account.
    pub name: String,
}

#[derive(Default)]
pub struct State {
    pub clusters: Vec<Value>,
    /// As the API shows them.
    pub resources: BTreeMap<Id, Value>,
    /// What each name in the documents stands for, or why it stands for nothing.
    pub targets: BTreeMap<Reference, Result<Target, String>>,
    /// The accounts that have yet to be created have made-up keys. These are their names.
    pub unborn: BTreeMap<AccountRef, String>,
}

impl Id {
    pub fn of_account(target: &Target) -> Self {
        Self { kind: Kind::Account, target: Some(target.clone()), name: String::new() }
    }

    fn of(kind: Kind, view: &Value) -> Result<Self, Error> {
        let target = matches!(kind, Kind::Account | Kind::Role).then(|| Target::of(view)).transpose()?;
        let name = if kind == Kind::Account { "" } else { view["name"].as_str().unwrap_or_default() };
        Ok(Self { kind, target, name: name.to_owned() })
    }

    pub fn route(&self) -> Route {
        match (&self.target, self.kind) {
            (Some(target), Kind::Account) => target.route(),
            (Some(target), _) => target.route().join("roles").join(&self.name),
            (None, kind) => Route::to(&kind.collection()).join(&self.name),
        }
    }
}

impl Target {
    pub fn of(view: &Value) -> Result<Self, Error> {
        let cluster = view["cluster"].as_str().unwrap_or_default().to_owned();
        Ok(Self { account: view["account"].as_str().unwrap_or_default().parse()?, cluster })
    }

    fn route(&self) -> Route {
        Route::to("accounts").join(self.account).with("cluster", Some(&self.cluster))
    }
}

pub fn is_live(account: &Value) -> bool {
    account["state"] == "active" || account["state"] == "suspended"
}

pub fn check_reference(name: &str) -> Result<(), Error> {
    check_is_no_secret(name).and_then(|()| Ok(check_label("an account's name", name, 1)?))
}

impl State {
    /// With an owner to prune for, it also has all that is that owner's.
    pub async fn of(api: &Api, documents: &[Document], owner: Option<&str>) -> Result<Self, Error> {
        let mut state = Self::of_clusters(api).await?;
        let declared: BTreeMap<&str, &Document> =
            documents.iter().filter(|it| it.kind == Kind::Account).map(|it| (&*it.name, it)).collect();
        let named =
            documents.iter().flat_map(|it| it.references().into_iter().map(|(_, name)| name).chain(it.account.clone()));
        let references = BTreeSet::from_iter(named.chain(declared.keys().map(|&name| (name.to_owned(), None))));
        let made_up: BTreeMap<&str, AccountRef> =
            declared.keys().map(|&name| (name, AccountSeed::generate().public().into())).collect();
        let look_up = async |reference: Reference| {
            let own = declared.get(&*reference.0).map(|document| (*document, made_up[&*reference.0]));
            state.look_up(api, &reference, own).await.map(|found| (reference, found))
        };
        let found: Vec<_> = stream::iter(references).map(look_up).buffer_unordered(AT_ONCE).try_collect().await?;
        state.unborn = made_up.into_iter().map(|(name, key)| (key, name.to_owned())).collect();
        for (reference, found) in found {
            if let Ok((_, account, roles)) = &found {
                state.add(Kind::Account, account.iter().cloned())?;
                state.add(Kind::Role, roles.iter().cloned())?;
            }
            state.targets.insert(reference, found.map(|(target, ..)| target));
        }
        let names_an_issuer = |it: &Document| it.kind == Kind::Ban && it.spec["issuer"].is_string();
        let is_used =
            |kind| documents.iter().any(|it| it.kind == kind || (kind == Kind::Issuer && names_an_issuer(it)));
        for kind in Kind::ALL {
            let route = Route::to(&kind.collection());
            match kind {
                Kind::Account if owner.is_some() => {
                    state.add(kind, all(api, route.with("owner", owner), kind).await?)?
                }
                Kind::Account | Kind::Role if owner.is_none() => {}
                _ if owner.is_some() || is_used(kind) => state.add(kind, all(api, route, kind).await?)?,
                _ => {}
            }
        }
        Ok(state)
    }

    pub async fn whole(api: &Api) -> Result<Self, Error> {
        let mut state = Self::of_clusters(api).await?;
        for kind in Kind::ALL {
            state.add(kind, all(api, Route::to(&kind.collection()), kind).await?)?;
        }
        Ok(state)
    }

    pub async fn of_clusters(api: &Api) -> Result<Self, Error> {
        Ok(Self { clusters: items(&api.get(Route::to("clusters")).await?["clusters"]).to_vec(), ..Self::default() })
    }

    /// The cluster of this mode that a request gets, if it names this one or none.
    pub fn cluster(&self, mode: &str, named: Option<&str>) -> Option<String> {
        let is_meant = |it: &&Value| it["mode"] == mode && named.is_none_or(|name| it["name"] == name);
        let meant = Vec::from_iter(self.clusters.iter().filter(is_meant));
        meant.iter().find(|it| meant.len() == 1 || it["default"] == true)?["name"].as_str().map(str::to_owned)
    }

    /// What people call an account.
    pub fn name_of(&self, account: AccountRef) -> String {
        let ids = Id::of_account(&Target { account, cluster: String::new() })..;
        let view = self
            .resources
            .range(ids)
            .next()
            .filter(|(id, view)| id.kind == Kind::Account && view["account"] == account.as_str());
        let stored = view.and_then(|(_, view)| view["external_id"].as_str().or(view["name"].as_str()));
        stored.or(self.unborn.get(&account).map(String::as_str)).unwrap_or(account.as_str()).to_owned()
    }

    fn add(&mut self, kind: Kind, views: impl IntoIterator<Item = Value>) -> Result<(), Error> {
        views.into_iter().try_for_each(|view| Id::of(kind, &view).map(|id| drop(self.resources.insert(id, view))))
    }

    /// Finds an account, and reads its roles. `own` is its document if it has one, with a key for the time being.
    async fn look_up(
        &self,
        api: &Api,
        (name, cluster): &Reference,
        own: Option<(&Document, AccountRef)>,
    ) -> Result<Result<(Target, Option<Value>, Vec<Value>), String>, Error> {
        if let Err(problem) = check_reference(name) {
            return Ok(Err(problem.to_string()));
        }
        let in_nats_conf = self.cluster("config", cluster.as_deref());
        let is_in_nats_conf = cluster.is_some() && in_nats_conf.is_some();
        let mut found = Vec::new();
        if !is_in_nats_conf {
            found = live_accounts(api, "external_id", name).await?;
        }
        if let Some((document, account)) = own.filter(|_| found.is_empty() && !is_in_nats_conf) {
            let cluster = self.cluster("operator", document.spec["cluster"].as_str());
            let namesakes = live_accounts(api, "name", document.spec["name"].as_str().unwrap_or(name)).await?;
            return Ok(match (namesakes.iter().find(|it| it["external_id"].is_null()), cluster) {
                (Some(other), _) => Err(format!(
                    "account {} has this name and no external_id, so no document can stand for it; for a new account, set another spec.name",
                    cell(&other["account"])
                )),
                (None, Some(cluster)) => Ok((Target { account, cluster }, None, Vec::new())),
                (None, None) => {
                    Err("an Account needs a cluster with an operator, as the default one or in spec.cluster".into())
                }
            });
        } else if found.is_empty() && !is_in_nats_conf {
            found = match name.parse::<AccountRef>().ok().and_then(|account| account.key()) {
                Some(key) => {
                    Vec::from_iter(unless_missing(api.get(Route::to("accounts").join(key)).await)?.ok().filter(is_live))
                }
                None => live_accounts(api, "name", name).await?,
            };
        }
        let target = match (&found[..], in_nats_conf.zip(name.parse().ok())) {
            ([account], _) => Target::of(account)?,
            ([], Some((cluster, account))) => Target { account, cluster },
            ([], None) => {
                return Ok(Err(format!("there is no account {}, in the documents or on the server", quote(name))));
            }
            _ => {
                return Ok(Err(format!(
                    "several accounts are named {}; write the external_id or the key",
                    quote(name)
                )));
            }
        };
        let roles = unless_missing(api.get(target.route().join("roles")).await)?;
        Ok(roles.map(|answer| (target, found.pop(), items(&answer["roles"]).to_vec())))
    }
}

/// A role that is about to be pruned must have no users, or its deletion would be refused after all else is done.
pub async fn check_roles_are_unused(api: &Api, state: &State, plan: &Plan) -> Result<(), Error> {
    let mut mistakes = Vec::new();
    for step in plan.steps.iter().filter(|step| step.id.kind == Kind::Role && step.action == Action::Delete) {
        let Some(target) = step.id.target.as_ref().filter(|target| target.account.key().is_some()) else { continue };
        let keys = api.get(target.route().join("signing-keys")).await?;
        let of_role = items(&keys["signing_keys"]).iter().filter(|key| key["role"] == step.id.name);
        if let users @ 1.. = of_role.filter_map(|key| key["live_users"].as_u64()).sum::<u64>() {
            let role = step.label(state);
            mistakes.push(format!(
                "{role} would be pruned, and has {users} live users; revoke them, or use `roles delete --force`"
            ));
        }
    }
    if mistakes.is_empty() { Ok(()) } else { Err(report(mistakes)) }
}

async fn live_accounts(api: &Api, filter: &'static str, value: &str) -> Result<Vec<Value>, Error> {
    let accounts = all(api, Route::to("accounts").with(filter, Some(value)), Kind::Account).await?;
    Ok(accounts.into_iter().filter(is_live).collect())
}

/// Without an operator there are no accounts and no shares.
async fn all(api: &Api, route: Route, kind: Kind) -> Result<Vec<Value>, Error> {
    let mut views = Vec::new();
    let keep = |page: Vec<Value>| {
        views.extend(page.into_iter().map(|mut view| {
            view.as_object_mut()
                .into_iter()
                .for_each(|fields| fields.retain(|name, _| name != "jwt" && name != "claims"));
            view
        }));
        Ok(())
    };
    match api.each_page(route, &kind.collection(), keep).await {
        Err(error) if Refusal::code_of(&error) != Some("needs_operator") => Err(error),
        _ => Ok(views),
    }
}

/// The inner error says what is missing.
pub fn unless_missing(answer: Result<Value, Error>) -> Result<Result<Value, String>, Error> {
    match answer {
        Err(error) if matches!(Refusal::code_of(&error), Some("not_found" | "needs_operator")) => {
            Ok(Err(error.to_string()))
        }
        answer => answer.map(Ok),
    }
}
