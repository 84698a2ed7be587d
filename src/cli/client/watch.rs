//! Following a cluster's status until it is ready.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use serde_json::Value;
use tokio::time::{sleep, timeout};

use super::{
    Error,
    api::{Refusal, Unanswered},
    cells::{cell, items, json_text},
    output::{Output, note},
    say,
};

const POLL: Duration = Duration::from_millis(500);

/// Prints a line for each change, and returns the last status.
pub async fn until_ready(
    read: impl AsyncFn() -> Result<Value, Error>,
    limit: Duration,
    output: Output,
) -> Result<Value, Error> {
    let mut watch = Watch { output, latest: None, bar: None };
    let outcome = timeout(limit, watch.follow(read)).await;
    watch.hide_bar();
    outcome.unwrap_or_else(|_| {
        let latest = watch.latest.as_deref().unwrap_or("no answer");
        Err(format!("the cluster is not ready after {}: {latest}", humantime::format_duration(limit)).into())
    })
}

struct Watch {
    output: Output,
    /// The last summary or failure that was shown.
    latest: Option<String>,
    bar: Option<ProgressBar>,
}

impl Watch {
    async fn follow(&mut self, read: impl AsyncFn() -> Result<Value, Error>) -> Result<Value, Error> {
        loop {
            match read().await {
                Ok(status) => {
                    // The exit status says whether the cluster got ready, so a closed pipe is a failure here.
                    self.show(&status).map_err(|error| format!("cannot print the status: {error}"))?;
                    if status["state"] == "ready" && status["undelivered_accounts"] == 0 {
                        return Ok(status);
                    }
                }
                // claimward may still be starting, or be restarted during a rotation.
                Err(error) if is_transient(&error) => {
                    if self.has_changed(error.to_string()) {
                        self.hide_bar();
                        note(&format!("waiting for claimward: {error}"));
                    }
                }
                Err(error) => return Err(error),
            }
            sleep(POLL).await;
        }
    }

    fn show(&mut self, status: &Value) -> Result<(), Error> {
        let summary = summary(status);
        if !self.has_changed(summary.clone()) {
            return Ok(());
        }
        if self.output.json {
            return say(json_text(&status.to_string()));
        }
        let counts = status["rotation"]["done"].as_u64().zip(status["rotation"]["total"].as_u64());
        if let Some((done, total)) = counts.filter(|_| status["state"] == "rotating") {
            let style = ProgressStyle::with_template("rotating {wide_bar} {pos} of {len} accounts")?;
            let bar = self.bar.get_or_insert_with(|| ProgressBar::new(total).with_style(style));
            bar.set_length(total);
            bar.set_position(done);
            if !bar.is_hidden() {
                return Ok(());
            }
        }
        self.hide_bar();
        say(summary)
    }

    fn has_changed(&mut self, text: String) -> bool {
        self.latest.replace(text) != self.latest
    }

    fn hide_bar(&mut self) {
        if let Some(bar) = self.bar.take() {
            bar.finish_and_clear();
        }
    }
}

fn is_transient(error: &Error) -> bool {
    error.is::<Unanswered>() || error.downcast_ref().is_some_and(|Refusal(problem)| problem["status"] == 503)
}

fn summary(status: &Value) -> String {
    let (mut parts, rotation) = (vec![cell(&status["state"])], &status["rotation"]);
    if !status["reason"].is_null() {
        parts.push(cell(&status["reason"]));
    }
    if !rotation.is_null() {
        parts.push(format!("{} of {} accounts have the new key", cell(&rotation["done"]), cell(&rotation["total"])));
    }
    for (label, names) in [("waiting for", &rotation["waiting_for"]), ("absent:", &status["absent"])] {
        if !items(names).is_empty() {
            parts.push(format!("{label} {}", cell(names)));
        }
    }
    if status["undelivered_accounts"] != 0 {
        parts.push(format!("{} undelivered", cell(&status["undelivered_accounts"])));
    }
    parts.join("; ")
}
