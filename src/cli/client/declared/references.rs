//! Checks the documents against each other, and against what the server will have in the end. Pure.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::{
    documents::Kind,
    plan::{Action, Plan, Wanted, present},
    spec::CREDENTIALS,
    state::{Id, State, Target},
};
use crate::{
    claims::{Member, text::quote},
    cli::{Error, client::cells::items},
    model::{Rule, read_access, read_privileges},
};

/// Whatever a document relies on has to be there in the end, and no credential may be two logins'.
pub fn check(state: &State, wanted: &BTreeMap<Id, Wanted>, plan: &Plan) -> Vec<String> {
    let deleted =
        BTreeSet::from_iter(plan.steps.iter().filter(|step| step.action == Action::Delete).map(|step| &step.id));
    let in_the_end =
        |id: &Id| wanted.get(id).map(|it| &it.spec).or_else(|| present(state, id).filter(|_| !deleted.contains(id)));
    let changed = BTreeSet::from_iter(plan.steps.iter().map(|step| &step.id));
    let check_access = |holder: &Value, member: Member| -> Result<(), Error> {
        let mut access = read_access(holder.clone())?;
        if matches!(member, Member::Rule) {
            access = Rule::sample_of(&access)?;
        }
        let mut privileges = access.privileges.clone();
        if let Some(name) = access.role.as_ref().filter(|_| holder["account"].is_string()) {
            let own = Target::of(holder)?;
            let of_account = |target: &&Target| {
                target.account == own.account && (own.cluster.is_empty() || target.cluster == own.cluster)
            };
            let target = state.targets.values().flatten().find(of_account).cloned().or(Some(own));
            let role = in_the_end(&Id { kind: Kind::Role, target, name: name.clone() });
            privileges =
                read_privileges(role.ok_or_else(|| format!("role: its account would have no role {name}"))?.clone())?;
            access.check_against(&privileges, member)?;
        }
        privileges.callout_problem().map_or(Ok(()), |problem| Err(problem.into()))
    };
    let (mut mistakes, mut credentials) = (Vec::new(), BTreeMap::new());
    let kept_logins = state.resources.keys().filter(|id| id.kind == Kind::Login && !wanted.contains_key(id));
    for (id, login) in kept_logins.filter_map(|id| Some((id, in_the_end(id)?))) {
        credentials.extend(CREDENTIALS[2..].iter().filter_map(|field| Some((login[field].as_str()?, &id.name))));
        let role = Id {
            kind: Kind::Role,
            target: Target::of(login).ok(),
            name: login["role"].as_str().unwrap_or_default().into(),
        };
        mistakes.extend(
            deleted
                .contains(&role)
                .then(|| format!("role {} would be pruned, and login {} has it", role.name, id.name)),
        );
    }
    for (id, Wanted { document, spec }) in wanted {
        let references = document.references().into_iter().map(|(_, it)| it).chain(document.account.clone());
        for target in references.filter_map(|reference| state.targets[&reference].as_ref().ok()) {
            let (account, name) = (Id::of_account(target), quote(&state.name_of(target.account)));
            let view = state
                .resources
                .get(&account)
                .filter(|_| id.kind != Kind::Account && changed.contains(id))
                .unwrap_or(&Value::Null);
            let problem = match () {
                _ if deleted.contains(&account) => "would be pruned",
                _ if view["protected"] == true => "is the system, callout or replication account",
                _ if view["state"] == "suspended" && matches!(id.kind, Kind::Login | Kind::Share) => {
                    "is suspended, and apply lifts no suspension"
                }
                _ => continue,
            };
            mistakes.push(document.mistake_at("name", format!("account {name} {problem}")));
        }
        let outcome = match id.kind {
            Kind::Login => {
                let mut twins =
                    CREDENTIALS[2..].iter().filter_map(|field| credentials.insert(spec[field].as_str()?, &id.name));
                twins.next().map_or_else(
                    || check_access(spec, Member::Login(&id.name)),
                    |twin| Err(format!("login {twin} has this credential too").into()),
                )
            }
            Kind::Issuer => items(&spec["rules"]).iter().enumerate().try_for_each(|(index, rule)| {
                check_access(rule, Member::Rule).map_err(|problem| format!("rules[{index}].{problem}").into())
            }),
            Kind::Ban if changed.contains(id) => {
                match spec["issuer"].as_str().map(|name| Id { kind: Kind::Issuer, target: None, name: name.into() }) {
                    Some(issuer) if in_the_end(&issuer).is_none() => {
                        Err(format!("issuer: there would be no issuer {}", quote(&issuer.name)).into())
                    }
                    _ => Ok(()),
                }
            }
            _ => Ok(()),
        };
        mistakes.extend(outcome.err().map(|problem| document.mistake(problem)));
    }
    mistakes
}
