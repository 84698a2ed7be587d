//! Account claims from a seed: plausible ones, with up to two values then replaced by odd ones.

use super::harness::*;

pub struct Generator {
    random: Random,
    /// Accounts that export everything.
    pub exporters: [Account; 2],
    operator: Key,
}

impl Generator {
    pub fn new(operator: Key) -> Self {
        let exporters = ["first", "second"].map(|name| {
            let mut exporter = Account::named(name);
            exporter.claims["nats"]["exports"] =
                json!([{"subject": ">", "type": "stream"}, {"subject": ">", "type": "service"}]);
            exporter
        });
        Self { random: Random(0), exporters, operator }
    }

    /// A seed gives the same claims in every run, but for their keys.
    pub fn account(&mut self, seed: u64) -> Account {
        self.random = Random(seed);
        let mut account = Account::named("generated");
        let id = account.id.clone();
        let nats = &mut account.claims["nats"];
        for _ in 0..=self.random.below(2) {
            match self.random.below(12) {
                0..=2 => nats["imports"] = self.some(|this| this.import(&id)),
                3..=4 => nats["exports"] = self.some(Self::export),
                5 => merge(&mut nats["limits"], self.limits()),
                6 => nats["signing_keys"] = self.some(Self::signing_key),
                7 => nats["default_permissions"] = self.permissions(),
                8 => nats["mappings"] = json!({self.subject(): self.some(Self::destination)}),
                9 => nats["info_url"] = self.link().into(),
                10 => nats["authorization"] = self.authorization(),
                _ => merge(nats, self.sundries()),
            }
        }
        if self.chance(10) {
            // Version 1.
            account.claims["type"] = json!("account");
            account.claims["issuer_account"] = if self.chance(5) { self.odd() } else { Value::Null };
        }
        for _ in 0..self.random.below(5).saturating_sub(2) {
            self.spoil(&mut account.claims["nats"]);
        }
        if self.chance(20) {
            let field = self.one_of(&["exp", "nbf", "aud", "name", "tags", "Name", "unknown"]);
            account.claims[field] = self.odd();
        }
        account
    }

    fn import(&mut self, importer: &str) -> Value {
        let (exporter, kind, subject) = (self.exporters[self.random.below(2)].clone(), self.kind(), self.subject());
        let mut import = json!({"subject": subject, "type": kind, "account": exporter.id});
        match self.random.below(8) {
            0 => import["to"] = self.subject().into(),
            1 => import["local_subject"] = self.subject().into(),
            2..=3 => {
                let stand_in = self.one_of(&["*", "$1", "$1", "$2", "$0", "$-1", "$+1", "$", "{{wildcard(1)}}"]);
                import["local_subject"] = format!("local.{}", subject.replace('*', stand_in)).into();
            }
            4 => import[self.one_of(&["share", "allow_trace"])] = true.into(),
            5 if self.chance(4) => import["account"] = importer.into(),
            _ => {}
        }
        if self.chance(3) {
            let granted = if self.chance(4) { self.subject() } else { subject };
            let mut claims = json!({"sub": importer, "iat": 1, "nats": {"subject": granted}});
            let named = if self.chance(4) {
                merge(&mut claims["nats"], json!({"type": kind, "max": 1, "payload": 1, "src": "10.0.0.0/8"}));
                claims["type"] = json!("activation");
                &mut claims
            } else {
                merge(&mut claims["nats"], json!({"kind": kind, "type": "activation", "version": 2}));
                &mut claims["nats"]
            };
            let issuers = [&exporter.identity, &exporter.identity, &exporter.signer, &self.operator.clone()];
            let issuer = issuers[self.random.below(issuers.len())].clone();
            named["issuer_account"] = self.one_of(&[&exporter.id, &exporter.id, "", &issuer.public()]).into();
            if self.chance(3) {
                self.spoil(&mut claims);
            }
            import["token"] = sign(&issuer, &claims).into();
        }
        import
    }

    fn export(&mut self) -> Value {
        let mut export = json!({"subject": self.subject(), "type": self.kind()});
        let (field, value) = match self.random.below(14) {
            0 => ("response_type", self.one_of(&["Singleton", "Stream", "Chunked", "stream"]).into()),
            1 => ("response_threshold", self.number()),
            2 => ("service_latency", json!({"sampling": self.number(), "results": self.subject()})),
            3 => ("service_latency", json!({"sampling": self.one_of(&["headers", "HEADERS", "50"]), "results": "r"})),
            4 => ("account_token_position", self.random.below(4).into()),
            5 => (self.one_of(&["token_req", "advertise", "allow_trace"]), true.into()),
            6 => ("revocations", json!({"*": self.number()})),
            7 => ("info_url", self.link().into()),
            _ => ("name", "plain".into()),
        };
        export[field] = value;
        export
    }

    fn limits(&mut self) -> Value {
        let counted = self.one_of(&["imports", "exports", "conn", "subs", "payload", "data", "leaf", "disk_storage"]);
        let mut limits = json!({counted: self.number(), "wildcards": self.chance(2)});
        if self.chance(3) {
            limits["tiered_limits"] = json!({self.one_of(&["R1", "R3", ""]): {"mem_storage": self.number()}});
        }
        limits
    }

    fn signing_key(&mut self) -> Value {
        let key = if self.chance(10) { Key::user() } else { Key::account() }.public();
        if self.chance(3) {
            return key.into();
        }
        let mut template = self.permissions();
        template[self.one_of(&["subs", "data", "payload"])] = self.number();
        template["src"] = if self.chance(2) { json!("10.0.0.0/8,nonsense") } else { json!(["::1/128"]) };
        template["times"] = json!([{"start": "08:00:00", "end": "25:00:00"}]);
        json!({"kind": "user_scope", "key": key, "role": "role", "template": template})
    }

