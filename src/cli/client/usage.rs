//! Mistakes in how a command was called.

use super::Error;

/// Ends the program with status 2, as clap's errors do. Those quote the value, so one that could be a misplaced
/// secret is checked by the commands.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct WrongCall(String);

pub(super) fn wrong_call(problem: impl Into<String>) -> Error {
    WrongCall(problem.into()).into()
}

pub(super) fn checked<T>(argument: &str, parsed: Result<T, impl std::fmt::Display>) -> Result<T, Error> {
    parsed.map_err(|problem| wrong_call(format!("{argument}: {problem}")))
}
