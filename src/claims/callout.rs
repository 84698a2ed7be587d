//! The auth callout's request and response.

use std::time::Duration;

use data_encoding::{BASE64_NOPAD, BASE64URL_NOPAD};
use serde_json::json;

use super::{
    AccountKey, AccountSeed, ClaimError, ConnectionType, Jwt, UnixTime, UserKey,
    jwt::{self, integer, string},
    text::Secret,
};

/// A server's question whether a client may connect.
pub struct AuthRequest {
    pub server: String,
    pub server_version: String,
    /// The connection's id on that server.
    pub client: u64,
    pub is_leaf_node: bool,
    /// What the client may be. A server does not say whether MQTT or a leaf node comes over WebSocket.
    pub connection_types: &'static [ConnectionType],
    pub address: String,
    /// The key that the answer's user JWT must be for. It is new for each request.
    pub user: UserKey,
    /// By the server's clock, which is the one that ends a connection.
    pub issued_at: UnixTime,
    pub expires_at: UnixTime,
    /// How long the server waits in all.
    pub timeout: Duration,
    pub presented: Presented,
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
    /// The leaf of a chain that the server has verified, as PEM.
    Certificate(String),
    Nothing,
}

impl AuthRequest {
    pub fn read(token: &str, callout_account: AccountKey) -> Result<Self, ClaimError> {
        let jwt = Jwt::verify(token)?;
        let (claims, nats) = (jwt.claims(), &jwt.claims()["nats"]);
        for (holds, field) in [
            (nats["type"] == "authorization_request", "nats.type"),
            (claims["aud"] == "nats-authorization-request", "aud"),
            (claims["sub"] == callout_account.as_str(), "sub"),
            (jwt.issuer().starts_with('N') && nats["server_id"]["id"] == jwt.issuer(), "iss"),
            (integer(&claims["exp"]) > 0, "exp"),
            (nats["client_info"]["id"].is_u64(), "nats.client_info.id"),
        ] {
            if !holds {
                return Err(ClaimError::invalid(field, "is not that of a server's request to this callout account"));
            }
        }

        let option = |name: &str| Some(string(&nats["connect_opts"][name])).filter(|value| !value.is_empty());
        // Clients send the sentinel's nkey beside their own credential.
        let sentinel = || option("jwt").and_then(|token| jwt::payload(token).ok()).unwrap_or_default();
        let presented = if let (Some(name), Some(password)) = (option("user"), option("pass")) {
            Presented::Password { name: name.to_owned(), password: password.to_owned().into() }
        } else if let Some(token) = option("auth_token") {
            Presented::Token(token.trim().to_owned().into())
        } else if let Some(key) = option("nkey").filter(|key| sentinel()["sub"] != *key) {
            let encoded = option("sig").unwrap_or_default().trim_end_matches('=').as_bytes();
            let signature =
                BASE64URL_NOPAD.decode(encoded).or_else(|_| BASE64_NOPAD.decode(encoded)).unwrap_or_default();
            Presented::Nkey { key: key.to_owned(), nonce: string(&nats["client_info"]["nonce"]).to_owned(), signature }
        } else if let Some(leaf) = nats["client_tls"]["verified_chains"][0][0].as_str() {
            Presented::Certificate(leaf.to_owned())
        } else {
            Presented::Nothing
        };
        let expires_at = integer(&claims["exp"]);
        Ok(Self {
            server: jwt.issuer().to_owned(),
            client: nats["client_info"]["id"].as_u64().unwrap_or_default(),
            server_version: string(&nats["server_id"]["version"]).to_owned(),
            is_leaf_node: nats["client_info"]["kind"] == "Leafnode",
            connection_types: match (string(&nats["client_info"]["kind"]), string(&nats["client_info"]["type"])) {
                ("Leafnode", _) => &[ConnectionType::Leafnode, ConnectionType::LeafnodeWs],
                (_, "nats") => &[ConnectionType::Standard],
                (_, "websocket") => &[ConnectionType::Websocket],
                (_, "mqtt") => &[ConnectionType::Mqtt, ConnectionType::MqttWs],
                _ => &[],
            },
            address: string(&nats["client_info"]["host"]).to_owned(),
            user: string(&nats["user_nkey"]).parse()?,
            issued_at: jwt.issued_at(),
            expires_at,
            timeout: Duration::from_secs(expires_at.saturating_sub(jwt.issued_at()).clamp(1, 30).unsigned_abs()),
            presented,
        })
    }

    /// `verdict` is the user's JWT, or a reason that goes to the server's log and never to the client.
    pub fn answer(
        &self,
        verdict: Result<&str, &str>,
        account: AccountKey,
        issuer: &AccountSeed,
        now: UnixTime,
    ) -> String {
        let mut nats = json!({"type": "authorization_response", "version": 2});
        match verdict {
            Ok(user) => nats["jwt"] = user.into(),
            Err(reason) => nats["error"] = reason.into(),
        }
        if issuer.public() != account {
            nats["issuer_account"] = account.as_str().into();
        }
        jwt::sign(json!({"sub": self.user, "aud": self.server, "nats": nats}), issuer, now)
    }
}
