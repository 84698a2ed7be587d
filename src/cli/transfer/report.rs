//! What an import tells: its progress, a line for whatever was not taken, and the counts.

use std::io::{Write, stderr};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::{catalog::AccountFile, shown};
use crate::cli::Error;

/// What became of one account.
pub enum Outcome {
    Taken { warnings: Vec<String> },
    Unchanged,
    NotNewer,
    Deleted,
    Failed(String),
}

#[derive(Default)]
pub struct Counts {
    pub taken: usize,
    pub unchanged: usize,
    pub skipped: usize,
    pub failed: usize,
}

pub struct Report {
    /// It draws only on a terminal.
    bar: ProgressBar,
    counts: Counts,
}

impl Report {
    pub fn start_reading() -> Result<Self, Error> {
        let style = ProgressStyle::with_template("reading {human_pos} files")?;
        let bar = ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear);
        Ok(Self { bar, counts: Counts::default() })
    }

    pub fn start_importing(&self, accounts: usize) -> Result<(), Error> {
        self.bar.reset();
        self.bar.set_length(accounts as u64);
        self.bar.set_style(ProgressStyle::with_template("{wide_bar} {human_pos}/{human_len} accounts, {eta} left")?);
        Ok(())
    }

    pub fn advance(&self) {
        self.bar.inc(1);
    }

    pub fn unreadable(&mut self, problem: &str) -> Result<(), Error> {
        self.counts.failed += 1;
        self.note(&format!("failed: {problem}"))
    }

    pub fn account(&mut self, found: &AccountFile, outcome: Outcome) -> Result<(), Error> {
        self.advance();
        let (count, label, remarks) = match outcome {
            Outcome::Taken { warnings } => (&mut self.counts.taken, "warning", warnings),
            Outcome::Unchanged => (&mut self.counts.unchanged, "", Vec::new()),
            Outcome::NotNewer => (&mut self.counts.skipped, "skipped", vec!["not newer than the stored JWT".into()]),
            Outcome::Deleted => (&mut self.counts.skipped, "skipped", vec!["it was deleted, and stays so".into()]),
            Outcome::Failed(reason) => (&mut self.counts.failed, "failed", vec![reason]),
        };
        *count += 1;
        remarks.iter().try_for_each(|remark| {
            self.note(&format!("{label}: {} ({}): {remark}", shown::path(&found.path), found.key))
        })
    }

    pub fn note(&self, line: &str) -> Result<(), Error> {
        Ok(self.bar.suspend(|| writeln!(stderr(), "{}", shown::line(line)))?)
    }

    pub fn finish(self) -> Counts {
        self.bar.finish_and_clear();
        self.counts
    }
}
