//! claimward's routes, by name.

use std::time::Instant;

use serde_json::{Value, json};

use super::{Http, PATIENCE, Reply, User, claims_of, happens, list, text};

/// An account that claimward created, and its first user.
pub struct Tenant {
    pub id: String,
    pub user: User,
}

impl Tenant {
    #[track_caller]
    pub fn of(reply: &Reply) -> Self {
        let answer = reply.created();
        Self { id: text(&answer["account"]).to_owned(), user: User::issued(&answer["user"]) }
    }
}

impl Http {
    pub async fn push(&self, jwt: &str) -> Reply {
        self.push_with(jwt, "").await
    }

    pub async fn push_with(&self, jwt: &str, query: &str) -> Reply {
        self.put(&format!("/v1/accounts/{}{query}", text(&claims_of(jwt)["sub"])), jwt).await
    }

    pub async fn account(&self, id: &str) -> Value {
        self.get(&format!("/v1/accounts/{id}")).await.ok()
    }

    pub async fn create(&self, body: Value) -> Reply {
        self.post("/v1/accounts", body).await
    }

    pub fn creation(&self, idempotency_key: &str, body: &Value) -> reqwest::RequestBuilder {
        self.request("POST", "/v1/accounts").header("Idempotency-Key", idempotency_key).json(body)
    }

    pub async fn tenant(&self, name: &str) -> Tenant {
        Tenant::of(&self.create(json!({"name": name, "user": {}})).await)
    }

    pub async fn patch(&self, id: &str, patch: Value) -> Reply {
        self.send("PATCH", &format!("/v1/accounts/{id}"), patch).await
    }

    pub async fn issue(&self, id: &str, body: Value) -> Reply {
        self.post(&format!("/v1/accounts/{id}/users"), body).await
    }

    pub async fn new_user(&self, id: &str) -> User {
        User::issued(&self.issue(id, json!({})).await.created())
    }

    pub async fn user_with(&self, id: &str, body: Value) -> User {
        User::issued(&self.issue(id, body).await.created())
    }

    pub async fn reissue(&self, id: &str, user: &User, body: Value) -> Reply {
        self.post(&format!("/v1/accounts/{id}/users/{}/reissue", user.id), body).await
    }

    pub async fn put_role(&self, id: &str, role: &str, body: Value) -> Reply {
        self.send("PUT", &format!("/v1/accounts/{id}/roles/{role}"), body).await
    }

    pub async fn rotate_key(&self, id: &str, body: Value) -> Reply {
        self.post(&format!("/v1/accounts/{id}/signing-keys/rotate"), body).await
    }

    pub async fn share(&self, name: &str, from: &str, to: &str, mut terms: Value) -> Reply {
        (terms["from"], terms["to"]) = (json!(from), json!(to));
        self.send("PUT", &format!("/v1/shares/{name}"), terms).await
    }

    pub async fn revoke(&self, id: &str, user: &str) -> Reply {
        self.post(&format!("/v1/accounts/{id}/revocations"), json!({"user": user})).await
    }

    pub async fn revoke_before(&self, id: &str, user: &str, before: Value) -> Reply {
        self.post(&format!("/v1/accounts/{id}/revocations"), json!({"user": user, "before": before})).await
    }

    pub async fn revocations(&self, id: &str) -> Value {
        self.get(&format!("/v1/accounts/{id}/revocations")).await.ok()["revocations"].take()
    }

    pub async fn lift(&self, id: &str, user: &str) -> Reply {
        self.delete(&format!("/v1/accounts/{id}/revocations/{user}")).await
    }

    pub async fn suspend(&self, id: &str) -> Reply {
        self.post(&format!("/v1/accounts/{id}/suspend"), Value::Null).await
    }

    pub async fn resume(&self, id: &str) -> Reply {
        self.post(&format!("/v1/accounts/{id}/resume"), Value::Null).await
    }

    pub async fn delete_account(&self, id: &str) -> Reply {
        self.delete(&format!("/v1/accounts/{id}")).await
    }

    pub async fn purge(&self, id: &str) -> Reply {
        self.delete(&format!("/v1/accounts/{id}?purge=true")).await
    }

    pub async fn cluster(&self, name: &str) -> Value {
        self.get(&format!("/v1/clusters/{name}")).await.ok()
    }

    /// Waits for a cluster's status to meet a condition, and returns that status.
    pub async fn cluster_when(&self, name: &str, condition: impl Fn(&Value) -> bool) -> Value {
        self.get_when(&format!("/v1/clusters/{name}"), condition).await
    }

    /// The same for work on many accounts, which may take any time as long as the status keeps moving.
    pub async fn cluster_in_the_end(&self, name: &str, condition: impl Fn(&Value) -> bool) -> Value {
        let progress = |status: &Value| json!([status["accounts"], status["undelivered_accounts"], status["rotation"]]);
        let mut status = self.cluster(name).await;
        for _ in 0..20 {
            let before = progress(&status);
            if happens(PATIENCE, async || {
                status = self.cluster(name).await;
                condition(&status)
            })
            .await
            {
                return status;
            }
            assert_ne!(progress(&status), before, "nothing moves: {status}");
        }
        panic!("the work does not end: {status}");
    }

    pub async fn wait_until_delivered(&self, id: &str) {
        let path = format!("/v1/accounts/{id}");
        self.get_when(&path, |account| account["observed_generation"] == account["generation"]).await;
    }

    pub async fn get_when(&self, path: &str, condition: impl Fn(&Value) -> bool) -> Value {
        let started = Instant::now();
        loop {
            let reply = self.get(path).await;
            if reply.status == 200 && condition(&reply.json) {
                return reply.json;
            }
            assert!(started.elapsed() < PATIENCE, "gave up waiting for {path}, which says {reply}");
            tokio::time::sleep(std::time::Duration::from_millis(50)).await;
        }
    }

    /// Follows `next` to the end. The path must have a query already.
    pub async fn pages(&self, path: &str, field: &str) -> Vec<Vec<Value>> {
        let (mut pages, mut after) = (Vec::new(), String::new());
        loop {
            let page = self.get(&format!("{path}{after}")).await.ok();
            pages.push(list(&page[field]).to_vec());
            after = match &page["next"] {
                Value::Null => return pages,
                Value::String(next) => format!("&after={next}"),
                next => format!("&after={next}"),
            };
            assert!(pages.len() < 1000, "the pages of {path} do not end");
        }
    }

    /// The accounts that match a filter such as `state=active`.
    pub async fn accounts(&self, filter: &str) -> Vec<Value> {
        self.pages(&format!("/v1/accounts?limit=100&{filter}"), "accounts").await.concat()
    }

    /// The action and outcome of an account's audit entries, oldest first.
    pub async fn trail(&self, id: &str) -> Vec<String> {
        let entries = self.pages(&format!("/v1/audit?account={id}"), "entries").await.concat();
        entries.iter().map(|entry| format!("{} {}", text(&entry["action"]), text(&entry["outcome"]))).collect()
    }
}
