- name: Find earlier releases
  ansible.builtin.find:
    paths: "{{ rackbank_prefix }}"
    file_type: directory
    patterns: release-*
    excludes: "{{ rackbank_release | basename }}"
  register: rackbank_earlier

# Runners and VMs outlive an upgrade, and QEMU starts its release's Python for each metadata request.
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
  loop: "{{ rackbank_earlier.files | map(attribute='path') }}"

- name: Remove the others
  ansible.builtin.file:
    path: "{{ item }}"
    state: absent
  loop: "{{ rackbank_uses.results | selectattr('rc') | map(attribute='item') }}"
