# Beside this file:
#   gcloudctl ca >ca.pem
#   gcloudctl token create --metrics-only --ttl never >metrics-token
global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: gpucloud
    scheme: https
    tls_config: { ca_file: ca.pem }
    authorization: { credentials_file: metrics-token }
    static_configs:
      # Every controller.
      - targets: ["127.0.0.1:7443"]
