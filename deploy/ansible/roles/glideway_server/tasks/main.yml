---
- name: Install Glideway
  ansible.builtin.include_role:
    name: glideway_install
    public: true

- name: Make the server's user
  ansible.builtin.user:
    name: glideway
    system: true
    home: /var/lib/glideway
    create_home: false
    shell: /usr/sbin/nologin

- name: Make the server's state folder
  ansible.builtin.file:
    path: /var/lib/glideway
    state: directory
    owner: glideway
    mode: "0700"

- name: Write the server's settings
  ansible.builtin.include_role:
    name: glideway_install
    tasks_from: settings
  vars:
    glideway_install_settings: "{{ glideway_server_settings | combine({'state_dir': '/var/lib/glideway'}) }}"
    glideway_install_settings_file: /etc/glideway/server.toml
    glideway_install_settings_owner: glideway

- name: Write the server's unit
  ansible.builtin.template:
    src: glideway-server.service.j2
    dest: /etc/systemd/system/glideway-server.service
    mode: "0644"
  notify: Glideway changed

- name: Start the server
  ansible.builtin.systemd_service:
    name: glideway-server
    enabled: true
    state: started
  when: ansible_facts.service_mgr == 'systemd'
