use data_encoding::BASE64URL_NOPAD;
use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};
use serde_json::{Value, json};

use super::*;

/// Signs a payload exactly as written.
fn token_of(payload: &str, issuer: &OperatorSeed) -> String {
    signed(payload, |text| issuer.sign(text))
}

fn signed(payload: &str, sign: impl Fn(&[u8]) -> Vec<u8>) -> String {
    let encode = |text: &[u8]| BASE64URL_NOPAD.encode(text);
    let signed = format!("{}.{}", encode(br#"{"typ":"JWT","alg":"ed25519-nkey"}"#), encode(payload.as_bytes()));
    format!("{signed}.{}", encode(&sign(signed.as_bytes())))
}

fn unlimited() -> AccountClaims {
    AccountClaims::unlimited(AccountSeed::generate().public(), "orders")
}

fn validate(nats: Value) -> Result<AccountClaims, ClaimError> {
    let mut claims = unlimited().json().clone();
    merge_patch(&mut claims["nats"], &nats);
    AccountClaims::validate(&Jwt::verify(&jwt::sign(&claims, &OperatorSeed::generate(), 1))?)
}

fn without_signature(mut claims: Value) -> Value {
    merge_patch(&mut claims, &json!({"iss": null, "iat": null, "jti": null}));
    claims
}

#[test]
#[ignore = "needs a collection of public JWTs in ../shared/public-jwts/tokens.tsv"]
fn every_public_jwt_decodes_and_verifies() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../shared/public-jwts/tokens.tsv");
    let table = std::fs::read_to_string(path).unwrap_or_else(|error| panic!("{path}: {error}"));
    let rows: Vec<Vec<&str>> = table.lines().skip(1).map(|line| line.split('\t').collect()).collect();
    assert!(!rows.is_empty());
    for row in rows {
        let (id, token) = (row[0], row[7]);
        let jwt = Jwt::verify(token).unwrap_or_else(|error| panic!("{id}: {error}"));
        assert_eq!(format!("{:?}", jwt.kind()).to_lowercase(), row[1], "{id}");
        assert_eq!(jwt.is_version_1(), row[2] == "1", "{id}");
        match jwt.kind() {
            Kind::Operator => drop(Operator::read(token).unwrap()),
            Kind::User => drop(User::read(token).unwrap()),
            Kind::Account => {
                let claims = AccountClaims::validate(&jwt).unwrap_or_else(|error| panic!("{id}: {error}"));
                if !jwt.is_version_1() {
                    let again = Jwt::verify(&claims.sign(&OperatorSeed::generate(), 7)).unwrap();
                    assert_eq!(
                        without_signature(again.claims().clone()),
                        without_signature(jwt.claims().clone()),
                        "{id}"
                    );
                }
            }
            _ => {}
        }
    }
}

fn any_json() -> impl Strategy<Value = Value> {
    let scalar = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        any::<u64>().prop_map(Value::from),
        any::<f64>().prop_map(Value::from),
        any::<String>().prop_map(Value::from),
    ];
    scalar.prop_recursive(3, 20, 4, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
            prop::collection::vec((any::<String>(), inner), 0..4).prop_map(Value::from_iter),
        ]
    })
}

