//! `claimward diff`.

use serde_json::{Value, json};

use super::{
    Files,
    closing::{Closed, Connections},
    documents::{Kind, account_pointers},
    plan::{Action, Step},
    spec::{claims_patch, differences},
    state::State,
};
use crate::cli::{
    Error,
    client::{
        api::Api,
        cells::{escape, items, json_text},
        output::{self, Output},
    },
    say,
};

/// Says whether `apply` would change anything.
pub async fn diff(files: Files, api: &Api, output: Output) -> Result<bool, Error> {
    let (state, mut plan) = files.plan(api, &files.read()?).await?;
    let undelivered = plan.steps.extract_if(.., |step| step.action == Action::Confirm).count();
    plan.warnings.extend(
        (undelivered > 0)
            .then(|| format!("{undelivered} are stored and not yet enforced everywhere; apply waits for them")),
    );
    if plan.deleted_accounts().next().is_some() && !files.delete_accounts {
        plan.warnings.push("apply deletes accounts only with --delete-accounts".into());
    }
    let connections = Connections::concerned_by(api, &plan).await?;
    plan.warnings.extend(connections.warning());
    let (mut changes, mut total) = (Vec::new(), Closed::default());
    for step in &plan.steps {
        let (mut change, closed) = (describe(&state, step), connections.closed_by(step));
        change["closes"] = closed.json();
        total.add(&closed);
        changes.push((change, closed));
    }
    let answer = json!({"changes": Vec::from_iter(changes.iter().map(|it| &it.0)), "closes": total.json(), "warnings": plan.warnings});
    output.show(&answer, |_| {
        for (step, (change, closed)) in plan.steps.iter().zip(&changes) {
            let sign = match step.action {
                Action::Create => '+',
                Action::Delete => '-',
                Action::Update | Action::Confirm => '~',
            };
            let consequence = if closed.is_none() { String::new() } else { format!(": closes {closed}") };
            say(format!("{sign} {}{consequence}", escape(&step.label(&state))))?;
            items(&change["fields"]).iter().try_for_each(|field| say(field_line(step.action, field)))?;
        }
        let (changed, unchanged) = (changes.len(), plan.unchanged + undelivered);
        output::note(&format!("{changed} to change, {unchanged} unchanged; apply would close {total}"));
        Ok(())
    })?;
    Ok(!plan.steps.is_empty())
}

/// With accounts by their names.
pub fn describe(state: &State, step: &Step) -> Value {
    let named = |spec: &Value| {
        let mut spec = spec.clone();
        for pointer in account_pointers(step.id.kind, &spec) {
            if let Some(field) = spec.pointer_mut(&pointer)
                && let Some(account) = field.as_str().and_then(|text| text.parse().ok())
            {
                *field = state.name_of(account).into();
            }
        }
        spec
    };
    let account = step.id.target.as_ref().map(|target| target.account);
    let (mut before, mut after) = (named(&step.before), named(&step.after));
    if let Some(key) =
        account.and_then(|it| it.key()).filter(|_| step.id.kind == Kind::Account && step.action != Action::Update)
    {
        for spec in [&mut before, &mut after].into_iter().filter(|spec| !spec.is_null()) {
            *spec = json!({"claims": claims_patch(key, spec)});
        }
    }
    if let Some(owner) = step.owner.as_ref().filter(|_| step.action == Action::Update) {
        (before["owner"], after["owner"]) = (state.resources[&step.id]["owner"].clone(), owner.as_str().into());
    }
    let fields = differences("", &before, &after).into_iter().filter(|(path, ..)| !path.is_empty());
    let fields = Vec::from_iter(fields.map(|(path, from, to)| json!({"field": path, "from": from, "to": to})));
    let account = account.map(|account| state.name_of(account));
    let name = account.clone().filter(|_| step.id.kind == Kind::Account).unwrap_or_else(|| step.id.name.clone());
    json!({"action": step.action, "kind": step.id.kind, "name": name, "account": account, "fields": fields})
}

fn field_line(action: Action, field: &Value) -> String {
    let shown = |value: &Value| if value.is_null() { "(none)".into() } else { json_text(&value.to_string()) };
    let (name, from, to) =
        (escape(field["field"].as_str().unwrap_or_default()), shown(&field["from"]), shown(&field["to"]));
    match action {
        Action::Create => format!("    {name}: {to}"),
        Action::Delete => format!("    {name}: {from}"),
        Action::Update | Action::Confirm => format!("    {name}: {from} -> {to}"),
    }
}
