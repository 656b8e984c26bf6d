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
        expr: |
          sum without (state) (glideway_site_state{state=~"stale|offline"}) == 1
          unless ignoring (code) glideway_site_problem{code="drained"}
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.site }} sends no reports; run glideway doctor there."

      - alert: GlidewaySiteUnreadable
        expr: |
          sum without (state) (glideway_site_state{state="unreadable"}) == 1
          unless ignoring (code) glideway_site_problem{code="drained"}
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.site }} cannot read its queue; see glideway status."

      - alert: GlidewayGlideinsFailing
        # One failure is forgotten before the 30 minutes are over.
        expr: |
          (
            max without (kind) (glideway_site_glideins_backing_off) == 1
            or time() - glideway_site_glideins_last_failure_timestamp_seconds < 15 * 60
          )
          unless ignoring (code) glideway_site_problem{code=~"drained|stopped|retiring"}
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "Glideins keep failing at {{ $labels.site }}; see glideway status --site."

      - alert: GlidewaySiteProblem
        # Every code that is not planned and has no alert of its own, so also any that is added.
        # A silent site's problems are those of its last report, and may be over.
        expr: |
          glideway_site_problem{
            code!~"drained|stopped|retiring|maintenance|offline|stale|unreadable|back_off|pool_token_expires",
            code!~"budget_low|budget_spent|gateway_token_expires"
          }
          unless ignoring (code) glideway_site_problem{code=~"drained|stopped|retiring|offline"}
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.site }} has the problem {{ $labels.code }}; see glideway status."

      - alert: GlidewayPoolTokenExpires
        expr: glideway_site_problem{code="pool_token_expires"}
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "The pool token of {{ $labels.site }} expires soon; give it a new one."

      - alert: GlidewayGatewayTokenExpires
        expr: glideway_site_problem{code="gateway_token_expires"}
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "A gateway token of {{ $labels.site }} expires soon; renew it."

      - alert: GlidewayBudgetLow
        # The maximum keeps the alert firing while one code turns into the other.
        expr: |
          max without (code) (glideway_site_problem{code=~"budget_low|budget_spent"})
          unless ignoring (code) glideway_site_problem{code=~"drained|stopped|retiring|offline"}
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "A budget of {{ $labels.site }} is spent, or nearly; see glideway status."

      - alert: GlidewayNoDemand
        expr: glideway_demand_stale == 1
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "The demand is unknown, so no glideins start; see glideway status."

      - alert: GlidewayDemandIncomplete
        expr: |
          glideway_server_problem{code="no_demand"} == 1
          unless ignoring (code) glideway_demand_stale == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Some of the pool's jobs cannot be read; see glideway status."

      - alert: GlidewayJobsUnservable
        expr: glideway_demand_unservable_jobs > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "No site can run {{ $value }} of the idle jobs; see glideway demand."

      - alert: GlidewaySinkBehind
        expr: glideway_sink_backlog_reports > 1000 or glideway_sink_failing == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.sink }} is failing or far behind; see glideway status."
