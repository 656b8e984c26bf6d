---
- name: Check the variables
  ansible.builtin.assert:
    that:
      - glideway_client_user | length > 0
      - glideway_client_instance is match('[A-Za-z0-9_-]*$')
      - glideway_client_mode in ['service', 'cron']
      - glideway_client_cron_minutes | int in [1, 2, 3, 4, 5, 6, 10, 12, 15, 20, 30]
    fail_msg: >-
      Set glideway_client_user. glideway_client_mode is service or cron,
      glideway_client_cron_minutes divides an hour,
      and glideway_client_instance has only letters, digits, _ and -.
    quiet: true

- name: Install Glideway
  ansible.builtin.include_role:
    name: glideway_install
    public: true

- name: Make the client's state folder
  ansible.builtin.file:
    path: "{{ glideway_client_state_dir }}"
    state: directory
    owner: "{{ glideway_client_user }}"
    mode: "0700"

- name: Write the site's token
  ansible.builtin.copy:
    dest: /etc/glideway/site{{ glideway_client_suffix }}.token
    content: "{{ glideway_client_token }}\n"
    owner: "{{ glideway_client_user }}"
    mode: "0400"
  when: glideway_client_token | length > 0
  no_log: true

- name: Write the site's settings
  ansible.builtin.include_role:
    name: glideway_install
    tasks_from: settings
  vars:
    glideway_install_settings: >-
      {{ glideway_client_settings | combine(
           {'state_dir': glideway_client_state_dir},
           {'token_file': 'site' ~ glideway_client_suffix ~ '.token'} if glideway_client_token else {},
           {'interval': 60 * glideway_client_cron_minutes | int} if glideway_client_mode == 'cron' else {}) }}
    glideway_install_settings_file: /etc/glideway/site{{ glideway_client_suffix }}.toml
    glideway_install_settings_owner: "{{ glideway_client_user }}"

- name: Write the client's unit
  ansible.builtin.template:
    src: glideway-client.service.j2
    dest: /etc/systemd/system/glideway-client{{ glideway_client_suffix }}.service
    mode: "0644"
  notify: Glideway changed

- name: Start or stop the service
  ansible.builtin.systemd_service:
    name: glideway-client{{ glideway_client_suffix }}
    enabled: "{{ glideway_client_mode == 'service' }}"
    state: "{{ 'started' if glideway_client_mode == 'service' else 'stopped' }}"
  when: ansible_facts.service_mgr == 'systemd'

- name: Write the cron job
  ansible.builtin.template:
    src: cron.j2
    dest: /etc/cron.d/glideway-client{{ glideway_client_suffix }}
    mode: "0644"
  when: glideway_client_mode == 'cron'

- name: Remove the cron job
  ansible.builtin.file:
    path: /etc/cron.d/glideway-client{{ glideway_client_suffix }}
    state: absent
  when: glideway_client_mode != 'cron'
