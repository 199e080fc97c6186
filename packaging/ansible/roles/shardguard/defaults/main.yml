# installed: the files alone. report: nothing is capped. pilot: only shardguard_partitions are capped.
# enforce: every partition is. removed: the line, the service and the files are gone.
# removed fails on a node where capped jobs still run; run it again when they have ended.
shardguard_stage: installed
# The sdist from `make dist`, on the control node.
shardguard_sdist: ""
# The words of the plugstack line, as `shardguard setup` prints them, without mode= and partitions=.
shardguard_settings: ""
shardguard_partitions: []

# true on a node with GPUs: slurmd is restarted when it must be, and shardguard-watch runs.
shardguard_gpu_node: false
shardguard_watch_options: ""
# Caps the logins that pam_slurm_adopt adopts.
shardguard_ssh_logins: false

# On a configless cluster, give this only to the controller, and "" to the other hosts.
shardguard_plugstack: /etc/slurm/plugstack.conf
# true on a configless cluster's controller: a change to the line is followed by `scontrol reconfigure`.
shardguard_reconfigure: false

# As for `make install`.
shardguard_prefix: /usr/local
shardguard_slurm_prefix: ""
shardguard_python: ""
shardguard_packages: pip
# Where the unpacked sdist stays, for rebuilding and removal.
shardguard_source_dir: /usr/local/src/shardguard
# With SchedMD's debs, replace libslurm-dev by slurm-smd-dev. For a Slurm built by hand, leave it out.
shardguard_build_packages: >-
  {{ ['gcc', 'make', 'libc6-dev', 'libslurm-dev', 'libpython3-dev', 'python3-venv']
     if ansible_facts.os_family == 'Debian' else ['gcc', 'make', 'slurm-devel', 'python3-devel', 'python3-pip'] }}
