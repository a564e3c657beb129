# A Prometheus configuration for one server. The alerts and the dashboard expect this job name.
rule_files: [alerts.yaml]
global:
  evaluation_interval: 15s
scrape_configs:
  - job_name: phasesplit
    scrape_interval: 15s
    authorization:
      credentials_file: /etc/prometheus/phasesplit.key  # The admin key. An API key sees no other key's series.
    static_configs:
      # A fixed address. A target that is discovered from pods would vanish with them.
      - targets: ["phasesplit-metrics:8000"]
