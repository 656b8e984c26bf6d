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

  - name: an expired token, an unknown problem, a passing one, and a token that will expire
    interval: 1m
    input_series:
      - {series: 'glideway_site_problem{site="expired", code="pool_token"}', values: 1x30}
      - {series: 'glideway_site_problem{site="newer", code="other"}', values: 1x30}
      - {series: 'glideway_site_problem{site="passing", code="refused"}', values: 1x5 stale}
      - {series: 'glideway_site_problem{site="soon", code="pool_token_expires"}', values: 1x30}
      - {series: 'glideway_site_problem{site="grid", code="gateway_token_expires"}', values: 1x30}
      - {series: 'glideway_site_problem{site="gone", code="refused"}', values: 1x30}
      - {series: 'glideway_site_problem{site="gone", code="offline"}', values: 1x30}
    alert_rule_test:
      - {alertname: GlidewaySiteProblem, eval_time: 10m, exp_alerts: []}
      - alertname: GlidewaySiteProblem
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, site: expired, code: pool_token}
            exp_annotations: {summary: expired has the problem pool_token; see glideway status.}
          - exp_labels: {severity: warning, site: newer, code: other}
            exp_annotations: {summary: newer has the problem other; see glideway status.}
      - alertname: GlidewayPoolTokenExpires
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, site: soon, code: pool_token_expires}
            exp_annotations: {summary: The pool token of soon expires soon; give it a new one.}
      - alertname: GlidewayGatewayTokenExpires
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, site: grid, code: gateway_token_expires}
            exp_annotations: {summary: A gateway token of grid expires soon; renew it.}

  - name: budgets that are low, spent, first one and then the other, raised in time, and unknown
    interval: 1m
    input_series:
      - {series: 'glideway_site_problem{site="low", code="budget_low"}', values: 1x30}
      - {series: 'glideway_site_problem{site="spent", code="budget_spent"}', values: 1x30}
      - {series: 'glideway_site_problem{site="both", code="budget_low"}', values: 1x7 stale}
      - {series: 'glideway_site_problem{site="both", code="budget_spent"}', values: _x8 1x22}
      - {series: 'glideway_site_problem{site="raised", code="budget_low"}', values: 1x5 stale}
      - {series: 'glideway_site_problem{site="stopped", code="budget_spent"}', values: 1x30}
      - {series: 'glideway_site_problem{site="stopped", code="stopped"}', values: 1x30}
      - {series: 'glideway_site_problem{site="lost", code="budget_unknown"}', values: 1x30}
    alert_rule_test:
      - {alertname: GlidewayBudgetLow, eval_time: 10m, exp_alerts: []}
      - alertname: GlidewayBudgetLow
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, site: low}
            exp_annotations: {summary: "A budget of low is spent, or nearly; see glideway status."}
          - exp_labels: {severity: warning, site: spent}
            exp_annotations:
              summary: A budget of spent is spent, or nearly; see glideway status.
          - exp_labels: {severity: warning, site: both}
            exp_annotations: {summary: "A budget of both is spent, or nearly; see glideway status."}
      - alertname: GlidewaySiteProblem
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, site: lost, code: budget_unknown}
            exp_annotations: {summary: lost has the problem budget_unknown; see glideway status.}

  - name: what is planned raises no alert, until a downtime is over and its site is still silent
    interval: 1m
    input_series:
      - {series: 'glideway_site_problem{site="down", code="drained"}', values: 1x40 stale}
      - {series: 'glideway_site_state{site="down", state="offline"}', values: 1x60}
      - {series: 'glideway_site_problem{site="blind", code="drained"}', values: 1x60}
      - {series: 'glideway_site_state{site="blind", state="unreadable"}', values: 1x60}
      - {series: 'glideway_site_problem{site="shut", code="drained"}', values: 1x60}
      - {series: 'glideway_site_problem{site="shut", code="closed"}', values: 1x60}
      - {series: 'glideway_site_problem{site="stopped", code="stopped"}', values: 1x60}
      - {series: 'glideway_site_problem{site="stopped", code="retiring"}', values: 1x60}
      - {series: 'glideway_site_glideins_backing_off{site="stopped", kind="cpu"}', values: 1x60}
    alert_rule_test:
      - {alertname: GlidewaySiteSilent, eval_time: 35m, exp_alerts: []}
      - {alertname: GlidewaySiteUnreadable, eval_time: 35m, exp_alerts: []}
      - {alertname: GlidewaySiteProblem, eval_time: 35m, exp_alerts: []}
      - {alertname: GlidewayGlideinsFailing, eval_time: 35m, exp_alerts: []}
      - alertname: GlidewaySiteSilent
        eval_time: 55m
        exp_alerts:
          - exp_labels: {severity: warning, site: down}
            exp_annotations: {summary: down sends no reports; run glideway doctor there.}

  - name: jobs that no site can run, a schedd that cannot be read, and then the whole pool
    interval: 1m
    input_series:
      - {series: glideway_demand_unservable_jobs, values: 0 540x39 stale}
      - {series: 'glideway_server_problem{code="no_demand"}', values: 0x10 1x50}
      - {series: glideway_demand_stale, values: 0x40 1x20}
    alert_rule_test:
      - {alertname: GlidewayDemandIncomplete, eval_time: 20m, exp_alerts: []}
      - alertname: GlidewayDemandIncomplete
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, code: no_demand}
            exp_annotations: {summary: Some of the pool's jobs cannot be read; see glideway status.}
      - {alertname: GlidewayDemandIncomplete, eval_time: 55m, exp_alerts: []}
      - {alertname: GlidewayJobsUnservable, eval_time: 20m, exp_alerts: []}
      - alertname: GlidewayJobsUnservable
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: No site can run 540 of the idle jobs; see glideway demand.}
      - {alertname: GlidewayNoDemand, eval_time: 45m, exp_alerts: []}
      - alertname: GlidewayNoDemand
        eval_time: 55m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: The demand is unknown, so no glideins start; see glideway status.
