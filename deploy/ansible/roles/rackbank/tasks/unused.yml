# Removes what matches `rackbank_pattern` in the prefix, except `rackbank_kept` and what is in use.
- name: Find what may be removed
  ansible.builtin.find:
    paths: "{{ rackbank_prefix }}"
    file_type: any
    patterns: "{{ rackbank_pattern }}"
    excludes: "{{ rackbank_kept }}"
  register: rackbank_found

# Runners and VMs outlive their agent, and QEMU starts its release's Python for each metadata request.
# The path goes on stdin, or grep would find it in its own command line. grep exits with 2 if a
# process ends meanwhile.
- name: See which of them a process still uses
  ansible.builtin.shell:
    cmd: grep -qsFf - /proc/[0-9]*/cmdline
    stdin: "{{ item }}/"
  check_mode: false
  changed_when: false
  failed_when: rackbank_uses.rc not in [0, 1, 2]
  register: rackbank_uses
  loop: "{{ rackbank_found.files | map(attribute='path') }}"

- name: Remove the others
  ansible.builtin.file:
    path: "{{ item }}"
    state: absent
  loop: "{{ rackbank_uses.results | selectattr('rc') | map(attribute='item') }}"

- name: Say what stays
  ansible.builtin.debug:
    msg: "A running job or VM uses {{ item }}. A later run removes it."
  loop: "{{ rackbank_uses.results | rejectattr('rc') | map(attribute='item') }}"

- name: Remove the prefix, if it is empty
  ansible.builtin.command:
    argv: [find, "{{ rackbank_prefix }}", -maxdepth, "0", -empty, -delete, -print]
    removes: "{{ rackbank_prefix }}"
  register: rackbank_emptied
  changed_when: rackbank_emptied.stdout == rackbank_prefix
