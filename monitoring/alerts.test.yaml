# promtool test rules monitoring/alerts.test.yaml
# Each alert is silent while things are well or have only just gone wrong, and then fires with the right labels.
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a restart is not an outage
    interval: 1m
    input_series:
      - {series: 'up{job="claimward", instance="a"}', values: 1 0 1 1 0x9}
      - {series: 'up{job="other", instance="b"}', values: 0x13}
    alert_rule_test:
      - {alertname: ClaimwardDown, eval_time: 1m}
      - {alertname: ClaimwardDown, eval_time: 5m}
      - alertname: ClaimwardDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, job: claimward, instance: a}
            exp_annotations:
              summary: claimward at a does not answer. Its server can load no account.
              runbook: docs/reference/alerts.md#claimwarddown
  - name: the targets vanish
    interval: 1m
    input_series:
      - {series: 'up{job="claimward", instance="a"}', values: 1x14 stale}
    alert_rule_test:
      - {alertname: ClaimwardNotScraped, eval_time: 14m}
      - {alertname: ClaimwardNotScraped, eval_time: 24m}
      - alertname: ClaimwardNotScraped
        eval_time: 26m
        exp_alerts:
          - exp_labels: {severity: warning, job: claimward}
            exp_annotations:
              summary: Prometheus has no target with the job claimward, so no other alert can fire.
              runbook: docs/reference/alerts.md#claimwardnotscraped
  - name: busy is not stuck, and replicas share one alert
    interval: 1m
    input_series:
      - {series: 'claimward_oldest_undelivered_seconds{cluster="main", instance="a"}', values: 3x4 30+60x4 0}
      - {series: 'claimward_oldest_undelivered_seconds{cluster="main", instance="b"}', values: 2x4 30+60x4 0}
    alert_rule_test:
      - {alertname: ClaimwardUndelivered, eval_time: 4m}
      - {alertname: ClaimwardUndelivered, eval_time: 6m}
      - alertname: ClaimwardUndelivered
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, cluster: main}
            exp_annotations:
              summary: A change in main is stored, and not every server enforces it.
              runbook: docs/reference/alerts.md#claimwardundelivered
      - {alertname: ClaimwardUndelivered, eval_time: 10m}
  - name: one replica cannot write
    interval: 1m
    input_series:
      - {series: 'claimward_cluster_writable{cluster="main", instance="a"}', values: 1 0 1 0x5}
      - {series: 'claimward_cluster_writable{cluster="main", instance="b"}', values: 1x8}
    alert_rule_test:
      - {alertname: ClaimwardNotWritable, eval_time: 1m}
      - {alertname: ClaimwardNotWritable, eval_time: 4m}
      - alertname: ClaimwardNotWritable
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, cluster: main, instance: a}
            exp_annotations:
              summary: claimward at a cannot write to main, so revocations fail.
              runbook: docs/reference/alerts.md#claimwardnotwritable
  - name: an absent server is noticed before it is forgotten
    interval: 1m
    input_series:
      - {series: 'claimward_servers{cluster="main", instance="a", state="absent"}', values: 0x2 1x4 0}
      - {series: 'claimward_servers{cluster="main", instance="a", state="present"}', values: 3x2 2x5}
    alert_rule_test:
      - {alertname: ClaimwardServerAbsent, eval_time: 2m}
      - {alertname: ClaimwardServerAbsent, eval_time: 3m}
      - alertname: ClaimwardServerAbsent
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, cluster: main}
            exp_annotations:
              summary: A server of main is silent, and may still be serving clients.
              runbook: docs/reference/alerts.md#claimwardserverabsent
      - {alertname: ClaimwardServerAbsent, eval_time: 8m}
  - name: a rolling restart has an hour
    interval: 1m
    input_series:
      - {series: 'claimward_rotation_waiting{cluster="main", instance="a"}', values: 0x69 1x70}
    alert_rule_test:
      - {alertname: ClaimwardRotationWaiting, eval_time: 69m}
      - {alertname: ClaimwardRotationWaiting, eval_time: 125m}
      - alertname: ClaimwardRotationWaiting
        eval_time: 130m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: main}
            exp_annotations:
              summary: A rotation in main waits for servers to trust the new key.
              runbook: docs/reference/alerts.md#claimwardrotationwaiting
  - name: a move is left unconfirmed
    interval: 1m
    input_series:
      - {series: 'claimward_move_pending{cluster="main", instance="a"}', values: 0x19 1x20}
    alert_rule_test:
      - {alertname: ClaimwardMovePending, eval_time: 19m}
      - {alertname: ClaimwardMovePending, eval_time: 30m}
      - alertname: ClaimwardMovePending
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: main}
            exp_annotations:
              summary: The URL of main has changed, and nobody has confirmed the move.
              runbook: docs/reference/alerts.md#claimwardmovepending
  - name: one repair counts, and an old one does not
    interval: 1m
    input_series:
      - {series: 'claimward_drift_repaired_total{cluster="main", instance="a"}', values: 4x9 5x40}
    alert_rule_test:
      - {alertname: ClaimwardDrift, eval_time: 9m}
      - alertname: ClaimwardDrift
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: main}
            exp_annotations:
              summary: A server of main held another JWT than the store. It was repaired.
              runbook: docs/reference/alerts.md#claimwarddrift
      - {alertname: ClaimwardDrift, eval_time: 45m}
  - name: the halves of a change may arrive apart
    interval: 1m
    input_series:
      - {series: 'claimward_config_rejected{instance="a"}', values: 0 1 1 0x5 1x9}
    alert_rule_test:
      - {alertname: ClaimwardConfigRejected, eval_time: 2m}
      - {alertname: ClaimwardConfigRejected, eval_time: 8m}
      - {alertname: ClaimwardConfigRejected, eval_time: 13m}
      - alertname: ClaimwardConfigRejected
        eval_time: 14m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: claimward at a has rejected its new configuration, and runs on the old one.
              runbook: docs/reference/alerts.md#claimwardconfigrejected
  - name: wrong passwords and one error are no outage
    interval: 1m
    input_series:
      - {series: 'claimward_callouts_total{cluster="main", instance="a", method="password", outcome="denied"}', values: 0+50x40}
      - {series: 'claimward_callouts_total{cluster="main", instance="a", method="oidc", outcome="error"}', values: 0 0 1x17 2+1x20}
    alert_rule_test:
      - {alertname: ClaimwardCalloutErrors, eval_time: 5m}
      - {alertname: ClaimwardCalloutErrors, eval_time: 15m}
      - {alertname: ClaimwardCalloutErrors, eval_time: 25m}
      - alertname: ClaimwardCalloutErrors
        eval_time: 31m
        exp_alerts:
          - exp_labels: {severity: critical, cluster: main}
            exp_annotations:
              summary: Logins to main are denied through no fault of the clients.
              runbook: docs/reference/alerts.md#claimwardcallouterrors
  - name: the callout loses its connection
    interval: 1m
    input_series:
      - {series: 'claimward_callout_ready{cluster="main", instance="a"}', values: 1x4 0x5}
    alert_rule_test:
      - {alertname: ClaimwardCalloutNotReady, eval_time: 4m}
      - {alertname: ClaimwardCalloutNotReady, eval_time: 6m}
      - alertname: ClaimwardCalloutNotReady
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, cluster: main, instance: a}
            exp_annotations:
              summary: claimward at a admits no logins to main.
              runbook: docs/reference/alerts.md#claimwardcalloutnotready
  - name: an account nears its expiry
    interval: 1m
    input_series:
      - {series: 'claimward_expiring_accounts{cluster="main", instance="a"}', values: 0x69 2x70}
    alert_rule_test:
      - {alertname: ClaimwardAccountsExpiring, eval_time: 69m}
      - {alertname: ClaimwardAccountsExpiring, eval_time: 125m}
      - alertname: ClaimwardAccountsExpiring
        eval_time: 130m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: main}
            exp_annotations:
              summary: Accounts in main have expired, or will within 14 days.
              runbook: docs/reference/alerts.md#claimwardaccountsexpiring
  - name: an account's JWT fills up
    interval: 1m
    input_series:
      - {series: 'claimward_nearly_full_accounts{cluster="main", instance="a"}', values: 0x9 1x20}
    alert_rule_test:
      - {alertname: ClaimwardAccountsNearlyFull, eval_time: 15m}
      - alertname: ClaimwardAccountsNearlyFull
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: main}
            exp_annotations:
              summary: Account JWTs in main are nearly too large for another revocation.
              runbook: docs/reference/alerts.md#claimwardaccountsnearlyfull
  - name: the operator JWT expires 14 days and 70 minutes from the start
    interval: 1m
    input_series:
      - {series: 'claimward_operator_expiry_timestamp_seconds{cluster="main", instance="a"}', values: 1213800x140}
    alert_rule_test:
      - {alertname: ClaimwardOperatorExpiring, eval_time: 69m}
      - {alertname: ClaimwardOperatorExpiring, eval_time: 125m}
      - alertname: ClaimwardOperatorExpiring
        eval_time: 132m
        exp_alerts:
          - exp_labels: {severity: critical, cluster: main}
            exp_annotations:
              summary: The operator JWT of main expires within 14 days.
              runbook: docs/reference/alerts.md#claimwardoperatorexpiring
  - name: a key is removed too early
    interval: 1m
    input_series:
      - {series: 'claimward_untrusted_accounts{cluster="main", instance="a"}', values: 0x19 3x20}
    alert_rule_test:
      - {alertname: ClaimwardUntrustedAccounts, eval_time: 19m}
      - {alertname: ClaimwardUntrustedAccounts, eval_time: 30m}
      - alertname: ClaimwardUntrustedAccounts
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: critical, cluster: main}
            exp_annotations:
              summary: Accounts in main are signed by a key that the operator JWT does not list.
              runbook: docs/reference/alerts.md#claimwarduntrustedaccounts
  - name: damage that a replica repairs at once is no alert
    interval: 1m
    input_series:
      - {series: 'claimward_damaged_records{cluster="main", instance="a"}', values: 0 1 0 0 1 1 1}
    alert_rule_test:
      - {alertname: ClaimwardDamagedRecords, eval_time: 2m}
      - alertname: ClaimwardDamagedRecords
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, cluster: main, instance: a}
            exp_annotations:
              summary: The store of a has damaged records.
              runbook: docs/reference/alerts.md#claimwarddamagedrecords
  - name: a replica that catches up now and then is not behind
    interval: 1m
    input_series:
      - {series: 'claimward_replica_lag{cluster="main", instance="a", replica="nats-2"}', values: 0 4 9 0 2 0 5+5x9}
      - {series: 'claimward_replica_lag{cluster="main", instance="a", replica="nats-0"}', values: 0x15}
    alert_rule_test:
      - {alertname: ClaimwardReplicaLagging, eval_time: 5m}
      - {alertname: ClaimwardReplicaLagging, eval_time: 10m}
      - alertname: ClaimwardReplicaLagging
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: main, replica: nats-2}
            exp_annotations:
              summary: The replica nats-2 of main stays behind the log.
              runbook: docs/reference/alerts.md#claimwardreplicalagging
  - name: a replica is cut off, and in touch with itself
    interval: 1m
    input_series:
      - {series: 'claimward_replica_in_touch{cluster="main", instance="a", replica="nats-2"}', values: 1x4 0x5}
      - {series: 'claimward_replica_in_touch{cluster="main", instance="c", replica="nats-2"}', values: 1x10}
    alert_rule_test:
      - {alertname: ClaimwardReplicaOutOfTouch, eval_time: 4m}
      - {alertname: ClaimwardReplicaOutOfTouch, eval_time: 6m}
      - alertname: ClaimwardReplicaOutOfTouch
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, cluster: main, replica: nats-2}
            exp_annotations:
              summary: The replica nats-2 of main is out of touch with another.
              runbook: docs/reference/alerts.md#claimwardreplicaoutoftouch
  - name: a pod leaves cleanly, and does not come back
    interval: 1m
    input_series:
      - {series: 'claimward_servers{cluster="main", instance="a", state="present"}', values: 3x19 2x20}
      - {series: 'claimward_servers{cluster="main", instance="a", state="absent"}', values: 0x40}
      - {series: 'claimward_log_copies{cluster="main", instance="a"}', values: 3x40}
      - {series: 'claimward_servers{cluster="alone", instance="b", state="present"}', values: 1x40}
    alert_rule_test:
      - {alertname: ClaimwardTooFewServers, eval_time: 19m}
      - {alertname: ClaimwardTooFewServers, eval_time: 30m}
      - alertname: ClaimwardTooFewServers
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: main}
            exp_annotations:
              summary: The log of main is on fewer servers than it should be.
              runbook: docs/reference/alerts.md#claimwardtoofewservers
  - name: the log grows, and a replica knows no limit
    interval: 1m
    input_series:
      - {series: 'claimward_log_bytes{cluster="main", instance="a"}', values: 790x19 810x20}
      - {series: 'claimward_log_max_bytes{cluster="main", instance="a"}', values: 1000x40}
      - {series: 'claimward_log_bytes{cluster="main", instance="b"}', values: 5x40}
      - {series: 'claimward_log_max_bytes{cluster="main", instance="b"}', values: 0x40}
    alert_rule_test:
      - {alertname: ClaimwardLogFilling, eval_time: 19m}
      - {alertname: ClaimwardLogFilling, eval_time: 30m}
      - alertname: ClaimwardLogFilling
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: main}
            exp_annotations:
              summary: The replicas' log of main is more than 80% full.
              runbook: docs/reference/alerts.md#claimwardlogfilling
  - name: a server boots too early
    interval: 1m
    input_series:
      - {series: 'claimward_server_restart_needed{cluster="main", instance="a"}', values: 0x9 1x9}
    alert_rule_test:
      - {alertname: ClaimwardServerRestartNeeded, eval_time: 9m}
      - {alertname: ClaimwardServerRestartNeeded, eval_time: 14m}
      - alertname: ClaimwardServerRestartNeeded
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: main, instance: a}
            exp_annotations:
              summary: The server beside a started without an account that it needed.
              runbook: docs/reference/alerts.md#claimwardserverrestartneeded
