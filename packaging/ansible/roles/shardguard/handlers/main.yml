- name: Reconfigure Slurm
  ansible.builtin.command: scontrol reconfigure
  changed_when: true
  when: shardguard_reconfigure

- name: Restart slurmd
  ansible.builtin.systemd:
    name: slurmd
    state: restarted
  when: shardguard_gpu_node and shardguard_enabled

- name: Restart slurmd to end the agent
  ansible.builtin.systemd:
    name: slurmd
    state: restarted

- name: Restart shardguard-watch
  ansible.builtin.systemd:
    name: shardguard-watch
    state: restarted
    daemon_reload: true
  when: shardguard_gpu_node and shardguard_enabled and not ansible_check_mode # where the unit may be missing
