"""A seeded fuzzer of the HTTP and gRPC APIs. `make fuzz` runs it for ten minutes."""
