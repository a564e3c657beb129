"""The gRPC, HTTP and admin APIs, their authentication, and the service that they share."""
