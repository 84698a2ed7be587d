//! Importing into a stopped claimward.

use std::{fs::File, io::Read};

use rustix::pty;

use super::{assert_says, run, save};
use crate::rig::*;

#[tokio::test]
async fn every_kind_of_source_is_read_and_the_newest_jwt_wins() {
    let mut rig = Rig::prepare(Setup::plain());
    let [mut twice, sharded, gone, in_nsc, quoted, bare, commented, wide] = [(); 8].map(|()| Account::named("a"));
    save(&rig, "resolver", &twice);
    rig.folder.write("nsc/stores/op/accounts/twice/twice.jwt", rig.sign(twice.revise()));
    save(&rig, "resolver/XY", &sharded);
    rig.folder.write(&format!("resolver/{}.jwt.deleted", gone.id), rig.sign(&gone));
    rig.folder.write("nsc/stores/op/op.jwt", rig.nats.operator.jwt());
    rig.folder.write("nsc/stores/op/accounts/a/a.jwt", rig.sign(&in_nsc));
    rig.folder.write("nsc/stores/op/accounts/a/users/u.jwt", in_nsc.user().jwt);
    rig.folder.write("nsc/keys/keys/A/a.nk", in_nsc.identity.seed());
    let entry = |account: &Account| (account.id.clone(), rig.sign(account));
    let [(a, a_jwt), (b, b_jwt), (c, c_jwt)] = [&quoted, &bare, &commented].map(entry);
    let block = format!("{{\r\n  // it's \"a\"\r\n  \"{a}\": \"{a_jwt}\",\r\n  # {c}: {c_jwt}\r\n  {b} = {b_jwt}}}");
    rig.folder.write("server.conf", format!("routes: [nats://a:1], resolver_preload: {block}"));
    let windows = format!("\u{FEFF}{}", decorated("NATS ACCOUNT JWT", &rig.sign(&wide)).replace('\n', "\r\n"));
    rig.folder.write("wide.txt", windows.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());

    let output = run(&rig, "import", &["nsc", "resolver", "server.conf", "wide.txt"]).await.succeeded();
    assert_says(&output, "Found 6 accounts: 6 stored, 0 skipped, 0 failed.");
    assert_says(&output, "NOT yet delivered");
    assert_eq!(output.lines().count(), 2, "{output}");
    assert_says(&run(&rig, "import", &["resolver", "nsc"]).await.succeeded(), "0 stored, 3 unchanged, 0 skipped");

    rig.ward.start().await;
    for account in [&twice, &sharded, &in_nsc, &quoted, &bare, &wide] {
        assert_eq!(rig.stored(&account.id).await, rig.sign(account));
    }
    for account in [&gone, &commented] {
        rig.ward.lookup(&account.id).await.has_status(404);
    }
}

#[tokio::test]
async fn bad_files_are_named_safely_and_do_not_stop_the_rest() {
    let rig = Rig::prepare(Setup::plain());
    let [good, foreign, mut expired] = [(); 3].map(|()| Account::named("a"));
    expired.claims["exp"] = json!(now() - 10);
    save(&rig, "in", &good);
    save(&rig, "in", &expired);
    let (seed, user) = (good.identity.seed(), good.user());
    rig.folder.write("in/empty\u{1b}[2J\n.jwt", "");
    rig.folder.write("in/cut.jwt", &rig.sign(&good)[..200]);
    rig.folder.write("in/seed.jwt", &seed);
    rig.folder.write("in/foreign.jwt", Key::operator().sign_jwt(&foreign.claims));
    rig.folder.write("user.creds", user.creds());
    let misfiled = format!("{}: {}", foreign.id, rig.sign(&good));
    rig.folder.write("server.conf", format!("resolver_preload {{\ninclude more.conf\n{}: $JWT\n{misfiled}", good.id));

    let output = run(&rig, "import", &["in", "user.creds", "server.conf", &seed]).await.failed();
    for part in [
        r"empty\u{1b}[2J\n.jwt: is empty",
        "cut.jwt: a JWT has three parts",
        "found an account seed",
        "which the operator JWT does not list",
        "the account expired",
        "user.creds: expected an account JWT, found a user JWT",
        "server.conf:1: the resolver_preload block is not closed",
        "server.conf:2: an include",
        "server.conf:3: a variable",
        "server.conf:4: the JWT is for account",
        "1 stored, 0 skipped, 11 failed",
    ] {
        assert_says(&output, part);
    }
    for hidden in ["\u{1b}", &seed, &user.seed(), &user.jwt] {
        assert!(!output.contains(hidden), "{output}");
    }
}