proptest! {
    #![proptest_config(Config { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn signing_again_changes_only_iss_iat_and_jti(
        name: String, extra in any_json(), nested in any_json(), conn: Option<i64>, revoked: i64, issued_at in 0..i64::MAX,
    ) {
        let (first, second) = (OperatorSeed::generate(), OperatorSeed::generate());
        let mut claims = json!({
            "jti": "old", "iat": issued_at, "iss": first.public(), "name": name, "sub": AccountSeed::generate().public(),
            "from_the_future": extra,
            "nats": {"type": "account", "version": 2, "limits": {"new_limit": nested}, "revocations": {"*": revoked}, "imports": null},
        });
        if let Some(conn) = conn {
            claims["nats"]["limits"]["conn"] = conn.into();
        }
        let original = Jwt::verify(&token_of(&claims.to_string(), &first)).unwrap();
        let again = Jwt::verify(&AccountClaims::validate(&original).unwrap().sign(&second, issued_at + 1)).unwrap();

        prop_assert_eq!(again.issuer(), second.public().to_string());
        prop_assert_eq!(again.issued_at(), issued_at + 1);
        prop_assert_ne!(&again.claims()["jti"], "old");
        prop_assert_eq!(without_signature(again.claims().clone()).to_string(), without_signature(claims).to_string());
    }

    #[test]
    fn no_input_makes_a_reader_panic(bytes: Vec<u8>, text: String, nats in any_json()) {
        for text in text::decode(&bytes).iter().map(|text| text.as_str()).chain([text.as_str()]) {
            prop_assert!(Jwt::read(text, Kind::Account).is_err());
            prop_assert!(UserSeed::read(text).is_err());
            prop_assert!(!text::scrub(text).contains(char::is_control));
        }
        for field in ["imports", "exports", "limits", "signing_keys", "mappings", "authorization", "trace", "revocations"] {
            if let Ok(mut claims) = validate(json!({field: nats})) {
                claims.add_signing_key(AccountSeed::generate().public());
                claims.lock_out(FOREVER);
                prop_assert!(claims.is_locked_out());
            }
        }
    }

    #[test]
    fn the_tree_finds_the_overlaps_that_comparing_every_pair_finds(
        subjects in prop::collection::vec("([ab*]\\.){0,2}[ab*>]", 0..5),
    ) {
        let contains = |outer: &str, inner: &str| {
            let (outer, inner): (Vec<_>, Vec<_>) = (outer.split('.').collect(), inner.split('.').collect());
            (outer.len() == inner.len() || (outer.len() < inner.len() && outer.last() == Some(&">")))
                && outer.iter().zip(&inner).all(|(o, i)| o == i || *o == "*" || *o == ">")
        };
        let subjects: Vec<&str> = subjects.iter().map(String::as_str).collect();
        let indexes = || 0..subjects.len();
        let expected = indexes().any(|a| indexes().any(|b| a != b && contains(subjects[a], subjects[b])));
        prop_assert_eq!(subject::overlap("", &subjects).unwrap().is_some(), expected);
    }
}

