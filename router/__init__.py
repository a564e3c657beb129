"""Validates requests, places them on workers, and turns tokens into text."""
