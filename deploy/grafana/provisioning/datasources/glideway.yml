apiVersion: 1
datasources:
  - name: Glideway
    uid: glideway-graphite
    type: graphite
    access: proxy
    url: http://127.0.0.1:8080  # graphite-web, as Grafana's server reaches it
    jsonData:
      graphiteVersion: "1.1"
