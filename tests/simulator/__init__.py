"""The real dispatcher, ledger, policy, schedulers and block pools, on a fake clock and network."""
