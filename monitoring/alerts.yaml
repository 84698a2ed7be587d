# Prometheus alert rules. Each has an entry of the same name in docs/reference/alerts.md.
# What every replica reports alike is merged into one alert, by dropping `instance` and `pod`.
groups:
  - name: claimward
    rules:
      - alert: ClaimwardDown
        expr: up{job="claimward"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: claimward at {{ $labels.instance }} does not answer. Its server can load no account.
          runbook: docs/reference/alerts.md#claimwarddown
      - alert: ClaimwardNotScraped
        expr: absent(up{job="claimward"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Prometheus has no target with the job claimward, so no other alert can fire.
          runbook: docs/reference/alerts.md#claimwardnotscraped
      - alert: ClaimwardUndelivered
        expr: max without (instance, pod) (claimward_oldest_undelivered_seconds) > 60
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A change in {{ $labels.cluster }} is stored, and not every server enforces it.
          runbook: docs/reference/alerts.md#claimwardundelivered
      - alert: ClaimwardNotWritable
        expr: claimward_cluster_writable == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: claimward at {{ $labels.instance }} cannot write to {{ $labels.cluster }}, so revocations fail.
          runbook: docs/reference/alerts.md#claimwardnotwritable
      - alert: ClaimwardServerAbsent
        expr: max without (instance, pod, state) (claimward_servers{state="absent"}) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A server of {{ $labels.cluster }} is silent, and may still be serving clients.
          runbook: docs/reference/alerts.md#claimwardserverabsent
      - alert: ClaimwardRotationWaiting
        expr: max without (instance, pod) (claimward_rotation_waiting) == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: A rotation in {{ $labels.cluster }} waits for servers to trust the new key.
          runbook: docs/reference/alerts.md#claimwardrotationwaiting
      - alert: ClaimwardMovePending
        expr: max without (instance, pod) (claimward_move_pending) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The URL of {{ $labels.cluster }} has changed, and nobody has confirmed the move.
          runbook: docs/reference/alerts.md#claimwardmovepending
      - alert: ClaimwardDrift
        expr: sum without (instance, pod) (increase(claimward_drift_repaired_total[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A server of {{ $labels.cluster }} held another JWT than the store. It was repaired.
          runbook: docs/reference/alerts.md#claimwarddrift
      - alert: ClaimwardConfigRejected
        expr: claimward_config_rejected == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: claimward at {{ $labels.instance }} has rejected its new configuration, and runs on the old one.
          runbook: docs/reference/alerts.md#claimwardconfigrejected
      - alert: ClaimwardCalloutErrors
        expr: sum without (instance, pod, method, outcome) (rate(claimward_callouts_total{outcome="error"}[5m])) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Logins to {{ $labels.cluster }} are denied through no fault of the clients.
          runbook: docs/reference/alerts.md#claimwardcallouterrors
      - alert: ClaimwardCalloutNotReady
        expr: claimward_callout_ready == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: claimward at {{ $labels.instance }} admits no logins to {{ $labels.cluster }}.
          runbook: docs/reference/alerts.md#claimwardcalloutnotready
      - alert: ClaimwardAccountsExpiring
        expr: max without (instance, pod) (claimward_expiring_accounts) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Accounts in {{ $labels.cluster }} have expired, or will within 14 days.
          runbook: docs/reference/alerts.md#claimwardaccountsexpiring
      - alert: ClaimwardAccountsNearlyFull
        expr: max without (instance, pod) (claimward_nearly_full_accounts) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Account JWTs in {{ $labels.cluster }} are nearly too large for another revocation.
          runbook: docs/reference/alerts.md#claimwardaccountsnearlyfull
      - alert: ClaimwardOperatorExpiring
        expr: min without (instance, pod) (claimward_operator_expiry_timestamp_seconds) - time() < 14 * 86400
        for: 1h
        labels: {severity: critical}
        annotations:
          summary: The operator JWT of {{ $labels.cluster }} expires within 14 days.
          runbook: docs/reference/alerts.md#claimwardoperatorexpiring
      - alert: ClaimwardUntrustedAccounts
        expr: max without (instance, pod) (claimward_untrusted_accounts) > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: Accounts in {{ $labels.cluster }} are signed by a key that the operator JWT does not list.
          runbook: docs/reference/alerts.md#claimwarduntrustedaccounts
      - alert: ClaimwardDamagedRecords
        expr: claimward_damaged_records > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The store of {{ $labels.instance }} has damaged records.
          runbook: docs/reference/alerts.md#claimwarddamagedrecords
      - alert: ClaimwardReplicaLagging
        expr: max without (instance, pod) (claimward_replica_lag) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The replica {{ $labels.replica }} of {{ $labels.cluster }} stays behind the log.
          runbook: docs/reference/alerts.md#claimwardreplicalagging
      - alert: ClaimwardReplicaOutOfTouch
        expr: min without (instance, pod) (claimward_replica_in_touch) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The replica {{ $labels.replica }} of {{ $labels.cluster }} is out of touch with another.
          runbook: docs/reference/alerts.md#claimwardreplicaoutoftouch
      - alert: ClaimwardTooFewServers
        expr: >-
          max without (instance, pod, state) (claimward_servers{state="present"})
          < max without (instance, pod) (claimward_log_copies)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The log of {{ $labels.cluster }} is on fewer servers than it should be.
          runbook: docs/reference/alerts.md#claimwardtoofewservers
      - alert: ClaimwardLogFilling
        expr: max without (instance, pod) (claimward_log_bytes / (claimward_log_max_bytes > 0)) > 0.8
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The replicas' log of {{ $labels.cluster }} is more than 80% full.
          runbook: docs/reference/alerts.md#claimwardlogfilling
      - alert: ClaimwardServerRestartNeeded
        expr: claimward_server_restart_needed == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The server beside {{ $labels.instance }} started without an account that it needed.
          runbook: docs/reference/alerts.md#claimwardserverrestartneeded
