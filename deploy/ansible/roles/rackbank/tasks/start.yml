# A handler would forget the restart if the run failed before it. So each member's files are
# compared with those that it last started from. The command's first line names its release.
- name: Checksum the files of {{ member.unit }}
  ansible.builtin.shell:
    cmd: >-
      find {{ rackbank_folder }} -maxdepth 1 -type f ! -name policy.toml
      | LC_ALL=C sort | xargs -d '\n' sha256sum {{ rackbank_command }} /etc/default/{{ member.unit }}
      /etc/systemd/system/{{ member.unit }}.service /etc/systemd/system/rackbank.slice
  changed_when: false
  register: rackbank_sums

- name: Compare them with those that it last started from
  ansible.builtin.copy: &note_sums
    content: "{{ rackbank_sums.stdout }}"
    dest: "{{ rackbank_prefix }}/{{ member.unit }}.started-from"
    mode: "0600"
  check_mode: true
  diff: false
  register: rackbank_files

- name: Start {{ member.unit }}, or restart it if they differ
  ansible.builtin.systemd:
    name: "{{ member.unit }}.service"
    state: "{{ 'restarted' if rackbank_files is changed else 'started' }}"
    daemon_reload: "{{ rackbank_files is changed }}"
    enabled: true

- name: Note the files that it started from
  ansible.builtin.copy: *note_sums
  diff: false
  when: rackbank_files is changed
