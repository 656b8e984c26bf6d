---
- name: Restart the client
  listen: Glideway changed
  ansible.builtin.systemd_service:
    name: glideway-client
    state: restarted
    daemon_reload: true
  when:
    - glideway_client_enabled | bool
    - glideway_client_mode == 'service'
    - ansible_facts.service_mgr == 'systemd'
