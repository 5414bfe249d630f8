groups:
  - name: admission
    rules:
      - alert: Wedged
        expr: admission_stalled > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has silent requests that keep their permits. `asgi-admission top` shows which."
      - alert: RefusingRequests
        expr: >
          sum by (job) (rate(admission_requests_total{outcome="rejected"}[5m]))
          / sum by (job) (rate(admission_requests_total[5m])) > 0.05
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
      - alert: LongWaits
        expr: histogram_quantile(0.95, sum by (job, le) (rate(admission_wait_seconds_bucket[5m]))) > 10
        labels: {severity: warning}
        annotations:
          summary: "One request in twenty waits over {{ $value | humanizeDuration }} at {{ $labels.job }}."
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
        expr: admission_limit{reason="overload"}
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Clients keep giving up on {{ $labels.instance }}, so it runs only {{ $value }} at once. Add capacity."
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
