apiVersion: 1
providers:
  - name: Glideway
    folder: Glideway
    type: file
    options:
      path: /var/lib/grafana/dashboards/glideway
