//! Reads a server's configuration file, and the users in it.

mod syntax;
mod users;

use std::path::Path;

pub use self::users::{Found, StaticUser};
use crate::config::read_text;

/// Variables that the file does not define come from this process's environment.
pub fn read_users(path: &Path) -> Result<Found, String> {
    let sources = syntax::Sources { file: &read_text, variable: &|name| std::env::var(name).ok() };
    syntax::read(path, &sources).map(|settings| users::find(&settings))
}
