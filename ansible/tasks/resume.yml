---
- name: Start the old release, which may have other processes than this one
  ansible.builtin.shell: | # noqa: command-instead-of-module
    set -eu
    cd {{ old_release }}/systemd
    systemctl start fumehood.target fumehood-*.service
  changed_when: true

- name: Wait for the old release
  ansible.builtin.import_tasks: wait.yml

- name: Let the old release take work again
  ansible.builtin.command: "{{ old_release }}/bin/fumehood drain --lift"
  changed_when: true
