# Merge this into your own prometheus.yml. Paths are relative to this file.
rule_files:
  - alerts.yml

scrape_configs:
  - job_name: glideway
    scrape_interval: 1m
    scrape_timeout: 50s
    scheme: https  # http for a server without TLS
    authorization:
      # glideway token add prometheus --role reader > glideway.token
      credentials_file: glideway.token
    static_configs:
      - targets: ["glideway.example.org:11001"]
