# Prometheus rules for the gauges of `gpu-arbiter status --prometheus`. See monitoring.md.
groups:
  - name: gpu-arbiter
    rules:
      - alert: GpuApplicationWaitsForOthers
        expr: gpu_arbiter_application_in_line > 0
        for: 10m
        annotations:
          summary: "{{ $labels.name }} of {{ $labels.user }} waits for others on {{ $labels.gpu }}"

      - alert: GpuHeldButUnusedWhileOthersWait
        expr: >
          (gpu_arbiter_application_held_bytes - gpu_arbiter_application_used_bytes) > 2^31
          and on (instance, gpu) gpu_arbiter_application_in_line > 0
        for: 10m
        annotations:
          summary: "{{ $labels.name }} of {{ $labels.user }} holds memory that it does not use"

      - alert: GpuTakenByStrangers
        expr: >
          gpu_arbiter_card_stranger_bytes > gpu_arbiter_card_usable_bytes / 4
          and on (instance, gpu) gpu_arbiter_application_waiting_bytes > 0
        for: 10m
        annotations:
          summary: "Tasks wait on {{ $labels.gpu }}, of which other programs have over a quarter"

      - alert: GpuGaugesAreWrong
        expr: >
          gpu_arbiter_nvml_up == 0
          or gpu_arbiter_warnings > 0
          or time() - node_textfile_mtime_seconds{file=~".*gpu-arbiter.prom"} > 120
        for: 5m
        annotations:
          summary: "gpu-arbiter status has stopped, or cannot read NVML or the reservations"
