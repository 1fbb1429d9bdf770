global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [alerts.yaml]
scrape_configs:
  # The alerts select this job's name.
  - job_name: sortyard
    authorization:
      # The secret alone, without its name.
      credentials_file: sortyard-key
    static_configs:
      # Each replica by its own name, never through a load balancer.
      - targets: ["localhost:8000"]
