"""The version of what a router and its workers send each other: `worker.proto` and KV frames.

Each end of a link checks the other's, because protobuf skips a field that it does not know.
"""

PROTOCOL_VERSION = 1
"""A release that sends no version counts as 0."""


def version_mismatch(router_version: int, worker_version: int) -> str:
    """Say why the two cannot work together. Empty if they can."""
    if router_version == worker_version:
        return ""
    return (
        f"the worker's protocol version is {worker_version}, and the router's is {router_version}. "
        "Run the same release on both"
    )
