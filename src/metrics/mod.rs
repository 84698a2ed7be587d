//! The metric families. No label ever holds an account or a user.

use parking_lot::Mutex;
use prometheus::{
    Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry,
    TextEncoder, core::Collector,
};

use crate::model::{Method, Outcome, Reason, State};

pub struct Metrics {
    registry: Registry,
    pushes: IntCounterVec,
    acks: IntCounterVec,
    lookups: IntCounterVec,
    revocations: IntCounterVec,
    resigned: IntCounterVec,
    drift_repaired: IntCounterVec,
    delivery_seconds: HistogramVec,
    callouts: IntCounterVec,
    callout_denials: IntCounterVec,
    server_denials: IntCounterVec,
    callout_seconds: HistogramVec,
    pub responses: IntCounterVec,
    pub refused_connections: IntCounterVec,
    pub config_rejected: IntGauge,
    pub tasks: IntGauge,
    /// Gauges are set anew for each scrape, one scrape at a time.
    gauges: Mutex<Vec<IntGaugeVec>>,
}

/// One cluster's counters, with their labels resolved.
pub struct ClusterMetrics {
    pub pushes_delivered: IntCounter,
    pub pushes_undelivered: IntCounter,
    pub pushes_rejected: IntCounter,
    pub http_lookups: Lookups,
    pub nats_lookups: Lookups,
    pub revocations: IntCounter,
    pub resigned: IntCounter,
    pub drift_repaired: IntCounter,
    pub delivery_seconds: Histogram,
    acks: [(Outcome, IntCounter); 5],
    name: String,
    /// For each method: allowed, denied, error.
    callouts: [[IntCounter; 3]; Method::ALL.len()],
    callout_denials: IntCounterVec,
    server_denials: IntCounterVec,
    callout_seconds: Histogram,
}

pub struct Lookups {
    pub hits: IntCounter,
    pub misses: IntCounter,
    pub errors: IntCounter,
}

/// One cluster's gauges.
#[derive(Debug, Clone, Default)]
pub struct Levels {
    pub accounts: Vec<(State, i64)>,
    pub undelivered: i64,
    pub oldest_undelivered_seconds: i64,
    pub present_servers: i64,
    pub absent_servers: i64,
    pub writable: bool,
    pub rotation_remaining: i64,
    pub rotation_waiting: bool,
    pub move_pending: bool,
    pub callout_ready: Option<bool>,
    pub bans: i64,
    pub expiring: i64,
    pub nearly_full: i64,
    pub untrusted: i64,
    pub damaged: i64,
    pub operator_expires_at: Option<i64>,
    pub replication: Option<ReplicaLevels>,
}

#[derive(Debug, Clone)]
pub struct ReplicaLevels {
    /// Each one's name, whether it is in touch, and its lag if it has been heard.
    pub replicas: Vec<(String, bool, Option<i64>)>,
    pub bytes: i64,
    pub max_bytes: i64,
    pub copies: u8,
    pub restart_needed: bool,
}

