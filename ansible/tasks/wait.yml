---
- name: Wait until all processes are ready
  ansible.builtin.uri:
    url: http://127.0.0.1:{{ host.web_port }}/readyz
    use_proxy: false
    return_content: true
  register: ready
  until: ready.status == 200
  retries: 40
  delay: 3
