"""Plain values, errors and small helpers that every other package may import.

Nothing here imports torch, gRPC or another package of this project.
"""
