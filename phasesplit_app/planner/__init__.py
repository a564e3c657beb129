"""`phasesplit profile` and `phasesplit plan`: capacity planning by simulation.

`profiler` times a real engine, and `profile_file` and `timing_table` read timings into a `Hardware`
with its `step_times` model. A `trial` simulates one layout of workers at one rate, `search` chooses
the trials, and `plan`, `summary` and `report` present the answer.
"""
