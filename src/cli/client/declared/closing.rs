//! Which open connections a step would close. docs/reference/claims.md has the rules for an account's claims.

use std::{collections::BTreeSet, fmt};

use serde_json::{Value, json};

use super::{
    documents::Kind,
    plan::{Action, Plan, Step},
    spec::differences,
};
use crate::{
    cli::{
        Error,
        client::{
            api::{Api, Route},
            cells::{cell, items},
        },
    },
    model::{issuer_identity, split_issuer_identity},
};

/// The claims whose change closes connections by what no list shows of them.
const MAY_CLOSE: [&str; 7] = [
    "name",
    "nats.tags",
    "nats.signing_keys",
    "nats.default_permissions",
    "nats.authorization",
    "nats.limits.subs",
    "nats.limits.disallow_bearer",
];

#[derive(Default)]
pub struct Connections {
    /// Oldest first.
    open: Vec<Value>,
    unanswered: BTreeSet<String>,
}

/// Places in the list of connections.
#[derive(Default)]
pub struct Closed {
    certain: BTreeSet<usize>,
    /// These include the certain ones.
    possible: BTreeSet<usize>,
}

impl Connections {
    pub async fn concerned_by(api: &Api, plan: &Plan) -> Result<Self, Error> {
        let mut all = Self::default();
        if plan.steps.iter().all(|step| step.action == Action::Create && step.id.kind != Kind::Ban) {
            return Ok(all);
        }
        let keep = |page: &mut Value| {
            all.open.extend(items(&page["connections"]).iter().cloned());
            all.unanswered.extend(items(&page["unanswered"]).iter().map(|it| cell(&it["server"])));
            Ok(())
        };
        api.each_whole_page(Route::to("connections"), keep).await?;
        all.open.sort_by(|one, other| one["since"].as_str().cmp(&other["since"].as_str()));
        Ok(all)
    }

    pub fn warning(&self) -> Option<String> {
        (!self.unanswered.is_empty())
            .then(|| format!("the connections of {} are not counted", cell(&json!(self.unanswered))))
    }

    pub fn closed_by(&self, Step { id, action, before, after, .. }: &Step) -> Closed {
        let is_in_account = |one: &Value| {
            id.target.as_ref().is_some_and(|it| one["account"] == it.account.as_str() && one["cluster"] == it.cluster)
        };
        let issuer_of =
            |one: &Value| split_issuer_identity(one["identity"].as_str().unwrap_or_default()).map(|it| it.0.to_owned());
        let (certain, possible) = match (id.kind, action) {
            _ if before == after => Default::default(),
            (Kind::Ban, Action::Create | Action::Update) => {
                let identity = after["issuer"]
                    .as_str()
                    .zip(after["subject"].as_str())
                    .map(|(issuer, subject)| issuer_identity(issuer, subject));
                let (field, value) = identity
                    .map_or(("certificate_sha256", after["certificate_sha256"].clone()), |it| ("identity", it.into()));
                (self.select(|one| one[field] == value), Vec::new())
            }
            (Kind::Ban | Kind::Share, _) | (_, Action::Create | Action::Confirm) => Default::default(),
            (Kind::Account, Action::Delete) => (self.select(is_in_account), Vec::new()),
            (Kind::Account, Action::Update) => {
                let over_the_limit = |(limit, kind)| {
                    let limit = usize::try_from(after["claims"]["nats"]["limits"][limit].as_i64().unwrap_or(0));
                    self.select(|one| is_in_account(one) && one["kind"] == kind)
                        .into_iter()
                        .skip(limit.unwrap_or(usize::MAX))
                };
                let changed = differences("", &before["claims"], &after["claims"]);
                let may_close = changed.iter().any(|(path, ..)| MAY_CLOSE.iter().any(|field| path.starts_with(field)));
                let certain = [("conn", "client"), ("leaf", "leafnode")].into_iter().flat_map(over_the_limit).collect();
                (certain, self.select(|one| may_close && is_in_account(one)))
            }
            (Kind::Role, _) => {
                let is_unknown = |one: &Value| {
                    id.target.as_ref().is_some_and(|it| it.account.key().is_none()) && issuer_of(one).is_some()
                };
                (
                    self.select(|one| is_in_account(one) && one["role"] == id.name),
                    self.select(|one| is_in_account(one) && is_unknown(one)),
                )
            }
            (Kind::Login, _) => (
                self.select(|one| {
                    one["identity"] == id.name && one["account"] == before["account"] && one["key"].is_null()
                }),
                Vec::new(),
            ),
            (Kind::Issuer, _) => {
                let is_its = |one: &Value| issuer_of(one).as_ref() == Some(&id.name);
                let closes_all =
                    ["issuer", "audience", "jwks_url", "ca_file"].iter().any(|field| before[field] != after[field]);
                // Which rule a token matches, only the replica that admitted it knows.
                let (old, new) = (items(&before["rules"]), items(&after["rules"]));
                let is_alike = before["subject_claim"] == after["subject_claim"];
                let later = &old[old.iter().zip(new).take_while(|(old, new)| is_alike && old == new).count()..];
                let may_be_later =
                    |one: &Value| later.iter().any(|rule| rule.get("account").is_none_or(|it| *it == one["account"]));
                (self.select(|one| closes_all && is_its(one)), self.select(|one| is_its(one) && may_be_later(one)))
            }
        };
        Closed {
            possible: possible.into_iter().chain(certain.iter().copied()).collect(),
            certain: certain.into_iter().collect(),
        }
    }

    fn select(&self, is_meant: impl Fn(&Value) -> bool) -> Vec<usize> {
        (0..self.open.len()).filter(|&index| is_meant(&self.open[index])).collect()
    }
}

impl Closed {
    pub fn add(&mut self, other: &Self) {
        self.certain.extend(&other.certain);
        self.possible.extend(&other.possible);
    }

    pub fn is_none(&self) -> bool {
        self.possible.is_empty()
    }

    pub fn json(&self) -> Value {
        json!({"at_least": self.certain.len(), "at_most": self.possible.len()})
    }
}

impl fmt::Display for Closed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.certain.len(), self.possible.len()) {
            (1, 1) => f.write_str("1 connection"),
            (least, most) if least == most => write!(f, "{most} connections"),
            (least, most) => write!(f, "{least} to {most} connections"),
        }
    }
}
