# Alerts on the metrics of `shardguard watch`. List this file under rule_files in prometheus.yml.
groups:
  - name: shardguard
    rules:
      - alert: ShardJobOverBudget
        # The second condition drops the figures of a textfile that is no longer renewed.
        expr: >-
          shardguard_job_over_budget{policy=~"enforced|report_mode"} == 1
          and on (instance) time() - shardguard_last_poll_timestamp_seconds < 300
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Job {{ $labels.job_id }} of {{ $labels.user }} is over its GPU memory budget
          description: It can crash its neighbours on GPU {{ $labels.gpu }}. Run `shardguard status` on {{ $labels.instance }}.

      - alert: ShardguardSourceDown
        expr: shardguard_source_up == 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: shardguard watch on {{ $labels.instance }} cannot read its source {{ $labels.source }}
          description: It cancels no job meanwhile. Run `shardguard check` there.

      - alert: ShardguardWatchStalled
        # Over a day, because the series ends when the service does.
        expr: time() - max_over_time(shardguard_last_poll_timestamp_seconds[1d]) > 300
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: shardguard watch on {{ $labels.instance }} has stopped polling
          description: Run `systemctl status shardguard-watch` there.

      - alert: ShardLaunchFaults
        expr: increase(shardguard_launches_total{outcome=~"(uncapped|failed)_after_fault"}[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: Shard steps on {{ $labels.instance }} have the outcome {{ $labels.outcome }}
          description: slurmd's log has a line with the cause for each. Run `shardguard check` there.

      - alert: ShardJobsHitTheirCaps
        # Over all nodes. One such job is its owner's business.
        expr: round(sum(increase(shardguard_job_ends_total{outcome="at_cap"}[1h]))) >= 3
        labels:
          severity: warning
        annotations:
          summary: '{{ $value }} shard jobs ran into their GPU memory caps in the last hour'
          description: '`shardguard usage` and the logs of slurmd name them, with what they needed.'
