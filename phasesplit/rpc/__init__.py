"""gRPC plumbing that the client, the router and the workers share."""
