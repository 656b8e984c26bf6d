---
- name: Set up the client where the host has opted in
  ansible.builtin.include_tasks: client.yml
  when: glideway_client_enabled | bool
