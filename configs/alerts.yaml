# Example Prometheus alert rules. Put your own TTFT and ITL targets in the first two.
groups:
  - name: phasesplit
    rules:
      - alert: SlowFirstToken
        expr: histogram_quantile(0.9, rate(phasesplit_time_to_first_token_seconds_bucket[5m])) > 2
        for: 5m
        annotations:
          summary: TTFT at p90 is over 2 s. If decode has room, add prefill workers.
      - alert: UnsteadyStreams
        expr: histogram_quantile(0.99, rate(phasesplit_token_gap_seconds_bucket[5m])) > 0.1
        for: 5m
        annotations:
          summary: ITL at p99 is over 100 ms. Add decode workers.
      - alert: KvPoolNearlyFull
        expr: phasesplit_worker_used_blocks{role!="prefill"} / phasesplit_worker_total_blocks > 0.9
        for: 10m
        annotations:
          summary: "{{ $labels.worker }} is about to preempt requests."
      - alert: RequestsRefused
        expr: rate(phasesplit_requests_total{outcome=~"overloaded|unavailable|internal"}[5m]) > 0
        for: 2m
        annotations:
          summary: "Requests are ending as {{ $labels.outcome }}."
      - alert: WorkerNotReady
        expr: phasesplit_worker_ready == 0
        for: 10m
        annotations:
          summary: "{{ $labels.worker }} takes no requests. `phasesplit status` says why."
      - alert: FrequentRecoveries
        expr: increase(phasesplit_recoveries_total[10m]) > 20
        annotations:
          summary: Requests keep being resubmitted, after preemptions or failures.
