"""`phasesplit loadtest`: measures a server's latency, throughput and goodput under load.

`session` runs one test. It takes requests from `workloads/`, and `generator` sends them to one of
the `targets/`, keeping `records`. `metrics` and `slo` are computed from the records, `goodput`
chooses a sweep's rates, `result` is the saved JSON, and `reporting/` displays it.
"""
