//! Runs doctor, and reads what it found.

use std::{fs, os::unix::fs::PermissionsExt, process::Command};

use crate::rig::*;

pub struct Report {
    pub checks: Vec<Value>,
    pub output: String,
}

impl Report {
    /// The rig writes its files with the default mode, so they are made private first.
    pub async fn on(rig: &Rig) -> Self {
        make_private(rig);
        Self::of(&mut rig.ward.configured("doctor")).await
    }

    pub async fn of(command: &mut Command) -> Self {
        let Finished { code, output } = Finished::run(command.arg("--json")).await;
        let report: Value = serde_json::from_str(output.lines().next().unwrap()).expect(&output);
        let checks = list(&report["checks"]).to_vec();
        for check in &checks {
            assert_eq!(check["remedy"].is_null(), check["status"] == "ok", "{check}");
        }
        let is_sound = checks.iter().all(|check| check["status"] != "fail");
        assert_eq!((code, &report["ok"]), (Some(i32::from(!is_sound)), &json!(is_sound)), "{output}");
        Self { checks, output }
    }

    /// Expects a line with this outcome (ok, warn, fail or unchecked) that mentions `part`.
    #[track_caller]
    pub fn has(&self, outcome: &str, check: &str, part: &str) -> &Self {
        let matches =
            |line: &Value| line["check"] == check && outcome_of(line) == outcome && line.to_string().contains(part);
        assert!(self.checks.iter().any(matches), "no {outcome} {check} with {part:?} in {:#}", json!(self.checks));
        self
    }

    /// The names of the checks with this outcome.
    pub fn all(&self, outcome: &str) -> Vec<&str> {
        self.checks.iter().filter(|line| outcome_of(line) == outcome).map(|line| text(&line["check"])).collect()
    }

    #[track_caller]
    pub fn is_sound(&self) -> &Self {
        assert!(self.all("fail").is_empty(), "{:#}", json!(self.checks));
        self
    }
}

fn outcome_of(line: &Value) -> &str {
    if line["checked"] == true { text(&line["status"]) } else { "unchecked" }
}

pub fn make_private(rig: &Rig) {
    for path in files_under(&rig.folder.path("")) {
        if path
            .extension()
            .is_some_and(|end| ["key", "token", "nk", "xk", "creds", "password"].iter().any(|secret| end == *secret))
        {
            fs::set_permissions(path, fs::Permissions::from_mode(0o600)).unwrap();
        }
    }
}

/// The same user, in a JWT that `issuer` signs after an edit.
pub fn edited(user: &User, issuer: &Key, edit: impl FnOnce(&mut Value)) -> User {
    let mut claims = claims_of(&user.jwt);
    edit(&mut claims);
    User { jwt: issuer.sign_jwt(&claims), ..user.clone() }
}
