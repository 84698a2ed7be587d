//! The manual holds together.

use std::{fs, path::Path};

use super::harness::*;

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let docs = files_under(&in_repository("docs"));
    assert!(!docs.is_empty(), "there is no manual");
    let pages =
        docs.into_iter().chain(["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "SECURITY.md"].map(in_repository));
    let mut broken = Vec::new();
    for page in pages.filter(|path| path.extension().is_some_and(|extension| extension == "md")) {
        let text = fs::read_to_string(&page).unwrap();
        let links = text.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            if !target.exists() || !(anchor.is_empty() || anchors(&target).iter().any(|found| found == anchor)) {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn the_index_lists_every_page() {
    let (docs, index) = (in_repository("docs"), fs::read_to_string(in_repository("docs/README.md")).unwrap());
    for path in files_under(&docs) {
        let name = path.strip_prefix(&docs).unwrap().to_str().unwrap();
        assert!(!name.ends_with(".md") || name == "README.md" || index.contains(&format!("({name})")), "{name}");
    }
}

#[test]
fn every_alert_has_a_runbook_entry_and_a_test() {
    let [rules, tests] = ["alerts.yaml", "alerts.test.yaml"]
        .map(|name| fs::read_to_string(in_repository("monitoring").join(name)).unwrap());
    let alerts: Vec<_> = rules.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")).collect();

    assert!(!alerts.is_empty(), "there is no alert");
    let entries: Vec<_> = alerts.iter().map(|alert| alert.to_lowercase()).collect();
    assert_eq!(anchors(&in_repository("docs/reference/alerts.md"))[1..], entries);
    for (alert, entry) in alerts.iter().zip(entries) {
        assert!(rules.contains(&format!("runbook: docs/reference/alerts.md#{entry}\n")), "{alert}");
        assert!(tests.contains(&format!("- alertname: {alert}\n")), "{alert}");
    }
}

/// As GitHub makes them.
fn anchors(page: &Path) -> Vec<String> {
    let text = fs::read_to_string(page).unwrap();
    let headings = text.split("```").step_by(2).flat_map(str::lines).filter(|line| line.starts_with('#'));
    let anchor = |heading: &str| {
        let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        words.chars().filter(|&c| c.is_alphanumeric() || "-_".contains(c)).collect()
    };
    headings.map(anchor).collect()
}
