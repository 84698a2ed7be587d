//! What the person gives: files, standard input, and confirmations.

use std::{
    fmt::Display,
    io::{IsTerminal, Read, Write, stderr, stdin},
    path::Path,
    sync::atomic::{AtomicBool, Ordering},
};

use clap::Args;
use serde_json::Value;
use zeroize::Zeroizing;

use super::{Error, usage::wrong_call};
use crate::{
    claims::text::{self, Secret},
    config::read_text,
};

/// The same limit as for a file.
const MAX_STDIN_BYTES: usize = 4 * 1024 * 1024;

/// Reads a file, or standard input for `-`. An error names the argument, and the path only if it exists: a secret is
/// easily pasted where its file's name belongs.
pub fn parse<T, E: Display>(argument: &str, path: &Path, parse: impl FnOnce(&str) -> Result<T, E>) -> Result<T, Error> {
    static STDIN_IS_READ: AtomicBool = AtomicBool::new(false);
    let (place, text) = if is_dash(path) {
        if STDIN_IS_READ.swap(true, Ordering::Relaxed) {
            return Err(wrong_call("only one input can be -"));
        }
        (format!("{argument} (standard input)"), read_stdin())
    } else if path.exists() {
        (format!("{argument} ({})", path.to_string_lossy().escape_debug()), read_text(path))
    } else {
        (argument.to_owned(), read_text(path))
    };
    let text = text.map_err(|problem| format!("{place}: {problem}"))?;
    parse(&text).map_err(|problem| format!("{place}: {problem}").into())
}

pub fn object(argument: &str, path: &Path) -> Result<Value, Error> {
    parse(argument, path, |text| match serde_json::from_str::<Value>(text) {
        Ok(value) if value.is_object() => Ok(value),
        Ok(_) => Err("it must be a JSON object".to_owned()),
        Err(error) => Err(format!("it is not JSON: {error}")),
    })
}

pub fn optional_object(argument: &str, path: Option<&Path>) -> Result<Option<Value>, Error> {
    path.map(|path| object(argument, path)).transpose()
}

/// Only the line ending is dropped, since spaces may belong to a password.
pub fn password(argument: &str, path: &Path) -> Result<Secret, Error> {
    if is_dash(path) && stdin().is_terminal() {
        return Err(wrong_call(format!("{argument}: a terminal would show the password; pipe it in, or name a file")));
    }
    parse(argument, path, |text| match text.trim_end_matches(['\r', '\n']) {
        "" => Err("it is empty"),
        line if line.contains(['\r', '\n']) => Err("it has more than one line"),
        line => Ok(Secret::new(line.to_owned())),
    })
}

pub fn is_dash(path: &Path) -> bool {
    path.as_os_str() == "-"
}

/// `/dev/stdin` would not do: it cannot be opened when it is a socket, as under ssh or Node.
fn read_stdin() -> Result<Secret, String> {
    let mut bytes = Zeroizing::new(Vec::new());
    let read = stdin().take(MAX_STDIN_BYTES as u64 + 1).read_to_end(&mut bytes);
    if read.map_err(|error| format!("cannot be read: {error}"))? > MAX_STDIN_BYTES {
        return Err("is larger than 4 MiB".into());
    }
    text::decode(&bytes).map_err(|error| error.to_string())
}

#[derive(Args)]
pub struct Consent {
    /// Do not ask for confirmation
    #[arg(long)]
    pub yes: bool,
}

impl Consent {
    pub fn ask(&self, question: &str) -> Result<(), Error> {
        if self.yes {
            return Ok(());
        }
        if !stdin().is_terminal() {
            return Err(wrong_call(format!("there is no terminal to ask on, so confirm with --yes: {question}")));
        }
        write!(stderr(), "{question} [y/N] ").map_err(|error| format!("cannot ask for confirmation: {error}"))?;
        let mut answer = String::new();
        stdin().read_line(&mut answer)?;
        match answer.trim().to_lowercase().as_str() {
            "y" | "yes" => Ok(()),
            _ => Err("not confirmed; nothing was changed".into()),
        }
    }
}
