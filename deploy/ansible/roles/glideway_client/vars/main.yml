---
glideway_client_suffix: "{{ '-' ~ glideway_client_instance if glideway_client_instance else '' }}"
