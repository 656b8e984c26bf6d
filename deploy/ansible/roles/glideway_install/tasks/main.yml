---
- name: Check that a source is named
  ansible.builtin.assert:
    that: glideway_install_source | length > 0
    fail_msg: Set glideway_install_source to a wheel's path or a git URL.
    quiet: true

# pip reports a change at each run for a path or a URL, so a stamp records what is installed.
- name: Look at what is installed
  ansible.builtin.stat:
    path: "{{ glideway_install_dir }}/installed"
  register: glideway_install_stamp

- name: Install Glideway
  when: glideway_install_stamp.stat.checksum | default('') != glideway_install_packages | join(' ') | hash('sha1') | hash('sha1')
  block:
    - name: Make the virtual environment
      ansible.builtin.command:
        argv: ["{{ glideway_install_python }}", -m, venv, "{{ glideway_install_dir }}"]
        creates: "{{ glideway_install_dir }}/bin/pip"

    - name: Run pip
      ansible.builtin.command:
        argv: >-
          {{ [glideway_install_dir ~ '/bin/pip', 'install', '--force-reinstall']
             + glideway_install_packages + glideway_install_pip_arguments.split() }}
      changed_when: true
      notify: Glideway changed

    - name: Let every user run it, whatever root's umask
      ansible.builtin.file:
        path: "{{ glideway_install_dir }}"
        mode: a+rX
        recurse: true
        follow: false

    - name: Record what is installed
      ansible.builtin.copy:
        dest: "{{ glideway_install_dir }}/installed"
        content: "{{ glideway_install_packages | join(' ') | hash('sha1') }}"
        mode: "0644"

- name: Make the folder for settings
  ansible.builtin.file:
    path: /etc/glideway
    state: directory
    mode: "0755"
