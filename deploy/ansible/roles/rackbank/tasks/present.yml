# Nothing here writes to the state folder, so an operator's `release` outlasts every run.
- name: Copy the cluster folder
  ansible.builtin.import_tasks: cluster_folder.yml

- name: Install the command
  ansible.builtin.import_tasks: command.yml

- name: Write the members' flags
  ansible.builtin.template:
    src: flags.j2
    dest: /etc/default/{{ member.unit }}
    mode: "0644"
  vars:
    word_breakers: '([\s"''\\])'
    value_breakers: '(["\\])'
    escaped: '\\\1'
  loop: "{{ rackbank_members }}"
  loop_control: {loop_var: member, label: "{{ member.unit }}"}

# The seeds may be starting in this same run.
- name: Check the machine
  ansible.builtin.command:
    argv: "{{ [rackbank_command, 'doctor', '--skip=seeds', '--skip=agent'] + member.doctor }}"
  changed_when: false
  loop: "{{ rackbank_members }}"
  loop_control: {loop_var: member, label: "{{ member.unit }}"}

- name: Install the units
  ansible.builtin.copy:
    src: "{{ item }}"
    dest: /etc/systemd/system/{{ item }}
    mode: "0644"
  loop: "{{ ['rackbank.slice'] + rackbank_members | map(attribute='unit') | product(['.service']) | map('join') | list }}"

- name: Start or stop each member
  ansible.builtin.include_tasks: "{{ 'start' if member.wanted else 'retire' }}.yml"
  when: not ansible_check_mode
  loop: "{{ rackbank_units }}"
  loop_control: {loop_var: member, label: "{{ member.unit }}"}

- name: Check the running members
  ansible.builtin.command:
    argv: "{{ [rackbank_command, 'doctor', '--json'] + member.doctor }}"
  changed_when: false
  register: rackbank_doctor
  until: rackbank_doctor.rc == 0
  retries: 5
  delay: 3
  loop: "{{ rackbank_members }}"
  loop_control: {loop_var: member, label: "{{ member.unit }}"}

- name: Pass on the doctor's warnings
  ansible.builtin.debug:
    msg: "{{ warnings | map(attribute='text') | zip(warnings | map(attribute='remedy')) | map('join', '; ') | unique }}"
  vars:
    warnings: >-
      {{ rackbank_doctor.results | map(attribute='stdout') | map('from_json')
       | map(attribute='checks') | flatten | selectattr('result', '==', 'warning') | list }}
  when: not ansible_check_mode and warnings | length > 0

- name: Remove earlier releases
  ansible.builtin.import_tasks: unused.yml
  vars:
    rackbank_pattern: release-*
    rackbank_kept: ["{{ rackbank_release | basename }}"]
