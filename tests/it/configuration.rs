//! Configuration from a file and from the environment, and the forms that input may take.

use std::process::Command;

use crate::rig::*;

#[tokio::test]
async fn the_environment_alone_describes_a_working_cluster() {
    let mut rig = Rig::prepare(Setup::plain());
    let mut command = serve_from_environment(&rig);
    command.envs(secrets(&rig));

    assert_default_cluster_works(&mut rig, command).await;
}

#[tokio::test]
async fn variables_are_read_with_a_byte_order_mark_and_windows_line_endings() {
    let mut rig = Rig::prepare(Setup::plain());
    let mut command = serve_from_environment(&rig);
    command.envs(secrets(&rig).map(|(name, value)| (name, format!("\u{feff}{value}\r\n"))));

    assert_default_cluster_works(&mut rig, command).await;
}

#[tokio::test]
async fn each_secret_in_the_environment_can_name_a_file() {
    let mut rig = Rig::prepare(Setup::plain());
    let mut command = serve_from_environment(&rig);
    for (name, value) in secrets(&rig) {
        rig.folder.write(name, value + "\n");
        command.env(format!("{name}_FILE"), rig.folder.path(name));
    }

    assert_default_cluster_works(&mut rig, command).await;
}

#[tokio::test]
async fn a_system_account_that_disagrees_with_the_credentials_is_named() {
    let rig = Rig::prepare(Setup::plain());
    let mut command = serve_from_environment(&rig);
    command.envs(secrets(&rig)).env("NATS_SYSTEM_ACCOUNT_PUBLIC_KEY", Key::account().public());

    let said = Finished::run(&mut command).await.failed();

    assert!(said.contains("NATS_SYSTEM_ACCOUNT_PUBLIC_KEY"), "{said}");
}

#[tokio::test]
async fn files_and_bodies_are_read_in_every_form_that_tools_give_them() {
    let forms: [fn(&str) -> Vec<u8>; 4] = [
        |plain| format!("\n  {plain} \t\n\n").into(),
        |plain| format!("{plain}\n").replace('\n', "\r\n").into(),
        |plain| format!("\u{feff}{plain}").into(),
        |plain| {
            let windows = format!("\u{feff}{plain}\n").replace('\n', "\r\n");
            windows.encode_utf16().flat_map(u16::to_le_bytes).collect()
        },
    ];
    for form in forms {
        let mut rig = Rig::prepare(Setup::plain());
        for file in ["main/operator.jwt", "main/operator.nk", "main/sys.jwt", "main/sys.creds", "admin.token"] {
            rig.folder.write(file, form(&rig.folder.read(file)));
        }
        let mut serve = rig.ward.configured("serve");
        rig.folder.write("claimward.toml", form(&rig.folder.read("claimward.toml")));
        rig.ward.start_as(&mut serve).await;
        rig.nats.start().await;
        rig.settle().await;
        let account = Account::named("orders");

        rig.api.put(&format!("/v1/accounts/{}", account.id), form(&rig.sign(&account))).await.delivered();

        assert_eq!(rig.stored(&account.id).await, rig.sign(&account));
        rig.nats.assert_admits(&rig.api.tenant("signed").await.user).await;
    }
}

#[tokio::test]
async fn no_encoding_is_guessed_and_the_message_says_how_to_save_the_text() {
    let mut rig = Rig::prepare(Setup::plain());
    let forms: [fn(&str) -> Vec<u8>; 4] = [
        |plain| plain.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        |plain| plain.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        |plain| format!("\u{feff}{plain}").chars().flat_map(|c| u32::from(c).to_le_bytes()).collect(),
        |plain| [plain.as_bytes(), b"\xE9"].concat(),
    ];
    let system = rig.nats.operator.system.clone();
    rig.up().await;

    for form in forms {
        let reply = rig.api.put(&format!("/v1/accounts/{}", system.id), form(&rig.sign(&system))).await;
        assert_mentions(&reply.problem(400, "malformed")["detail"], "byte order mark; save it as UTF-8");
    }

    rig.ward.stop().await;
    rig.folder.write("admin.token", forms[0](ADMIN_TOKEN));
    let said = rig.ward.refusal_to_start().await;
    assert!(said.contains("admin.token") && said.contains("save it as UTF-8"), "{said}");
}

#[tokio::test]
async fn nscs_decoration_and_a_json_wrapper_are_taken_off() {
    let mut rig = Rig::prepare(Setup::plain());
    for (file, kind) in [
        ("main/operator.jwt", "NATS OPERATOR JWT"),
        ("main/operator.nk", "OPERATOR NKEY SEED"),
        ("main/sys.jwt", "NATS ACCOUNT JWT"),
    ] {
        rig.folder.write(file, decorated(kind, &rig.folder.read(file)));
    }
    rig.folder.write("master.key", data_encoding::BASE64.encode(&[7; 32]));
    rig.up().await;
    let account = Account::named("orders");
    let jwt = rig.sign(&account);
    let dressed = decorated("NATS ACCOUNT JWT", &jwt);

    for body in [json!({"jwt": jwt}).to_string(), json!({"jwt": dressed}).to_string(), dressed] {
        let request = rig.api.request("PUT", &format!("/v1/accounts/{}", account.id));
        let as_curl_sends = request.header("content-type", "application/x-www-form-urlencoded").body(body);
        assert_eq!(Reply::to(as_curl_sends).await.delivered()["generation"], 1);
    }
    assert_eq!(rig.stored(&account.id).await, jwt);
    rig.api.tenant("signed").await;
}

