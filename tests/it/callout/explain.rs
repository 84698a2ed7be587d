//! `POST /v1/explain`.

use std::collections::BTreeSet;

use super::harness::*;

#[tokio::test]
async fn each_reason_comes_with_a_sentence_and_a_remedy() {
    let (mut site, provider) = (Site::prepare(Setup::plain()), Provider::start(None).await);
    let reading = site.ward.add_token("reading", &["read"]);
    site.up().await;
    let (account, suspended) = (site.account("orders").await, site.api.tenant("billing").await);
    site.api
        .put_role(&account.id, "reader", json!({"grants": [{"service": "orders.*", "access": "call"}]}))
        .await
        .delivered();
    let rules = json!([{"match": {"sub": "nobody"}, "account": account.id}, {"match": {"team": "ops"}, "account": account.id, "role": "reader"}]);
    site.put_issuer("corp", provider.issuer_with(rules)).await.delivered();
    site.ban("dismissed", json!({"issuer": "corp", "subject": "mallory"})).await.delivered();
    site.put_login("idle", &suspended.id, cheap_password()).await.delivered();
    let (revoked, near) =
        (account.user(), site.api.user_with(&account.id, json!({"source_networks": ["10.0.0.0/8"]})).await);
    site.api.revoke(&account.id, &revoked.id).await.delivered();
    site.api.suspend(&suspended.id).await.delivered();
    let edited = |claims: Value| account.signer.sign_jwt(&merged(claims_of(&account.user().jwt), claims));
    let forged = TokenKey::generate(jsonwebtoken::Algorithm::ES256, "other").sign(&provider.claims(json!({})));
    let generation = site.api.account(&account.id).await["generation"].take();

    for (body, reason) in [
        (json!({"jwt": revoked.jwt}), "revoked"),
        (json!({"jwt": edited(json!({"exp": now() - 9}))}), "expired"),
        (json!({"jwt": edited(json!({"nbf": now() + 900}))}), "not_yet_valid"),
        (json!({"jwt": suspended.user.jwt}), "suspended"),
        (json!({"jwt": Account::named("stranger").user().jwt}), "unknown_account"),
        (json!({"jwt": Account { signer: Key::account(), ..account.clone() }.user().jwt}), "unknown_signer"),
        (json!({"jwt": "nonsense"}), "invalid_token"),
        (json!({"jwt": near.jwt, "address": "192.0.2.1"}), "not_allowed"),
        (json!({"jwt": account.user().jwt, "connection_type": "MQTT"}), "no_jetstream"),
        (json!({"jwt": site.sentinel.jwt}), "no_credential"),
        (json!({"token": provider.token(colleague("mallory"))}), "banned"),
        (json!({"token": provider.token(json!({}))}), "no_rule"),
        (json!({"token": provider.token(json!({"exp": now() - 9}))}), "expired"),
        (json!({"token": forged}), "unknown_signer"),
        (json!({"token": "cwt_wrong"}), "unknown_login"),
        (json!({"name": "idle", "password": "wrong"}), "wrong_secret"),
        (json!({"name": "idle", "password": PASSWORD}), "suspended"),
    ] {
        let answer = site.explain(merged(body, json!({"publish": ["a"]}))).await;
        assert_eq!(
            (&answer["admitted"], text(&answer["reason"]), &answer["publish"]),
            (&json!(false), reason, &json!({"a": false})),
            "{answer}"
        );
        assert!(!text(&answer["detail"]).is_empty() && !text(&answer["remedy"]).is_empty());
    }

    let asked = json!({"jwt": site.sentinel.jwt, "token": provider.token(colleague("alice")), "publish": ["orders.new", "other"], "subscribe": ["_INBOX.x"]});
    let answer = site.explain(asked).await;
    let expected = json!({
        "admitted": true, "account": account.id, "identity": "issuer/corp/alice", "issuer": "corp", "rule": 1, "role": "reader",
        "publish": {"orders.new": true, "other": false}, "subscribe": {"_INBOX.x": false},
    });
    assert_eq!(merged(answer.clone(), json!({})), merged(answer.clone(), expected));
    assert!(answer["reason"].is_null() && answer["inbox_prefix"].is_string());
    assert_mentions(&site.explain(json!({"jwt": near.jwt})).await["warnings"], "10.0.0.0/8");

    reading.post("/v1/explain", json!({"token": "a"})).await.problem(403, "forbidden");
    for wrong in [
        json!({}),
        json!({"name": "a"}),
        json!({"password": 73110442, "name": "a"}),
        json!({"token": "a", "publish": ["a b"]}),
    ] {
        assert!(!site.api.post("/v1/explain", wrong).await.problem(400, "malformed").to_string().contains("73110442"));
    }
    assert_eq!(site.api.account(&account.id).await["generation"], generation);
    assert_eq!(site.api.get("/v1/denials").await.ok()["denials"], json!([]));
}

