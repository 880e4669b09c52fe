# Prometheus alert rules for the metrics of `hpckit metrics` and `hpckit schedule add --metrics`.
groups:
  - name: hpckit
    rules:
      - alert: HpckitScheduleSilent
        # A tick comes at least four times an hour. One that has stopped leaves its last file behind.
        expr: time() - hpckit_schedule_last_tick_timestamp_seconds > 3600
        labels: {severity: critical}
        annotations:
          summary: "No tick has looked at the schedule {{ $labels.schedule }} for an hour"
      - alert: HpckitScheduleStopped
        expr: hpckit_schedule_state{state!="active"} == 1
        for: 20m
        labels: {severity: critical}
        annotations:
          summary: "The schedule {{ $labels.schedule }} is {{ $labels.state }}"
      - alert: HpckitScheduleFailing
        expr: hpckit_schedule_failures_in_a_row > 0
        labels: {severity: warning}
        annotations:
          summary: "The last run of the schedule {{ $labels.schedule }} failed"
      - alert: HpckitGpuCapNear
        expr: hpckit_schedule_gpu_seconds > 0.8 * hpckit_schedule_gpu_limit_seconds
        labels: {severity: warning}
        annotations:
          summary: "The schedule {{ $labels.schedule }} has used over 80 % of its GPU-hours"
      - alert: HpckitGpuIdle
        expr: hpckit_run_idle_gpu_nodes > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "The step {{ $labels.step }} of {{ $labels.run }} holds idle GPUs"
