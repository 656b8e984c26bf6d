"""The Graphite sink: live gauges through statsd, and late points straight to Carbon."""
