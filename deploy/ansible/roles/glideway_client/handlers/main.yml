---
- name: Restart the client
  listen: Glideway changed
  ansible.builtin.systemd_service:
    name: glideway-client{{ glideway_client_suffix }}
    state: restarted
    daemon_reload: true
  when:
    - glideway_client_enabled | bool
    - glideway_client_mode == 'service'
    - ansible_facts.service_mgr == 'systemd'
