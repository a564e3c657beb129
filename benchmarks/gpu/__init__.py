"""`make bench-cuda`: steps against the limits of the card, KV hand-off, and a load test."""
