---
- name: Restart the server
  listen: Glideway changed
  ansible.builtin.systemd_service:
    name: glideway-server
    state: restarted
    daemon_reload: true
  when: ansible_facts.service_mgr == 'systemd'
