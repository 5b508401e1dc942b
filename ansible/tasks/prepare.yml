---
# Nothing here disturbs a release that is running.
- name: Install Debian's packages from the bundle
  ansible.builtin.command:
    argv: [bash, "{{ bundle }}/ansible/scripts/packages.sh", "{{ bundle }}"]
    expand_argument_vars: false
  register: packages
  changed_when: "'0 upgraded, 0 newly installed' not in packages.stdout_lines | map('truncate', 29, true, '', 0)"

- name: Unpack the release beside any other
  ansible.builtin.shell:
    cmd: |
      set -eu
      umask 022
      rm -rf {{ release }}.partial
      mkdir -p {{ release }}.partial
      tar -xzf release.tar.gz -C {{ release }}.partial
      cp -r --no-preserve=mode guest docs release.env sbom.cdx.json NOTICES.txt {{ release }}.partial
      find {{ release }}.partial/guest -type f -exec chmod 444 {} +
      [ ! -d firecracker ] || install -D -t {{ release }}.partial/firecracker firecracker/*
      sync --file-system {{ release }}.partial
      mv {{ release }}.partial {{ release }}
    chdir: "{{ bundle }}"
    creates: "{{ release }}"

- name: Create a user for each process
  ansible.builtin.command: systemd-sysusers {{ release }}/sysusers.conf
  register: users
  changed_when: "'Creating' in users.stderr"
