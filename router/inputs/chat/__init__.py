"""Turns a conversation into a prompt, and its tools and format into a grammar for the reply."""
