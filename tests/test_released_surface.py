"""Everything that a release offered is still offered."""

import logging
from pathlib import Path

from tests.support import surface


def test_nothing_released_is_renamed_or_removed(server, caplog):
    caplog.set_level(logging.INFO, "phasesplit.requests")
    released = Path(__file__).with_name("saved").joinpath("surface-1.txt").read_text().splitlines()
    offered = {
        *surface.python_names(),
        *surface.commands(),
        *surface.protos(),
        *surface.served(server, caplog.records),
    }
    assert [fact for fact in released if fact not in offered] == []
