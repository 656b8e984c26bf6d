---
# The role does nothing on a host until this is true.
glideway_client_enabled: false
glideway_client_mode: service # or cron
glideway_client_cron_minutes: 1
# An account that exists, and may use the batch system.
glideway_client_user: ""
glideway_client_path: /usr/local/bin:/usr/bin:/bin
# For several pools on one host, apply the role in a play for each, with a name for each.
glideway_client_instance: ""
glideway_client_state_dir: /var/lib/glideway-client{{ glideway_client_suffix }}
# Keep it in Ansible Vault.
glideway_client_token: ""
# The site's settings, as in docs/reference/settings.md.
glideway_client_settings: {}
