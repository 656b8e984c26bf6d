---
- name: Write the settings
  ansible.builtin.template:
    src: settings.toml.j2
    dest: "{{ glideway_install_settings_file }}"
    owner: "{{ glideway_install_settings_owner }}"
    mode: "0400"
  notify: Glideway changed