    fn permissions(&mut self) -> Value {
        let entries = self.some(|this| (this.subject() + this.one_of(&["", "", "", "", "", " q", " q r", " "])).into());
        let rule = json!({self.one_of(&["allow", "deny"]): entries});
        json!({self.one_of(&["pub", "sub"]): rule, "resp": {"max": self.number(), "ttl": self.number()}})
    }

    fn destination(&mut self) -> Value {
        let function = ["", "", "", ".$1", ".$0", ".{{wildcard(0)}}", ".{{partition(0,1)}}", ".{{split(9,-)}}"];
        json!({
            "subject": self.subject() + self.one_of(&function),
            "weight": self.one_of(&[0, 1, 10, 30, 50, 100, 101, 200, 256]),
            "cluster": self.one_of(&["", "", "east", "west"]),
        })
    }

    fn authorization(&mut self) -> Value {
        let (user, account, xkey) = (Key::user().public(), Key::account().public(), nkeys::XKey::new().public_key());
        json!({
            "auth_users": self.some(|this| this.one_of(&[&user, &user, &user, &user, &account]).as_str().into()),
            "allowed_accounts": self.some(|this| this.one_of(&[&account, &account, "*", &user]).into()),
            "xkey": self.one_of(&["", &xkey, &xkey, &account]),
        })
    }

    fn sundries(&mut self) -> Value {
        match self.random.below(4) {
            0 => json!({"trace": {"dest": self.subject(), "sampling": self.number()}}),
            1 => json!({"cluster_traffic": self.one_of(&["system", "owner", "Owner"]), "tags": ["a"]}),
            2 => json!({"description": "d".repeat(self.one_of(&[1, 8192, 8193]))}),
            _ => json!({"revocations": {self.one_of(&["*", "nobody", &Key::user().public()]): self.number()}}),
        }
    }

    fn link(&mut self) -> String {
        let parts: [&[&str]; 5] = [
            &["https://", "x-1+.://", "http:", "http:a://", "//", "1a://", " http://", "http:/"],
            &["", "u:p@", "u@v@", "é@", "%41@", "%4@", "[@", "a b@"],
            &[
                "example.com",
                "",
                "é.example",
                "[::1]",
                "[::1",
                "[a]",
                "a]",
                "1.2.3.999",
                "a_b!",
                "%61",
                "%c3%a9",
                "a|b",
            ],
            &["", ":80", ":", ":99999", ":x", ":1:2"],
            &["", "/a b", "/%zz", "?%zz", "#%zz", "#a#b", "/\\", "/\t", "#\t", "?://b"],
        ];
        parts.map(|choices| if self.chance(3) { self.one_of(choices) } else { choices[0] }).concat()
    }

    fn subject(&mut self) -> String {
        let odd = ["", " ", "a b", "\t", ">", "a*", "$1", "é", "$SYS", "\0"];
        let token =
            |this: &mut Self| if this.chance(40) { this.one_of(&odd) } else { this.one_of(&["a", "b", "c", "*"]) };
        let tokens: Vec<_> = (0..=self.random.below(3)).map(|_| token(self)).collect();
        tokens.join(".") + if self.chance(6) { ".>" } else { "" }
    }

    fn kind(&mut self) -> &'static str {
        self.one_of(&["stream", "service"])
    }

    fn number(&mut self) -> Value {
        let edges = [-2, 101, 1 << 31, 1 << 32, (1 << 53) + 1, i64::MAX - 512, i64::MAX - 511, i64::MAX, i64::MIN];
        if self.chance(3) { self.one_of(&edges) } else { self.one_of(&[-1, 0, 1, 2, 100]) }.into()
    }

    /// Replaces a value somewhere below, removes it, or spells its name in upper case.
    fn spoil(&mut self, value: &mut Value) {
        let child = match value {
            Value::Array(items) if !items.is_empty() => {
                let index = self.random.below(items.len());
                &mut items[index]
            }
            Value::Object(members) if !members.is_empty() => {
                // What was generated comes last, and is more worth spoiling than what every account has.
                let index = self.random.below(members.len()).max(self.random.below(members.len()));
                let name = members.keys().nth(index).unwrap().clone();
                match self.random.below(12) {
                    0 => return drop(members.shift_remove(&name)),
                    1 => members.entry(name.to_uppercase()).or_insert(Value::Null),
                    _ => &mut members[&name],
                }
            }
            other => return *other = self.odd(),
        };
        if self.chance(6) { *child = self.odd() } else { self.spoil(child) }
    }

    fn odd(&mut self) -> Value {
        let odd = json!([null, true, "", "text", 1.5, 2.0, u64::MAX, [], [null], ["a"], [1], {}, {"a": 1}]);
        if self.chance(4) { self.number() } else { odd[self.random.below(list(&odd).len())].clone() }
    }

    fn some(&mut self, mut make: impl FnMut(&mut Self) -> Value) -> Value {
        (0..=self.random.below(3)).map(|_| make(self)).collect()
    }

    fn one_of<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.below(choices.len())]
    }

    fn chance(&mut self, one_in: usize) -> bool {
        self.random.below(one_in) == 0
    }
}

/// A `type` at the top selects version 1, whose signature covers the payload alone.
pub fn sign(issuer: &Key, claims: &Value) -> String {
    let jwt = issuer.sign_jwt(claims);
    if claims["type"].as_str().is_none_or(str::is_empty) {
        return jwt;
    }
    let parts: Vec<_> = jwt.split('.').collect();
    format!("{}.{}.{}", parts[0], parts[1], issuer.signature(parts[1]))
}