#[tokio::test]
async fn the_wrong_kind_of_thing_is_named_and_never_echoed() {
    let account = Account::named("orders");
    for (file, content, kind) in [
        ("main/operator.nk", Key::operator().public(), "public key"),
        ("main/operator.nk", Key::user().seed(), "user"),
        ("main/operator.jwt", Key::operator().seed(), "seed"),
        ("main/sys.jwt", account.user().jwt, "user"),
    ] {
        let rig = Rig::prepare(Setup::plain());
        rig.folder.write(file, &content);

        let said = rig.ward.refusal_to_start().await;

        assert!(said.contains(kind) && !said.contains(&content), "{file}: {said}");
    }
}

#[tokio::test]
async fn an_unknown_key_is_named_with_its_line() {
    let mut rig = Rig::prepare(Setup::plain());
    rig.set("dedline", "4s");

    let said = rig.ward.refusal_to_start().await;

    let line = rig.folder.read("claimward.toml").lines().position(|line| line.starts_with("dedline")).unwrap() + 1;
    assert!(said.contains("dedline"), "{said}");
    assert!(said.contains(&format!("line {line}")) || said.contains(&format!("toml:{line}")), "{said}");
}

#[tokio::test]
async fn a_configuration_that_is_unsafe_or_incomplete_does_not_start() {
    type Edit = fn(&mut Rig);
    let cases: [(&str, Edit); 7] = [
        ("token", |rig| rig.ward.tokens().clear()),
        ("16", |rig| rig.folder.write("admin.token", "short")),
        ("everything", |rig| rig.ward.tokens()[0]["scopes"] = json!(["everything"])),
        ("resolver_public", |rig| {
            rig.ward.config["listen"]["resolver"] = json!(format!("0.0.0.0:{}", rig.ward.resolver_port))
        }),
        ("nowhere", |rig| rig.ward.config["default_cluster"] = json!("nowhere")),
        ("deadline", |rig| rig.set("deadline", "10ms")),
        ("operator.jwt", |rig| rig.folder.remove("main/operator.jwt")),
    ];
    for (named, edit) in cases {
        let mut rig = Rig::prepare(Setup::plain());
        edit(&mut rig);

        let said = rig.ward.refusal_to_start().await;

        assert!(said.contains(named), "no {named:?} in: {said}");
    }
}

#[tokio::test]
async fn preload_does_not_overwrite_an_account_that_is_there() {
    let mut rig = Rig::prepare(Setup::plain());
    let mut account = Account::named("preloaded");
    rig.folder.write("preloaded.jwt", rig.sign(&account));
    rig.ward.config["clusters"]["main"]["preload"] = json!(["main/sys.jwt", "preloaded.jwt"]);
    rig.up().await;
    assert_eq!(rig.stored(&account.id).await, rig.sign(&account));
    rig.push(account.revise()).await.delivered();

    rig.ward.restart().await;

    assert_eq!(rig.ward.served(&account.id).await, rig.sign(&account));
}

async fn assert_default_cluster_works(rig: &mut Rig, mut command: Command) {
    rig.ward.start_as(&mut command).await;
    rig.nats.start().await;
    rig.settle_as("default", &rig.nats).await;
    let account = Account::named("orders");
    assert_eq!(rig.push(&account).await.delivered()["cluster"], "default");
    rig.nats.assert_admits(&account.user()).await;
    rig.nats.assert_admits(&rig.api.tenant("signed").await.user).await;
    assert!(rig.folder.path("state/claimward.db").exists());
}

pub fn serve_from_environment(rig: &Rig) -> Command {
    let mut command = Ward::command();
    command
        .arg("serve")
        .env("NATS_SYSTEM_URL", rig.nats.url())
        .env("NATS_SYSTEM_ACCOUNT_PUBLIC_KEY", &rig.nats.operator.system.id)
        .env("CLAIMWARD_DATA_DIR", rig.folder.path("state"))
        .env("CLAIMWARD_PRELOAD", rig.folder.path("main/sys.jwt"))
        .env("CLAIMWARD_LISTEN_RESOLVER", rig.ward.resolver_port.address())
        .env("CLAIMWARD_LISTEN_API", rig.ward.api_port.address())
        .env("CLAIMWARD_LISTEN_OPS", rig.ward.ops_port.address());
    command
}

pub fn secrets(rig: &Rig) -> [(&'static str, String); 6] {
    let operator = &rig.nats.operator;
    [
        ("NATS_OPERATOR_JWT", operator.jwt()),
        ("NATS_OPERATOR_SEED", operator.signer.seed()),
        ("NATS_SYSTEM_USER_JWT", operator.system_user.jwt.clone()),
        ("NATS_SYSTEM_USER_SEED", operator.system_user.seed()),
        ("CLAIMWARD_API_TOKEN", ADMIN_TOKEN.to_owned()),
        ("CLAIMWARD_MASTER_KEY", MASTER_KEY.to_owned()),
    ]
}
