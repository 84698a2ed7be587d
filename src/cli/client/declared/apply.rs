//! `claimward apply`.

use std::{cell::Cell, collections::BTreeSet};

use futures_util::{StreamExt, stream};
use serde_json::{Value, json};

use super::{
    AT_ONCE, Files,
    diff::describe,
    documents::Kind,
    plan::{Action, Plan, Stage, Step},
    state::State,
};
use crate::cli::{
    Error,
    client::{
        api::{Api, Refusal},
        cells::{cell, escape, items},
        output::{self, Output, receipt_line},
    },
    say,
};

/// Each round reads the server anew: after accounts were created, or when somebody else has changed something.
const MAX_ROUNDS: usize = 20;

/// Shares often have one exporter, whose JWT takes one change at a time. More would only use up their deadline.
const SHARES_AT_ONCE: usize = 4;

pub async fn apply(files: Files, api: &Api, output: Output) -> Result<(), Error> {
    let (documents, mut run) = (files.read()?, Run { api, output, changes: Vec::new() });
    for round in 0..MAX_ROUNDS {
        let (state, plan) = files.plan(api, &documents).await?;
        if round == 0 {
            plan.warnings.iter().for_each(|warning| output::note(&format!("warning: {}", escape(warning))));
        }
        let doomed =
            plan.deleted_accounts().map(|step| format!("\n  {}", escape(&step.label(&state)))).collect::<String>();
        if !doomed.is_empty() && !files.delete_accounts {
            return Err(format!(
                "--prune would delete these, with all their users; add --delete-accounts if you mean that:{doomed}"
            )
            .into());
        }
        if run.round(&state, &plan).await? {
            check_clusters(api, &state).await?;
            let summary =
                format!("{} changes; every server enforces all {} documents", run.changes.len(), documents.len());
            return output.show(&json!({"changes": run.changes}), |_| say(summary));
        }
    }
    Err("somebody else keeps changing the same resources; run it again when they are done".into())
}

struct Run<'a> {
    api: &'a Api,
    output: Output,
    changes: Vec<Value>,
}

impl Run<'_> {
    /// Says whether the whole plan is done.
    async fn round(&mut self, state: &State, plan: &Plan) -> Result<bool, Error> {
        for stage in plan.steps.chunk_by(|one, other| one.stage == other.stage) {
            let (api, has_failed) = (self.api, Cell::new(false));
            let steps = stream::iter(stage).take_while(|_| std::future::ready(!has_failed.get()));
            let at_once = if stage.iter().any(|step| step.id.kind == Kind::Share) { SHARES_AT_ONCE } else { AT_ONCE };
            let mut answers = steps.map(async |step| (step, send(api, state, step).await)).buffer_unordered(at_once);
            let (mut failures, mut is_outdated) = (Vec::new(), stage[0].stage == Stage::CreateAccounts);
            let (changes_before, mut conflicts) = (self.changes.len(), Vec::new());
            while let Some((step, answer)) = answers.next().await {
                match answer {
                    Ok(receipt) if receipt["created"] == false => {}
                    Ok(receipt) => self.report(state, step, receipt)?,
                    Err(error) if is_overtaken(step, &error) => is_outdated = true,
                    Err(error) => {
                        let is_taken = matches!(Refusal::code_of(&error), Some("credential_in_use" | "share_conflict"));
                        has_failed.set(has_failed.get() || !is_taken);
                        let place = step.document.as_ref().map(|(place, _)| format!("{place}: ")).unwrap_or_default();
                        let line = format!("\n{}: {error}", escape(&format!("{place}{}", step.label(state))));
                        if is_taken { &mut conflicts } else { &mut failures }.push(line);
                    }
                }
            }
            if !failures.is_empty() {
                return Err(format!(
                    "stopped after {} changes; the next run goes on from here{}",
                    self.changes.len(),
                    failures.concat()
                )
                .into());
            } else if is_outdated || (!conflicts.is_empty() && self.changes.len() > changes_before) {
                // Another step may have freed what was taken.
                return Ok(false);
            } else if !conflicts.is_empty() {
                let advice = "if two documents swap a credential or a subject, give one of them another in between";
                let count = self.changes.len();
                return Err(format!("stopped after {count} changes; {advice}{}", conflicts.concat()).into());
            }
        }
        Ok(true)
    }

    fn report(&mut self, state: &State, step: &Step, receipt: Value) -> Result<(), Error> {
        let verb = match step.action {
            Action::Create => "Created",
            Action::Update => "Changed",
            Action::Delete => "Deleted",
            Action::Confirm => "Delivered",
        };
        let label = escape(&step.label(state));
        items(&receipt["warnings"]).iter().for_each(|it| output::note(&format!("warning: {label}: {}", cell(it))));
        if !self.output.json {
            say(receipt_line(&format!("{verb} {label}"), &receipt))
                .map_err(|error| format!("stopped, as nothing can be printed: {error}"))?;
        }
        let mut change = describe(state, step);
        change["receipt"] = receipt;
        self.changes.push(change);
        Ok(())
    }
}

async fn send(api: &Api, state: &State, step: &Step) -> Result<Value, Error> {
    let (method, route, body) = step.request(state);
    let mut request = api.request(method, &route)?;
    request = match &step.etag {
        // Its external_id keeps an account from being made twice.
        _ if step.id.kind == Kind::Account && step.action == Action::Create => request,
        Some(etag) => request.header("If-Match", format!("\"{etag}\"")),
        None => request.header("If-None-Match", "*"),
    };
    let receipt = api.send(if body.is_null() { request } else { request.json(&body) }).await?;
    if receipt["delivered"] == true {
        Ok(receipt)
    } else {
        Err("the answer is no receipt of claimward's; check --url".into())
    }
}

fn is_overtaken(step: &Step, error: &Error) -> bool {
    match Refusal::code_of(error) {
        Some("precondition_failed" | "stale") => true,
        Some("not_found") => step.action == Action::Delete,
        _ => false,
    }
}

/// What was delivered earlier counts only while this claimward is in touch with servers that are wired.
async fn check_clusters(api: &Api, state: &State) -> Result<(), Error> {
    let used = BTreeSet::from_iter(state.targets.values().flatten().map(|target| &*target.cluster));
    for cluster in State::of_clusters(api).await?.clusters {
        if cluster["writable"] != true
            && (used.is_empty() || cluster["name"].as_str().is_some_and(|name| used.contains(name)))
        {
            let (name, reason) = (cell(&cluster["name"]), cell(&cluster["reason"]));
            return Err(format!("all is stored, and cluster {name} cannot confirm it: {reason}").into());
        }
    }
    Ok(())
}
