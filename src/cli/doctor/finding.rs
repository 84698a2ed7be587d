//! The outcome of one check, and how it is shown.

use std::fmt;

use serde::Serialize;

#[derive(Debug, Serialize)]
pub struct Finding {
    check: &'static str,
    cluster: Option<String>,
    server: Option<String>,
    #[serde(flatten)]
    pub verdict: Verdict,
}

#[derive(Debug, Serialize)]
pub struct Verdict {
    pub status: Status,
    /// False if the check could not be made.
    pub checked: bool,
    pub detail: String,
    remedy: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Ok,
    Warn,
    Fail,
}

impl Verdict {
    pub fn ok(detail: impl AsRef<str>) -> Self {
        Self { status: Status::Ok, checked: true, detail: printable(detail.as_ref()), remedy: None }
    }

    pub fn warn(detail: impl AsRef<str>, remedy: impl AsRef<str>) -> Self {
        Self { status: Status::Warn, remedy: Some(printable(remedy.as_ref())), ..Self::ok(detail) }
    }

    pub fn fail(detail: impl AsRef<str>, remedy: impl AsRef<str>) -> Self {
        Self { status: Status::Fail, ..Self::warn(detail, remedy) }
    }

    pub fn unchecked(reason: impl fmt::Display, remedy: impl AsRef<str>) -> Self {
        Self { checked: false, ..Self::warn(format!("not checked: {reason}"), remedy) }
    }

    pub fn of(self, check: &'static str) -> Finding {
        Finding { check, cluster: None, server: None, verdict: self }
    }
}

impl Finding {
    pub fn in_cluster(self, name: &str) -> Self {
        Self { cluster: Some(printable(name)), ..self }
    }

    pub fn on_server(self, name: &str) -> Self {
        Self { server: Some(printable(name)), ..self }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let status = match self.verdict.status {
            Status::Ok => "ok",
            Status::Warn => "warn",
            Status::Fail => "FAIL",
        };
        write!(f, "{status:<4}  {:<19}  ", self.check)?;
        match (&self.cluster, &self.server) {
            (Some(cluster), Some(server)) => write!(f, "{cluster}/{server}: ")?,
            (Some(place), None) | (None, Some(place)) => write!(f, "{place}: ")?,
            (None, None) => {}
        }
        f.write_str(&self.verdict.detail)?;
        self.verdict.remedy.iter().try_for_each(|remedy| write!(f, ". Remedy: {remedy}"))
    }
}

/// Servers and files supply some of the text, and must not move the cursor or turn a line around.
fn printable(text: &str) -> String {
    let escape = |c: char| if matches!(c, '"' | '\'' | '\\') { c.to_string() } else { c.escape_debug().to_string() };
    text.chars().map(escape).collect()
}
