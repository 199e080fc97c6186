- name: Write the plugstack line
  when: shardguard_plugstack | length > 0
  block:
    - name: Have shardguard read the settings
      ansible.builtin.command:
        argv: "{{ ['make', '-s', '-C', shardguard_source_dir, 'for-role', 'CHECK_SETTINGS=1'] + shardguard_make_variables }}"
        stdin: "{{ shardguard_line.split()[2:] | join(' ') }}"
      changed_when: false

    - name: Put the line first, before any container plugin
      ansible.builtin.lineinfile:
        path: "{{ shardguard_plugstack }}"
        create: true
        mode: "644"
        regexp: "{{ shardguard_line_pattern }}"
        line: "{{ shardguard_line }}"
        insertbefore: BOF
      notify: Reconfigure Slurm

- name: Set up a GPU node
  when: shardguard_gpu_node
  block:
    - name: Set the monitor's options
      ansible.builtin.copy:
        content: "SHARDGUARD_WATCH_OPTIONS={{ shardguard_watch_options }}\n"
        dest: /etc/default/shardguard-watch
        mode: "644"
      notify: Restart shardguard-watch

    # This changes when the node is first enabled, which is when slurmd must start the agent.
    - name: Copy the monitor's unit
      ansible.builtin.copy:
        src: "{{ shardguard_prefix }}/lib/systemd/system/shardguard-watch.service"
        dest: "{{ shardguard_unit }}"
        remote_src: true
        mode: "644"
      ignore_errors: "{{ ansible_check_mode }}" # in which nothing was installed
      notify: [Restart slurmd, Restart shardguard-watch]

    - name: Run the monitor
      ansible.builtin.systemd:
        name: shardguard-watch
        enabled: true
        state: started
      when: not ansible_check_mode

    - name: Link or unlink the script for ssh logins
      ansible.builtin.file:
        src: "{{ shardguard_prefix ~ '/share/shardguard/shardguard-login.sh' if shardguard_ssh_logins else omit }}"
        dest: /etc/profile.d/shardguard.sh
        state: "{{ 'link' if shardguard_ssh_logins else 'absent' }}"
        force: "{{ ansible_check_mode }}"
