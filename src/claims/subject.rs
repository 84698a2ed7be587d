//! Subjects, as the JWT rules see them.

use std::collections::HashMap;

use super::{ClaimError, text::quote};

/// Far more than any real subject has; it bounds the search for overlaps.
const MAX_TOKENS: usize = 256;
const MAX_BYTES: usize = 256;

/// Wildcards in many different places make the search for overlaps compare nearly every pair, whatever its method.
/// It may take this many steps for each token, and any list may take `FREE_STEPS`.
const STEPS_PER_TOKEN: usize = 8;
const FREE_STEPS: usize = 100_000;

pub fn check(at: &str, subject: &str) -> Result<(), ClaimError> {
    let problem = if subject.is_empty() {
        "is empty"
    } else if subject.contains(' ') {
        "has a space"
    } else if subject.split('.').any(str::is_empty) {
        "has an empty token"
    } else if subject.split('.').count() > MAX_TOKENS {
        "has more than 256 tokens"
    } else {
        return Ok(());
    };
    Err(ClaimError::invalid(at, format!("the subject {} {problem}", quote(subject))))
}

pub const WHITE_SPACE: [char; 5] = [' ', '\t', '\n', '\x0C', '\r'];

/// Whether a server can subscribe to it. That is stricter than `check`, by which it loads an account.
pub fn is_valid(subject: &str) -> bool {
    !subject.contains(WHITE_SPACE)
        && !subject.split('.').any(str::is_empty)
        && !subject.split('.').rev().skip(1).any(|token| token == ">")
}

/// For a subject that claimward puts into claims itself.
pub fn check_strictly(subject: &str) -> Result<(), String> {
    let is_odd = |c: char| c.is_whitespace() || c.is_control();
    match is_valid(subject) && subject.len() <= MAX_BYTES && !subject.contains(is_odd) {
        true => Ok(()),
        false => Err(format!("{} is not a subject of up to {MAX_BYTES} bytes", quote(subject))),
    }
}

/// Whether some message matches both.
pub fn intersect(one: &str, other: &str) -> bool {
    let (mut one, mut other) = (one.split('.'), other.split('.'));
    loop {
        match (one.next(), other.next()) {
            (None, None) | (Some(">"), Some(_)) | (Some(_), Some(">")) => return true,
            (Some(a), Some(b)) if a == b || a == "*" || b == "*" => {}
            _ => return false,
        }
    }
}

pub fn has_wildcards(subject: &str) -> bool {
    stars(subject) > 0 || ends_open(subject)
}

pub fn stars(subject: &str) -> usize {
    subject.split('.').filter(|token| *token == "*").count()
}

pub fn ends_open(subject: &str) -> bool {
    subject.rsplit('.').next() == Some(">")
}

/// Whether every message on the inner subject is on the outer one too.
pub fn covers(outer: &str, inner: &str) -> bool {
    contains(outer, inner) && (ends_open(outer) || !ends_open(inner))
}

/// By the JWT rules, for which `a.*` contains `a.>`.
pub fn contains(outer: &str, inner: &str) -> bool {
    Tree::of(&[outer]).containing(inner, &mut 0).next().is_some()
}

/// Two subjects of which the first contains the second. A tree keeps this from comparing every pair.
pub fn overlap<'a>(at: &str, subjects: &[&'a str]) -> Result<Option<(&'a str, &'a str)>, ClaimError> {
    let tokens: usize = subjects.iter().map(|subject| subject.split('.').count()).sum();
    let (tree, mut steps) = (Tree::of(subjects), 0);
    for (index, &inner) in subjects.iter().enumerate() {
        if let Some(other) = tree.containing(inner, &mut steps).find(|&other| other != index) {
            return Ok(Some((subjects[other], inner)));
        }
        if steps > FREE_STEPS + STEPS_PER_TOKEN * tokens {
            return Err(ClaimError::invalid(
                at,
                "too many subjects have wildcards in different places to compare them",
            ));
        }
    }
    Ok(None)
}

pub struct Tree<'a> {
    /// From a node and a token to the next node. The root is node 0.
    edges: HashMap<(usize, &'a str), usize>,
    /// For each node, the first subject that ends there.
    ends: Vec<Option<usize>>,
}

impl<'a> Tree<'a> {
    pub fn of(subjects: &[&'a str]) -> Self {
        let mut tree = Self { edges: HashMap::new(), ends: vec![None] };
        for (index, subject) in subjects.iter().enumerate() {
            let mut node = 0;
            for token in subject.split('.') {
                node = *tree.edges.entry((node, token)).or_insert_with(|| {
                    tree.ends.push(None);
                    tree.ends.len() - 1
                });
            }
            tree.ends[node].get_or_insert(index);
        }
        tree
    }

    /// The positions of the subjects that contain this one.
    pub fn containing(&self, subject: &'a str, steps: &mut usize) -> impl Iterator<Item = usize> {
        let step = |nodes: &[usize], token| -> Vec<usize> {
            nodes.iter().filter_map(|&node| self.edges.get(&(node, token)).copied()).collect()
        };
        let (mut nodes, mut open_ended) = (vec![0], Vec::new());
        for token in subject.split('.') {
            *steps += nodes.len();
            open_ended.extend(step(&nodes, ">"));
            let literal = if token == "*" { Vec::new() } else { step(&nodes, token) };
            nodes = step(&nodes, "*");
            nodes.extend(literal);
        }
        nodes.into_iter().chain(open_ended).filter_map(|node| self.ends[node])
    }
}
