//! Writes the generated parts of docs/reference, and fails where the committed ones differ.

use std::{fmt::Write, fs, path::Path};

use clap::{Arg, Command, CommandFactory};
use serde_json::Value;

use super::Cli;
use crate::{http::api, metrics::Metrics, model::Code};

const MARK: &str = "<!-- The rest is generated from the code. CONTRIBUTING.md says how. -->\n";

#[test]
fn the_commands() {
    let (mut cli, mut page) = (Cli::command(), String::new());
    cli.build();
    let leaves = leaves(&cli);
    for heading in SHARED {
        let mut options = Vec::new();
        for arg in leaves.iter().flat_map(|it| it.get_arguments()).filter(|it| it.get_help_heading() == Some(heading)) {
            options.extend(Some(row(arg)).filter(|row| !options.contains(row)));
        }
        write!(page, "\n## {heading}\n\n{TABLE}{}", options.concat()).unwrap();
    }
    for command in leaves {
        let name = command.get_bin_name().unwrap().trim_start_matches("claimward ");
        let usage = command.clone().render_usage().to_string().replace("Usage: ", "").replace("\n       ", "\n");
        write!(page, "\n## {name}\n\n{}.\n\n```\n{usage}\n```\n", command.get_about().unwrap()).unwrap();
        let is_own =
            |arg: &&Arg| arg.get_id() != "help" && !arg.get_help_heading().is_some_and(|it| SHARED.contains(&it));
        let rows = String::from_iter(command.get_arguments().filter(is_own).map(row));
        if !rows.is_empty() {
            write!(page, "\n{TABLE}{rows}").unwrap();
        }
        let shared = SHARED.iter().filter(|it| command.get_arguments().any(|arg| arg.get_help_heading() == Some(it)));
        let links = Vec::from_iter(shared.map(|it| format!("[{it}](#{})", it.to_lowercase().replace(' ', "-"))));
        if !links.is_empty() {
            writeln!(page, "\nAlso: {}.", links.join(", ")).unwrap();
        }
    }
    assert_generated("cli", &page);
}

#[test]
fn the_routes() {
    let mut page = String::from("\n| route | what it does | query |\n| --- | --- | --- |\n");
    for (path, methods) in api::document()["paths"].as_object().unwrap() {
        let operations = methods.as_object().unwrap().iter().filter(|(_, operation)| operation.is_object());
        for (method, operation) in operations {
            let parameters = [&methods["parameters"], &operation["parameters"]].map(Value::as_array);
            let query = parameters.into_iter().flatten().flatten().filter(|it| it["in"] == "query");
            let query = Vec::from_iter(query.map(|it| format!("`{}`", text(&it["name"])))).join(", ");
            let (summary, description) = (text(&operation["summary"]), text(&operation["description"]));
            writeln!(page, "| `{} {path}` | **{summary}.** {description} | {query} |", method.to_uppercase()).unwrap();
        }
    }
    assert_generated("api", &page);
}

#[test]
fn the_errors() {
    // No derive keeps the comments of plain variants.
    let source = include_str!("../model/failure.rs").split("pub enum Code {").nth(1).unwrap();
    let comments = source.split("\n}").next().unwrap().lines().filter_map(|line| line.trim().strip_prefix("/// "));
    let names = api::document()["components"]["schemas"]["Code"]["enum"].as_array().unwrap().clone();
    assert_eq!(comments.clone().count(), names.len(), "each code needs a comment of one line");

    let mut page = String::from("\n| status | `code` | meaning |\n| --- | --- | --- |\n");
    for (name, comment) in names.into_iter().zip(comments) {
        let code: Code = serde_json::from_value(name).unwrap();
        writeln!(page, "| {} | `{}` | {comment} |", api::status_of(code).as_u16(), code.name()).unwrap();
    }
    assert_generated("errors", &page);
}

#[test]
fn the_metrics() {
    let mut page = String::from("\n| metric | labels | meaning |\n| --- | --- | --- |\n");
    for family in Metrics::new().families() {
        let labels = Vec::from_iter(family.variable_labels.iter().map(|label| format!("`{label}`"))).join(", ");
        writeln!(page, "| `{}` | {labels} | {} |", family.fq_name, family.help).unwrap();
    }
    assert_generated("metrics", &page);
}

/// That page is written by hand.
#[test]
fn every_key_of_the_configuration_is_described() {
    let page = include_str!("../../docs/reference/configuration.md");
    let source = include_str!("../config/file.rs").split("#[serde(skip)]\n").enumerate();
    let lines = source.flat_map(|(part, text)| text.lines().skip(part.min(1)));
    let keys = Vec::from_iter(lines.filter_map(|line| line.strip_prefix("    pub ")?.split_once(": ")));
    assert!(keys.len() > 40, "{keys:?}");
    for (key, _) in keys.into_iter().filter(|(key, _)| !key.contains(' ')) {
        let forms = [format!("`{key}`"), format!("{key}]"), format!("[{key}.")];
        assert!(forms.iter().any(|form| page.contains(form)), "docs/reference/configuration.md lacks {key}");
    }
}

/// Groups of options that many commands have.
const SHARED: [&str; 2] = ["Client options", "Access"];
const TABLE: &str = "| argument | meaning |\n| --- | --- |\n";

fn leaves(command: &Command) -> Vec<&Command> {
    let below = Vec::from_iter(command.get_subcommands().filter(|it| it.get_name() != "help").flat_map(leaves));
    if below.is_empty() { vec![command] } else { below }
}

fn row(arg: &Arg) -> String {
    let mut meaning = arg.get_help().unwrap_or_else(|| panic!("{} has no help", arg.get_id())).to_string();
    let values = Vec::from_iter(arg.get_possible_values().iter().map(|it| format!("`{}`", it.get_name())));
    if arg.get_action().takes_values() {
        meaning.extend((!values.is_empty()).then(|| format!(". Values: {}", values.join(", "))));
        meaning.extend(arg.get_env().map(|name| format!(". Variable: `{}`", name.display())));
        meaning.extend(arg.get_default_values().first().map(|it| format!(". Default: `{}`", it.display())));
    }
    let short = arg.get_short().map(|letter| format!("-{letter}, ")).unwrap_or_default();
    format!("| `{short}{arg}` | {} |\n", meaning.replace('|', "\\|"))
}

fn text(value: &Value) -> String {
    value.as_str().unwrap().replace('\n', " ")
}

fn assert_generated(name: &str, generated: &str) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("docs/reference/{name}.md"));
    let committed = fs::read_to_string(&path).unwrap();
    let current = [committed.split_once(MARK).unwrap().0, MARK, generated].concat();
    if std::env::var("UPDATE_DOCS").is_ok_and(|value| value == "1") {
        return fs::write(path, current).unwrap();
    }
    assert!(committed == current, "{} is stale: run this test with UPDATE_DOCS=1", path.display());
}
