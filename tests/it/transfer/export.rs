//! Leaving claimward for a `full` resolver.

use super::{assert_says, run, save};
use crate::rig::*;

on!(a_server_on_the_export_admits_the_same_users: one_url);
async fn a_server_on_the_export_admits_the_same_users(setup: Setup) {
    let mut rig = Rig::prepare(setup);
    let [mut imported, suspended, deleted] = ["imported", "suspended", "deleted"].map(Account::named);
    let (revoked_before, revoked_here) = (imported.user(), imported.user());
    for account in [&*imported.revise_revoking(&revoked_before), &suspended, &deleted] {
        save(&rig, "in", account);
    }
    run(&rig, "import", &["in"]).await.succeeded();
    rig.up().await;
    let tenant = rig.api.tenant("tenant").await;
    rig.api.revoke(&imported.id, &revoked_here.id).await.delivered();
    rig.api.suspend(&suspended.id).await.delivered();
    rig.api.delete_account(&deleted.id).await.delivered();

    assert_says(&run(&rig, "export", &["main-0/jwt"]).await.succeeded(), "Exported 5 accounts");
    for id in [&imported.id, &suspended.id, &deleted.id, &tenant.id] {
        assert_eq!(rig.folder.read(&format!("main-0/jwt/{id}.jwt")), rig.stored(id).await);
    }
    rig.down().await;
    rig.nats.setup.resolver = Resolver::Full;
    rig.nats.start().await;
    for user in [&imported.user(), &tenant.user] {
        rig.nats.assert_admits(user).await;
    }
    for user in [&revoked_before, &revoked_here, &suspended.user(), &deleted.user()] {
        rig.nats.assert_refuses(user).await;
    }
}

#[tokio::test]
async fn an_export_takes_an_empty_folder_and_never_overwrites() {
    let mut rig = Rig::prepare(Setup::plain());
    let account = Account::named("a");
    save(&rig, "in", &account);
    run(&rig, "import", &["in"]).await.succeeded();
    std::fs::create_dir(rig.folder.path("out")).unwrap();
    run(&rig, "export", &["out"]).await.succeeded();

    let file = format!("out/{}.jwt", account.id);
    rig.folder.write(&file, "mine");
    assert_says(&run(&rig, "export", &["out"]).await.failed(), "never overwrites");
    assert_eq!(rig.folder.read(&file), "mine");

    let old = rig.nats.operator.rotate();
    rig.nats.operator.unlist(&old);
    rig.nats.write_files();
    assert_says(&run(&rig, "export", &["rotating/"]).await.failed(), "let the rotation finish");
}
