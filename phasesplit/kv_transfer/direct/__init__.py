"""`--kv-transport direct`: gRPC sets up each connection, and the frames bypass it."""
