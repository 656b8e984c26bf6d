---
# The role does nothing on a host until this is true.
glideway_client_enabled: false
glideway_client_mode: service # or cron
glideway_client_cron_minutes: 1
# An account that exists, and may use the batch system.
glideway_client_user: ""
glideway_client_path: /usr/local/bin:/usr/bin:/bin
glideway_client_state_dir: /var/lib/glideway-client
# Keep it in Ansible Vault.
glideway_client_token: ""
# The site's settings, as in docs/reference/settings.md.
glideway_client_settings: {}
