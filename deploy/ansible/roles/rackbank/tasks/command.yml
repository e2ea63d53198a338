- name: Check that there are wheels
  ansible.builtin.assert:
    that: rackbank_wheel_files | map('basename') | select('match', 'rackbank-') | list | length == 1
    fail_msg: "{{ rackbank_wheels }} must hold one release of rackbank; run `make wheels`"
    quiet: true

- name: Checksum the wheels
  ansible.builtin.command:
    argv: "{{ ['sha256sum', '--'] + rackbank_wheel_files | map('basename') | list }}"
    chdir: "{{ rackbank_wheels }}"
  delegate_to: localhost
  become: false
  check_mode: false
  changed_when: false
  register: rackbank_wheel_sums

- name: Look for this release
  ansible.builtin.stat:
    path: "{{ rackbank_release }}/complete"
  register: rackbank_installed

- name: Install this release
  when: not rackbank_installed.stat.exists
  block:
    - name: Copy the wheels
      ansible.builtin.copy:
        src: "{{ rackbank_wheels }}/"
        dest: "{{ rackbank_release }}/wheels/"
        mode: "0644"
        directory_mode: "0755"

    # Debian's Python has no ensurepip, so pip runs from its own wheel. Users can't write bytecode here,
    # so it is compiled now, except for the packages' tests, which would double the time.
    - name: Install them, with no network
      ansible.builtin.shell:
        cmd: |
          set -e
          umask 022
          {{ rackbank_python | quote }} -m venv --clear --without-pip venv
          venv/bin/python "$(echo wheels/pip-*.whl)/pip" --isolated install --no-cache-dir --no-compile --no-index wheels/*.whl
          venv/bin/python -m compileall -qq -j 0 -x /tests/ venv/lib
          rm -r wheels
          touch complete
        chdir: "{{ rackbank_release }}"
      when: not ansible_check_mode
      changed_when: true

- name: Link the command
  ansible.builtin.file:
    src: "{{ rackbank_release }}/venv/bin/rackbank"
    dest: "{{ rackbank_command }}"
    state: link
    follow: false
    force: true
