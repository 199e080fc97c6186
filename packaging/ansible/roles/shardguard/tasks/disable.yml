- name: Look for the monitor's unit
  ansible.builtin.stat:
    path: "{{ shardguard_unit }}"
  register: shardguard_copied

- name: Stop the monitor
  ansible.builtin.systemd:
    name: shardguard-watch
    enabled: false
    state: stopped
  when: shardguard_copied.stat.exists
  notify: Restart slurmd to end the agent

- name: Remove the monitor's unit and options, and the script for ssh logins
  ansible.builtin.file:
    path: "{{ item }}"
    state: absent
  loop:
    - "{{ shardguard_unit }}"
    - /etc/systemd/system/multi-user.target.wants/shardguard-watch.service
    - /etc/default/shardguard-watch
    - /etc/profile.d/shardguard.sh

- name: Remove the plugstack line
  ansible.builtin.lineinfile:
    path: "{{ shardguard_plugstack }}"
    regexp: "{{ shardguard_line_pattern }}"
    state: absent
  when: shardguard_plugstack | length > 0
  notify: Reconfigure Slurm