#[tokio::test]
async fn an_import_lifts_nothing_and_is_delivered_by_the_next_start() {
    let mut rig = Rig::start(Setup::one_full(Version::Newest)).await;
    let (mut revoking, mut deleted) = (rig.account("revoking").await, rig.account("deleted").await);
    let (mut older, mut tied, new) = (Account::named("older"), Account::named("tied"), Account::named("new"));
    let (revoked, revoked_in_tie) = (revoking.user(), tied.user());
    save(&rig, "in", &older);
    save(&rig, "in", &tied);
    tied.claims["nats"]["revocations"][&revoked_in_tie.id] = json!(now() + 60);
    rig.push(&tied).await.delivered();
    rig.push(older.revise()).await.delivered();
    rig.api.revoke(&revoking.id, &revoked.id).await.delivered();
    rig.api.delete_account(&deleted.id).await.delivered();
    for account in [&*revoking.revise(), &*deleted.revise(), &new] {
        save(&rig, "in", account);
    }
    assert_says(&run(&rig, "import", &["in"]).await.failed(), "--url");
    assert_says(&run(&rig, "import", &["in", "--dry-run"]).await.succeeded(), "2 to store, 3 skipped");

    rig.ward.stop().await;
    let connections = async |rig: &Rig| rig.nats[0].monitor("/varz").await["total_connections"].take();
    let before = connections(&rig).await;
    assert_says(&run(&rig, "import", &["in"]).await.succeeded(), "2 stored, 3 skipped, 0 failed");
    assert_eq!(connections(&rig).await, before);

    rig.ward.start().await;
    rig.api.wait_until_delivered(&new.id).await;
    rig.api.wait_until_delivered(&revoking.id).await;
    assert!(rig.nats[0].jwt_file(&new.id).exists());
    rig.nats.assert_admits(&revoking.user()).await;
    for user in [&revoked, &revoked_in_tie, &deleted.user()] {
        rig.nats.assert_refuses(user).await;
    }
    assert_eq!(rig.stored(&older.id).await, rig.sign(&older));
}

#[tokio::test]
async fn a_dry_run_leaves_nothing_behind() {
    let rig = Rig::prepare(Setup::plain());
    save(&rig, "in", &Account::named("a"));
    let scratch = Folder::temporary();
    let mut command = rig.ward.configured("import");
    command.arg("--dry-run").arg(rig.folder.path("in")).env("TMPDIR", scratch.path(""));
    assert_says(&Finished::run(&mut command).await.succeeded(), "1 to store");
    assert!(!rig.folder.path("data").exists());
    assert_eq!(scratch.path("").read_dir().unwrap().count(), 0);
}

#[tokio::test]
async fn an_account_stays_in_its_cluster() {
    let mut rig = Rig::prepare(Setup::plain());
    let edge = rig.add_cluster("edge", Setup::plain());
    let mut account = Account::named("a");
    rig.folder.write("edge.jwt", edge.operator.sign(&account));
    assert_says(&run(&rig, "import", &["edge.jwt", "--cluster", "egde"]).await.failed(), "no cluster");
    run(&rig, "import", &["edge.jwt", "--cluster", "edge"]).await.succeeded();
    rig.folder.write("edge.jwt", edge.operator.sign(account.revise()));
    assert_says(&run(&rig, "import", &["edge.jwt"]).await.succeeded(), "1 stored");
    save(&rig, "main-only", account.revise());
    assert_says(&run(&rig, "import", &["main-only", "--cluster", "main"]).await.failed(), "bound to another cluster");

    assert_says(&run(&rig, "export", &["out"]).await.failed(), "no account of cluster main");
    assert_says(&run(&rig, "export", &["out", "--cluster", "edge"]).await.succeeded(), "Exported 1 account ");
}

#[test]
fn a_terminal_is_shown_the_progress() {
    let rig = Rig::prepare(Setup::plain());
    save(&rig, "resolver", &Account::named("orders"));
    let screen = pty::openpt(pty::OpenptFlags::RDWR | pty::OpenptFlags::NOCTTY).unwrap();
    pty::grantpt(&screen).and_then(|()| pty::unlockpt(&screen)).unwrap();
    let terminal = File::create(pty::ptsname(&screen, Vec::new()).unwrap().to_str().unwrap()).unwrap();
    let mut import = rig.ward.configured("import");
    import.arg(rig.folder.path("resolver")).env("TERM", "xterm").stderr(terminal);

    assert!(import.output().unwrap().status.success());

    // Reading ends with an error once nobody has the terminal open.
    drop(import);
    let mut drawn = Vec::new();
    File::from(screen).read_to_end(&mut drawn).ok();
    assert_says(&String::from_utf8_lossy(&drawn), "1/1 accounts");
}
