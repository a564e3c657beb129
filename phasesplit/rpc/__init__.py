"""gRPC code that the client, the router and the workers share: channels, keys and messages."""
