//! What each release stored opens whole. The files in tests/stores never change; each new format adds a folder.

use std::fs;

use crate::rig::*;

#[tokio::test]
async fn a_store_of_every_released_format_opens_whole() {
    let formats: Vec<_> =
        fs::read_dir(in_repository("tests/stores")).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert_eq!(formats.len(), fs::read_dir(in_repository("sql")).unwrap().count());
    for format in formats {
        let (mut rig, read) =
            (Rig::prepare(Setup::plain()), |name: &str| fs::read_to_string(format.join(name)).unwrap());
        fs::create_dir(rig.folder.path("data")).unwrap();
        rusqlite::Connection::open(rig.folder.path("data/claimward.db"))
            .unwrap()
            .execute_batch(&read("store.sql"))
            .unwrap();
        rig.folder.write("then.jwt", read("operator.jwt"));
        // Without credentials, so that nothing connects to the URL that the store remembers.
        rig.ward.config["clusters"]["main"] = json!({"url": rig.nats[0].url(), "operator_jwt_file": "then.jwt"});
        rig.ward.config["audit_retention"] = json!("never");
        rig.ward.start().await;

        let answers: Value = serde_json::from_str(&read("answers.json")).unwrap();
        for (path, then) in answers.as_object().unwrap() {
            assert_still_has(&rig.api.get(path).await.ok(), then, path);
        }
        for account in list(&answers["/v1/accounts"]["accounts"]) {
            assert_eq!(rig.ward.served(text(&account["account"])).await, account["jwt"]);
        }

        rig.ward.stop().await;
        let rekeyed =
            Finished::run(rig.ward.configured("rekey").arg("--new-key-file").arg(rig.folder.path("new.key"))).await;
        let sealed: usize =
            [r#""seed":""#, r#""answer":""#].map(|field| read("store.sql").matches(field).count()).iter().sum();
        assert!(sealed >= 3 && rekeyed.succeeded().starts_with(&format!("{sealed} secrets were sealed")));
    }
}

/// Later releases may add fields.
fn assert_still_has(now: &Value, then: &Value, place: &str) {
    match then {
        Value::Object(fields) => {
            fields.iter().for_each(|(name, value)| assert_still_has(&now[name], value, &format!("{place} {name}")))
        }
        Value::Array(items) => {
            assert_eq!(list(now).len(), items.len(), "{place}");
            list(now).iter().zip(items).for_each(|(now, then)| assert_still_has(now, then, place));
        }
        _ => assert_eq!(now, then, "{place}"),
    }
}
