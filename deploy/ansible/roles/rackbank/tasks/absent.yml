# The cluster folder and the state folder stay, and with them the release marker that `uninstall` sets.
- name: Look for the command
  ansible.builtin.stat:
    path: "{{ rackbank_command }}"
    follow: true
  register: rackbank_installed

- name: Put the original weights back, and remove the units
  ansible.builtin.command: "{{ rackbank_command }} uninstall"
  when: rackbank_installed.stat.exists
  changed_when: true

- name: Remove the command and its flags
  ansible.builtin.file:
    path: "{{ item }}"
    state: absent
  loop:
    - "{{ rackbank_command }}"
    - /etc/default/rackbank-agent
    - /etc/default/rackbank-manager

- name: Remove the releases
  ansible.builtin.import_tasks: unused.yml
  vars:
    rackbank_pattern: "*"
    rackbank_kept: []
