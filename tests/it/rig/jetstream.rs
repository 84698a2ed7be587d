//! JetStream through its request API. A stream has no leader for a while after a start, so these retry.

use std::time::Instant;

use serde_json::{Value, json};

use super::{Client, PATIENCE, eventually};

impl Client {
    pub async fn create_stream(&mut self, name: &str, subject: &str, replicas: usize) {
        let config = json!({"name": name, "subjects": [subject], "storage": "file", "num_replicas": replicas});
        self.jetstream(&format!("$JS.API.STREAM.CREATE.{name}"), &config.to_string()).await;
    }

    pub async fn delete_stream(&mut self, name: &str) {
        const NOT_FOUND: u32 = 10059;
        eventually("the stream is deleted", async || {
            // An earlier request may have done it, and lost its reply.
            let reply = self.request(&format!("$JS.API.STREAM.DELETE.{name}"), "").await;
            reply["success"] == true || reply["error"]["err_code"] == NOT_FOUND
        })
        .await;
    }

    /// Publishes to a stream, and returns the acknowledged sequence number.
    pub async fn store(&mut self, subject: &str, body: &str) -> u64 {
        self.jetstream(subject, body).await["seq"].as_u64().unwrap()
    }

    /// Waits until the stream's first message is this one.
    pub async fn assert_first_stored(&mut self, stream: &str, body: &str) {
        let subject = format!("$JS.API.STREAM.MSG.GET.{stream}");
        let data = data_encoding::BASE64.encode(body.as_bytes());
        eventually("the stream has its first message", async || {
            self.request(&subject, r#"{"seq":1}"#).await["message"]["data"] == data
        })
        .await;
    }

    pub async fn jetstream(&mut self, subject: &str, body: &str) -> Value {
        let started = Instant::now();
        loop {
            let reply = self.request(subject, body).await;
            if reply.is_object() && reply["error"].is_null() {
                return reply;
            }
            assert!(started.elapsed() < PATIENCE, "{subject}: {reply}");
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        }
    }
}
