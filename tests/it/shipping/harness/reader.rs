//! Follows pages of the manual in one shell, as a reader would. The shell has a network of its own, so that the default
//! ports are free, and all that it starts ends with it.

use std::{fs, os::unix::fs::symlink, process::Command};

use super::*;

pub struct Reader {
    pub folder: Folder,
    shell: Process,
    steps: usize,
}

/// A page's commands, and the lines that they are shown to print.
pub struct Block {
    pub commands: String,
    pub kind: Kind,
    pub output: Vec<String>,
}

#[derive(PartialEq)]
pub enum Kind {
    Succeeds,
    Fails,
    Skipped,
}

const SHELL: &str = r#"ip link set lo up
for ((step = 0; ; step++)); do
    until [ -e "steps/$step" ]; do sleep 0.02; done
    source "steps/$step"
    touch "steps/$step.done"
done"#;

impl Reader {
    pub fn start() -> Self {
        let folder = Folder::temporary();
        fs::create_dir(folder.path("bin")).unwrap();
        symlink(Ward::command().get_program(), folder.path("bin/claimward")).unwrap();
        symlink(std::path::absolute(Version::Newest.binary()).unwrap(), folder.path("bin/nats-server")).unwrap();
        for example in files_under(&in_repository("docs/examples")) {
            let name = example.file_name().unwrap().to_str().unwrap();
            folder.write(&format!("docs/examples/{name}"), fs::read(&example).unwrap());
        }
        let (mut shell, mut command) = (Process::named(&folder, "shell"), Command::new("unshare"));
        command.args(["--map-root-user", "--net", "--pid", "--kill-child", "bash", "-euo", "pipefail", "-c", SHELL]);
        let path = format!("{}:{}:/usr/sbin", folder.path("bin").display(), env("PATH"));
        shell.spawn_group(command.env_clear().env("PATH", path).current_dir(folder.path("")));
        Self { folder, shell, steps: 0 }
    }

    /// As after step 2 of the tutorial.
    pub async fn with_site() -> Self {
        let mut reader = Self::start();
        reader.follow_until("docs/tutorial.md", "accounts create").await;
        reader
    }

    /// In place of `npm install`.
    pub async fn install_clients(&mut self) {
        let program = node(&self.folder, "tests/clients/provider.mjs").get_program().to_owned();
        symlink(program, self.folder.path("bin/node")).unwrap();
        // Node.js has this by default from 22 on.
        self.run("export NODE_OPTIONS=--experimental-websocket").await;
    }

    pub async fn follow(&mut self, page: &str) {
        self.follow_blocks(&blocks(page)).await;
    }

    /// Stops before the first block that has these words.
    pub async fn follow_until(&mut self, page: &str, words: &str) {
        let blocks = blocks(page);
        self.follow_blocks(&blocks[..blocks.iter().position(|block| block.commands.contains(words)).unwrap()]).await;
    }

    pub async fn follow_blocks(&mut self, blocks: &[Block]) {
        assert!(blocks.iter().any(|block| block.kind != Kind::Skipped), "there is nothing to run");
        for Block { commands, kind, output } in blocks {
            let printed_before = self.shell.log().len();
            match kind {
                Kind::Succeeds => self.run(commands).await,
                Kind::Fails => self.run(&format!("if {commands} then exit 1; fi")).await,
                Kind::Skipped => continue,
            };
            // What a command has left in the background may print later.
            eventually(&format!("{commands} prints {output:#?}"), async || {
                let log = self.shell.log();
                output.iter().all(|shown| log[printed_before..].lines().any(|line| is_like(line, shown)))
            })
            .await;
        }
    }

    /// Returns what was printed meanwhile.
    pub async fn run(&mut self, commands: &str) -> String {
        let (step, printed_before) = (format!("steps/{}", self.steps), self.shell.log().len());
        self.steps += 1;
        self.folder.write(&step, commands);
        within(2 * PATIENCE, &format!("this is done:\n{commands}"), async || {
            self.shell.assert_running();
            self.folder.path(&format!("{step}.done")).exists()
        })
        .await;
        self.shell.log().split_off(printed_before)
    }

    #[track_caller]
    pub fn assert_logged_no_error(&self, log: &str) {
        let log = self.folder.read(log);
        assert!(log.contains(" INFO ") && !log.contains("ERROR"), "{log}");
    }
}

pub fn blocks(page: &str) -> Vec<Block> {
    let (text, mut blocks) = (fs::read_to_string(in_repository(page)).unwrap(), Vec::<Block>::new());
    for fenced in text.split("```").skip(1).step_by(2) {
        let (language, content) = fenced.split_once('\n').unwrap();
        let kind = match language {
            "sh" => Kind::Succeeds,
            "sh fails" => Kind::Fails,
            "sh skip" => Kind::Skipped,
            "text" => {
                blocks.last_mut().unwrap().output = content.lines().map(str::to_owned).collect();
                continue;
            }
            "mermaid" | "yaml" => continue,
            other => panic!("{page} has a block of {other:?}"),
        };
        blocks.push(Block { commands: content.to_owned(), kind, output: Vec::new() });
    }
    blocks
}

/// `…` stands for any text, and a run of spaces for any other.
fn is_like(line: &str, shown: &str) -> bool {
    let [line, shown] = [line, shown].map(|text| format!("^{}$", Vec::from_iter(text.split_whitespace()).join(" ")));
    shown.split('…').try_fold(line.as_str(), |rest, part| Some(rest.split_once(part.trim())?.1)).is_some()
}
