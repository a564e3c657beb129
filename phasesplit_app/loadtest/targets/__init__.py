"""Clients for the servers that can be load-tested, one for each protocol."""
