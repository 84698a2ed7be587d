//! What an account's claims can say that servers load and then do not enforce.

use serde_json::Value;

use super::{
    AccountClaims,
    jwt::{entries, integer, list, string},
    mappings, rules, shape, subject,
    text::quote,
    values::is_blank,
    wildcard_gaps::lists_with_gaps,
};

/// The releases of nats-server that differ in which claims they know. Each stands for all until the next.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Release {
    V2_10,
    V2_11,
    V2_12,
    V2_15_1,
}

impl AccountClaims {
    /// A sentence for each mapping that a server would drop, leaving out those that `before` has alike.
    pub fn dropped_mappings(&self, before: Option<&Self>, oldest: Release) -> Vec<String> {
        let earlier = before.map_or(&Value::Null, |before| &before.json()["nats"]["mappings"]);
        let changed = entries(&self.json()["nats"]["mappings"]).filter(|(from, to)| earlier.get(from) != Some(to));
        let problem = |(from, to): (&String, &Value)| {
            let problem = mappings::check(from, to, oldest).err()?;
            Some(format!("nats.mappings[{}]: servers would not apply it, as {problem}", quote(from)))
        };
        changed.filter_map(problem).collect()
    }

    /// A sentence for each other setting that has no effect. It stays the same while that setting does.
    pub fn ignored_settings(&self, oldest: Release) -> Vec<String> {
        let (nats, mut found) = (&self.json()["nats"], Vec::new());
        let limits = &nats["limits"];
        found.extend(ignored_permissions("nats.default_permissions", &nats["default_permissions"]));
        found.extend(ignored_data_limit("nats.limits", limits));
        for key in list(&nats["signing_keys"]).iter().filter(|key| key.is_object()) {
            let (at, template) = (format!("nats.signing_keys[{}].template", rules::signing_key(key)), &key["template"]);
            found.extend(ignored_permissions(&at, template));
            found.extend(ignored_data_limit(&at, template));
            if template["proxy_required"] == true {
                found.push(format!("{at}.proxy_required: servers read it only from a user's own JWT"));
            }
        }
        for export in list(&nats["exports"]).iter().filter(|export| integer(&export["response_threshold"]) != 0) {
            found.push(format!(
                "nats.exports[{}].response_threshold: servers put 2 minutes in place of these {} ns at every change \
                 of the account",
                quote(string(&export["subject"])),
                export["response_threshold"]
            ));
        }
        if entries(&limits["tiered_limits"]).next().is_some() {
            let flat = shape::jetstream_limit_names().filter(|name| *name != "tiered_limits");
            found.extend(flat.filter(|name| !is_blank(&limits[name])).map(|name| {
                format!("nats.limits.{name}: servers ignore {} beside tiered_limits; set it in a tier", limits[name])
            }));
        }
        if oldest < Release::V2_11 {
            let newer = [("trace", nats["trace"].is_object()), ("cluster_traffic", nats["cluster_traffic"] == "owner")];
            for (field, _) in newer.into_iter().filter(|(_, is_set)| *is_set) {
                found.push(format!("nats.{field}: it needs nats-server 2.11 or later on every server"));
            }
        }
        found
    }

    pub fn payload_limit_on_leaf_nodes(&self) -> Option<String> {
        let limits = &self.json()["nats"]["limits"];
        (integer(&limits["payload"]) > 0 && integer(&limits["leaf"]) != 0).then(|| {
            format!(
                "nats.limits.payload: {} bytes do not bind leaf nodes before nats-server 2.11.16 and 2.12.7; set nats.limits.leaf to 0",
                limits["payload"]
            )
        })
    }

    pub fn wildcard_gaps(&self) -> Vec<String> {
        let nats = &self.json()["nats"];
        let templates = list(&nats["signing_keys"])
            .iter()
            .map(|key| (format!("nats.signing_keys[{}].template", rules::signing_key(key)), &key["template"]));
        let all = [("nats.default_permissions".to_owned(), &nats["default_permissions"])].into_iter().chain(templates);
        let problem = |at: &str, (list, subject): (String, String)| {
            format!(
                "{at}.{list}: nats-server before 2.11.12 and 2.12.4 misses {} where a longer entry begins with it; list it too",
                quote(&subject)
            )
        };
        all.flat_map(|(at, permissions)| lists_with_gaps(permissions).map(move |gap| problem(&at, gap))).collect()
    }

    pub fn stream_limit_in_a_tier(&self) -> Option<String> {
        let streams = integer(&self.json()["nats"]["limits"]["tiered_limits"]["R1"]["streams"]);
        (streams > 0).then(|| {
            format!("nats.limits.tiered_limits.R1.streams: a single server before 2.12.5 lets clients pass {streams}; use flat limits")
        })
    }
}

fn ignored_data_limit(at: &str, limits: &Value) -> Option<String> {
    let bytes = integer(&limits["data"]);
    (bytes > 0).then(|| format!("{at}.data: no server enforces this limit of {bytes} bytes; write -1"))
}

pub(super) fn ignored_permissions(at: &str, permissions: &Value) -> Vec<String> {
    let mut found = Vec::new();
    for (action, rule) in [("pub", "allow"), ("pub", "deny"), ("sub", "allow"), ("sub", "deny")] {
        let (at, subjects) = (format!("{at}.{action}.{rule}"), &permissions[action][rule]);
        // A server skips an entry that it cannot parse, and a skipped `deny` would allow.
        // A space sets off a subscription's queue, or stands within a template's placeholder.
        let words = list(subjects).iter().map(string).flat_map(|entry| {
            let may_have_spaces = action == "sub" || entry.contains("{{");
            entry.split(move |c| c == ' ' && may_have_spaces)
        });
        let invalid = words.filter(|word| !subject::is_valid(word) || word.contains(char::is_whitespace));
        found.extend(invalid.map(|word| format!("{at}: {} is not a subject", quote(word))));
        if rule == "allow" && subjects.as_array().is_some_and(Vec::is_empty) {
            found.push(format!("{at}: servers read an empty list as no restriction; to allow nothing, deny \">\""));
        }
    }
    found
}
