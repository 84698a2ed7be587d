//! The API's values as text that is safe to print.

use serde_json::Value;

pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// A value on one line.
pub fn cell(value: &Value) -> String {
    let text = match value {
        Value::Null => String::new(),
        Value::Bool(true) => "yes".into(),
        Value::Bool(false) => "no".into(),
        Value::String(text) => escape(text),
        Value::Array(values) => values.iter().map(cell).collect::<Vec<_>>().join(", "),
        Value::Number(_) | Value::Object(_) => json_text(&value.to_string()),
    };
    if text.is_empty() { "-".into() } else { text }
}

pub fn escape(text: &str) -> String {
    text.chars().map(|c| if needs_escaping(c) { c.escape_default().to_string() } else { c.to_string() }).collect()
}

/// The same JSON, with the characters escaped that serde_json leaves as they are. Those occur only inside strings.
pub fn json_text(json: &str) -> String {
    let mut safe = String::with_capacity(json.len());
    for c in json.chars() {
        match needs_escaping(c) && c != '\n' {
            true => safe.push_str(&format!("\\u{:04x}", u32::from(c))),
            false => safe.push(c),
        }
    }
    safe
}

/// Controls, line separators, marks that reorder text, and spaces without width.
fn needs_escaping(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61C}' | '\u{200B}' | '\u{200E}' | '\u{200F}' | '\u{2028}'..='\u{202E}' | '\u{2060}'..='\u{206F}' | '\u{FEFF}')
}
