groups:
  - name: admission
    rules:
      - alert: Wedged
        expr: admission_stalled > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has silent requests that keep their permits. `asgi-admission top` shows which."
      # Not counted: a tenant at its own quota or cap, and a request that is itself at fault.
      - alert: RefusingRequests
        expr: >
          sum by (job) (rate(admission_requests_total{outcome="rejected", reason!~"quota|tenant_limit|too_large|body_.*"}[5m]))
          / sum by (job) (rate(admission_requests_total{reason!~"quota|tenant_limit|too_large|body_.*"}[5m]))
          > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} refuses {{ $value | humanizePercentage }} of its requests."
      - alert: GeneratingForNobody
        expr: >
          sum by (job) (rate(admission_abandoned_tokens_total[10m]))
          / sum by (job) (rate(admission_completion_tokens_total[10m])) > 0.2
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the output of {{ $labels.job }} is for clients that left."
      # A class's bound is its ttft_target, else half its queue_timeout. With neither, it is 10 s
      # for the most urgent class, and the others are there to wait.
      - alert: LongWaits
        expr: >
          histogram_quantile(0.95, sum by (job, class, le) (rate(admission_wait_seconds_bucket[5m])))
          > max by (job, class) (
            admission_class_ttft_target_seconds
            or (admission_class_queue_timeout_seconds > 0) / 2
            or 10 + 0 * (admission_class_priority == on (job) group_left min by (job) (admission_class_priority))
          )
        labels: {severity: warning}
        annotations:
          summary: "One in twenty of the class {{ $labels.class }} at {{ $labels.job }} waits over {{ $value | humanizeDuration }}."
      - alert: MissingTargets
        expr: >
          sum by (job, class) (rate(admission_missed_target_total[5m]))
          / sum by (job, class) (rate(admission_missed_target_total[5m]) + rate(admission_within_target_total[5m]))
          > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the class {{ $labels.class }} at {{ $labels.job }} miss their targets."
      - alert: Overloaded
        expr: admission_limit{reason="overload"} unless ignoring (reason) admission_observe == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Clients keep giving up on {{ $labels.instance }}, so it runs only {{ $value }} at once. Add capacity."
      - alert: MissingThePrefixCache
        expr: admission_cache_not_holding{reason="misses"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Conversations on {{ $labels.instance }} miss the prefix cache although it has room. The chat template or the client probably rewrites the start of each turn."
      - alert: ConfigRejected
        expr: admission_config_rejected > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not run with its config file as it is now ({{ $labels.reason }}). `asgi-admission top` says why."
      - alert: LimitsNotShared
        expr: admission_shared_available == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot reach the store that holds its limits."
      - alert: LosingLogLines
        expr: rate(admission_dropped_log_lines_total[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot write its log."
