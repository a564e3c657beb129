"""One worker's engine: continuous batching over a paged KV cache.

The same engine runs prefill, decode or both, as each job asks. `scheduling` decides what a step
computes, `execution` runs it, and `startup` builds the engine. Moving KV between workers belongs in
`prefill_worker` and `decode_worker`.
"""
