---
# Removes Fumehood. Its data, settings, backups and users stay, unless fumehood_purge is true.
- name: Uninstall Fumehood
  hosts: all
  become: "{{ not fumehood_verified | default(false) | bool }}"
  gather_facts: false
  vars:
    purge: "{{ fumehood_purge | default(false) | bool }}"

  tasks:
    - name: Stop the appliance and its VMs, and remove its programs and units
      ansible.builtin.command:
        cmd: /opt/fumehood/current/bin/deactivate
        removes: /opt/fumehood/current

    - name: Remove the releases
      ansible.builtin.file:
        path: /opt/fumehood
        state: absent

    # The data folder may be a mount point, or a link to one.
    - name: Delete the data, the settings, the backups and the users
      ansible.builtin.shell: |
        set -eu
        [ ! -d /var/lib/fumehood ] || find /var/lib/fumehood/ -mindepth 1 -delete
        mountpoint -q /var/lib/fumehood || rm -rf /var/lib/fumehood
        rm -rf /etc/fumehood /var/backups/fumehood
        for user in web worker gateway ingress nginx; do ! getent passwd fumehood-$user || userdel fumehood-$user; done
        for group in fumehood fumehood-nginx; do ! getent group $group || groupdel $group; done
      when: purge
      changed_when: true

    - name: Say what is left
      ansible.builtin.debug:
        msg: >-
          Fumehood is removed{{ ', with all its data' if purge else
          '. Kept: /var/lib/fumehood, /etc/fumehood, /var/backups/fumehood and their users' }}.
          Debian's packages stay installed. If Fumehood brought nginx, `systemctl unmask nginx` frees it for other use.