#[test]
fn claims_that_a_server_would_not_load_are_refused_with_their_place() {
    let other = AccountSeed::generate().public();
    let export = |subject: &str, kind: &str| json!({"subject": subject, "type": kind});
    let import = |subject: &str| json!({"subject": subject, "type": "service", "account": other});
    for (nats, cause) in [
        (json!({"exports": [export("a b", "stream")]}), "nats.exports[0]: the subject \"a b\" has a space"),
        (json!({"exports": [export("a..b", "stream")]}), "empty token"),
        (json!({"exports": [export("", "stream")]}), "is empty"),
        (json!({"exports": [export("a", "queue")]}), "stream or service"),
        (json!({"exports": [null]}), "stream or service"),
        (json!({"exports": [export("a.>", "stream"), export("a.b", "stream")]}), "\"a.>\" overlaps \"a.b\""),
        (json!({"exports": [{"subject": "a.b", "type": "service", "account_token_position": 2}]}), "point at a *"),
        (json!({"exports": [{"subject": "a", "type": "stream", "response_type": "Stream"}]}), "are for services"),
        (json!({"exports": [{"subject": "a", "type": "service", "service_latency": {"sampling": 101}}]}), "sampling"),
        (json!({"exports": [export("a", "stream")], "limits": {"exports": null}}), "a missing limit is 0"),
        (json!({"exports": [export("a.*", "stream")], "limits": {"exports": 5, "wildcards": false}}), "wildcard"),
        (json!({"imports": [import("a.*"), import("a.b")]}), "overlaps"),
        (json!({"imports": [{"subject": "a", "type": "stream"}]}), "names no account"),
        (
            json!({"imports": [{"subject": "a.*", "local_subject": "b", "type": "stream", "account": other}]}),
            "for each *",
        ),
        (json!({"imports": [{"subject": "a", "token": "x", "type": "stream", "account": other}]}), "imports[0].token"),
        (json!({"mappings": {"a": [{"subject": "b"}, {"subject": "c", "weight": 1}]}}), "more than 100"),
        (json!({"signing_keys": [UserSeed::generate().public()]}), "found a user public key"),
        (json!({"signing_keys": [{"kind": "other", "key": other}]}), "user_scope"),
        (json!({"authorization": {"allowed_accounts": ["*"]}}), "no auth_users"),
        (json!({"default_permissions": {"pub": {"allow": ["a queue"]}}}), "has a space"),
        (json!({"trace": {"dest": "a.*"}}), "wildcard"),
        (json!({"info_url": "example.com"}), "scheme and a host"),
        (json!({"info_url": "http://a "}), "scheme and a host"),
        (json!({"info_url": "http://us er@a/"}), "scheme and a host"),
        (json!({"info_url": "http://%61/"}), "scheme and a host"),
        (json!({"info_url": "http:a://b"}), "scheme and a host"),
        (json!({"info_url": "http://é@a"}), "scheme and a host"),
        (json!({"signing_keys": [{"kind": "user_scope", "key": other, "template": {"data": i64::MAX}}]}), "too large"),
        (json!({"limits": {"conn": "10"}}), "nats.limits.conn: must be a whole number"),
        (json!({"limits": {"conn": 1.0}}), "must be a whole number"),
        (json!({"revocations": {"*": u64::MAX}}), "fits 64 bits"),
        (json!({"Revocations": {"*": 0}}), "must be spelled \"revocations\""),
        (json!({"revocation\u{17f}": {"*": 0}}), "must be spelled"),
        (json!({"version": 3}), "must be 2"),
    ] {
        let error = validate(nats.clone()).expect_err(&nats.to_string()).to_string();
        assert!(error.contains(cause), "{nats}: {error}");
    }
    for nats in [
        json!({"exports": [export("a.>", "stream"), export("a.b", "service")]}),
        json!({"imports": [{"subject": "a.*.*", "local_subject": "b.$2.$1", "type": "stream", "account": other}]}),
        json!({"mappings": {"a": [{"subject": "b"}, {"subject": "c", "cluster": "east"}]}}),
        json!({"default_permissions": {"sub": {"allow": ["a queue"]}}, "Unheard_of": 1}),
        json!({"info_url": "x://u@v@1.2.3.999:99999/a b?%zz"}),
    ] {
        validate(nats).unwrap();
    }
}

#[test]
fn an_activation_must_be_from_the_exporter_for_this_account_and_subject() {
    let (exporter, importer) = (AccountSeed::generate(), unlimited());
    let import_with = |issuer: &AccountSeed, sub: &Value, subject: &str, kind: &str| {
        let nats = json!({"subject": subject, "kind": kind, "type": "activation", "version": 2});
        let token = jwt::sign(&json!({"sub": sub, "nats": nats}), issuer, 1);
        let import = json!({"subject": "a.b", "type": "stream", "account": exporter.public(), "token": token});
        importer.patched(&json!({"nats": {"imports": [import]}})).map(drop).map_err(|error| error.to_string())
    };
    let own = &importer.json()["sub"];
    assert_eq!(import_with(&exporter, own, "a.*", "stream"), Ok(()));
    assert!(import_with(&exporter, own, "b.*", "stream").unwrap_err().contains("another subject"));
    assert!(import_with(&exporter, own, "a.*", "service").unwrap_err().contains("other type"));
    assert!(
        import_with(&exporter, &json!(exporter.public()), "a.*", "stream").unwrap_err().contains("another account")
    );
    assert!(import_with(&AccountSeed::generate(), own, "a.*", "stream").unwrap_err().contains("not issued by"));
}

