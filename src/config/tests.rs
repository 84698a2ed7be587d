use std::{fs, time::Duration};

use data_encoding::{BASE64, BASE64URL_NOPAD, HEXLOWER};
use tempfile::TempDir;

use super::*;
use crate::{claims::*, model::Scope};

const TOKEN: &str = "an-api-token-of-some-length";
const TOML: &str = r#"master_key_file = "master.key"
[[api.tokens]]
name = "provisioner"
token_file = "token"
scopes = ["read", "push"]
[clusters.main]
url = "127.0.0.1"
operator_jwt_file = "operator.jwt"
operator_seed_file = "operator.nk"
system_creds_file = "sys.creds"
"#;

struct Folder {
    dir: TempDir,
    secrets: Vec<String>,
}

impl Folder {
    fn new() -> Self {
        let (signing, system, user) = (OperatorSeed::generate(), AccountSeed::generate(), UserSeed::generate());
        let new_user = NewUser {
            key: user.public(),
            account: system.public().into(),
            name: "",
            permissions: &Permissions::default(),
            expires_at: None,
        };
        let (jwt, master) = (new_user.sign(&system, 1), HEXLOWER.encode(&[0xAB; 32]));
        let secrets =
            vec![signing.expose().to_string(), user.expose().to_string(), jwt.clone(), master.clone(), TOKEN.into()];
        let folder = Self { dir: TempDir::new().unwrap(), secrets };
        folder.write(
            "operator.jwt",
            &Operator::issue(&OperatorSeed::generate(), "op", signing.public(), system.public(), 1),
        );
        folder.write("operator.nk", &signing.expose());
        folder.write("sys.creds", &Credentials::file(&jwt, &user));
        folder.write("master.key", &master);
        folder.write("token", TOKEN);
        folder
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.dir.path().join(name), text).unwrap();
    }

    fn read(&self, toml: &str) -> LoadedConfig {
        self.write("claimward.toml", toml);
        ConfigSource::File(self.dir.path().join("claimward.toml")).read()
    }

    fn assert_no_secret_in(&self, text: &str) {
        assert!(!self.secrets.iter().any(|secret| text.contains(secret)) && !text.contains("171, 171"), "{text}");
    }
}

#[test]
fn debug_shows_no_secret() {
    let folder = Folder::new();
    let config = folder.read(TOML).config.unwrap();
    assert!(matches!(config.master_key, Some(Ok(_))) && config.clusters["main"].system_user.is_ok());
    folder.assert_no_secret_in(&format!("{config:?}"));
}

#[test]
fn the_file_reads_with_any_line_ending() {
    let folder = Folder::new();
    for ending in ["\r\n", "\r"] {
        assert_eq!(folder.read(&TOML.replace('\n', ending)).config.unwrap().tokens[0].name, "provisioner");
    }
}

#[test]
fn a_mistake_is_named_with_its_place_and_without_a_secret() {
    let folder = Folder::new();
    let seed = &folder.secrets[0];
    for (from, to, expected) in [
        ("url =", "uri =", "line 7: unknown field `uri`"),
        ("\"push\"", "\"write\"", "line 5: unknown variant `write`"),
        ("token_file = \"token\"", &format!("token = \"{TOKEN}\""), "line 4: unknown field `token`"),
        ("\"token\"", &format!("\"{TOKEN}\""), "token_file (a name that is not shown"),
        ("\"operator.nk\"", &format!("\"{seed}\""), "operator_seed_file"),
        ("\"operator.nk\"", seed, "line 9"),
        ("[\"read\", \"push\"]", &format!("\"{seed}\""), "line 5"),
        ("operator.nk", "sys.creds", "expected an operator seed, found a user seed"),
        ("operator.jwt", "operator.nk", "expected an operator JWT, found an operator seed"),
        ("127.0.0.1", &format!("nats://x:{TOKEN}@127.0.0.1"), "clusters.main.url: it holds a user or password"),
        ("[clusters.main]", "[clusters.\"a.b\"]", "a name has 1 to 64"),
        ("[clusters.main]", "[listen]\nresolver = \"0.0.0.0:1\"\n[clusters.main]", "resolver_public"),
        ("[clusters.main]", "clusters = [\"other\"]\n[clusters.main]", "there is no cluster \"other\""),
        ("url =", "deadline = \"4\"\nurl =", "clusters.main.deadline: \"4\" is not a duration"),
    ] {
        let error = folder.read(&TOML.replace(from, to)).config.expect_err(to).to_string();
        assert!(error.contains(expected), "{to}: {error}");
        folder.assert_no_secret_in(&error);
    }
}