#[tokio::test]
async fn passwords_cannot_be_guessed_faster_through_explain() {
    let site = Site::start(Setup::plain()).await;
    site.put_login("app", &site.account("orders").await.id, cheap_password()).await.delivered();
    let mut guesses = 0;

    eventually("the guesser is throttled", async || {
        guesses += 1;
        let guess = json!({"name": "app", "password": format!("guess-{guesses}"), "address": format!("10.0.0.{}", guesses % 200)});
        site.explain(guess).await["reason"] == "throttled"
    })
    .await;

    assert!(guesses > 20);
    site.enter(&site.password("app", PASSWORD).at_address(1)).await;
    let is_shared = async || {
        guesses += 1;
        site.explain(json!({"name": "app", "password": format!("guess-{guesses}")})).await;
        !site.admits(&site.password("app", PASSWORD)).await
    };
    eventually("clients at the guesser's address are throttled too", is_shared).await;
    site.api.get_when("/v1/audit?limit=1000", |trail| column(&trail["entries"], "action").contains(&"explain")).await;
}

on!(explain_agrees_with_a_server_on_generated_users: one_url);
async fn explain_agrees_with_a_server_on_generated_users(setup: Setup) {
    let site = Site::start(setup).await;
    let number = |name: &str, default: u64| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let (first, mut seen) = (number("DIFFERENTIAL_SEED", 0), BTreeSet::new());
    for seed in first..first + number("DIFFERENTIAL_CASES", 120).div_ceil(USERS) {
        let mut world = World::generate(&site, seed).await;
        let mut clients = Vec::new();
        for n in 0..USERS {
            clients.push(world.client(&site, &format!("u{seed}x{n}")).await);
        }
        site.push(world.account.revise()).await.delivered();
        for (credential, presented) in clients {
            let [publish, subscribe] = [false, true].map(|wild| Vec::from_iter((0..12).map(|_| world.probe(wild))));
            let body = merged(presented, json!({"publish": publish, "subscribe": subscribe, "address": "127.0.0.1"}));
            let (answer, guest) = (site.explain(body).await, credential.attempt(&site.nats[0]).await);
            // A server lets a user without subscriptions in, and closes it a moment later.
            if answer["detail"].to_string().contains("subscriptions") {
                if let Ok(mut guest) = guest {
                    guest.wait_until_dropped().await;
                }
                continue;
            }
            let case = format!("seed {seed}: {answer} for {} in {}", credential.options, world.account.claims);
            assert_eq!(answer["admitted"], guest.is_ok(), "{case}");
            seen.insert(answer["reason"].to_string());
            let Ok(mut guest) = guest else { continue };
            for subject in &publish {
                assert_eq!(answer["publish"][subject], guest.may_publish(subject).await, "publish {subject}, {case}");
                seen.insert(format!("publish {}", answer["publish"][subject]));
            }
            for subject in &subscribe {
                assert_eq!(
                    answer["subscribe"][subject],
                    guest.may_subscribe(subject).await,
                    "subscribe {subject}, {case}"
                );
                seen.insert(format!("subscribe {}", answer["subscribe"][subject]));
            }
        }
    }
    let kinds = [
        "null",
        "revoked",
        "expired",
        "unknown_signer",
        "not_allowed",
        "publish true",
        "publish false",
        "subscribe true",
        "subscribe false",
    ];
    assert!(kinds.iter().all(|kind| seen.iter().any(|one| one.contains(kind))), "{seen:?}");
}

const USERS: u64 = 12;

/// An account with default permissions, a scoped key of its own and a role.
struct World {
    random: Random,
    account: Account,
    scoped: Key,
}

