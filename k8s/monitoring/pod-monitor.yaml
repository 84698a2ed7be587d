apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: claimward
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: nats
      app.kubernetes.io/instance: nats
      app.kubernetes.io/component: nats
  podMetricsEndpoints:
    - port: claimward-ops
      interval: 15s
      # A pod is Pending for as long as claimward holds its server back, and that is worth seeing.
      filterRunning: false
      relabelings:
        - {action: drop, sourceLabels: [__meta_kubernetes_pod_phase], regex: Failed|Succeeded}
        # The alert rules look for this job.
        - {action: replace, targetLabel: job, replacement: claimward}
