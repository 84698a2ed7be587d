//! Collects each round's figures, and prints their medians, ranges and ratios as Markdown.

use std::{cell::RefCell, fmt, ops::Div};

pub struct Table {
    title: String,
    /// A side, and each of its figures by name.
    sides: Vec<(String, Vec<(&'static str, Rounds)>)>,
}

/// One figure, as each round found it.
#[derive(Clone, Default)]
pub struct Rounds(Vec<f64>);

pub enum Goal {
    AtMost(f64),
    AtLeast(f64),
    None,
}

/// How far a figure is from its goal: 1 meets it exactly, and 2 is twice as bad.
#[derive(Clone)]
pub struct Judged {
    pub what: String,
    pub rounds: Vec<f64>,
}

thread_local! {
    static JUDGED: RefCell<Vec<Judged>> = RefCell::default();
}

pub fn judged() -> Vec<Judged> {
    JUDGED.with_borrow(Vec::clone)
}

impl Table {
    pub fn new(title: impl Into<String>) -> Self {
        Self { title: title.into(), sides: Vec::new() }
    }

    pub fn add(&mut self, side: &str, figures: impl IntoIterator<Item = (&'static str, f64)>) {
        let known = entry(&mut self.sides, side.to_owned());
        for (name, value) in figures {
            entry(known, name).0.push(value);
        }
    }

    pub fn get(&self, side: &str, figure: &str) -> Rounds {
        let figures = self.sides.iter().filter(|(name, _)| name == side).flat_map(|(_, figures)| figures);
        figures.into_iter().find(|(name, _)| *name == figure).map(|(_, rounds)| rounds.clone()).unwrap_or_default()
    }

    pub fn print(&self) {
        let mut columns = Vec::new();
        for (name, _) in self.sides.iter().flat_map(|(_, figures)| figures) {
            if !columns.contains(name) {
                columns.push(name);
            }
        }
        println!("\n## {}\n\n| | {} |\n|{}", self.title, columns.join(" | "), " --- |".repeat(columns.len() + 1));
        for (side, _) in &self.sides {
            let cells: Vec<String> = columns.iter().map(|column| self.get(side, column).to_string()).collect();
            println!("| {side} | {} |", cells.join(" | "));
        }
        println!();
    }
}

fn entry<K: PartialEq, V: Default>(entries: &mut Vec<(K, V)>, key: K) -> &mut V {
    let index = entries.iter().position(|(known, _)| *known == key).unwrap_or_else(|| {
        entries.push((key, V::default()));
        entries.len() - 1
    });
    &mut entries[index].1
}

impl Rounds {
    /// Prints the figure, and whether its median meets the goal.
    pub fn judge(&self, what: &str, goal: Goal) {
        if self.0.is_empty() {
            return println!("- {what}: not measured");
        }
        let (median, verdict) = (quantile(&self.0, 0.5), |met| if met { "met" } else { "NOT met" });
        match goal {
            Goal::AtMost(limit) => println!("- {what}: {self}; at most {limit}: {}", verdict(median <= limit)),
            Goal::AtLeast(limit) => println!("- {what}: {self}; at least {limit}: {}", verdict(median >= limit)),
            Goal::None => println!("- {what}: {self}"),
        }
        let rounds = match goal {
            Goal::AtMost(limit) => self.0.iter().map(|found| found / limit).collect(),
            Goal::AtLeast(limit) => self.0.iter().map(|found| limit / found).collect(),
            Goal::None => return,
        };
        JUDGED.with_borrow_mut(|judged| judged.push(Judged { what: what.to_owned(), rounds }));
    }

    /// Round by round, since neighbours in time have seen the same noise.
    pub fn combine(self, other: Self, operation: impl Fn(f64, f64) -> f64) -> Self {
        Self(self.0.into_iter().zip(other.0).map(|(ours, theirs)| operation(ours, theirs)).collect())
    }
}

impl Div for Rounds {
    type Output = Self;

    fn div(self, other: Self) -> Self {
        self.combine(other, f64::div)
    }
}

impl fmt::Display for Rounds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() {
            return Ok(());
        }
        let [median, least, most] = [0.5, 0.0, 1.0].map(|share| quantile(&self.0, share));
        // Three digits, and all of a large number's.
        let decimals = (2.0 - median.abs().log10().floor()).clamp(0.0, 5.0) as usize;
        write!(f, "{median:.decimals$}")?;
        if self.0.len() > 1 { write!(f, " ({least:.decimals$}–{most:.decimals$})") } else { Ok(()) }
    }
}

pub fn quantile(values: &[f64], share: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let rank = sorted.len().saturating_sub(1) as f64 * share;
    let at = |rank: f64| sorted.get(rank as usize).copied().unwrap_or(f64::NAN);
    at(rank.floor()).midpoint(at(rank.ceil()))
}
