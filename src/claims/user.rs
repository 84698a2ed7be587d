//! User JWTs, their permissions, and creds files.

use serde_json::{Value, json};

use super::{
    AccountKey, AccountRef, AccountSeed, ClaimError, Jwt, Kind, UnixTime, UserKey, UserSeed, access::Rights,
    ignored::ignored_permissions, jwt, merge_patch, rules, shape, text::Secret, values::is_blank,
    wildcard_gaps::close_gaps,
};

/// A user JWT with a good signature.
#[derive(Debug, Clone)]
pub struct User {
    pub jwt: Jwt,
    pub key: UserKey,
    pub issuer: AccountKey,
    /// The account that the JWT names. Only that account's signing keys can say whether it is true.
    pub account: AccountKey,
}

impl User {
    pub fn read(text: &str) -> Result<Self, ClaimError> {
        let jwt = Jwt::read(text, Kind::User)?;
        Ok(Self {
            key: jwt.subject()?,
            issuer: jwt.issuer().parse().map_err(|error| ClaimError::invalid("iss", error))?,
            account: jwt.issuer_account().parse().map_err(|error| ClaimError::invalid("issuer_account", error))?,
            jwt,
        })
    }

    /// Its name, or else its key. Anybody can sign a JWT, so a long name is cut.
    pub fn shown_name(&self) -> String {
        match jwt::string(&self.jwt.claims()["name"]) {
            "" => self.key.to_string(),
            name => name.chars().take(256).collect(),
        }
    }

    /// Without any, the account's default permissions apply.
    pub fn has_permissions(&self) -> bool {
        !Rights::of(&self.jwt.claims()["nats"]).is_unrestricted()
    }

    pub(super) fn is_bearer(&self) -> bool {
        self.jwt.claims()["nats"]["bearer_token"] == true
    }

    pub(super) fn has_own_limits(&self) -> bool {
        shape::scoped_user_field_names().any(|name| !is_blank(&self.jwt.claims()["nats"][name]))
    }
}

/// The fields of a user JWT that say what the user may do. The default allows everything.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Permissions(Option<Value>);

impl Permissions {
    /// Takes `pub`, `sub` and `resp`.
    pub fn check(permissions: Value) -> Result<Self, ClaimError> {
        shape::check_permissions(&permissions)?;
        rules::check_permissions("permissions", &permissions)?;
        if let Some(problem) = ignored_permissions("permissions", &permissions).into_iter().next() {
            return Err(ClaimError::Invalid(problem));
        }
        Ok(Self(permissions.is_object().then_some(permissions)))
    }

    pub(super) fn unchecked(fields: Value) -> Self {
        Self(Some(fields))
    }

    /// The same, but it may neither publish nor receive these subjects.
    pub fn denying(self, subjects: &[&str]) -> Self {
        let mut fields = self.0.unwrap_or_default();
        for action in ["pub", "sub"] {
            let denied = jwt::list(&fields[action]["deny"]).iter().cloned().chain(subjects.iter().map(|&it| it.into()));
            fields[action]["deny"] = denied.collect();
        }
        close_gaps(&mut fields);
        Self(Some(fields))
    }

    /// The same, with the right to publish spelled out.
    pub fn allowing_all(self) -> Self {
        let mut fields = self.0.unwrap_or_default();
        fields["pub"]["allow"] = json!([">"]);
        Self(Some(fields))
    }
}

pub struct NewUser<'a> {
    pub key: UserKey,
    pub account: AccountRef,
    pub name: &'a str,
    pub permissions: &'a Permissions,
    pub expires_at: Option<UnixTime>,
}

impl NewUser<'_> {
    pub fn sign(&self, signing_key: &AccountSeed, now: UnixTime) -> String {
        jwt::sign(&self.claims(), signing_key, now)
    }

    /// Whoever has a bearer JWT may connect with it, without its seed.
    pub fn sign_as_bearer(&self, signing_key: &AccountSeed, now: UnixTime) -> String {
        let mut claims = self.claims();
        claims["nats"]["bearer_token"] = true.into();
        jwt::sign(&claims, signing_key, now)
    }

    /// For a server without an operator, which takes the account's name from `aud`.
    pub fn sign_for_named_account(&self, issuer: &AccountSeed, now: UnixTime) -> String {
        let mut claims = self.claims();
        merge_patch(&mut claims, &json!({"aud": self.account, "nats": {"issuer_account": null}}));
        jwt::sign(&claims, issuer, now)
    }

    fn claims(&self) -> Value {
        let mut nats = json!({
            "subs": -1, "data": -1, "payload": -1, "issuer_account": self.account, "type": "user", "version": 2,
        });
        if let Some(permissions) = &self.permissions.0 {
            merge_patch(&mut nats, permissions);
        }
        let mut claims = json!({"name": self.name, "sub": self.key, "nats": nats});
        if let Some(time) = self.expires_at {
            claims["exp"] = time.into();
        }
        claims
    }
}

/// A user JWT and the seed that belongs to it.
#[derive(Debug, Clone)]
pub struct Credentials {
    pub user: User,
    pub seed: UserSeed,
}

impl Credentials {
    /// Each half may be bare, decorated, or a whole creds file.
    pub fn read(jwt: &str, seed: &str) -> Result<Self, ClaimError> {
        let (user, seed) = (User::read(jwt)?, UserSeed::read(seed)?);
        if user.key != seed.public() {
            return Err(ClaimError::Invalid(format!(
                "the JWT is for user {}, and the seed for {}",
                user.key,
                seed.public()
            )));
        }
        Ok(Self { user, seed })
    }

    /// The text of a creds file, as NATS clients read it.
    pub fn file(jwt: &str, seed: &UserSeed) -> Secret {
        let block = |label, content: &str| format!("-----BEGIN {label}-----\n{content}\n------END {label}------\n");
        let seed = Secret::new(block("USER NKEY SEED", &seed.expose()));
        format!(
            "{}\nKeep this file secret: the seed below lets anyone connect as this user.\n\n{}",
            block("NATS USER JWT", jwt),
            *seed
        )
        .into()
    }
}
