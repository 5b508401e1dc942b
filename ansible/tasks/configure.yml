---
- name: Create the folder for settings and certificates
  ansible.builtin.file:
    path: /etc/fumehood/tls
    state: directory
    mode: "0755"

- name: Write the host's settings
  ansible.builtin.template:
    src: fumehood.env.j2
    dest: /etc/fumehood/fumehood.env
    mode: "0644"
  register: settings

- name: Install the site's certificate
  ansible.builtin.copy:
    src: "{{ fumehood_certificate }}"
    dest: "{{ certificate }}.crt"
    mode: "0644"
  when: fumehood_certificate is defined
  register: site_certificate

- name: Install its key
  ansible.builtin.copy:
    src: "{{ fumehood_key }}"
    dest: "{{ certificate }}.key"
    group: fumehood-nginx
    mode: "0640"
  diff: false
  when: fumehood_certificate is defined

- name: Generate a certificate
  ansible.builtin.shell:
    cmd: |
      set -eu
      umask 077
      openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 825 -subj /CN=Fumehood \
        -addext subjectAltName={{ 'IP' if host.name is match('[0-9.]+$') else 'DNS' }}:{{ host.name }},DNS:localhost \
        -addext basicConstraints=critical,CA:FALSE -addext extendedKeyUsage=serverAuth \
        -keyout {{ certificate }}.key -out {{ certificate }}.new
      chgrp fumehood-nginx {{ certificate }}.key
      chmod 640 {{ certificate }}.key
      chmod 644 {{ certificate }}.new
      mv {{ certificate }}.new {{ certificate }}.crt
    creates: "{{ certificate }}.crt"
  when: not own_certificate
  register: generated_certificate

- name: Configure nginx
  ansible.builtin.template:
    src: nginx.conf.j2
    dest: /etc/fumehood/nginx.conf
    mode: "0644"
  register: nginx
