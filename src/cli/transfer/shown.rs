//! Text from files, file names and answers, made safe for a terminal.

use std::path::Path;

use crate::claims::text::quote;

/// One line, in which nothing moves the cursor or turns the text around.
pub fn line(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            ' '..='~' => safe.push(character),
            _ => safe.extend(character.escape_debug()),
        }
    }
    safe
}

/// A name that does not exist may be a secret that was pasted in its place.
pub fn path(path: &Path) -> String {
    let text = path.to_string_lossy();
    if path.symlink_metadata().is_ok() { line(&text) } else { quote(&text) }
}

pub fn accounts(count: impl std::fmt::Display) -> String {
    let count = count.to_string();
    format!("{count} account{}", if count == "1" { "" } else { "s" })
}
