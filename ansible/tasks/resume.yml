---
- name: Start the old release
  ansible.builtin.command: systemctl start fumehood.target fumehood-nginx {{ processes }} # noqa: command-instead-of-module
  changed_when: true

- name: Wait for the old release
  ansible.builtin.import_tasks: wait.yml

- name: Let the old release take work again
  ansible.builtin.command: "{{ old_release }}/bin/fumehood drain --lift"
  changed_when: true
