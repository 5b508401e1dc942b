---
- name: Know where the bundle is
  ansible.builtin.assert:
    that:
      - (fumehood_archive is defined) != (fumehood_bundle is defined)
      - (fumehood_certificate is defined) == (fumehood_key is defined)
      - (fumehood_sandbox_certificate is defined) == (fumehood_sandbox_key is defined)
    fail_msg: >-
      Set either fumehood_archive (the bundle's file, on the control node) or fumehood_bundle (its unpacked folder, on
      the host). fumehood_certificate and fumehood_key go together, and so do the two for the sandbox domain.
    quiet: true

- name: Check that each certificate and its key belong together
  ansible.builtin.command:
    argv:
      - "{{ ansible_playbook_python }}"
      - -c
      - |
        import ssl, sys
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(*sys.argv[1:], password="")
        except OSError as error:
            sys.exit(f"Give a PEM certificate and its own key, with no passphrase. Nothing was changed. ({error})")
      - "{{ item[0] }}"
      - "{{ item[1] }}"
    expand_argument_vars: false
  delegate_to: localhost
  become: false
  loop:
    - ["{{ fumehood_certificate | default('') }}", "{{ fumehood_key | default('') }}"]
    - ["{{ fumehood_sandbox_certificate | default('') }}", "{{ fumehood_sandbox_key | default('') }}"]
  when: item[0] != ''
  changed_when: false

- name: Bring the bundle from the control node
  when: fumehood_archive is defined
  block:
    - name: Clear what an interrupted run left
      ansible.builtin.file:
        path: "{{ staging }}"
        state: absent
      changed_when: false

    - name: Make room for the bundle
      ansible.builtin.file:
        path: "{{ bundle }}"
        state: directory
        mode: "0700"
      changed_when: false

    - name: Unpack the bundle
      ansible.builtin.unarchive:
        src: "{{ fumehood_archive }}"
        dest: "{{ bundle }}"
        extra_opts: [--strip-components=1]
      changed_when: false

- name: Check the bundle and the host
  ansible.builtin.command:
    argv: "{{ ['bash', bundle ~ '/ansible/scripts/preflight.sh', bundle] + address + checks }}"
    expand_argument_vars: false
  environment:
    SANDBOX_DOMAIN: "{{ fumehood_sandbox_domain | default('') }}"
  vars:
    address: ["{{ fumehood_name | default('') }}", "{{ fumehood_port | default('') | string }}"]
    # install.sh reads the manifest before it runs anything else from the bundle.
    checks: "{{ ['host'] if fumehood_verified | default(false) | bool else ['bundle', 'host'] }}"
  register: preflight
  changed_when: false
  check_mode: false

- name: Stop here in check mode, since each later step needs the one before
  ansible.builtin.meta: end_host
  when: ansible_check_mode
