"""Measures how many requests a second a server takes within a latency objective."""