#[test]
fn an_api_beyond_loopback_needs_tls_or_a_proxy_that_encrypts() {
    let (folder, identity) = (Folder::new(), rcgen::generate_simple_self_signed(["api".to_owned()]).unwrap());
    folder.write("api.crt", &identity.cert.pem());
    folder.write("api.key", &identity.signing_key.serialize_pem());
    let read = |address, api| folder.read(&format!("{TOML}[listen]\napi = '{address}'\n[api]\n{api}")).config;

    for address in ["0.0.0.0:4291", "[::]:4291", "192.0.2.1:4291"] {
        for api in ["", "encrypted_by_proxy = false"] {
            assert!(read(address, api).unwrap_err().to_string().contains("api.encrypted_by_proxy = true"));
        }
        assert!(read(address, "encrypted_by_proxy = true").unwrap().tls.is_none());
        assert!(read(address, "tls_cert_file = 'api.crt'\ntls_key_file = 'api.key'").unwrap().tls.is_some());
    }
    for address in ["127.0.0.2:4291", "[::1]:4291", "[::ffff:127.0.0.1]:4291"] {
        assert!(read(address, "").is_ok(), "{address}");
    }
}

#[test]
fn missing_credentials_or_a_bad_master_key_do_not_stop_the_rest() {
    let folder = Folder::new();
    folder.write("master.key", "short");
    let config = folder.read(&TOML.replace("sys.creds", "gone.creds")).config.unwrap();
    assert!(config.master_key.unwrap().unwrap_err().to_string().contains("32 bytes"));
    assert!(config.clusters["main"].system_user.as_ref().unwrap_err().contains("gone.creds"));
}

#[test]
fn the_tokens_are_known_although_the_rest_is_wrong() {
    let folder = Folder::new();
    let broken = TOML.replace("url =", "uri =");
    let scopes =
        |toml: &str| folder.read(toml).tokens.map(|tokens| tokens.into_iter().flat_map(|token| token.scopes).collect());
    assert_eq!(scopes(&broken), Some(vec![Scope::Read, Scope::Push]));
    assert_eq!(scopes(&broken.replace("\"token\"", "\"gone\"")), Some(vec![]));
    assert_eq!(scopes(&broken[broken.find("[clusters").unwrap()..]), Some(vec![]));
    assert_eq!(scopes(""), None);
}

#[test]
fn a_change_to_any_named_file_outdates_a_reading() {
    let folder = Folder::new();
    for name in ["token", "sys.creds", "operator.nk", "claimward.toml"] {
        let reading = folder.read(TOML);
        assert!(!reading.fingerprint.is_outdated());
        folder.write(name, &format!("{}\n", fs::read_to_string(folder.dir.path().join(name)).unwrap()));
        assert!(reading.fingerprint.is_outdated(), "{name}");
    }
}

#[test]
fn a_master_key_reads_as_hex_or_base64() {
    let key = [0xFB; 32];
    for text in [data_encoding::HEXUPPER.encode(&key), BASE64.encode(&key), BASE64URL_NOPAD.encode(&key)] {
        assert_eq!(*MasterKey::read(&format!(" {text}\r\n")).unwrap().0, key);
    }
    assert!(MasterKey::read(&HEXLOWER.encode(&key[1..])).is_err());
}

#[test]
fn a_silent_server_is_forgotten_only_if_the_file_says_so() {
    let folder = Folder::new();
    let forget_after = |more: &str| folder.read(&format!("{TOML}{more}")).config.unwrap().clusters["main"].forget_after;
    assert_eq!((forget_after(""), forget_after("forget_after = '5m'")), (None, Some(Duration::from_secs(300))));
}

#[test]
fn config_mode_needs_no_operator_and_names_each_key_that_does_not_fit() {
    let folder = Folder::new();
    folder.write("password", "\u{feff}a password with spaces \r\n");
    folder.write("user.nk", &UserSeed::generate().expose());
    folder.write("issuer.nk", &AccountSeed::generate().expose());
    let cluster = "mode = \"config\"\nuser = \"sys\"\npassword_file = \"password\"\n";
    let callout = "[clusters.main.callout]\nnkey_seed_file = \"user.nk\"\nissuer_seed_file = \"issuer.nk\"\n";
    let toml = format!("{}{cluster}{callout}", TOML.split("operator_jwt_file").next().unwrap());

    let config = folder.read(&toml).config.unwrap();

    let expected = OwnUser::Password { name: "sys".into(), password: "a password with spaces ".to_owned().into() };
    assert_eq!(config.clusters["main"].system_user, Ok(expected));
    assert!(!format!("{config:?}").contains("with spaces"));
    for (old, new, part) in [
        (callout, "", "clusters.main.callout: is missing"),
        ("user = \"sys\"", "", "either user and password_file"),
        ("user = \"sys\"", "user = \"sys\"\nnkey_seed_file = \"user.nk\"", "either user and password_file"),
        (
            "user = \"sys\"",
            "user = \"sys\"\noperator_jwt_file = \"operator.jwt\"",
            "operator_jwt_file: is for a cluster with an operator",
        ),
        ("nkey_seed_file = \"user.nk\"", "creds_file = \"sys.creds\"", "creds_file: is for a cluster with an operator"),
        ("mode = \"config\"", "", "for a cluster with mode = \"config\""),
    ] {
        let error = folder.read(&toml.replace(old, new)).config.unwrap_err().to_string();
        assert!(error.contains(part), "{error}");
    }
}
