//! `apply`, `diff`, `dump` and `schema`: access as documents in files.

mod apply;
mod closing;
mod diff;
mod documents;
mod dump;
mod plan;
mod references;
mod schema;
mod spec;
mod state;
mod yaml;

use std::path::PathBuf;

use clap::Args;

pub use self::{apply::apply, diff::diff, dump::dump, schema::print_schema};
use self::{
    documents::Document,
    plan::{Plan, Policy},
    state::State,
};
use super::{Error, api::Api, usage::checked};
use crate::model::check_auth_name;

/// Requests that are under way at once.
const AT_ONCE: usize = 16;
const MISTAKES_SHOWN: usize = 50;

#[derive(Args)]
pub struct Files {
    /// A YAML or JSON file, a folder of them, or - for standard input. May be repeated
    #[arg(short = 'f', long = "file", value_name = "PATH", required = true)]
    paths: Vec<PathBuf>,
    /// Marks what is created, so that --prune finds it [default: default]
    #[arg(long, value_name = "NAME")]
    owner: Option<String>,
    /// Remove what this owner has made, and the files no longer have
    #[arg(long, requires = "owner")]
    prune: bool,
    /// Let --prune delete accounts too
    #[arg(long, requires = "prune")]
    delete_accounts: bool,
    /// Let --prune go on although there is no document at all
    #[arg(long, requires = "prune")]
    allow_empty: bool,
    /// Make this the owner of all that the files have, whoever made it. Bans are left out
    #[arg(long, requires = "owner")]
    adopt: bool,
}

impl Files {
    fn read(&self) -> Result<Vec<Document>, Error> {
        checked("--owner", self.owner.as_deref().map(check_auth_name).transpose())?;
        let documents = documents::read(&self.paths)?;
        match (documents.is_empty() && !self.allow_empty, self.prune) {
            (true, true) => {
                Err("there is no document, so --prune would remove everything; add --allow-empty if you mean that"
                    .into())
            }
            (true, false) => Err("there is no document; files in a folder must end in .yaml, .yml or .json".into()),
            (false, _) => Ok(documents),
        }
    }

    async fn plan(&self, api: &Api, documents: &[Document]) -> Result<(State, Plan), Error> {
        let policy =
            Policy { owner: self.owner.as_deref().unwrap_or("default"), prunes: self.prune, adopts: self.adopt };
        let state = State::of(api, documents, self.prune.then_some(policy.owner)).await?;
        let plan = Plan::between(&state, documents, policy, crate::clock::now()).map_err(report)?;
        state::check_roles_are_unused(api, &state, &plan).await?;
        Ok((state, plan))
    }
}

fn report(mistakes: Vec<String>) -> Error {
    let mut lines = Vec::from_iter(mistakes.iter().take(MISTAKES_SHOWN).map(|line| super::cells::escape(line)));
    lines.extend((mistakes.len() > MISTAKES_SHOWN).then(|| format!("and {} more", mistakes.len() - MISTAKES_SHOWN)));
    format!("the documents cannot be applied:\n  {}", lines.join("\n  ")).into()
}
