//! Reads JWTs, seeds and tokens as people save them: any line ending, a byte order mark, nsc's decoration.

use zeroize::Zeroizing;

use super::ClaimError;

/// Text that may hold a secret, and is wiped when dropped.
pub type Secret = Zeroizing<String>;

/// Decodes UTF-8, or the UTF-16 that a byte order mark announces. The mark is dropped.
pub fn decode(bytes: &[u8]) -> Result<Secret, ClaimError> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    let text = Secret::new(text.into_owned());
    // No text of ours has a NUL, and UTF-16 without its mark would pass for UTF-8 that is full of them.
    if is_malformed || text.contains('\0') {
        let problem = "the text is neither UTF-8 nor UTF-16 with a byte order mark; save it as UTF-8";
        return Err(ClaimError::Malformed(problem.into()));
    }
    Ok(text)
}

/// Text as a shell reads it, for commands that are printed to be pasted.
pub fn shell_word(text: &str) -> String {
    match !text.is_empty() && text.chars().all(|c| c.is_alphanumeric() || "/._-:".contains(c)) {
        true => text.to_owned(),
        false => format!("'{}'", text.replace('\'', r"'\''")),
    }
}

/// The contents of each `-----BEGIN …-----` block, or else the whole text, without surrounding whitespace.
pub fn pieces(text: &str) -> Vec<Secret> {
    let is_fence = |line: &str, word| line.starts_with("---") && line.trim_start_matches(['-', ' ']).starts_with(word);
    let mut blocks: Vec<Secret> = Vec::new();
    let mut inside = false;
    for line in text.split(['\n', '\r']).map(trim) {
        if is_fence(line, "BEGIN ") {
            inside = true;
            blocks.push(Secret::default());
        } else if is_fence(line, "END ") {
            inside = false;
        } else if let Some(block) = blocks.last_mut().filter(|_| inside) {
            block.push_str(line);
        }
    }
    if blocks.is_empty() {
        blocks.push(Zeroizing::new(trim(text).to_owned()));
    }
    blocks
}

/// The first piece that `wanted` accepts; else the first of all, so that an error can say what it is.
pub fn piece(text: &str, wanted: impl Fn(&str) -> bool) -> Secret {
    let mut pieces = pieces(text);
    pieces.swap_remove(pieces.iter().position(|piece| wanted(piece)).unwrap_or(0))
}

/// Files that were joined into one have their byte order marks in the middle.
fn trim(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || c == '\u{FEFF}')
}

pub(super) fn looks_like_jwt(text: &str) -> bool {
    text.starts_with("ey") && text.contains('.')
}

pub fn looks_like_seed(text: &str) -> bool {
    matches!((text.len(), text.as_bytes()), (58, [b'S', b'O' | b'A' | b'U' | b'X', ..]))
}

/// Names what a text is without quoting it, since it may be a secret in the wrong place.
pub fn describe(text: &str) -> &'static str {
    match (text.len(), text.as_bytes()) {
        (0, _) => "nothing",
        _ if looks_like_jwt(text) => "a JWT",
        (58, [b'S', b'O', ..]) => "an operator seed",
        (58, [b'S', b'A', ..]) => "an account seed",
        (58, [b'S', b'U', ..]) => "a user seed",
        (58, [b'S', b'X', ..]) => "an xkey seed",
        (56, [b'O', ..]) => "an operator public key",
        (56, [b'A', ..]) => "an account public key",
        (56, [b'U', ..]) => "a user public key",
        (56, [b'X', ..]) => "a public xkey",
        _ => "other text",
    }
}

/// Quotes users' text for a message: short, on one line, and never if it could hold a seed or a JWT.
pub fn quote(text: &str) -> String {
    const LONGEST: usize = 120;
    let mut words = text.split(|c: char| !c.is_ascii_alphanumeric());
    // A secret may be glued to other letters. A public key may hold an `S`, but is shorter than a seed.
    let has = |word: &str, start, length| word.find(start).is_some_and(|at| word.len() - at >= length);
    if words.any(|word| (word.len() >= 50 && word.starts_with('S')) || has(word, "S", 58) || has(word, "eyJ", 50)) {
        return "(not shown: it may be a secret)".into();
    }
    match text.char_indices().nth(LONGEST) {
        Some((end, _)) => format!("{:?}…", &text[..end]),
        None => format!("{text:?}"),
    }
}

/// Makes a library's error message safe to show: those quote their input, which may be a secret in the wrong place.
pub fn scrub(message: &str) -> String {
    let mut safe = String::new();
    for word in message.split_inclusive(|c: char| !c.is_ascii_alphanumeric()).take(200) {
        let letters = word.trim_end_matches(|c: char| !c.is_ascii_alphanumeric());
        safe.push_str(if letters.len() >= 32 { "…" } else { letters });
        safe.extend(word[letters.len()..].chars().map(|c| if c.is_control() { ' ' } else { c }));
    }
    safe
}
