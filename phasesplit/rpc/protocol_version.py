"""The version of what a router and its workers send each other: `worker.proto` and KV frames.

Each end of a link checks the other's, because protobuf skips a field that it does not know.
"""

from collections.abc import Iterable
from contextlib import suppress

PROTOCOL_VERSION = 1
"""A release that sends no version counts as 0."""
_METADATA_KEY = "phasesplit-protocol-version"
LINK_METADATA = ((_METADATA_KEY, str(PROTOCOL_VERSION)),)


def version_in(metadata: Iterable[tuple[str, str | bytes]]) -> int:
    """The router's version, from the metadata of its link."""
    with suppress(ValueError):
        return int(dict(metadata).get(_METADATA_KEY, 0))
    return 0


def version_mismatch(router_version: int, worker_version: int) -> str:
    """Say why the two cannot work together. Empty if they can."""
    if router_version == worker_version:
        return ""
    return (
        f"the worker's protocol version is {worker_version}, and the router's is {router_version}. "
        "Run the same release on both"
    )
