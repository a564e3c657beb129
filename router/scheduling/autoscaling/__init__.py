"""Chooses how many workers each pool needs to hold the SLO. It starts and stops none itself.

`traffic` counts the work that arrives and is served, and `capacity` converts that to workers by
their measured step times. `decision` is the pure function from those figures to the pools' sizes.
`autoscaler` keeps the history that it needs, for the real scheduler and the simulation alike.
"""
