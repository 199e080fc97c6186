- name: Check the role's variables
  ansible.builtin.assert:
    quiet: true
    that: item.holds
    fail_msg: "{{ item.fault }}"
  loop:
    - holds: "{{ shardguard_enabled or shardguard_stage in ['installed', 'removed'] }}"
      fault: shardguard_stage must be installed, report, pilot, enforce or removed
    - holds: "{{ shardguard_stage == 'removed' or shardguard_sdist is file }}"
      fault: shardguard_sdist must name the file that `make dist` builds
    - holds: "{{ shardguard_stage != 'pilot' or (shardguard_partitions is not string and shardguard_partitions | length > 0) }}"
      fault: the stage pilot needs a list in shardguard_partitions
  loop_control:
    label: variables

- name: Install
  ansible.builtin.include_tasks: install.yml
  when: shardguard_stage != 'removed'

- name: Enable
  ansible.builtin.include_tasks: enable.yml
  when: shardguard_enabled

- name: Disable
  ansible.builtin.include_tasks: disable.yml
  when: not shardguard_enabled

- name: Remove
  ansible.builtin.include_tasks: remove.yml
  when: shardguard_stage == 'removed'
