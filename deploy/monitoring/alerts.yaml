# docs/operations.md has a section for each alert.
groups:
  - name: sortyard
    rules:
      - alert: SortyardDown
        expr: up{job="sortyard"} == 0 or absent(up{job="sortyard"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Sortyard cannot be scraped.

      - alert: SortyardRestarting
        expr: changes(process_start_time_seconds{job="sortyard"}[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: The server started three times or more in 30 minutes.

      - alert: SortyardWorkerDown
        expr: sortyard_worker_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The server has no worker, so no job runs.

      - alert: SortyardWorkerRestarting
        expr: increase(sortyard_worker_restarts_total[15m]) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "The worker keeps being replaced: {{ $labels.cause }}."

      - alert: SortyardDeviceError
        expr: increase(sortyard_worker_restarts_total{cause="device_error"}[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: The CUDA context broke in the last hour.

      # Of the routes that compute, so that probes and polling do not thin the share out.
      - alert: SortyardServerErrors
        expr: |
          sum without (route, method, outcome) (
            rate(sortyard_requests_total{route=~"/v1/(sort|scan)", outcome=~"internal|worker_crashed"}[5m]))
          / sum without (route, method, outcome) (rate(sortyard_requests_total{route=~"/v1/(sort|scan)"}[5m]))
          > 0.02
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Over 2% of sorts and scans get 500.

      - alert: SortyardJobsFailing
        expr: |
          sum without (state) (increase(sortyard_jobs_finished_total{state="failed"}[30m])) > 4.5
          and sum without (state) (rate(sortyard_jobs_finished_total{state="failed"}[30m]))
            / sum without (state) (rate(sortyard_jobs_finished_total[30m])) > 0.25
        labels: {severity: warning}
        annotations:
          summary: Over a quarter of asynchronous jobs fail.

      - alert: SortyardRefusingWork
        expr: sum without (route, method) (rate(sortyard_requests_total{outcome=~"queue_full|quota_exceeded"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Callers keep getting {{ $labels.outcome }}."

      - alert: SortyardQueueSlow
        expr: rate(sortyard_queue_wait_seconds_sum[10m]) / rate(sortyard_queue_wait_seconds_count[10m]) > 30
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Jobs wait over 30 s for the worker, on average.

      - alert: SortyardMemoryContended
        expr: rate(sortyard_out_of_memory_total{retryable="true"}[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Retryable 507s go on: {{ $labels.resource }}."

      - alert: SortyardJobsTooLarge
        expr: rate(sortyard_out_of_memory_total{retryable="false"}[15m]) > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "507s that no retry will cure go on: {{ $labels.resource }}."

      - alert: SortyardBudgetNearlyFull
        expr: sortyard_memory_used_bytes{resource=~"host|disk"} / (sortyard_memory_limit_bytes > 0) > 0.85
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.resource }} budget stays over 85% full."
