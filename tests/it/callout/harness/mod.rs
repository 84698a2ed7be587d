//! The rig with an auth callout, in either mode.

mod guest;
mod leaf;
mod pki;
mod provider;

use std::ops::{Deref, DerefMut};

use nkeys::XKey;

pub use self::{guest::*, leaf::*, pki::*, provider::*};
pub use crate::rig::*;

pub const PASSWORD: &str = "correct-horse-7e2b4d";

pub struct Site {
    rig: Rig,
    pub callout: Account,
    pub responder: User,
    pub sentinel: User,
}

impl Site {
    pub async fn start(setup: Setup) -> Self {
        let mut site = Self::prepare(setup);
        site.up().await;
        site
    }

    /// Makes keys and files, with an xkey, and starts nothing.
    pub fn prepare(setup: Setup) -> Self {
        let (mut rig, mut callout, xkey) = (Rig::prepare(setup), Account::named("CALLOUT"), XKey::new());
        let responder = user_of(&callout, json!({}));
        let sentinel = user_of(&callout, json!({"bearer_token": true, "pub": {"deny": [">"]}, "sub": {"deny": [">"]}}));
        callout.claims["nats"]["authorization"] =
            json!({"auth_users": [responder.id], "allowed_accounts": ["*"], "xkey": xkey.public_key()});
        if !setup.has_operator {
            return Self { callout: rig.nats.conf.account("AUTH"), rig, responder, sentinel };
        }
        rig.folder.write("callout.creds", responder.creds());
        rig.folder.write("callout.nk", callout.signer.seed());
        rig.folder.write("callout.xk", xkey.seed().unwrap());
        let cluster = &mut rig.ward.config["clusters"]["main"];
        cluster["preload"].as_array_mut().unwrap().push(json!("callout.jwt"));
        cluster["callout"] =
            json!({"creds_file": "callout.creds", "issuer_seed_file": "callout.nk", "xkey_seed_file": "callout.xk"});
        let site = Self { rig, callout, responder, sentinel };
        site.write_callout_account();
        site
    }

    pub fn write_callout_account(&self) {
        if self.nats.setup.has_operator {
            self.folder.write("callout.jwt", self.sign(&self.callout));
        }
    }

    /// For the next start of the servers and of claimward.
    pub fn remove_xkey(&mut self) {
        self.ward.unset("/clusters/main/callout", "xkey_seed_file");
        match self.nats.setup.has_operator {
            true => merge(&mut self.callout.claims["nats"]["authorization"], json!({"xkey": null})),
            false => merge(&mut self.nats.conf.callout, json!({"xkey": null})),
        }
    }

    pub async fn up(&mut self) {
        self.write_callout_account();
        self.rig.up().await;
        self.wait_for_responder().await;
    }

    /// A request that a server sends before it has heard of the responder is lost.
    pub async fn wait_for_responder(&self) {
        self.status_when(|status| status["callout"]["connected"] == true).await;
        for server in self.nats.running() {
            eventually("the server knows the responder", async || {
                let known = json!([server.monitor("/connz?subs=1").await, server.monitor("/routez?subs=1").await]);
                known.to_string().contains("$SYS.REQ.USER.AUTH")
            })
            .await;
        }
    }

    pub async fn put_login(&self, name: &str, account: &str, mut body: Value) -> Reply {
        body["account"] = json!(account);
        self.api.send("PUT", &format!("/v1/logins/{name}"), body).await
    }

    pub async fn password_login(&self, name: &str, account: &str) -> Credential {
        self.put_login(name, account, json!({"password": PASSWORD})).await.delivered();
        self.password(name, PASSWORD)
    }

    pub async fn token_login(&self, name: &str, account: &str) -> Credential {
        self.token(text(&self.put_login(name, account, json!({"token": true})).await.delivered()["token"]))
    }

    pub async fn put_issuer(&self, name: &str, body: Value) -> Reply {
        self.api.send("PUT", &format!("/v1/issuers/{name}"), body).await
    }

    /// Makes a provider the issuer `name`, with one rule, and returns one of its tokens.
    pub async fn oidc_login(&self, name: &str, provider: &Provider, account: &str) -> Credential {
        self.put_issuer(name, provider.issuer_for(account)).await.ok();
        self.token(&provider.token(json!({})))
    }

