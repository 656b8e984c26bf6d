---
# The server's settings, as in docs/reference/settings.md. Its state is in /var/lib/glideway.
glideway_server_settings: {}
