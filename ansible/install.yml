---
# Installs or upgrades Fumehood. docs/install.md lists the fumehood_* variables.
- name: Install Fumehood
  hosts: all
  become: "{{ not fumehood_verified | default(false) | bool }}"
  gather_facts: false
  vars:
    bundle: "{{ fumehood_bundle | default(staging ~ '/bundle') }}"
    staging: /opt/.fumehood-staging
    host: "{{ preflight.stdout | from_json }}"
    release: /opt/fumehood/releases/{{ host.release }}
    old_release: /opt/fumehood/releases/{{ host.installed }}
    switching: "{{ host.installed != host.release }}"
    upgrading: "{{ switching and host.installed != '' }}"
    backups: /var/backups/fumehood
    own_certificate: "{{ fumehood_certificate is defined or host.site_certificate }}"
    certificate: /etc/fumehood/tls/{{ 'site' if own_certificate else 'self-signed-' ~ host.name }}
    own_sandbox_certificate: "{{ fumehood_sandbox_certificate is defined or host.sandbox_certificate }}"
    sandbox_certificate: >-
      /etc/fumehood/tls/{{ '' if own_sandbox_certificate else 'self-signed-' }}sandboxes-{{ host.sandbox_domain }}
    processes: fumehood-launcher fumehood-gateway fumehood-worker fumehood-web fumehood-ingress

  tasks:
    - name: Install, and leave no staged bundle behind
      block:
        - name: Check
          ansible.builtin.import_tasks: tasks/check.yml

        - name: Prepare
          ansible.builtin.import_tasks: tasks/prepare.yml

        - name: Set the old release aside
          ansible.builtin.import_tasks: tasks/set-aside.yml
          when: upgrading

        - name: Switch, or go back
          block:
            - name: Configure
              ansible.builtin.import_tasks: tasks/configure.yml

            - name: Start
              ansible.builtin.import_tasks: tasks/start.yml
          rescue:
            - name: Go back
              ansible.builtin.import_tasks: tasks/go-back.yml

        - name: Finish
          ansible.builtin.import_tasks: tasks/finish.yml
      always:
        - name: Remove the staged bundle
          ansible.builtin.file:
            path: "{{ staging }}"
            state: absent
          when: fumehood_bundle is not defined
          changed_when: false
