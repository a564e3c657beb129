"""The KV tier: a second level of the prefix cache, in files that the workers of a host share.

Disk calls run on threads that never touch the KV cache. So a disk that hangs holds no block, and
a call to it can simply be abandoned.
"""