impl World {
    async fn generate(site: &Site, seed: u64) -> Self {
        let mut world =
            Self { random: Random(seed), account: Account::named(&format!("a{seed}")), scoped: Key::account() };
        let placeholders = ["{{name()}}", "{{tag(team)}}", "{{account-tag(zone)}}", "{{account-name()}}"];
        let template = merged(world.permissions(&placeholders), json!({"subs": -1, "data": -1, "payload": -1}));
        let (defaults, scope) =
            (world.permissions(&[]), json!({"kind": "user_scope", "key": world.scoped.public(), "template": template}));
        let nats = &mut world.account.claims["nats"];
        nats["signing_keys"].as_array_mut().unwrap().push(scope);
        (nats["default_permissions"], nats["tags"]) = (defaults, json!(["zone:a", "zone:c"]));
        site.push(&world.account).await.delivered();
        let role = std::iter::repeat_with(|| json!({"permissions": world.permissions(&["{{tag(team)}}"])}));
        let role = role.take(100).find(|role| !role.to_string().contains("}}.{{")).unwrap();
        site.api.put_role(&world.account.id, "role", role).await.delivered();
        world
    }

    /// How it logs in, and what `explain` is told of that.
    async fn client(&mut self, site: &Site, name: &str) -> (Credential, Value) {
        let (kind, id) = (self.random.below(8), self.account.id.clone());
        let access = match kind % 2 {
            0 => json!({"role": "role", "tags": ["team:a", format!("team:{}", self.pick(&["b", "c"]))]}),
            _ => json!({"permissions": self.permissions(&[])}),
        };
        let user = match kind {
            0 | 1 => {
                let token =
                    site.put_login(name, &id, merged(access, json!({"token": true}))).await.delivered()["token"].take();
                return (site.token(text(&token)), json!({"token": token}));
            }
            2 | 3 => site.api.user_with(&id, access).await,
            _ => self.foreign_user(kind < 6),
        };
        if self.random.below(4) == 0 {
            let time = claims_of(&user.jwt)["iat"].as_i64().unwrap() + self.random.below(3) as i64 - 1;
            self.account.claims["nats"]["revocations"][&user.id] = json!(time);
        }
        (Credential::of(json!({"jwt": user.jwt})).signed_by(user.key.as_ref().unwrap()), json!({"jwt": user.jwt}))
    }

    fn foreign_user(&mut self, is_scoped: bool) -> User {
        let (key, tags) = (Key::user(), [json!([]), json!(["team:a"]), json!(["team:b", "team:c"])]);
        let own = if is_scoped {
            json!({})
        } else {
            merged(self.permissions(&[]), json!({"subs": -1, "data": -1, "payload": -1}))
        };
        let nats = merged(
            own,
            json!({"type": "user", "version": 2, "issuer_account": self.account.id, "tags": self.pick(&tags)}),
        );
        let mut claims = json!({"iat": now() - 60, "name": self.pick(&["a", "b"]), "sub": key.public(), "nats": nats});
        let mut signer = if is_scoped { self.scoped.clone() } else { self.account.signer.clone() };
        match self.random.below(14) {
            0 => claims["exp"] = json!(now() - 30),
            1 => claims["exp"] = json!(now() + 3000),
            2 => claims["nbf"] = json!(now() + 3000),
            3 => claims["nats"]["src"] = json!([self.pick(&["10.0.0.0/8", "127.0.0.0/8"])]),
            4 | 5 => claims["nats"]["allowed_connection_types"] = json!([self.pick(&["MQTT", "standard"])]),
            6 => signer = Key::account(),
            7 => signer = self.account.identity.clone(),
            _ => {}
        }
        User { id: key.public(), jwt: signer.sign_jwt(&claims), key: Some(key) }
    }

    fn permissions(&mut self, placeholders: &[&str]) -> Value {
        let (mut permissions, tokens) = (json!({}), [&["a", "b", "c", "*"], placeholders].concat());
        for (action, rule) in [("pub", "allow"), ("pub", "deny"), ("sub", "allow"), ("sub", "deny")] {
            let count = self.random.below(5).saturating_sub(if rule == "deny" { 3 } else { 1 });
            if count > 0 {
                permissions[action][rule] = (0..count).map(|_| self.subject(&tokens, true)).collect();
            }
        }
        if self.random.below(8) == 0 {
            permissions["resp"] = json!({"max": 1, "ttl": 0});
        }
        permissions
    }

    fn probe(&mut self, has_wildcards: bool) -> String {
        self.subject(if has_wildcards { &["a", "b", "c", "*"] } else { &["a", "b", "c"] }, has_wildcards)
    }

    fn subject(&mut self, tokens: &[&str], may_end_open: bool) -> String {
        let mut subject: Vec<&str> = (0..=self.random.below(2)).map(|_| self.pick(tokens)).collect();
        if may_end_open && self.random.below(3) == 0 {
            *subject.last_mut().unwrap() = ">";
        }
        subject.join(".")
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.random.below(choices.len())].clone()
    }
}
