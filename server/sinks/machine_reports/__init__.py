"""The Logstash and OpenSearch sinks, which take each site's machine report once a period."""
