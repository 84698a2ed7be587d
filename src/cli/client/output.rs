//! Tables for people and JSON for scripts. Whoever pushes an account chooses its name, so all text is escaped.

use std::io::{Write, stderr};

use serde_json::{Value, json};

use super::{
    Error,
    api::{Api, Route},
    say,
};

#[derive(Clone, Copy)]
pub struct Output {
    pub json: bool,
}

impl Output {
    /// Reports the answer's warnings, and prints it.
    pub fn show(self, answer: &Value, for_people: impl FnOnce(&Value) -> Result<(), Error>) -> Result<(), Error> {
        warn(answer);
        if self.json { say(json_text(&format!("{answer:#}"))) } else { for_people(answer) }
    }

    /// Prints each page as it comes, so that a list of any length fits. The JSON has the shape of one whole page.
    pub async fn list(self, api: &Api, route: Route, field: &str, columns: &[&str]) -> Result<(), Error> {
        let (mut table, mut last_row) = (Table::of(columns), None::<String>);
        let print = |rows: Vec<Value>| match self.json {
            false => table.print(&rows),
            true => rows.iter().try_for_each(|row| {
                let row = format!("    {}", json_text(&format!("{row:#}")).replace('\n', "\n    "));
                match last_row.replace(row) {
                    None => say(format!("{{\n  \"{field}\": [")),
                    Some(earlier) => say(earlier + ","),
                }
            }),
        };
        api.each_page(route, field, print).await?;
        match last_row {
            Some(row) => say(row + "\n  ]\n}"),
            None => self.show(&json!({field: []}), |_| Ok(())),
        }
    }

    pub fn receipt(self, what: &str, receipt: &Value) -> Result<(), Error> {
        // Anything can answer 200, such as a proxy's default page.
        if receipt["delivered"] != true {
            return Err("the answer is no receipt of claimward's, so nothing is confirmed; check --url".into());
        }
        self.show(receipt, |receipt| say(receipt_line(what, receipt)))
    }
}

pub fn receipt_line(what: &str, receipt: &Value) -> String {
    let mut parts = Vec::new();
    for field in ["account", "cluster", "generation"].into_iter().filter(|&field| !receipt[field].is_null()) {
        parts.push(format!("{field} {}", cell(&receipt[field])));
    }
    let confirmed = items(&receipt["servers"]).iter().filter(|server| server["outcome"] == "confirmed");
    match confirmed.map(|server| cell(&server["name"])).collect::<Vec<_>>() {
        names if names.is_empty() => {}
        names => parts.push(format!("confirmed by {}", names.join(", "))),
    }
    if !items(&receipt["absent"]).is_empty() {
        parts.push(format!("absent: {}", cell(&receipt["absent"])));
    }
    if parts.is_empty() { what.to_owned() } else { format!("{what}: {}", parts.join("; ")) }
}

pub fn table(rows: &[Value], columns: &[&str]) -> Result<(), Error> {
    Table::of(columns).print(rows)
}

/// A table that is printed in parts. Its columns can only widen.
struct Table<'a> {
    columns: &'a [&'a str],
    widths: Vec<usize>,
}

impl<'a> Table<'a> {
    fn of(columns: &'a [&'a str]) -> Self {
        Self { columns, widths: Vec::new() }
    }

    fn print(&mut self, rows: &[Value]) -> Result<(), Error> {
        let heading = self.widths.is_empty().then(|| self.columns.iter().map(|column| column.to_uppercase()).collect());
        let cells = rows.iter().map(|row| self.columns.iter().map(|&column| cell(&row[column])).collect());
        self.widths.resize(self.columns.len(), 0);
        aligned(&heading.into_iter().chain(cells).collect::<Vec<_>>(), &mut self.widths)
    }
}

/// One line for each of the fields that has a value.
pub fn fields(object: &Value, names: &[&str]) -> Result<(), Error> {
    let present = names.iter().filter(|&&name| !object[name].is_null() && object[name] != json!([]));
    aligned(&present.map(|&name| vec![name.to_owned(), cell(&object[name])]).collect::<Vec<_>>(), &mut [0; 2])
}

fn aligned(lines: &[Vec<String>], widths: &mut [usize]) -> Result<(), Error> {
    // One long name must not widen every line.
    const WIDEST: usize = 64;
    for line in lines {
        for (width, text) in widths.iter_mut().zip(line) {
            *width = text.chars().count().clamp(*width, WIDEST);
        }
    }
    lines.iter().try_for_each(|line| {
        let padded = line.iter().zip(&*widths).map(|(text, &width)| format!("{text:width$}  "));
        say(padded.collect::<String>().trim_end())
    })
}

pub fn warn(answer: &Value) {
    items(&answer["warnings"]).iter().for_each(|warning| note(&format!("warning: {}", cell(warning))));
}

pub fn note(text: &str) {
    // There is nowhere left to report a failure of this.
    writeln!(stderr(), "{text}").ok();
}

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
    text.chars().map(|c| if garbles(c) { c.escape_default().to_string() } else { c.to_string() }).collect()
}

/// The same JSON, with the characters escaped that serde_json leaves as they are. Those occur only inside strings.
pub fn json_text(json: &str) -> String {
    let mut safe = String::with_capacity(json.len());
    for c in json.chars() {
        match garbles(c) && c != '\n' {
            true => safe.push_str(&format!("\\u{:04x}", u32::from(c))),
            false => safe.push(c),
        }
    }
    safe
}

/// Controls, line separators, marks that reorder text, and spaces without width.
fn garbles(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61C}' | '\u{200B}' | '\u{200E}' | '\u{200F}' | '\u{2028}'..='\u{202E}' | '\u{2060}'..='\u{206F}' | '\u{FEFF}')
}