#[test]
fn a_repeated_name_is_refused() {
    let issuer = OperatorSeed::generate();
    let payload = format!(r#"{{"iss":"{}","nats":{{"limits":{{}},"version":2,"limits":{{}}}}}}"#, issuer.public());
    assert!(Jwt::verify(&token_of(&payload, &issuer)).unwrap_err().to_string().contains("\"limits\" is repeated"));
}

#[test]
fn a_changed_payload_has_a_bad_signature() {
    let issuer = OperatorSeed::generate();
    let (first, second) = (unlimited().sign(&issuer, 1), unlimited().sign(&issuer, 1));
    let forged = format!("{}.{}", first.rsplit_once('.').unwrap().0, second.rsplit_once('.').unwrap().1);
    assert_eq!(Jwt::verify(&forged).unwrap_err(), ClaimError::BadSignature);
}

#[test]
fn a_patch_with_a_typo_or_another_subject_is_refused() {
    let refusal = |patch| unlimited().patched(&patch).unwrap_err().to_string();
    assert!(refusal(json!({"nats": {"limits": {"con": 1}}})).contains("nats.limits: unknown field \"con\""));
    assert!(refusal(json!({"sub": AccountSeed::generate().public()})).contains("sub: cannot be changed"));
    assert!(refusal(json!({"type": "account"})).contains("cannot be changed"));
    assert!(refusal(json!({"nats": null})).contains("cannot be changed"));
}

#[test]
fn permissions_that_would_allow_more_than_they_say_are_refused() {
    for permissions in [
        json!({"publish": {"allow": ["a"]}}),
        json!({"pub": {"allow": []}}),
        json!({"pub": {"deny": ["a.>.b"]}}),
        json!({"sub": {"deny": ["a\tb"]}}),
    ] {
        assert!(Permissions::check(permissions.clone()).is_err(), "{permissions}");
    }
    Permissions::check(json!({"pub": {"allow": ["a.>"], "deny": []}, "sub": {"allow": ["a.> workers"]}})).unwrap();
}

#[test]
fn a_seed_reads_the_same_however_it_was_saved() {
    let seed = OperatorSeed::generate();
    let bare = seed.expose().to_string();
    let decorated = format!(
        "Keep it safe.\r\n-----BEGIN OPERATOR NKEY SEED-----\r\n{bare}\r\n------END OPERATOR NKEY SEED------\r\n\r\n***\r\n"
    );
    for text in [format!("  {bare}\r\n\r\n"), format!("\u{FEFF}{bare}"), format!("\u{FEFF}{decorated}"), decorated] {
        let units = || [0xFEFF].into_iter().chain(text.trim_start_matches('\u{FEFF}').encode_utf16());
        for bytes in [
            text.clone().into_bytes(),
            units().flat_map(u16::to_le_bytes).collect(),
            units().flat_map(u16::to_be_bytes).collect(),
        ] {
            assert_eq!(OperatorSeed::read(&text::decode(&bytes).unwrap()).unwrap().public(), seed.public());
        }
    }
}

#[test]
fn the_wrong_kind_of_thing_is_named_and_no_secret_is_shown() {
    let (signing_key, seed) = (AccountSeed::generate(), UserSeed::generate());
    let user = NewUser {
        key: seed.public(),
        account: signing_key.public().into(),
        name: "",
        permissions: &Permissions::default(),
        expires_at: None,
    };
    let jwt = user.sign(&signing_key, 1);
    let (creds, secret) = (Credentials::file(&jwt, &seed), seed.expose());

    assert_eq!(OperatorSeed::read(&secret).unwrap_err().to_string(), "expected an operator seed, found a user seed");
    assert_eq!(
        UserSeed::read(seed.public().as_str()).unwrap_err().to_string(),
        "expected a user seed, found a user public key"
    );
    assert_eq!(Jwt::read(&creds, Kind::Account).unwrap_err().to_string(), "expected an account JWT, found a user JWT");
    assert_eq!(
        Jwt::read(&secret, Kind::Account).unwrap_err().to_string(),
        "expected an account JWT, found a user seed"
    );
    let shown =
        format!("{:?} {} {}", Credentials::read(&creds, &creds).unwrap(), text::quote(&secret), text::scrub(&creds));
    assert!(!shown.contains(secret.as_str()) && !shown.contains(&jwt), "{shown}");
}

#[test]
fn a_secret_that_is_glued_to_other_letters_is_not_quoted() {
    let (seed, key) = (UserSeed::generate().expose(), "ASU".to_owned() + &"A".repeat(53));
    for secret in [seed.as_str(), "eyJzdWIiOiJBRE1WV0NOR0lJVExDQUNHRU9WUDdXSVZDVjZWUUlEQUpV"] {
        assert!(!text::quote(&format!("line\\n{secret}")).contains(secret));
    }
    assert!(text::quote(&key).contains(&key));
}

fn auth_request(account: AccountKey, patch: Value) -> Result<AuthRequest, ClaimError> {
    let server = nkeys::KeyPair::new(nkeys::KeyPairType::Server).unwrap();
    let mut claims = json!({
        "iss": server.public_key(), "sub": account, "aud": "nats-authorization-request", "iat": 100, "exp": 102,
        "nats": {
            "type": "authorization_request", "version": 2, "user_nkey": UserSeed::generate().public(),
            "server_id": {"id": server.public_key()}, "client_info": {"id": 7, "host": "::1", "nonce": "n"},
        },
    });
    merge_patch(&mut claims, &patch);
    AuthRequest::read(&signed(&claims.to_string(), |text| server.sign(text).unwrap()), account)
}

#[test]
fn only_a_servers_own_request_to_this_account_is_read() {
    let (account, other_server) =
        (AccountSeed::generate().public(), nkeys::KeyPair::new(nkeys::KeyPairType::Server).unwrap().public_key());
    let request = auth_request(account, json!({})).unwrap();
    assert_eq!((request.client, request.timeout.as_secs(), request.expires_at), (7, 2, 102));
    for (patch, cause) in [
        (json!({"iss": other_server, "nats": {"server_id": {"id": other_server}}}), "signature"),
        (json!({"nats": {"server_id": {"id": other_server}}}), "iss:"),
        (json!({"aud": "other"}), "aud:"),
        (json!({"sub": AccountSeed::generate().public()}), "sub:"),
        (json!({"exp": null}), "exp:"),
        (json!({"nats": {"type": "user"}}), "nats.type:"),
        (json!({"nats": {"user_nkey": account}}), "a user public key"),
    ] {
        assert!(auth_request(account, patch.clone()).err().unwrap().to_string().contains(cause), "{patch}");
    }
}

#[test]
fn the_first_credential_decides_and_the_sentinels_nkey_is_none() {
    let (signing_key, sentinel, own) =
        (AccountSeed::generate(), UserSeed::generate().public(), UserSeed::generate().public());
    let jwt = NewUser {
        key: sentinel,
        account: signing_key.public().into(),
        name: "",
        permissions: &Permissions::default(),
        expires_at: None,
    }
    .sign_as_bearer(&signing_key, 1);
    let presented = |mut options: Value| {
        options["jwt"] = jwt.clone().into();
        let patch = json!({"nats": {"connect_opts": options, "client_tls": {"verified_chains": [["leaf", "root"]]}}});
        auth_request(signing_key.public(), patch).unwrap().presented
    };
    assert!(matches!(
        presented(json!({"user": "a", "pass": "b", "auth_token": "t", "nkey": own})),
        Presented::Password { .. }
    ));
    assert!(matches!(presented(json!({"user": "a", "auth_token": "t", "nkey": own})), Presented::Token(_)));
    for sig in ["+/8=", "-_8"] {
        assert!(
            matches!(presented(json!({"nkey": own, "sig": sig})), Presented::Nkey { signature, .. } if signature == [0xFB, 0xFF])
        );
    }
    assert!(matches!(presented(json!({"nkey": sentinel})), Presented::Nothing));
    // MQTT's password is the sentinel where the server has no default one.
    assert!(matches!(presented(json!({"user": "cwt_t", "pass": jwt})), Presented::Token(token) if *token == "cwt_t"));
    assert!(matches!(presented(json!({"pass": "cwt_t"})), Presented::Token(_)));
}

#[test]
fn an_nkey_proves_nothing_without_a_nonce() {
    let seed = UserSeed::generate();
    assert!(seed.public().has_signed_nonce("nonce", &seed.sign(b"nonce")));
    assert!(!seed.public().has_signed_nonce("other", &seed.sign(b"nonce")));
    assert!(!seed.public().has_signed_nonce("", &seed.sign(b"")));
}
