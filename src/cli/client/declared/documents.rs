//! Finds the files, and reads their documents.

use std::{
    collections::BTreeSet,
    fmt,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use walkdir::WalkDir;

use super::{
    report,
    schema::Schema,
    yaml::{self, Lines},
};
use crate::cli::{Error, client::input};

const MAX_DOCUMENTS: usize = 100_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Kind {
    Account,
    Role,
    Share,
    Login,
    Issuer,
    Ban,
}

impl Kind {
    pub const ALL: [Self; 6] = [Self::Account, Self::Role, Self::Share, Self::Login, Self::Issuer, Self::Ban];

    /// In routes, and in their answers.
    pub fn collection(self) -> String {
        format!("{self}s")
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// An account as a document names it, with the cluster if that is named too.
pub type Reference = (String, Option<String>);

/// It fits the schema.
pub struct Document {
    pub kind: Kind,
    pub name: String,
    /// A role's account.
    pub account: Option<Reference>,
    pub spec: Value,
    place: Place,
}

struct Place {
    file: String,
    lines: Lines,
}

pub fn read(paths: &[PathBuf]) -> Result<Vec<Document>, Error> {
    let (schema, mut documents, mut mistakes) = (Schema::generate(), Vec::new(), Vec::new());
    for path in files(paths)? {
        let file = if input::is_dash(&path) { "standard input".into() } else { path.display().to_string() };
        let found = input::parse("--file", &path, |text| Ok::<_, String>(yaml::read(text)))?;
        let found = found.inspect_err(|(line, problem)| mistakes.push(format!("{file}:{line}: {problem}")));
        for (value, lines) in found.unwrap_or_default() {
            let (place, found) = (Place { file: file.clone(), lines }, schema.check(&value));
            mistakes.extend(found.iter().map(|(path, problem)| place.describe(path, problem)));
            if found.is_empty() {
                documents.extend(Document::of(value, place).inspect_err(|mistake| mistakes.push(mistake.clone())));
            }
        }
        if documents.len() > MAX_DOCUMENTS {
            return Err(
                format!("there are more than {MAX_DOCUMENTS} documents; split them among several owners").into()
            );
        }
    }
    if mistakes.is_empty() { Ok(documents) } else { Err(report(mistakes)) }
}

/// Hidden entries are passed over: a mounted ConfigMap has each of its files there once more.
fn files(paths: &[PathBuf]) -> Result<BTreeSet<PathBuf>, Error> {
    let is_document = |path: &Path| {
        path.extension().is_some_and(|end| ["yaml", "yml", "json"].iter().any(|it| end.eq_ignore_ascii_case(it)))
    };
    let mut files = BTreeSet::from_iter(paths.iter().filter(|path| input::is_dash(path) || !path.is_dir()).cloned());
    for folder in paths.iter().filter(|path| !input::is_dash(path) && path.is_dir()) {
        let is_shown =
            |entry: &walkdir::DirEntry| entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b".");
        for entry in WalkDir::new(folder).follow_links(true).into_iter().filter_entry(is_shown) {
            let entry = entry?;
            files.extend((entry.file_type().is_file() && is_document(entry.path())).then(|| entry.into_path()));
        }
    }
    Ok(files)
}

impl Document {
    fn of(mut value: Value, place: Place) -> Result<Self, String> {
        let kind = Kind::deserialize(&value["kind"]).map_err(|error| place.describe("kind", &error.to_string()))?;
        let mut spec = Some(value["spec"].take()).filter(Value::is_object).unwrap_or_else(|| json!({}));
        let text = |field: &str| value[field].as_str().map(str::to_owned);
        // A login may name its account as a role does.
        for field in ["account", "cluster"].into_iter().filter(|field| kind == Kind::Login && !value[field].is_null()) {
            if !spec[field].is_null() && spec[field] != value[field] {
                return Err(place.describe(field, "differs from the one in spec"));
            }
            spec[field] = value[field].clone();
        }
        let account = text("account").filter(|_| kind == Kind::Role).map(|account| (account, text("cluster")));
        Ok(Self { kind, name: text("name").unwrap_or_default(), account, spec, place })
    }

    /// Each account that `spec` names, with its JSON pointer there.
    pub fn references(&self) -> Vec<(String, Reference)> {
        let reference = |pointer: String| {
            let holder = self.spec.pointer(pointer.rsplit_once('/')?.0)?;
            let name = self.spec.pointer(&pointer)?.as_str()?.to_owned();
            Some((pointer, (name, holder["cluster"].as_str().map(str::to_owned))))
        };
        account_pointers(self.kind, &self.spec).into_iter().filter_map(reference).collect()
    }

    pub fn mistake_at(&self, path: &str, problem: impl fmt::Display) -> String {
        self.place.describe(path, &problem.to_string())
    }

    /// For a message of the API's own checks, most of which begin with a field of the body.
    pub fn mistake(&self, problem: impl fmt::Display) -> String {
        let problem = problem.to_string();
        let problem = problem.trim_start_matches("the body: ");
        let field = problem.split([' ', ':']).next().unwrap_or_default();
        let paths = [format!("spec.claims.{field}"), format!("spec.{field}")];
        let line =
            paths.iter().map(|path| self.place.nearest(path)).max_by_key(|(depth, _)| *depth).unwrap_or_default().1;
        format!("{}:{line}: {problem}", self.place.file)
    }

    pub fn location(&self) -> String {
        format!("{}:{}", self.place.file, self.place.nearest("name").1)
    }
}

/// Where a spec of this kind can name an account.
pub fn account_pointers(kind: Kind, spec: &Value) -> Vec<String> {
    let each = |list: &'static str| {
        (0..spec.pointer(list).and_then(Value::as_array).map_or(0, Vec::len))
            .map(move |n| format!("{list}/{n}/account"))
    };
    match kind {
        Kind::Account => each("/claims/nats/imports").collect(),
        Kind::Share => vec!["/from".into(), "/to".into()],
        Kind::Login => vec!["/account".into()],
        Kind::Issuer => each("/rules").collect(),
        Kind::Role | Kind::Ban => Vec::new(),
    }
}

impl Place {
    fn describe(&self, path: &str, problem: &str) -> String {
        let at = if path.is_empty() { String::new() } else { format!("{path}: ") };
        format!("{}:{}: {at}{problem}", self.file, self.nearest(path).1)
    }

    /// The longest beginning of the path that the file has: how many steps that is short of the whole, and its line.
    fn nearest(&self, path: &str) -> (isize, u64) {
        let shorter = std::iter::successors(Some(path), |path| {
            (!path.is_empty()).then(|| &path[..path.rfind(['.', '[']).unwrap_or(0)])
        });
        shorter.zip(0..).find_map(|(path, steps)| Some((-steps, *self.lines.get(path)?))).unwrap_or_default()
    }
}
