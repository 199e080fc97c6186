- name: Install the packages for the build
  ansible.builtin.package:
    name: "{{ shardguard_build_packages }}"

- name: Read the checksum of the unpacked sdist
  ansible.builtin.command:
    argv: [cat, "{{ shardguard_source_dir }}/.unpacked"]
  register: shardguard_unpacked
  changed_when: false
  failed_when: false
  check_mode: false

- name: Unpack the sdist
  vars:
    shardguard_checksum: "{{ lookup('pipe', 'sha256sum <' ~ (shardguard_sdist | quote)).split()[0] }}"
  when: shardguard_unpacked.stdout != shardguard_checksum
  block:
    - name: Remove the sources of another release
      ansible.builtin.file:
        path: "{{ shardguard_source_dir }}"
        state: absent
      when: shardguard_unpacked.rc == 0 # so that a folder that is not the role's is never emptied

    - name: Make the folder of the sources
      ansible.builtin.file:
        path: "{{ shardguard_source_dir }}"
        state: directory
        mode: "755"

    - name: Unpack the sources
      ansible.builtin.unarchive:
        src: "{{ shardguard_sdist }}"
        dest: "{{ shardguard_source_dir }}"
        extra_opts: [--strip-components=1, --no-same-owner]
      when: not ansible_check_mode

    - name: Record their checksum
      ansible.builtin.copy:
        content: "{{ shardguard_checksum }}"
        dest: "{{ shardguard_source_dir }}/.unpacked"
        mode: "644"

- name: Find the Slurm release and the Python to build for
  ansible.builtin.command:
    argv: "{{ ['make', '-s', '-C', shardguard_source_dir, 'for-role'] + shardguard_make_variables }}"
  register: shardguard_key
  changed_when: false
  failed_when: shardguard_key.rc != 0 and not ansible_check_mode
  check_mode: false

- name: Read what was last built
  ansible.builtin.command:
    argv: [cat, "{{ shardguard_source_dir }}/.built", "{{ shardguard_prefix }}/lib/shardguard/build.json"]
  register: shardguard_built
  changed_when: false
  failed_when: false
  check_mode: false

- name: Build
  when: shardguard_built.rc != 0 or shardguard_built.stdout_lines[0] != shardguard_key.stdout
  block:
    - name: Build and install
      ansible.builtin.command:
        argv: "{{ ['make', '-s', '-C', shardguard_source_dir, 'install'] + shardguard_make_variables }}"
      changed_when: true
      notify: [Restart slurmd, Restart shardguard-watch]

    - name: Record what was built
      ansible.builtin.copy:
        content: "{{ shardguard_key.stdout }}\n"
        dest: "{{ shardguard_source_dir }}/.built"
        mode: "644"
