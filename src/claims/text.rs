//! Reads JWTs, seeds and tokens as people save them: any line ending, a BOM, UTF-16, nsc's decoration.

use zeroize::Zeroizing;

use super::ClaimError;

/// Text that may hold a secret, and is wiped when dropped.
pub type Secret = Zeroizing<String>;

/// Decodes UTF-8 or UTF-16, and drops a byte order mark.
pub fn decode(bytes: &[u8]) -> Result<Secret, ClaimError> {
    let text = match bytes {
        [0xFF, 0xFE, ..] | [1..=0x7F, 0, ..] => utf16(bytes, u16::from_le_bytes),
        [0xFE, 0xFF, ..] | [0, 1..=0x7F, ..] => utf16(bytes, u16::from_be_bytes),
        _ => str::from_utf8(bytes).ok().map(str::to_owned),
    };
    let text =
        Zeroizing::new(text.ok_or_else(|| ClaimError::Malformed("the text is neither UTF-8 nor UTF-16".into()))?);
    Ok(Zeroizing::new(text.trim_start_matches('\u{FEFF}').to_owned()))
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Option<String> {
    let (pairs, []) = bytes.as_chunks::<2>() else { return None };
    char::decode_utf16(pairs.iter().copied().map(unit)).collect::<Result<_, _>>().ok()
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

fn trim(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || c == '\u{FEFF}')
}

pub(super) fn looks_like_jwt(text: &str) -> bool {
    text.starts_with("ey") && text.contains('.')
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
