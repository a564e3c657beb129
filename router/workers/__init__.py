"""The router's side of its workers: the registry, one connection to each, and image uploads."""
