//! The auth callout's request and response.

use std::{sync::Arc, time::Duration};

use data_encoding::{BASE64_NOPAD, BASE64URL_NOPAD};
use serde_json::json;

use super::{
    AccountKey, AccountSeed, ClaimError, ConnectionType, CurveKey, CurveSeed, Jwt, SharedKey, UnixTime, UserKey,
    jwt::{self, integer, string},
    text::{Secret, looks_like_jwt},
};

/// Of a generated token. It lets secret scanners know one.
pub const TOKEN_PREFIX: &str = "cwt_";

/// A server's question whether a client may connect.
pub struct AuthRequest {
    pub server: String,
    pub server_name: String,
    pub server_version: String,
    /// The connection's id on that server.
    pub client: u64,
    /// What the client calls itself.
    pub client_name: String,
    /// `None` is a type that a newer server may bring.
    pub connection_type: Option<ConnectionType>,
    pub address: String,
    /// The key that the answer's user JWT must be for. It is new for each request.
    pub user: UserKey,
    /// By the server's clock, which is the one that ends a connection.
    pub issued_at: UnixTime,
    pub expires_at: UnixTime,
    /// How long the server waits in all.
    pub timeout: Duration,
    pub presented: Presented,
    /// The leaf of a chain that the server has verified, as PEM.
    pub certificate: Option<String>,
}

/// The first credential that the client sent, in this order. It has no `Debug`.
pub enum Presented {
    Password {
        name: String,
        password: Secret,
    },
    Token(Secret),
    /// The server has not checked the signature.
    Nkey {
        key: String,
        nonce: String,
        signature: Vec<u8>,
    },
    /// Its certificate may be its credential.
    Nothing,
}

/// Why a message is not a server's request to this callout.
#[derive(Debug, thiserror::Error)]
pub enum RequestFault {
    #[error("{0}")]
    Xkey(&'static str),
    #[error(transparent)]
    Claims(#[from] ClaimError),
}

impl AuthRequest {
    /// Also returns the key to seal the answer with, if the request was sealed.
    pub fn open(
        message: &[u8],
        sender_xkey: Option<&str>,
        xkey: Option<&CurveSeed>,
        shared_key: impl FnOnce(&CurveSeed, CurveKey) -> Arc<SharedKey>,
        subject: AccountKey,
    ) -> Result<(Self, Option<Arc<SharedKey>>), RequestFault> {
        match (xkey, sender_xkey) {
            (None, None) => {
                let token = str::from_utf8(message).map_err(|_| ClaimError::Invalid("it is not text".into()))?;
                Ok((Self::read(token, subject)?, None))
            }
            (None, Some(_)) => Err(RequestFault::Xkey("it is sealed, and there is no xkey_seed_file")),
            (Some(_), None) => Err(RequestFault::Xkey("it is not sealed, although an xkey is configured")),
            (Some(ours), Some(sender)) => {
                let theirs = sender.parse().map_err(|_| RequestFault::Xkey("its sender's xkey is not one"))?;
                let shared_key = shared_key(ours, theirs);
                let token = shared_key.open(message).ok_or(RequestFault::Xkey("it is sealed for another xkey"))?;
                Ok((Self::read(&token, subject)?, Some(shared_key)))
            }
        }
    }

    /// `subject` is the callout account or, without an operator, the callout's issuer.
    pub fn read(token: &str, subject: AccountKey) -> Result<Self, ClaimError> {
        let jwt = Jwt::verify(token)?;
        let (claims, nats) = (jwt.claims(), &jwt.claims()["nats"]);
        for (holds, field) in [
            (nats["type"] == "authorization_request", "nats.type"),
            (claims["aud"] == "nats-authorization-request", "aud"),
            (claims["sub"] == subject.as_str(), "sub"),
            (jwt.issuer().starts_with('N') && nats["server_id"]["id"] == jwt.issuer(), "iss"),
            (integer(&claims["exp"]) > 0, "exp"),
            (nats["client_info"]["id"].is_u64(), "nats.client_info.id"),
        ] {
            if !holds {
                return Err(ClaimError::invalid(field, "is not that of a server's request to this callout"));
            }
        }

        let option = |name: &str| Some(string(&nats["connect_opts"][name])).filter(|value| !value.is_empty());
        // Clients send the sentinel's nkey beside their own credential.
        let sentinel = || option("jwt").and_then(|token| jwt::payload(token).ok()).unwrap_or_default();
        let presented = if let (Some(name), Some(password)) = (option("user"), option("pass")) {
            // Without a default sentinel, an MQTT client's password is the sentinel, and only its user name is free.
            match option("jwt") == Some(password) && looks_like_token(name) {
                true => Presented::Token(name.trim().to_owned().into()),
                false => Presented::Password { name: name.to_owned(), password: password.to_owned().into() },
            }
        } else if let Some(token) = option("auth_token").or(option("pass").filter(|text| looks_like_token(text))) {
            Presented::Token(token.trim().to_owned().into())
        } else if let Some(key) = option("nkey").filter(|key| sentinel()["sub"] != *key) {
            let encoded = option("sig").unwrap_or_default().trim_end_matches('=').as_bytes();
            let signature =
                BASE64URL_NOPAD.decode(encoded).or_else(|_| BASE64_NOPAD.decode(encoded)).unwrap_or_default();
            Presented::Nkey { key: key.to_owned(), nonce: string(&nats["client_info"]["nonce"]).to_owned(), signature }
        } else {
            Presented::Nothing
        };
        let expires_at = integer(&claims["exp"]);
        Ok(Self {
            server: jwt.issuer().to_owned(),
            client: nats["client_info"]["id"].as_u64().unwrap_or_default(),
            client_name: option("name").unwrap_or_default().to_owned(),
            server_version: string(&nats["server_id"]["version"]).to_owned(),
            server_name: string(&nats["server_id"]["name"]).to_owned(),
            connection_type: ConnectionType::as_shown(
                string(&nats["client_info"]["kind"]),
                string(&nats["client_info"]["type"]),
            ),
            address: string(&nats["client_info"]["host"]).to_owned(),
            user: string(&nats["user_nkey"]).parse()?,
            issued_at: jwt.issued_at(),
            expires_at,
            timeout: Duration::from_secs(expires_at.saturating_sub(jwt.issued_at()).clamp(1, 30).unsigned_abs()),
            presented,
            certificate: nats["client_tls"]["verified_chains"][0][0].as_str().map(str::to_owned),
        })
    }

    pub fn is_leaf_node(&self) -> bool {
        self.connection_type == Some(ConnectionType::Leafnode)
    }

    /// `verdict` is the user's JWT, or a reason that goes to the server's log and never to the client.
    pub fn answer(
        &self,
        verdict: Result<&str, &str>,
        subject: AccountKey,
        issuer: &AccountSeed,
        now: UnixTime,
    ) -> String {
        let mut nats = json!({"type": "authorization_response", "version": 2});
        match verdict {
            Ok(user) => nats["jwt"] = user.into(),
            Err(reason) => nats["error"] = reason.into(),
        }
        if issuer.public() != subject {
            nats["issuer_account"] = subject.as_str().into();
        }
        jwt::sign(&json!({"sub": self.user, "aud": self.server, "nats": nats}), issuer, now)
    }
}

/// Whether it has the form of a generated token or of an OIDC token.
pub fn looks_like_token(text: &str) -> bool {
    text.trim_start().starts_with(TOKEN_PREFIX) || looks_like_jwt(text.trim_start())
}
