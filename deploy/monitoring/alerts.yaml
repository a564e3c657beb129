# Prometheus alert rules, for the job in prometheus.yaml. Page only on `severity: critical`.
# Put your own TTFT and ITL targets in SlowFirstToken and UnsteadyStreams.
groups:
  - name: phasesplit
    rules:
      - alert: RouterDown
        expr: up{job="phasesplit"} == 0 or absent(up{job="phasesplit"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The router cannot be scraped. It is down, or Prometheus has the wrong key.
      - alert: NoWorkerReady
        expr: up{job="phasesplit"} == 1 unless on (job, instance) phasesplit_worker_ready == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No worker takes requests. `phasesplit status` says why.
      - alert: QueueStalled
        expr: phasesplit_queued_requests > 0 and rate(phasesplit_output_tokens_total[2m]) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Requests wait, and no token is generated. A phase may have no worker.
      # The next two need both a share and a count, so that one failure on a quiet server is not
      # enough. They leave out outcomes that the caller causes, such as invalid requests.
      - alert: RequestsFailing
        expr: |
          (
            sum without (outcome) (increase(phasesplit_requests_total{outcome=~"unavailable|internal"}[5m])) > 5
          ) / sum without (outcome) (increase(phasesplit_requests_total{outcome=~"ok|unavailable|internal"}[5m]))
          > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail. The router's log has the causes."
      - alert: RequestsRefused
        expr: |
          (
            sum without (outcome) (increase(phasesplit_requests_total{outcome="overloaded"}[5m])) > 20
          ) / sum without (outcome) (increase(phasesplit_requests_total{outcome=~"ok|overloaded"}[5m]))
          > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests are refused as overloaded. Add workers."
      - alert: SlowFirstToken
        expr: histogram_quantile(0.9, rate(phasesplit_time_to_first_token_seconds_bucket[5m])) > 2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: TTFT at p90 is over 2 s. If decode has room, add prefill workers.
      - alert: UnsteadyStreams
        expr: histogram_quantile(0.99, rate(phasesplit_token_gap_seconds_bucket[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: ITL at p99 is over 100 ms. Add decode workers.
      - alert: KvPoolNearlyFull
        expr: phasesplit_worker_used_blocks{role!="prefill"} / phasesplit_worker_total_blocks > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} is about to preempt requests."
      - alert: WorkerNotReady
        expr: phasesplit_worker_ready == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} takes no requests. `phasesplit status` says why."
      - alert: FrequentRecoveries
        expr: increase(phasesplit_recoveries_total[10m]) > 20
        for: 15m  # Longer than the window, so that one lost worker's requests do not count.
        labels: {severity: warning}
        annotations:
          summary: Requests keep being resubmitted, after preemptions or failures.
