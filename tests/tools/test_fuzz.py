"""Damaged input must give a typed error, and nothing else."""

import contextlib
import json
import struct
from collections import Counter

import pytest
import xxhash
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from phasesplit.core.kv.kv_layout import LayerGroup
from phasesplit.kv_transfer.frames import (
    Coverage,
    Frame,
    Kind,
    KvRegion,
    TransferError,
    decode_frame,
)
from phasesplit_app.batch.entries import count_entries, read_entries
from phasesplit_app.batch.results import record_of
from phasesplit_app.files.lines import FileError
from phasesplit_app.loadtest.workloads.traces import read_trace
from tests.support.models.batches import request_lines
from tests.tools.trace_samples import AZURE_FORMS, BURSTGPT, OPENAI_ROWS, SHAREGPT, jsonl

MANY = settings(max_examples=600, suppress_health_check=[HealthCheck.function_scoped_fixture])
AWKWARD = [
    *(bytes([byte]) for byte in b'\0\xff\r\n",;:[]{}-. '),
    *b"null true 1e999 -1e999 NaN \\ud800 {} [] 0001-01-01 24:61 +99:99 \xc2\xb2 \xd9\xa3".split(),
    b"9" * 30,
    b"9" * 5000,
    b"[" * 300,
]
NUMBERS = st.sampled_from([0, 1, 2, 3, 4, 5, 2**31, 2**32 - 1])


@st.composite
def damaged(draw, samples):
    data = draw(st.sampled_from(samples))
    for _ in range(draw(st.integers(1, 4))):
        start = draw(st.integers(0, len(data)))
        new = draw(st.sampled_from(AWKWARD) | st.binary(max_size=4))
        data = data[:start] + new + data[start + draw(st.integers(0, 12)) :]
    return data


GOOD_FRAME = Frame(Kind.ROWS, b"x" * 32, KvRegion(0, range(2), range(4))).encode(7)


@MANY
@given(damaged([GOOD_FRAME]))
def test_a_damaged_frame_is_refused(data):
    if data != GOOD_FRAME:
        with pytest.raises(TransferError):
            decode_frame(data, 7)


@st.composite
def frame_fields(draw):
    """The six numbers and the payload size of a plausible frame, with up to two of them changed.

    With all of them random, nearly every frame is refused for its kind or its size, and the range
    checks never run. So the size usually follows the ranges, even when those are out of bounds.
    """
    layer, token = draw(st.integers(0, 1)), draw(st.sampled_from([0, 0, 1, 2]))
    layer_stop, token_stop = draw(st.integers(layer + 1, 3)), draw(st.integers(token + 1, 5))
    numbers = [Kind.ROWS, layer, layer_stop, 1, token, token_stop]
    for position in draw(st.lists(st.integers(0, 5), max_size=2)):
        numbers[position] = draw(NUMBERS)
    rows = len(range(*numbers[1:3], numbers[3] or 1)) * len(range(*numbers[4:]))
    size = min(4 * rows, 256)
    return numbers, draw(st.sampled_from([size] * 15 + [0, 4, 8, 16, 32]))


def test_frames_with_valid_checksums_are_accepted_only_within_the_requested_range():
    outcomes = Counter()

    @settings(MANY, derandomize=True)
    @given(st.lists(frame_fields(), min_size=1, max_size=4))
    def check(frames):
        coverage = Coverage([KvRegion(0, range(2), range(4), range(1))], [LayerGroup((0, 1), 4)])
        for numbers, size in frames:
            rest = struct.pack("<9I20x", numbers[0], 0, *numbers[1:], 0, 1) + bytes(size)
            checksum = struct.pack("<Q", xxhash.xxh3_64_intdigest(rest, 7))
            try:
                frame = decode_frame(checksum + rest, 7)
                coverage.add_frame(frame)
            except TransferError:
                outcomes["refused"] += 1
                continue
            assert set(frame.region.layers) <= {0, 1}
            assert set(frame.region.tokens) <= set(range(4))
            outcomes["accepted"] += 1

    check()
    # If every frame were refused, the two assertions above would never run.
    assert min(outcomes["accepted"], outcomes["refused"]) >= 50, outcomes


TRACES = [
    *AZURE_FORMS.values(),
    jsonl({"timestamp": 5, "input_length": 600, "output_length": 2, "hash_ids": [1, 2]}),
    jsonl({"messages": [{"role": "user", "content": "Hi"}]}, {"prompt": "a", "max_tokens": 3}),
    BURSTGPT,
    json.dumps(SHAREGPT),
    json.dumps(SHAREGPT, indent=1),
    jsonl(*OPENAI_ROWS),
]


@MANY
@given(damaged([trace.encode() for trace in TRACES]))
def test_a_damaged_trace_is_read_or_refused(tmp_path, data):
    (path := tmp_path / "trace").write_bytes(data)
    with contextlib.suppress(FileError):
        for item in read_trace(path, None, 1).items:
            assert min(item.prompt_tokens, item.output_tokens) >= 1
            assert 0 <= (item.arrival_s or 0) < float("inf")


@MANY
@given(damaged(["".join(request_lines(2)).encode()]))
def test_every_line_of_a_damaged_batch_is_a_request_or_an_error_record(tmp_path, data):
    (path := tmp_path / "batch").write_bytes(data)
    with contextlib.suppress(FileError):
        count_entries(path, ["model"])
    for entry in read_entries(path, "model"):
        assert bool(entry.body) != bool(entry.problem)
        assert record_of(entry, None).count(b"\n") == 1
