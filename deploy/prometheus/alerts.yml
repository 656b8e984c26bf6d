groups:
  - name: glideway
    rules:
      - alert: GlidewayServerDown
        expr: up{job="glideway"} == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped, so no other alert can fire."

      - alert: GlidewaySiteSilent
        # The sum keeps the alert firing while stale turns into offline.
        expr: sum without (state) (glideway_site_state{state=~"stale|offline"}) == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.site }} sends no reports; run glideway doctor there."

      - alert: GlidewaySiteUnreadable
        expr: sum without (state) (glideway_site_state{state="unreadable"}) == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.site }} cannot read its queue; see glideway status."

      - alert: GlidewayGlideinsFailing
        # One failure is forgotten before the 30 minutes are over.
        expr: |
          max without (kind) (glideway_site_glideins_backing_off) == 1
          or time() - glideway_site_glideins_last_failure_timestamp_seconds < 15 * 60
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "Glideins keep failing at {{ $labels.site }}; see glideway status --site."

      - alert: GlidewaySinkBehind
        expr: glideway_sink_backlog_reports > 1000 or glideway_sink_failing == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.sink }} is failing or far behind; see glideway status."
