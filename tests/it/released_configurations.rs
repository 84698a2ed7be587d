//! What each release's manual let one configure still loads. The files in tests/configurations never change.
//!
//! With `CLAIMWARD_BINARY` set to that release, this shows that it took them too.

use std::fs;

use crate::callout::harness::*;

#[tokio::test]
async fn every_key_and_variable_of_a_release_still_loads() {
    let files = files_under(&in_repository("tests/configurations"));
    assert!(files.len() >= 3);
    for file in files {
        let (mut rig, authority, other_port) = (Rig::prepare(Setup::plain()), Authority::generate(), Port::reserve());
        let site = rig.folder.path("site");
        // Only its keys are used.
        Finished::run(Ward::command().arg("init").arg(&site).args(["--replicas", "3"])).await.succeeded();
        let leaf = authority.loopback();
        rig.folder.write("site/ca.crt", authority.pem());
        rig.folder.write("site/tls.crt", leaf.certificate.pem());
        rig.folder.write("site/tls.key", leaf.key.serialize_pem());
        let system_jwt = rig.folder.read("site/sys.jwt").trim().to_owned();
        let system_account = text(&claims_of(&system_jwt)["sub"]).to_owned();
        let settings = [
            ("{resolver}", rig.ward.resolver_port.address()),
            ("{api}", rig.ward.api_port.address()),
            ("{ops}", rig.ward.ops_port.address()),
            ("{url}", rig.nats.url()),
            ("{other_url}", format!("nats://{}", other_port.address())),
            ("{system_account}", system_account.clone()),
        ]
        .iter()
        .fold(fs::read_to_string(&file).unwrap(), |settings, (name, value)| settings.replace(name, value));
        let mut serve = Ward::command();
        serve.arg("serve").current_dir(&site);
        if file.extension().unwrap() == "toml" {
            rig.folder.write("site/released.toml", &settings);
            serve.args(["--config", "released.toml"]);
        } else {
            serve.envs(settings.lines().map(|line| line.split_once('=').unwrap()));
        }

        rig.ward.process.spawn(&mut serve);

        eventually(&format!("claimward starts with {}", file.display()), async || {
            rig.ward.process.assert_running();
            rig.ward.ops.answers("/healthz").await
        })
        .await;
        assert_eq!(rig.ward.served(&system_account).await, system_jwt);
        let api = match settings.contains("[api]\ntls_cert_file") {
            true => Http::tls(&rig.ward.api_port, &authority.pem()),
            false => Http::at(&rig.ward.api_port),
        };
        let stored = api.with_token(rig.folder.read("site/admin.token").trim()).account(&system_account).await;
        assert_eq!(stored["jwt"], system_jwt);
    }
}
