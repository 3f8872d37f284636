global:
  scrape_interval: 5s
scrape_configs:
  - job_name: baton
    dns_sd_configs:
      - {names: [gateway, ar, dit], type: A, port: 9464, refresh_interval: 5s}
