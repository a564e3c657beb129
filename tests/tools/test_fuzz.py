"""Damaged input must give a typed error, and nothing else."""

import contextlib
import struct

import pytest
import xxhash
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from phasesplit.kv_transfer.frames import Coverage, Frame, Kind, TransferError, decode_frame
from phasesplit_app.batch.entries import count_entries, read_entries
from phasesplit_app.batch.results import record_of
from phasesplit_app.files.lines import FileError
from phasesplit_app.loadtest.workloads.traces import read_trace
from tests.support.batches import request_lines
from tests.tools.test_workloads import AZURE_FORMS, jsonl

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


GOOD_FRAME = Frame(Kind.ROWS, b"x" * 32, range(2), range(4)).encode(7)


@MANY
@given(damaged([GOOD_FRAME]))
def test_a_damaged_frame_is_refused(data):
    if data != GOOD_FRAME:
        with pytest.raises(TransferError):
            decode_frame(data, 7)


@MANY
@given(
    st.lists(st.tuples(st.tuples(*[NUMBERS] * 6), st.sampled_from([0, 4, 8, 16, 32])), max_size=4)
)
def test_well_signed_frames_with_any_fields_stay_inside_what_was_asked(frames):
    coverage = Coverage(range(2), range(4), row_bytes=4)
    for numbers, size in frames:
        rest = struct.pack("<6I", *numbers) + bytes(size)
        with contextlib.suppress(TransferError):
            frame = decode_frame(struct.pack("<Q", xxhash.xxh3_64_intdigest(rest, 7)) + rest, 7)
            coverage.add(frame)
            assert set(frame.layers) <= {0, 1}
            assert set(frame.tokens) <= set(range(4))


TRACES = [
    *AZURE_FORMS.values(),
    jsonl({"timestamp": 5, "input_length": 600, "output_length": 2, "hash_ids": [1, 2]}),
    jsonl({"messages": [{"role": "user", "content": "Hi"}]}, {"prompt": "a", "max_tokens": 3}),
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
