//! The unit's commands, without systemd.

use std::fs;

use super::harness::*;

#[tokio::test]
async fn the_start_ends_when_claimward_is_ready_or_has_exited() {
    let mut rig = Rig::prepare(Setup::plain());
    let terminal = Terminal::open(&rig.folder);
    let unit = fs::read_to_string(in_repository("systemd/claimward.service")).unwrap();
    let wait = unit.lines().find_map(|line| line.strip_prefix("ExecStartPost=")).unwrap();
    assert!(wait.contains("127.0.0.1:4292"));
    let wait = wait.replace("$$", "$").replace("127.0.0.1:4292", &rig.ward.ops_port.address());

    // A missing program would fail the wait too.
    terminal.run("hash claimward curl").await;
    terminal.attempt(&format!("claimward serve --config missing.toml & MAINPID=$! {wait}")).await.failed();

    let beside_a_living_process = format!("export MAINPID=$$; {wait}");
    tokio::join!(terminal.run(&beside_a_living_process), rig.ward.start());
}