    pub async fn ban(&self, name: &str, body: Value) -> Reply {
        self.api.send("PUT", &format!("/v1/bans/{name}"), body).await
    }

    pub async fn explain(&self, body: Value) -> Value {
        self.api.post("/v1/explain", body).await.ok()
    }

    /// Logs in with a token of the provider's that has these claims.
    pub fn bearing(&self, provider: &Provider, claims: Value) -> Credential {
        self.token(&provider.token(claims))
    }

    /// Without an operator there is no sentinel, so this is nothing at all.
    pub fn sentinel_alone(&self) -> Credential {
        Credential::of(if self.nats.setup.has_operator { json!({"jwt": self.sentinel.jwt}) } else { json!({}) })
    }

    /// As stock clients send a sentinel's creds.
    pub fn signing_sentinel(&self) -> Credential {
        let key = self.sentinel.key.iter().filter(|_| self.nats.setup.has_operator);
        key.fold(self.sentinel_alone(), Credential::signed_by)
    }

    pub fn password(&self, name: &str, password: &str) -> Credential {
        self.sentinel_alone().with("user", name).with("pass", password)
    }

    pub fn token(&self, token: &str) -> Credential {
        self.sentinel_alone().with("auth_token", token)
    }

    pub async fn enter(&self, credential: &Credential) -> Guest {
        credential.enter(&self.nats[0]).await
    }

    pub async fn enter_everywhere(&self, credential: &Credential) -> Vec<Guest> {
        let mut guests = Vec::new();
        for server in self.nats.running() {
            guests.push(credential.enter(server).await);
        }
        guests
    }

    pub async fn admits(&self, credential: &Credential) -> bool {
        credential.attempt(&self.nats[0]).await.is_ok()
    }

    /// The account and name under which the first server lists a connection.
    pub async fn identity(&self, guest: &Guest) -> [String; 2] {
        let connz = self.nats[0].monitor(&format!("/connz?auth=1&cid={}", guest.id)).await;
        ["account", "authorized_user"].map(|field| text(&connz["connections"][0][field]).to_owned())
    }

    /// The denials so far for any of some reasons, given as `one|other`.
    pub async fn denials(&self, reasons: &str) -> f64 {
        let mut sum = 0.0;
        for reason in reasons.split('|') {
            sum += self.ward.metric("claimward_callout_denials_total", &[&format!("reason={reason}")]).await;
        }
        sum
    }

    /// An `-ERR` and a counted denial together tell an answer from the server's timeout.
    pub async fn assert_denied(&self, credential: &Credential, reasons: &str) {
        let before = self.denials(reasons).await;
        let Err(said) = credential.attempt(&self.nats[0]).await else {
            panic!("admitted instead of {reasons}: {}", credential.options);
        };
        assert!(said.contains("Authorization Violation"), "closed without a refusal for {reasons}: {said:?}");
        let what = format!("{reasons} is counted for {}", credential.options);
        eventually(&what, async || self.denials(reasons).await > before).await;
    }
}

impl Deref for Site {
    type Target = Rig;

    fn deref(&self) -> &Rig {
        &self.rig
    }
}

impl DerefMut for Site {
    fn deref_mut(&mut self) -> &mut Rig {
        &mut self.rig
    }
}

/// The cheapest hash there is, for stories about something other than hashing.
pub fn cheap_password() -> Value {
    json!({"password_hash": bcrypt::hash(PASSWORD, 4).unwrap()})
}

/// Signed by the account's identity, so that it outlives the account's signing keys.
fn user_of(account: &Account, mut nats: Value) -> User {
    merge(&mut nats, json!({"type": "user", "version": 2, "subs": -1, "data": -1, "payload": -1}));
    let key = Key::user();
    let jwt = account.identity.sign_jwt(&json!({"iat": now(), "sub": key.public(), "nats": nats}));
    User { id: key.public(), jwt, key: Some(key) }
}

/// Sets an object's fields, and removes those given as null.
pub fn merge(object: &mut Value, fields: Value) {
    let object = object.as_object_mut().unwrap();
    object.extend(fields.as_object().unwrap().clone());
    object.retain(|_, value| !value.is_null());
}

pub fn merged(mut object: Value, fields: Value) -> Value {
    merge(&mut object, fields);
    object
}
