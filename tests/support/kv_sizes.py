"""The size of a hand-off, for tests that compare it with a formula."""

from phasesplit.kv_transfer.frames import KvRegion


def hand_off_bytes(layout, tokens):
    """What a decode worker with an empty prefix cache asks for."""
    return sum(
        KvRegion(
            index, range(len(group.layers)), layout.rows_to_resume(index, tokens), group.own_heads
        ).size_bytes(layout.groups)
        for index, group in enumerate(layout.groups)
    )
