- name: End the agent before its files go
  ansible.builtin.meta: flush_handlers

- name: Look for the sources
  ansible.builtin.stat:
    path: "{{ shardguard_source_dir }}/.unpacked"
  register: shardguard_sources

- name: Remove the files
  when: shardguard_sources.stat.exists
  block:
    - name: Uninstall
      ansible.builtin.command:
        argv: "{{ ['make', '-s', '-C', shardguard_source_dir, 'uninstall'] + shardguard_make_variables }}"
      changed_when: true

    - name: Remove the sources
      ansible.builtin.file:
        path: "{{ shardguard_source_dir }}"
        state: absent
