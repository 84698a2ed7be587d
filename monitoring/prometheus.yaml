# For a claimward on this machine: prometheus --config.file monitoring/prometheus.yaml
global:
  scrape_interval: 15s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: claimward
    static_configs:
      - targets: ["127.0.0.1:4292"]
