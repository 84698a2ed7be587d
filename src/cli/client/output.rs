//! Tables for people and JSON for scripts. Whoever pushes an account chooses its name, so all text is escaped.

use std::io::{Write, stderr};

use serde_json::{Value, json};
use unicode_width::UnicodeWidthStr;

use super::{
    Error,
    api::{Api, Route},
    cells::{cell, items, json_text},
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
        self.confirmed(&receipt_line(what, receipt), receipt)
    }

    pub fn confirmed(self, summary: &str, receipt: &Value) -> Result<(), Error> {
        // Anything can answer 200, such as a proxy's default page.
        if receipt["delivered"] != true {
            return Err("the answer is no receipt of claimward's, so nothing is confirmed; check --url".into());
        }
        self.show(receipt, |_| say(summary))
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
        print_aligned(&heading.into_iter().chain(cells).collect::<Vec<_>>(), &mut self.widths)
    }
}

/// One line for each of the fields that has a value.
pub fn fields(object: &Value, names: &[&str]) -> Result<(), Error> {
    let present = names.iter().filter(|&&name| !object[name].is_null() && object[name] != json!([]));
    print_aligned(&present.map(|&name| vec![name.to_owned(), cell(&object[name])]).collect::<Vec<_>>(), &mut [0; 2])
}

/// A line for each subject of some permissions.
pub fn subjects(permissions: &Value) -> Result<(), Error> {
    let mut lines = Vec::new();
    for (action, rule) in [("pub", "allow"), ("pub", "deny"), ("sub", "allow"), ("sub", "deny")] {
        lines.extend(
            items(&permissions[action][rule]).iter().map(|subject| vec![format!("{action} {rule}"), cell(subject)]),
        );
    }
    lines.extend(permissions.get("resp").map(|replies| vec!["resp".into(), cell(replies)]));
    if lines.is_empty() { Ok(()) } else { say("").and_then(|()| print_aligned(&lines, &mut [0; 2])) }
}

/// Tells how a client has to be set up, if the answer has an inbox prefix.
pub fn inbox_line(answer: &Value) -> String {
    answer
        .get("inbox_prefix")
        .map(|prefix| format!("\nIts clients need the inbox prefix {}", cell(prefix)))
        .unwrap_or_default()
}

fn print_aligned(lines: &[Vec<String>], widths: &mut [usize]) -> Result<(), Error> {
    // One long name must not widen every line.
    const MAX_WIDTH: usize = 64;
    for line in lines {
        for (width, text) in widths.iter_mut().zip(line) {
            *width = text.width().clamp(*width, MAX_WIDTH);
        }
    }
    lines.iter().try_for_each(|line| {
        let padded = line
            .iter()
            .zip(&*widths)
            .map(|(text, width)| text.to_owned() + &" ".repeat(width.saturating_sub(text.width()) + 2));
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
