"""`phasesplit profile` and `phasesplit plan`: capacity planning by simulation.

`timings` measures, reads or estimates a `Hardware`, with its `step_times`. A `trial` simulates one
layout of workers at one rate. `search` and `degrees` choose the trials, starting from a
`first_guess`. `plan`, `limits`, `summary` and `report` present the answer.
"""
