//! `claimward dump`.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{
    documents::{Kind, account_pointers},
    plan::present,
    spec,
    state::{Id, State, check_reference, is_live},
};
use crate::{
    claims::{AccountKey, merge_patch},
    cli::{
        Error,
        client::{
            api::Api,
            output::{self, Output},
        },
        say,
    },
};

/// With an owner, only what is that owner's.
pub async fn dump(owner: Option<String>, api: &Api, output: Output) -> Result<(), Error> {
    let (state, mut documents, mut nameless) = (State::whole(api).await?, Vec::new(), 0);
    let names = account_names(&state);
    for (id, view) in state.resources.keys().filter_map(|id| Some((id, present(&state, id)?))) {
        if owner.as_ref().is_some_and(|owner| view["owner"] != *owner) || view["state"] == "expired" {
            continue;
        } else if id.kind == Kind::Account && view["external_id"].is_null() {
            nameless += usize::from(view["protected"] != true);
        } else {
            documents.push(document(id, view, &names, state.clusters.len() > 1)?);
        }
    }
    if nameless > 0 {
        output::note(&format!(
            "warning: {nameless} accounts have no external_id, so they get no document; their roles and logins do"
        ));
    }
    // Accounts and roles are in the order of their keys so far.
    documents.sort_by_cached_key(|it| {
        (Kind::ALL.iter().position(|kind| json!(kind) == it["kind"]), json!([it["account"], it["name"]]).to_string())
    });
    output.show(&json!(documents), |_| {
        documents.iter().try_for_each(|document| {
            let yaml = serde_saphyr::to_string(document)?;
            say(format!("---\n{}", yaml.strip_suffix('\n').unwrap_or(&yaml)))
        })
    })
}

fn document(id: &Id, view: &Value, names: &BTreeMap<&str, &str>, names_clusters: bool) -> Result<Value, Error> {
    let (mut document, mut spec) = (json!({"kind": id.kind, "name": id.name}), spec::of_view(id.kind, view)?);
    let name = |account: &Value| {
        account.as_str().and_then(|key| names.get(key)).map_or_else(|| account.clone(), |&name| name.into())
    };
    let key = id.target.as_ref().and_then(|target| target.account.key());
    let cluster = if names_clusters { view["cluster"].clone() } else { Value::Null };
    match (id.kind, key) {
        (Kind::Account, Some(key)) => {
            let mut claims = spec::claims_patch(key, &spec);
            let own_name = claims
                .as_object_mut()
                .and_then(|claims| claims.shift_remove("name"))
                .filter(|it| *it != view["external_id"]);
            (document["name"], spec) = (view["external_id"].clone(), json!({}));
            merge_patch(&mut spec, &json!({"name": own_name, "cluster": cluster}));
            // A null in the claims takes a default away, and so has to stay.
            spec.as_object_mut()
                .into_iter()
                .for_each(|spec| spec.extend((claims != json!({})).then(|| ("claims".into(), claims.take()))));
        }
        (Kind::Role, key) => merge_patch(
            &mut document,
            &json!({"account": name(&view["account"]), "cluster": key.is_none().then_some(cluster)}),
        ),
        (Kind::Login, _) => {
            let is_a_name = view["account"].as_str().is_some_and(|account| !names.contains_key(account));
            merge_patch(&mut spec, &json!({"password_hash": null, "cluster": is_a_name.then_some(cluster)}));
        }
        (Kind::Issuer, _) => {
            merge_patch(&mut spec, &json!({"erased_rules": null}));
            let rules = spec["rules"].as_array_mut().into_iter().flatten().filter(|_| !names_clusters);
            rules.for_each(|rule| merge_patch(rule, &json!({"cluster": null})));
        }
        _ => {}
    }
    for pointer in account_pointers(id.kind, &spec) {
        spec.pointer_mut(&pointer).into_iter().for_each(|account| *account = name(account));
    }
    document["spec"] = spec;
    Ok(document)
}

/// By key: the external id, or else the name if that leads to no other account, or else the key.
fn account_names(state: &State) -> BTreeMap<&str, &str> {
    let accounts =
        || state.resources.iter().filter(|(id, view)| id.kind == Kind::Account && is_live(view)).map(|(_, view)| view);
    let mut uses = BTreeMap::<&str, usize>::new();
    for name in accounts().flat_map(|view| [&view["name"], &view["external_id"]]).filter_map(Value::as_str) {
        *uses.entry(name).or_default() += 1;
    }
    let is_plain =
        |name: &&str| uses[name] == 1 && check_reference(name).is_ok() && name.parse::<AccountKey>().is_err();
    let name = |view| {
        let [key, name, id] =
            ["account", "name", "external_id"].map(|field| Value::get(view, field).and_then(Value::as_str));
        Some((key?, id.or(name.filter(is_plain)).or(key)?))
    };
    accounts().filter_map(name).collect()
}
