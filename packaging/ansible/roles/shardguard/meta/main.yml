galaxy_info:
  description: Installs shardguard, enables it by stages, rebuilds it after a Slurm upgrade, and removes it
  license: MIT
  min_ansible_version: "2.14"
