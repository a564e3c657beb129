"""The operations of a forward pass, implemented once for each kind of hardware.

`interface` defines them. `reference` implements them in plain torch, and `cpu` and `cuda` are the
fast back ends, which are checked against it at start-up. A new operation goes into all three.
Nothing here knows about model families, requests or scheduling.
"""
