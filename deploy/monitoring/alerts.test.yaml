rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a short outage, or another job's, is not an alert
    interval: 1m
    input_series:
      - series: up{job="sortyard", instance="a"}
        values: 1 0 0 1 0x10
      - series: up{job="other", instance="b"}
        values: 0x14
    alert_rule_test:
      - {alertname: SortyardDown, eval_time: 8m}
      - alertname: SortyardDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, job: sortyard, instance: a}
            exp_annotations: {summary: "Sortyard cannot be scraped."}

  - name: no target at all
    interval: 1m
    input_series: []
    alert_rule_test:
      - alertname: SortyardDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, job: sortyard}
            exp_annotations: {summary: "Sortyard cannot be scraped."}

  - name: the third start
    interval: 1m
    input_series:
      - series: process_start_time_seconds{job="sortyard", instance="a"}
        values: 1x4 2x4 3x4 4x4
    alert_rule_test:
      - {alertname: SortyardRestarting, eval_time: 14m}
      - alertname: SortyardRestarting
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, job: sortyard}
            exp_annotations: {summary: "The server started three times or more in 30 minutes."}

  - name: a worker that stays away
    interval: 1m
    input_series:
      - series: sortyard_worker_up{instance="a"}
        values: 1 0 1 0x10
    alert_rule_test:
      - {alertname: SortyardWorkerDown, eval_time: 7m}
      - alertname: SortyardWorkerDown
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: "The server has no worker, so no job runs."}

  - name: the third replacement, and any device error
    interval: 1m
    input_series:
      - series: sortyard_worker_restarts_total{instance="a", cause="hang"}
        values: 0x20 1 2 2 3x5
      - series: sortyard_worker_restarts_total{instance="a", cause="device_error"}
        values: 0x24 1x70
    alert_rule_test:
      - {alertname: SortyardWorkerRestarting, eval_time: 23m}
      - alertname: SortyardWorkerRestarting
        eval_time: 26m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, cause: hang}
            exp_annotations: {summary: "The worker keeps being replaced: hang."}
      - {alertname: SortyardDeviceError, eval_time: 24m}
      - alertname: SortyardDeviceError
        eval_time: 26m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, cause: device_error}
            exp_annotations: {summary: "The CUDA context broke in the last hour."}
      - {alertname: SortyardDeviceError, eval_time: 90m}

  - name: probes do not hide 500s, and callers' mistakes are not counted
    interval: 1m
    input_series:
      - series: sortyard_requests_total{instance="a", route="/v1/sort", method="POST", outcome="ok"}
        values: 0+95x20
      - series: sortyard_requests_total{instance="a", route="/v1/scan", method="POST", outcome="internal"}
        values: 0+5x20
      - series: sortyard_requests_total{instance="a", route="/readyz", method="GET", outcome="ok"}
        values: 0+9000x20
      - series: sortyard_requests_total{instance="b", route="/v1/sort", method="POST", outcome="invalid_option"}
        values: 0+99x20
      - series: sortyard_requests_total{instance="b", route="/v1/sort", method="POST", outcome="internal"}
        values: 0+1x20
    alert_rule_test:
      - {alertname: SortyardServerErrors, eval_time: 9m}
      - alertname: SortyardServerErrors
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: "Over 2% of sorts and scans get 500."}

  - name: failures must be both many and a large share
    interval: 1m
    input_series:
      - series: sortyard_jobs_finished_total{instance="a", state="failed"}
        values: 0+1x30
      - series: sortyard_jobs_finished_total{instance="a", state="succeeded"}
        values: 0+2x30
      - series: sortyard_jobs_finished_total{instance="b", state="failed"}
        values: 0+1x30
      - series: sortyard_jobs_finished_total{instance="b", state="succeeded"}
        values: 0+9x30
    alert_rule_test:
      - {alertname: SortyardJobsFailing, eval_time: 2m}
      - alertname: SortyardJobsFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "Over a quarter of asynchronous jobs fail."}

  - name: one burst of refusals is not an alert
    interval: 1m
    input_series:
      - series: sortyard_requests_total{instance="a", route="/v1/sort", method="POST", outcome="queue_full"}
        values: 0+1x20
      - series: sortyard_requests_total{instance="a", route="/v1/sort", method="POST", outcome="quota_exceeded"}
        values: 0 500x20
    alert_rule_test:
      - {alertname: SortyardRefusingWork, eval_time: 10m}
      - alertname: SortyardRefusingWork
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, outcome: queue_full}
            exp_annotations: {summary: "Callers keep getting queue_full."}

  - name: long waits
    interval: 1m
    input_series:
      - series: sortyard_queue_wait_seconds_sum{instance="a"}
        values: 0+80x20
      - series: sortyard_queue_wait_seconds_count{instance="a"}
        values: 0+2x20
      - series: sortyard_queue_wait_seconds_sum{instance="idle"}
        values: 0x20
      - series: sortyard_queue_wait_seconds_count{instance="idle"}
        values: 0x20
    alert_rule_test:
      - {alertname: SortyardQueueSlow, eval_time: 10m}
      - alertname: SortyardQueueSlow
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "Jobs wait over 30 s for the worker, on average."}

  - name: the two kinds of 507
    interval: 1m
    input_series:
      - series: sortyard_out_of_memory_total{instance="a", resource="host", retryable="true"}
        values: 0+1x40
      - series: sortyard_out_of_memory_total{instance="a", resource="device", retryable="false"}
        values: 0+1x40
      - series: sortyard_out_of_memory_total{instance="a", resource="disk", retryable="false"}
        values: 0 1x40
    alert_rule_test:
      - {alertname: SortyardMemoryContended, eval_time: 10m}
      - alertname: SortyardMemoryContended
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, resource: host, retryable: "true"}
            exp_annotations: {summary: "Retryable 507s go on: host."}
      - {alertname: SortyardJobsTooLarge, eval_time: 20m}
      - alertname: SortyardJobsTooLarge
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: info, instance: a, resource: device, retryable: "false"}
            exp_annotations: {summary: "507s that no retry will cure go on: device."}

  - name: a full disk, but not a busy card or an unknown limit
    interval: 1m
    input_series:
      - series: sortyard_memory_used_bytes{instance="a", resource="disk"}
        values: 90x40
      - series: sortyard_memory_limit_bytes{instance="a", resource="disk"}
        values: 100x40
      - series: sortyard_memory_used_bytes{instance="a", resource="device"}
        values: 99x40
      - series: sortyard_memory_limit_bytes{instance="a", resource="device"}
        values: 100x40
      - series: sortyard_memory_used_bytes{instance="a", resource="host"}
        values: 5x40
      - series: sortyard_memory_limit_bytes{instance="a", resource="host"}
        values: 0x40
    alert_rule_test:
      - {alertname: SortyardBudgetNearlyFull, eval_time: 25m}
      - alertname: SortyardBudgetNearlyFull
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, resource: disk}
            exp_annotations: {summary: "The disk budget stays over 85% full."}