/// A gauge's name, help, label besides `cluster`, and samples.
type Gauge = (&'static str, &'static str, Option<&'static str>, fn(&Levels) -> Vec<(Option<String>, i64)>);

const GAUGES: &[Gauge] = &[
    ("accounts", "Accounts that are pending, active, suspended or deleted.", Some("state"), |levels| {
        levels.accounts.iter().map(|(state, count)| (Some(state.name()), *count)).collect()
    }),
    ("servers", "Known servers that are present or absent.", Some("state"), |levels| {
        vec![(Some("present".into()), levels.present_servers), (Some("absent".into()), levels.absent_servers)]
    }),
    ("undelivered_accounts", "Accounts that not every server has confirmed.", None, |levels| one(levels.undelivered)),
    ("oldest_undelivered_seconds", "Age of the oldest undelivered change.", None, |levels| {
        one(levels.oldest_undelivered_seconds)
    }),
    ("cluster_writable", "1 if the cluster can take writes.", None, |levels| one(levels.writable)),
    ("rotation_remaining_accounts", "Accounts that a rotation has yet to sign.", None, |levels| {
        one(levels.rotation_remaining)
    }),
    ("rotation_waiting", "1 while a rotation waits for servers to trust the new key.", None, |levels| {
        one(levels.rotation_waiting)
    }),
    ("move_pending", "1 while a changed URL waits to be confirmed.", None, |levels| one(levels.move_pending)),
    ("callout_ready", "1 if the cluster's auth callout is connected and has no problem.", None, |levels| {
        levels.callout_ready.map(one).unwrap_or_default()
    }),
    ("bans", "Bans that are in force.", None, |levels| one(levels.bans)),
    ("expiring_accounts", "Accounts that have expired, or will within 14 days.", None, |levels| one(levels.expiring)),
    ("nearly_full_accounts", "Accounts whose JWT has 70% of the largest size, or more.", None, |levels| {
        one(levels.nearly_full)
    }),
    ("untrusted_accounts", "Accounts whose issuer the operator JWT does not list.", None, |levels| {
        one(levels.untrusted)
    }),
    (
        "damaged_records",
        "Records that failed their checksum, and are not repaired.",
        None,
        |levels| one(levels.damaged),
    ),
    ("operator_expiry_timestamp_seconds", "When the operator JWT expires, if it does.", None, |levels| {
        levels.operator_expires_at.map(one).unwrap_or_default()
    }),
    ("replica_lag", "Entries of the log that a replica lacks.", Some("replica"), |levels| {
        let replicas = levels.replication.iter().flat_map(|log| &log.replicas);
        replicas.filter_map(|(name, _, lag)| Some((Some(name.clone()), (*lag)?))).collect()
    }),
    ("replica_in_touch", "1 if a replica has been heard lately.", Some("replica"), |levels| {
        let replicas = levels.replication.iter().flat_map(|log| &log.replicas);
        replicas.map(|(name, in_touch, _)| (Some(name.clone()), i64::from(*in_touch))).collect()
    }),
    ("log_bytes", "The size of the replicas' log.", None, |levels| {
        levels.replication.iter().flat_map(|log| one(log.bytes)).collect()
    }),
    ("log_max_bytes", "The limit on the size of the replicas' log.", None, |levels| {
        levels.replication.iter().flat_map(|log| one(log.max_bytes)).collect()
    }),
    ("log_copies", "On how many servers the replicas' log is to be kept.", None, |levels| {
        levels.replication.iter().flat_map(|log| one(log.copies)).collect()
    }),
    (
        "server_restart_needed",
        "1 if this replica's server started before the replica had its accounts.",
        None,
        |levels| levels.replication.iter().flat_map(|log| one(log.restart_needed)).collect(),
    ),
];

fn one(value: impl Into<i64>) -> Vec<(Option<String>, i64)> {
    vec![(None, value.into())]
}

impl Metrics {
    pub fn new() -> Self {
        let registry = Registry::new();
        let options = |name: &str, help: &str| Opts::new(name, help).namespace("claimward");
        let counter =
            |name, help, labels: &[&str]| register(&registry, IntCounterVec::new(options(name, help), labels));
        let gauge = |(name, help, label, _): &Gauge| {
            let labels: Vec<&str> = ["cluster"].into_iter().chain(*label).collect();
            register(&registry, IntGaugeVec::new(options(name, help), &labels))
        };
        let delivery =
            HistogramOpts::from(options("delivery_seconds", "From a commit to the last server's confirmation."))
                .buckets(vec![0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.0, 2.5, 4.0, 10.0]);
        let callout = HistogramOpts::from(options("callout_seconds", "From receiving an auth callout to its answer."))
            .buckets(vec![0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.0]);
        Self {
            callouts: counter(
                "callouts_total",
                "Auth callouts: allowed, denied, or error if the fault is claimward's.",
                &["cluster", "method", "outcome"],
            ),
            callout_denials: counter(
                "callout_denials_total",
                "Auth callouts that did not admit, by reason.",
                &["cluster", "reason"],
            ),
            server_denials: counter(
                "server_denials_total",
                "Logins that servers refused by themselves, by reason.",
                &["cluster", "reason"],
            ),
            callout_seconds: register(&registry, HistogramVec::new(callout, &["cluster"])),
            pushes: counter(
                "pushes_total",
                "Writes to accounts: delivered, undelivered (503) or rejected (4xx).",
                &["cluster", "outcome"],
            ),
            acks: counter(
                "acks_total",
                "Servers' replies to pushes: confirmed, refused, wrong_account, malformed or silent.",
                &["cluster", "outcome"],
            ),
            lookups: counter(
                "lookups_total",
                "Accounts that servers asked for, via http or nats: hit, miss or error.",
                &["cluster", "via", "outcome"],
            ),
            revocations: counter("revocations_total", "Revocations that were stored.", &["cluster"]),
            resigned: counter("resigned_total", "Stored account JWTs that claimward signed again.", &["cluster"]),
            drift_repaired: counter(
                "drift_repaired_total",
                "Accounts that a server held in another form than the store.",
                &["cluster"],
            ),
            delivery_seconds: register(&registry, HistogramVec::new(delivery, &["cluster"])),
            responses: counter("api_responses_total", "Answers of the API listener.", &["status"]),
            refused_connections: counter(
                "refused_connections_total",
                "Connections past max_connections.",
                &["listener"],
            ),
            config_rejected: register(
                &registry,
                IntGauge::with_opts(options("config_rejected", "1 while the latest reload stands rejected.")),
            ),
            tasks: register(&registry, IntGauge::with_opts(options("tasks", "Live tasks, on every runtime."))),
            gauges: Mutex::new(GAUGES.iter().map(gauge).collect()),
            registry,
        }
    }

    pub fn cluster(&self, name: &str) -> ClusterMetrics {
        let lookups = |via| {
            let [hits, misses, errors] =
                ["hit", "miss", "error"].map(|outcome| self.lookups.with_label_values(&[name, via, outcome]));
            Lookups { hits, misses, errors }
        };
        let outcomes =
            [Outcome::Confirmed, Outcome::Refused, Outcome::WrongAccount, Outcome::Malformed, Outcome::Silent];
        ClusterMetrics {
            name: name.to_owned(),
            callouts: Method::ALL.map(|method| {
                ["allowed", "denied", "error"]
                    .map(|outcome| self.callouts.with_label_values(&[name, &method.name(), outcome]))
            }),
            callout_denials: self.callout_denials.clone(),
            server_denials: self.server_denials.clone(),
            callout_seconds: self.callout_seconds.with_label_values(&[name]),
            pushes_delivered: self.pushes.with_label_values(&[name, "delivered"]),
            pushes_undelivered: self.pushes.with_label_values(&[name, "undelivered"]),
            pushes_rejected: self.pushes.with_label_values(&[name, "rejected"]),
            http_lookups: lookups("http"),
            nats_lookups: lookups("nats"),
            revocations: self.revocations.with_label_values(&[name]),
            resigned: self.resigned.with_label_values(&[name]),
            drift_repaired: self.drift_repaired.with_label_values(&[name]),
            delivery_seconds: self.delivery_seconds.with_label_values(&[name]),
            acks: outcomes.map(|outcome| (outcome, self.acks.with_label_values(&[name, &outcome.name()]))),
        }
    }

    /// Also those that have no sample yet, which a registry leaves out.
    #[cfg(test)]
    pub fn families(&self) -> Vec<prometheus::core::Desc> {
        let gauges = self.gauges.lock();
        let others: [&dyn Collector; 15] = [
            &self.pushes,
            &self.acks,
            &self.lookups,
            &self.revocations,
            &self.resigned,
            &self.drift_repaired,
            &self.delivery_seconds,
            &self.callouts,
            &self.callout_denials,
            &self.server_denials,
            &self.callout_seconds,
            &self.responses,
            &self.refused_connections,
            &self.config_rejected,
            &self.tasks,
        ];
        let all = others.into_iter().chain(gauges.iter().map(|gauge| gauge as &dyn Collector));
        let mut families = Vec::from_iter(all.flat_map(Collector::desc).cloned());
        families.sort_by(|one, other| one.fq_name.cmp(&other.fq_name));
        families
    }

    /// Prometheus text, with gauges for the given clusters only.
    pub fn render(&self, clusters: &[(String, Levels)]) -> prometheus::Result<String> {
        let gauges = self.gauges.lock();
        for (gauge, (.., samples)) in gauges.iter().zip(GAUGES) {
            gauge.reset();
            for (cluster, levels) in clusters {
                for (label, value) in samples(levels) {
                    gauge.with_label_values(&[cluster].into_iter().chain(&label).collect::<Vec<_>>()).set(value);
                }
            }
        }
        TextEncoder::new().encode_to_string(&self.registry.gather())
    }
}

impl ClusterMetrics {
    pub fn count_callout(&self, method: Method, denial: Option<Reason>, took: std::time::Duration) {
        self.callouts[method as usize][denial.map_or(0, |reason| 1 + usize::from(reason.is_error()))].inc();
        if let Some(reason) = denial {
            self.callout_denials.with_label_values(&[&self.name, &reason.callout_label()]).inc();
        }
        self.callout_seconds.observe(took.as_secs_f64());
    }

    pub fn count_server_denial(&self, reason: Reason) {
        self.server_denials.with_label_values(&[&self.name, &reason.name()]).inc();
    }

    pub fn count_ack(&self, outcome: Outcome) {
        self.acks.iter().filter(|(counted, _)| *counted == outcome).for_each(|(_, counter)| counter.inc());
    }
}

fn register<C: Collector + Clone + 'static>(registry: &Registry, collector: prometheus::Result<C>) -> C {
    let collector = collector.expect("metric names and labels are valid");
    registry.register(Box::new(collector.clone())).expect("metric names are unique");
    collector
}
