//! Subjects, as the JWT rules see them.

use std::collections::{BTreeSet, HashMap};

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

/// The root is the first node.
pub struct Tree<'a>(Vec<Node<'a>>);

#[derive(Default)]
struct Node<'a> {
    children: HashMap<&'a str, usize>,
    /// The position of the first subject that ends here.
    end: Option<usize>,
}

impl<'a> Tree<'a> {
    pub fn of(subjects: &[&'a str]) -> Self {
        let mut tree = Self(vec![Node::default()]);
        subjects.iter().enumerate().for_each(|(position, subject)| tree.insert(subject, position));
        tree
    }

    pub fn insert(&mut self, subject: &'a str, position: usize) {
        let mut node = 0;
        for token in subject.split('.') {
            let new = self.0.len();
            node = *self.0[node].children.entry(token).or_insert(new);
            if node == new {
                self.0.push(Node::default());
            }
        }
        self.0[node].end.get_or_insert(position);
    }

    /// The positions of the subjects that [`intersect`] this one, in order.
    pub fn intersecting(&self, subject: &str) -> Vec<usize> {
        let children = |&node: &usize| self.0[node].children.values().copied();
        let (mut nodes, mut open_ended) = (vec![0], Vec::new());
        for token in subject.split('.') {
            open_ended.extend(self.step(&nodes, ">"));
            nodes = match token {
                "*" | ">" => nodes.iter().flat_map(children).collect(),
                _ => [self.step(&nodes, token), self.step(&nodes, "*")].concat(),
            };
        }
        if ends_open(subject) {
            open_ended.append(&mut nodes);
        }
        let mut visited = 0;
        while let Some(node) = open_ended.get(visited).copied() {
            open_ended.extend(children(&node));
            visited += 1;
        }
        let found = nodes.into_iter().chain(open_ended).filter_map(|node| self.0[node].end);
        BTreeSet::from_iter(found).into_iter().collect()
    }

    fn step(&self, nodes: &[usize], token: &str) -> Vec<usize> {
        nodes.iter().filter_map(|&node| self.0[node].children.get(token).copied()).collect()
    }

    /// The positions of the subjects that contain this one.
    pub fn containing(&self, subject: &'a str, steps: &mut usize) -> impl Iterator<Item = usize> {
        let (mut nodes, mut open_ended) = (vec![0], Vec::new());
        for token in subject.split('.') {
            *steps += nodes.len();
            open_ended.extend(self.step(&nodes, ">"));
            let literal = if token == "*" { Vec::new() } else { self.step(&nodes, token) };
            nodes = self.step(&nodes, "*");
            nodes.extend(literal);
        }
        nodes.into_iter().chain(open_ended).filter_map(|node| self.0[node].end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tree_finds_what_comparing_every_pair_finds() {
        let mut subjects = vec!["a".to_owned(), "b".into(), "*".into(), ">".into()];
        for _ in 0..2 {
            let longer =
                ["a", "b", "*", ">"].map(|first| Vec::from_iter(subjects.iter().map(|rest| format!("{first}.{rest}"))));
            subjects = BTreeSet::from_iter(subjects.into_iter().chain(longer.concat())).into_iter().collect();
        }
        let subjects = Vec::from_iter(subjects.iter().map(String::as_str));
        let tree = Tree::of(&subjects);

        for one in subjects.iter().filter(|subject| is_valid(subject)) {
            let expected = Vec::from_iter((0..subjects.len()).filter(|&other| intersect(one, subjects[other])));
            assert_eq!(tree.intersecting(one), expected, "{one}");
        }
    }
}
