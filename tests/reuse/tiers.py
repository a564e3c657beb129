"""Waits for a cluster's background saves."""

from phasesplit.core.kv.block_hashes import cache_scope_of, short_block_hashes
from tests.support.cluster import eventually


def wait_until_saved(cluster, prompt, blocks):
    """Until the router knows that every worker could load this many of a prompt's blocks."""
    wait_for_hashes(cluster, short_block_hashes(cache_scope_of(b"", ""), prompt), blocks)


def wait_for_hashes(cluster, hashes, blocks):
    def is_saved():
        states = list(cluster.dispatcher.cluster.workers.values())
        has_all = len(states) == len(cluster.workers)
        return has_all and all(each.reusable_blocks_of(hashes, 0) >= blocks for each in states)

    eventually(is_saved)


def segments(folder):
    return sorted(folder.glob("*/*.kv"))
