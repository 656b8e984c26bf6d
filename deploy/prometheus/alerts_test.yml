# promtool test rules alerts_test.yml
rule_files:
  - alerts.yml

tests:
  - name: a server that is down, and one that restarts
    interval: 1m
    input_series:
      - {series: 'up{job="glideway", instance="down"}', values: 1 0x20}
      - {series: 'up{job="glideway", instance="restarted"}', values: 1x7 0x2 1x10}
    alert_rule_test:
      - {alertname: GlidewayServerDown, eval_time: 4m, exp_alerts: []}
      - alertname: GlidewayServerDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, job: glideway, instance: down}
            exp_annotations: {summary: "down cannot be scraped, so no other alert can fire."}

  - name: a site that falls silent, one that comes back, and one that cannot read its queue
    interval: 1m
    input_series:
      - {series: 'glideway_site_state{site="gone", state="stale"}', values: 0 1x6 0x20}
      - {series: 'glideway_site_state{site="gone", state="offline"}', values: 0x7 1x20}
      - {series: 'glideway_site_state{site="back", state="stale"}', values: 0 1x6 0x20}
      - {series: 'glideway_site_state{site="back", state="online"}', values: 1 0x6 1x20}
      - {series: 'glideway_site_state{site="back", state="unreadable"}', values: 0x28}
      - {series: 'glideway_site_state{site="blind", state="unreadable"}', values: 0 1x27}
    alert_rule_test:
      - {alertname: GlidewaySiteSilent, eval_time: 7m, exp_alerts: []}
      - alertname: GlidewaySiteSilent
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, site: gone}
            exp_annotations: {summary: gone sends no reports; run glideway doctor there.}
      - {alertname: GlidewaySiteUnreadable, eval_time: 7m, exp_alerts: []}
      - alertname: GlidewaySiteUnreadable
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, site: blind}
            exp_annotations: {summary: blind cannot read its queue; see glideway status.}

  - name: a lasting back-off, repeated failures, and a single failure
    interval: 1m
    input_series:
      - {series: 'glideway_site_glideins_backing_off{site="paused", kind="gpu"}', values: 1x40}
      - {series: 'glideway_site_glideins_backing_off{site="paused", kind="cpu"}', values: 0x40}
      - {series: 'glideway_site_glideins_backing_off{site="once", kind="cpu"}', values: 0x40}
      - series: glideway_site_glideins_last_failure_timestamp_seconds{site="often"}
        values: 0x9 600x9 1200x9 1800x9
      - series: glideway_site_glideins_last_failure_timestamp_seconds{site="once"}
        values: 0x40
    alert_rule_test:
      - {alertname: GlidewayGlideinsFailing, eval_time: 14m, exp_alerts: []}
      - alertname: GlidewayGlideinsFailing
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, site: paused}
            exp_annotations: {summary: Glideins keep failing at paused; see glideway status --site.}
          - exp_labels: {severity: warning, site: often}
            exp_annotations: {summary: Glideins keep failing at often; see glideway status --site.}

  - name: a sink that is down, one that is slow, and one that is only busy
    interval: 1m
    input_series:
      - {series: 'glideway_sink_failing{sink="down"}', values: 1x30}
      - {series: 'glideway_sink_backlog_reports{sink="down"}', values: 0+100x30}
      - {series: 'glideway_sink_failing{sink="slow"}', values: 0x30}
      - {series: 'glideway_sink_backlog_reports{sink="slow"}', values: 1500+10x30}
      - {series: 'glideway_sink_failing{sink="busy"}', values: 0x30}
      - {series: 'glideway_sink_backlog_reports{sink="busy"}', values: 40x30}
    alert_rule_test:
      - {alertname: GlidewaySinkBehind, eval_time: 10m, exp_alerts: []}
      - alertname: GlidewaySinkBehind
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, sink: down}
            exp_annotations: {summary: down is failing or far behind; see glideway status.}
          - exp_labels: {severity: warning, sink: slow}
            exp_annotations: {summary: slow is failing or far behind; see glideway status.}
