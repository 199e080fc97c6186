shardguard_enabled: "{{ shardguard_stage in ['report', 'pilot', 'enforce'] }}"
shardguard_stage_words:
  report: [mode=report]
  pilot: ["partitions={{ shardguard_partitions | join(',') }}"]
shardguard_line: >-
  {{ (['optional', shardguard_prefix ~ '/lib/slurm/spank_shardguard.so'] + shardguard_settings.split()
      + shardguard_stage_words.get(shardguard_stage, [])) | join(' ') }}
shardguard_line_pattern: '^\s*(optional|required)\s+\S*spank_shardguard\.so'
shardguard_make_variables:
  - PREFIX={{ shardguard_prefix }}
  - SLURM_PREFIX={{ shardguard_slurm_prefix }}
  - PYTHON={{ shardguard_python }}
  - PACKAGES={{ shardguard_packages }}
# A copy in /etc/systemd/system makes the unit known under any prefix.
shardguard_unit: /etc/systemd/system/shardguard-watch.service
