"""The KV tier's files: their cap, their privacy, and what damage to them does."""

import logging
import os
import random
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from phasesplit.engine.tier import records
from phasesplit.engine.tier.folder import PrivateFolder
from phasesplit.engine.tier.store import TierStore
from tests.reuse.tiers import segments

SIZE, CAP = 50_000, 4_000_000
MODEL = "0123456789abcdef"


def key_of(number):
    return number.to_bytes(32)


def payload_of(key):
    return np.resize(np.frombuffer(random.Random(key).randbytes(997), np.uint8), SIZE)


def store_in(folder, cap_bytes=CAP):
    return TierStore(PrivateFolder(folder), cap_bytes, MODEL)


def append(store, numbers):
    store.append({key: payload_of(key) for key in map(key_of, numbers)})


def readable(folder):
    """The numbers that a new process can read. Each must have its own payload."""
    store, numbers = store_in(folder), []
    for key in store.refresh():
        for payload in store.read([key], SIZE):
            assert np.array_equal(payload, payload_of(key))
            numbers.append(int.from_bytes(key))
    return sorted(numbers)


def used_bytes(folder):
    return sum(max(s.st_size, 512 * s.st_blocks) for s in map(os.stat, segments(folder)))


def test_files_are_private_whatever_the_umask(tmp_path):
    umask = os.umask(0)
    try:
        append(store_in(tmp_path), range(3))
    finally:
        os.umask(umask)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("**/*")} == {0o700, 0o600}


def test_two_writers_share_one_cap_and_what_is_in_use_stays(tmp_path):
    stores = [store_in(tmp_path), store_in(tmp_path)]
    for number in range(1, 400):
        append(stores[number % 2], [0, number])
        assert used_bytes(tmp_path) <= CAP
    kept = readable(tmp_path)
    assert kept == [0, *range(kept[1], 400)]
    assert len(kept) * SIZE > 0.85 * CAP
    store_in(tmp_path, CAP // 4).refresh()
    assert used_bytes(tmp_path) <= CAP // 4


DAMAGE = {
    "is half-written": lambda data: data[:-10],
    "holds something that is not KV": lambda data: b"PK\3\4" + data,
    "has a corrupt header": lambda data: data[:30] + b"\xff" + data[31:],
    "has format version 2, and this release reads 1": lambda data: data[:8] + b"\2" + data[9:],
    "has a corrupt block": lambda data: data[:-10] + bytes(10),
}


@pytest.mark.parametrize("fault", DAMAGE)
def test_a_damaged_file_costs_its_own_entries_and_one_line(tmp_path, caplog, fault):
    append(store_in(tmp_path), range(6))
    first = segments(tmp_path)[0]  # It has two entries.
    first.write_bytes(DAMAGE[fault](first.read_bytes()))
    assert readable(tmp_path) == [0] * (fault.split()[-1] in ("block", "half-written")) + [
        2,
        3,
        4,
        5,
    ]
    (record,) = caplog.records
    assert (record.levelno, fault in record.getMessage()) == (logging.WARNING, True)


def test_other_files_are_never_read_or_deleted(tmp_path):
    append(store_in(tmp_path), [0])
    folder = segments(tmp_path)[0].parent
    others = [tmp_path / "1.kv", folder / "notes.txt", folder / "2.kv", folder / "3.kv"]
    others[0].write_text("mine")
    others[1].write_text("mine")
    others[2].symlink_to(others[0])
    os.mkfifo(others[3])
    append(store_in(tmp_path), range(200))
    assert all(path.exists() for path in others)
    assert readable(tmp_path)[-1] == 199


def test_a_writer_that_has_frozen_with_the_lock_costs_the_others_a_miss(
    tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr("phasesplit.engine.tier.folder._LOCK_WAIT_S", 0.02)
    with PrivateFolder(tmp_path).open() as frozen:
        frozen.lock()
        append(store_in(tmp_path), [0])
    assert (readable(tmp_path), len(caplog.records)) == ([], 1)
    assert "Another worker has not finished" in caplog.text


def test_a_version_1_record_stays_readable():
    fields = b"phsplitK\1\0" + MODEL.encode() + b"\3key" + bytes(34) + (9).to_bytes(8, "little")
    data = fields + b"h" * 16
    data += records.xxhash.xxh3_64_digest(data)
    assert records.Header.decode(data) == (MODEL.encode(), b"key", 9, b"h" * 16)


def kill_writers(folder, rounds):
    """Run in a process of its own, because pytest's has threads and so cannot fork."""
    chance, half_written = random.Random(0), 0
    logging.disable()
    for round_ in range(rounds):
        writers = []
        for first in (0, 500_000):
            if not (pid := os.fork()):
                store = store_in(folder)
                for number in range(round_ * 1_000_000 + first, sys.maxsize, 8):
                    append(store, range(number, number + 8))
            writers.append(pid)
        while max(readable(folder), default=-1) < round_ * 1_000_000:
            time.sleep(0.001)
        time.sleep(chance.uniform(0, 0.003))
        for pid in writers:
            os.kill(pid, signal.SIGKILL)
        for pid in writers:
            os.waitpid(pid, 0)
        half_written += segments(folder)[-1].stat().st_size % (records.HEADER_BYTES + SIZE) > 0
        assert used_bytes(folder) <= CAP
        assert readable(folder)
    print(half_written)


@pytest.mark.slow
def test_a_hundred_kills_during_writes_give_no_wrong_byte_and_never_exceed_the_cap(tmp_path):
    script = f"from {__name__} import *; kill_writers(__import__('pathlib').Path(sys.argv[1]), 100)"
    result = subprocess.run(
        [sys.executable, "-c", script, tmp_path], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) > 0, "no kill came in the middle of a record"
