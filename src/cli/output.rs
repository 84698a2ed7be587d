//! What a command prints, and what it fails with.

use std::io::Write;

/// What a command fails with: a sentence for the person who ran it.
pub(super) type Error = Box<dyn std::error::Error + Send + Sync>;

/// Unlike `println!`, it does not panic when the reader has gone.
pub(super) fn say(text: impl std::fmt::Display) -> Result<(), Error> {
    Ok(writeln!(std::io::stdout(), "{text}")?)
}
