//! Runs the manual's commands as they are written, in a folder that stands in for the checkout.

use std::{collections::BTreeMap, fs, os::unix::fs::symlink, process::Command};

use super::*;

pub const IMAGE: &str = "example.test/claimward:1";

pub struct Terminal {
    pub folder: Folder,
    variables: BTreeMap<String, String>,
}

impl Terminal {
    pub fn open(folder: &Folder) -> Self {
        for shipped in ["k8s", "monitoring"] {
            symlink(in_repository(shipped), folder.path(shipped)).unwrap();
        }
        let binaries = folder.path("bin");
        fs::create_dir_all(&binaries).unwrap();
        symlink(Ward::command().get_program(), binaries.join("claimward")).unwrap();
        let mut terminal = Self { folder: folder.clone(), variables: BTreeMap::new() };
        terminal.set("PATH", format!("{}:{}:{}", binaries.display(), tools().display(), env("PATH")));
        // So that no command finds the clusters or the credentials of whoever runs the tests.
        terminal.set("HOME", folder.path("home").display());
        terminal.set("KUBECONFIG", folder.path("kubeconfig").display());
        terminal.set("IMAGE", IMAGE);
        terminal
    }

    pub fn set(&mut self, name: &str, value: impl ToString) {
        self.variables.insert(name.to_owned(), value.to_string());
    }

    pub async fn attempt(&self, script: &str) -> Finished {
        let mut command = Command::new("bash");
        command.args(["-euo", "pipefail", "-c", script]).current_dir(self.folder.path(""));
        Finished::run(command.env_clear().envs(&self.variables)).await
    }

    pub async fn run(&self, script: &str) -> String {
        self.attempt(script).await.succeeded()
    }

    pub async fn as_documented(&self, page: &str, words: &str) -> String {
        self.run(&documented(page, words)).await
    }

    /// The objects in the YAML that a command prints. It needs no API server.
    pub async fn objects(&self, command: &str) -> Vec<Value> {
        self.run(&format!("{command} | kubectl patch --local --type merge -p '{{}}' -f - -o json >objects.json")).await;
        let json = self.folder.read("objects.json");
        serde_json::Deserializer::from_str(&json).into_iter().map(Result::unwrap).collect()
    }
}

pub fn env(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("set {name}"))
}

/// The one shell block of a page in docs/ that has these words.
pub fn documented(page: &str, words: &str) -> String {
    let text = fs::read_to_string(in_repository(&format!("docs/{page}.md"))).unwrap();
    let blocks = text.split("```sh\n").skip(1).filter_map(|rest| rest.split("```").next());
    let matching: Vec<_> = blocks.filter(|block| block.contains(words)).collect();
    assert_eq!(matching.len(), 1, "blocks of {page}.md with {words:?}");
    matching[0].to_owned()
}
