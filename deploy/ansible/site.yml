---
- name: Set up Glideway's server
  hosts: glideway_server
  become: true
  roles:
    - glideway_server

- name: Set up Glideway's clients
  hosts: glideway_clients
  become: true
  roles:
    - glideway_client
